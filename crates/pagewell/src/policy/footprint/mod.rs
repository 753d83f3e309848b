//! The rule for the footprint.
//!
//! The *target* is the recent peak of what is needed, times the pool's headroom, plus the *slack*. The slack is
//! one number for the device. It rises with each cost that more memory would have saved, whatever the reason for
//! that cost, once such costs pass what any allocator takes. What is not used of it is lost at the next cleanup
//! pass. The ceiling bounds it, and so does the room that is left.

/// Each allocation may cost this many nanoseconds before the slack rises. The CUDA driver's own pool takes as long.
const TOLERATED: u64 = 1_000;
/// Renting or buying: the slack gains room for some memory once the costs that it would have saved add up to this
/// many times the cost of adding it.
const PATIENCE: u64 = 16;
/// Stitches stay mapped, and a new shape of step maps every frame several times before its stitches repeat. So they
/// get that patience for the whole pool first, but for no more than this many nanoseconds.
const LONGEST_GRACE: u64 = 200_000_000;
/// What a stream is taken to lose, in nanoseconds, when it is seen to sit idle behind a wait for memory.
const STALL: u64 = 2_000_000;
/// A footprint this small is never worth a wait.
const FLOOR: u64 = 8 << 20;
/// The ceiling is this much above its multiple of the peak, since a small program minds driver calls more than
/// memory.
const CEILING_MARGIN: u64 = 64 << 20;
/// Evicting less than one part in this many of the footprint is not worth the calls and the wait.
const PARTS_WORTH_EVICTING: u64 = 128;
/// Freed memory may need a wait for each of its stages: a block in flight, the loan that it lay in, and
/// the release of the page. More would only chase what other threads go on freeing.
const WAITS_PAST_CEILING: u32 = 3;

/// The figures at a miss.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Situation {
    /// The bytes asked for, and the bytes by which serving them would grow the footprint.
    pub(crate) size: u64,
    pub(crate) growth: u64,
    pub(crate) live: u64,
    pub(crate) reserved: u64,
    /// The most that the limit and the device let be reserved.
    pub(crate) most: u64,
    /// Of the pool that would grow. `ceiling` is infinite if there is none.
    pub(crate) headroom: f64,
    pub(crate) ceiling: f64,
}

/// What the manager has paid for holding less memory, in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Cost {
    /// The maps of a new stitch.
    Stitch(u64),
    /// Fences to take memory from another stream, or pages that were released and are needed again.
    Calls(u64),
    Stall,
}

#[derive(Debug, Default)]
pub(crate) struct Footprint {
    /// The peak of needed bytes since the sweep before last, and since the last.
    peak: u64,
    recent_peak: u64,
    slack: u64,
    /// The recent costs that are past what is tolerated, and still within their grace: of stitches, and of the rest.
    debts: [u64; 2],
    /// The count of allocations that the debts have been paid down for.
    allocations: u64,
}

impl Footprint {
    /// Notes bytes that were needed at one moment: they were live, or in flight.
    pub(crate) fn observe(&mut self, needed: u64) {
        self.peak = self.peak.max(needed);
        self.recent_peak = self.recent_peak.max(needed);
    }

    /// Notes the count of allocations so far.
    pub(crate) fn count_allocations(&mut self, allocations: u64) {
        let passed = allocations - core::mem::replace(&mut self.allocations, allocations);
        self.debts = self.debts.map(|debt| debt.saturating_sub(passed.saturating_mul(TOLERATED)));
    }

    /// Notes a cost that growing for the request would have saved. `price` gives the nanoseconds that it takes to
    /// add so many bytes to the request's pool.
    pub(crate) fn pay(&mut self, cost: Cost, price: impl Fn(u64) -> u64, at: &Situation) {
        // At a new peak the memory was needed anyway, and no slack would have been left.
        if at.live + at.size > self.peak {
            return;
        }
        let rent = PATIENCE.saturating_mul(price(at.size)).max(1);
        let [stitches, others] = &mut self.debts;
        let (debt, cost, grace) = match cost {
            Cost::Stitch(cost) => (stitches, cost, PATIENCE.saturating_mul(price(self.peak))),
            Cost::Calls(cost) => (others, cost, rent),
            Cost::Stall => (others, STALL, rent),
        };
        let excused = cost.min(grace.min(LONGEST_GRACE).saturating_sub(*debt));
        *debt += excused;
        let earned = at.size as f64 * (cost - excused).min(rent) as f64 / rent as f64;
        if earned > 0.0 {
            // What is held past the target already, as in pages that are partly used, need not be earned.
            let [held, useful] =
                [at.reserved, self.ceiling(at)].map(|it| it.saturating_sub(self.base(at)));
            self.slack =
                self.slack.max(useful.min(self.slack.max(held).saturating_add(earned as u64)));
        }
    }

    /// A cleanup pass has left `reserved` bytes. The slack that is not in use is lost and, if the pass
    /// `has_swept` anything, demand has fallen.
    pub(crate) fn relax(&mut self, reserved: u64, has_swept: bool) {
        if has_swept {
            self.peak = core::mem::take(&mut self.recent_peak);
        }
        self.slack = self.slack.min(reserved.saturating_sub(self.peak));
    }

    /// A trim says that the past is no guide.
    pub(crate) fn forget(&mut self) {
        *self = Self { allocations: self.allocations, ..Self::default() };
    }

    fn times_peak(&self, at: &Situation, factor: f64) -> u64 {
        (self.peak.max(at.live + at.size) as f64 * factor) as u64
    }

    fn ceiling(&self, at: &Situation) -> u64 {
        self.times_peak(at, at.ceiling).saturating_add(CEILING_MARGIN).min(at.most)
    }

    /// The target with no slack.
    fn base(&self, at: &Situation) -> u64 {
        self.times_peak(at, at.headroom).max(FLOOR)
    }

    fn target(&self, at: &Situation) -> u64 {
        // The slack leaves as much room for others, and for a higher peak, as it takes.
        let slack = self.slack.min(at.most.saturating_sub(self.base(at)) / 2);
        self.base(at).saturating_add(slack).min(self.ceiling(at))
    }

    /// The bytes by which growing would pass the target.
    pub(crate) fn excess(&self, at: &Situation) -> u64 {
        at.reserved.saturating_add(at.growth).saturating_sub(self.target(at))
    }

    pub(crate) fn is_within_target(&self, at: &Situation) -> bool {
        self.excess(at) == 0
    }

    pub(crate) fn would_pass_ceiling(&self, at: &Situation) -> bool {
        at.reserved.saturating_add(at.growth) > self.ceiling(at)
    }

    /// Whether to evict, and wait, in order to gain `gain` bytes of the excess. Past the ceiling any
    /// gain is worth it.
    pub(crate) fn is_worth_evicting(&self, at: &Situation, gain: u64) -> bool {
        gain > 0
            && (self.would_pass_ceiling(at)
                || gain >= self.excess(at).min(at.reserved / PARTS_WORTH_EVICTING))
    }

    /// Whether a miss that has waited for room `waits` times should wait, and not grow.
    pub(crate) fn is_worth_waiting(&self, at: &Situation, waits: u32) -> bool {
        waits == 0 || waits < WAITS_PAST_CEILING && self.would_pass_ceiling(at)
    }
}

#[cfg(test)]
mod tests;
