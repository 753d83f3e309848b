//! Decides how much memory the manager holds.
//!
//! The *target* is the recent peak of needed bytes, times the pool's headroom, plus the *slack*. Below the target, a
//! miss simply grows the pool. Above it, a miss first tries to make do with the memory that the manager has.
//!
//! Making do takes time, and the manager reports that time here as a [`Cost`]. A little of it is tolerated. The rest
//! raises the slack, by the rule for renting or buying: once the manager has paid enough for doing without some
//! memory, it gets that memory. The slack is one number for the device. A cleanup pass takes back the part that is
//! not in use, and the ceiling and the room on the device both bound it.

use super::peaks::Peaks;

/// The nanoseconds of mapping and creating pages that are tolerated for each allocation. The CUDA driver's own pool
/// takes as long.
const TOLERATED_CALLS: u64 = 1_000;
/// The same for misses and their fences. They strike even the smallest requests, so this is set against a kernel
/// launch, of which it is a twentieth.
const TOLERATED_MISSES: u64 = 200;
/// What a miss takes the host, in nanoseconds, apart from its calls.
const MISS: u64 = 4_000;
/// Storage calls tend to end by themselves, as stitches and page sizes begin to repeat. So they earn some memory only
/// once they have cost this many times its price. Misses earn it at its price.
const PATIENCE: u64 = 16;
/// A new shape of step maps every frame several times before its stitches repeat. So stitches earn nothing until they
/// have cost `PATIENCE` times the price of the whole pool, or this many nanoseconds if that is less.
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
    /// Bytes that are dropped, but that other streams or scopes still use.
    pub(crate) pending: u64,
    pub(crate) reserved: u64,
    /// The most that the limit and the device let be reserved.
    pub(crate) most: u64,
    /// Of the pool that would grow. `ceiling` is infinite if there is none.
    pub(crate) headroom: f64,
    pub(crate) ceiling: f64,
    /// The pool never makes streams take turns, so its ceiling allows for each stream's own peak.
    pub(crate) lets_streams_overlap: bool,
}

/// Time that more memory would have saved. The numbers are nanoseconds.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Cost {
    /// A request has found no memory that it could use at once.
    Miss,
    /// A fence was polled, to learn whether another stream had finished with its memory.
    Fence(u64),
    /// A new stitch was mapped.
    Stitch(u64),
    /// Other calls, such as those that create pages again after they were released.
    Calls(u64),
    /// A stream sat idle behind a wait for memory.
    Stall,
}

/// Recent costs that have not raised the slack, because they fell within a period of grace. Each allocation lowers
/// them by what is tolerated.
#[derive(Debug, Default)]
struct Excused {
    misses: u64,
    stitches: u64,
    other_calls: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Footprint {
    peaks: Peaks,
    slack: u64,
    excused: Excused,
    /// The count of allocations by which `excused` has been lowered.
    allocations: u64,
}

impl Footprint {
    /// Notes bytes that were needed at one moment: they were live, or in flight.
    pub(crate) fn observe(&mut self, needed: u64) {
        self.peaks.observe(needed);
    }

    /// See [`Peaks::observe_lane`].
    pub(crate) fn observe_lane(&mut self, lane: u32, most: u64, now: u64) {
        self.peaks.observe_lane(lane, most, now);
    }

    /// Notes the count of allocations so far.
    pub(crate) fn count_allocations(&mut self, allocations: u64) {
        let new = allocations - core::mem::replace(&mut self.allocations, allocations);
        let lower = |cost: &mut u64, rate| *cost = cost.saturating_sub(new.saturating_mul(rate));
        lower(&mut self.excused.misses, TOLERATED_MISSES);
        lower(&mut self.excused.stitches, TOLERATED_CALLS);
        lower(&mut self.excused.other_calls, TOLERATED_CALLS);
    }

    /// Notes a cost that growing for the request would have saved. `price` gives the nanoseconds that it takes to
    /// add so many bytes to the request's pool.
    pub(crate) fn pay(&mut self, cost: Cost, price: impl Fn(u64) -> u64, at: &Situation) {
        // At a new peak the memory was needed anyway, and no slack would have been left.
        if at.live + at.size > self.peaks.together() {
            return;
        }
        // `rent` is the cost that earns room for the request, and `grace` the most that may be excused.
        let (plain, patient) =
            (price(at.size).max(1), |bytes| PATIENCE.saturating_mul(price(bytes)).max(1));
        let Excused { misses, stitches, other_calls } = &mut self.excused;
        let (cost, excused, rent, grace) = match cost {
            Cost::Miss => (MISS, misses, plain, plain),
            Cost::Fence(cost) => (cost, misses, plain, plain),
            Cost::Stitch(cost) => {
                (cost, stitches, patient(at.size), patient(self.peaks.together()))
            }
            Cost::Calls(cost) => (cost, other_calls, patient(at.size), patient(at.size)),
            Cost::Stall => (STALL, other_calls, patient(at.size), patient(at.size)),
        };
        let within_grace = cost.min(grace.min(LONGEST_GRACE).saturating_sub(*excused));
        *excused += within_grace;
        if cost > within_grace {
            let share = (cost - within_grace).min(rent) as f64 / rent as f64;
            self.raise_slack((at.size as f64 * share) as u64, at);
        }
    }

    fn raise_slack(&mut self, bytes: u64, at: &Situation) {
        // What is held past the target already, as in pages that are partly used, need not be earned.
        let held = at.reserved.saturating_sub(self.base(at));
        let most = self.ceiling(at).saturating_sub(self.base(at));
        self.slack = self.slack.max(most.min(self.slack.max(held).saturating_add(bytes)));
    }

    /// A cleanup pass has left `reserved` bytes, and the slack that they do not use is lost. If the pass `has_swept`
    /// anything then demand has fallen, and the older peaks are forgotten.
    pub(crate) fn relax(&mut self, reserved: u64, has_swept: bool) {
        if has_swept {
            self.peaks.end_period();
        }
        self.slack = self.slack.min(reserved.saturating_sub(self.peaks.together()));
    }

    /// A trim says that the past is no guide.
    pub(crate) fn forget(&mut self) {
        self.peaks.forget();
        self.slack = 0;
        self.excused = Excused::default();
    }

    fn peak(&self, at: &Situation) -> u64 {
        self.peaks.together().max(at.live + at.size)
    }

    fn ceiling(&self, at: &Situation) -> u64 {
        let overlapping = if at.lets_streams_overlap { self.peaks.side_by_side() } else { 0 };
        let bytes = (self.peak(at).max(overlapping) as f64 * at.ceiling) as u64;
        bytes.saturating_add(CEILING_MARGIN).min(at.most)
    }

    /// The target with no slack.
    fn base(&self, at: &Situation) -> u64 {
        ((self.peak(at) as f64 * at.headroom) as u64).max(FLOOR)
    }

    fn target(&self, at: &Situation) -> u64 {
        // Pending bytes are not in the peak, and a pool that does not wait for them must do without them.
        let wanted = self.slack.max(if at.lets_streams_overlap { at.pending } else { 0 });
        // The slack leaves as much room for others, and for a higher peak, as it takes.
        let slack = wanted.min(at.most.saturating_sub(self.base(at)) / 2);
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
