//! Decides how much memory the manager holds.
//!
//! The *footprint* is the bytes reserved from the storage. It has a *target*:
//!
//! `target = recent peak of needed bytes * the pool's headroom + slack`
//!
//! While the footprint is below the target, a miss simply grows the pool. Above the target, a miss
//! first tries to manage with the memory that is already reserved: it polls fences, stitches
//! frames, or evicts idle pages.
//!
//! Those steps take time, which the manager reports here as a [`Cost`]. A small cost for each
//! allocation is tolerated. Anything beyond that raises the *slack*, as in the ski-rental problem:
//! once doing without some memory has cost as much time as creating it would, the target grows by
//! that memory. For example, if creating 16 MiB takes 75 microseconds, every 75 microseconds of
//! excess misses for that size add 16 MiB of slack.
//!
//! There is one slack for the whole device. A cleanup pass takes back the part that is not in use.
//! The ceiling and the free room on the device both bound it.

use super::peaks::Peaks;

/// The nanoseconds of mapping and creating pages that are tolerated for each allocation. An
/// allocation from the CUDA driver's own pool takes about as long.
const TOLERATED_CALLS: u64 = 1_000;
/// The nanoseconds of misses and their fences that are tolerated for each allocation. Even the
/// smallest requests can miss, so the yardstick is a kernel launch: this is a twentieth of one.
const TOLERATED_MISSES: u64 = 200;
/// The nanoseconds that a miss takes on the host, not counting its storage calls.
const MISS: u64 = 4_000;
/// Storage calls raise the slack by some bytes only once they have cost this many times what
/// creating those bytes would. They tend to stop without more memory, because stitches and page
/// sizes begin to repeat. Misses do not stop in that way, so their factor is one.
const PATIENCE: u64 = 16;
/// The longest grace period, in nanoseconds. When a workload changes the sizes that it allocates,
/// every frame is mapped several times before the stitches begin to repeat. So stitches raise no
/// slack until they have cost `PATIENCE` times the price of the whole pool, or this long if that is
/// less.
const LONGEST_GRACE: u64 = 200_000_000;
/// The nanoseconds that are charged when a wait for memory leaves a stream idle.
const STALL: u64 = 2_000_000;
/// The smallest target. Saving memory below this is never worth a wait.
const FLOOR: u64 = 8 << 20;
/// Bytes that are added to the ceiling, which is otherwise a multiple of the peak. For a small
/// program, saving driver calls matters more than saving memory.
const CEILING_MARGIN: u64 = 64 << 20;
/// An eviction must gain the whole excess, or at least the footprint divided by this. A smaller
/// gain is not worth the storage calls and the wait.
const PARTS_WORTH_EVICTING: u64 = 128;
/// How often a miss may wait for room when growing would pass the ceiling. Freed memory can need
/// three waits: for a block that is in flight, for the loan that the block lay in, and for the
/// release of the page. Further waits would only chase memory that other threads keep freeing.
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
    /// The settings of the pool that would grow. `ceiling` is infinite if the pool has none.
    pub(crate) headroom: f64,
    pub(crate) ceiling: f64,
    /// The ceiling allows for all streams being at their own peaks at once.
    pub(crate) ceiling_is_per_stream: bool,
    pub(crate) waits_to_save_memory: bool,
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
    /// A stream sat idle behind a wait for memory: its own, or the host's for another stream.
    Stall,
}

/// Recent costs, in nanoseconds, that fell within a grace period and so did not raise the slack.
/// Each is a leaky bucket: every allocation drains the tolerated amount from it.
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
    /// The count of allocations when `excused` was last drained.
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

    /// Takes the total count of allocations so far, and drains the excused costs for the new ones.
    pub(crate) fn count_allocations(&mut self, allocations: u64) {
        let new = allocations - core::mem::replace(&mut self.allocations, allocations);
        let lower = |cost: &mut u64, rate| *cost = cost.saturating_sub(new.saturating_mul(rate));
        lower(&mut self.excused.misses, TOLERATED_MISSES);
        lower(&mut self.excused.stitches, TOLERATED_CALLS);
        lower(&mut self.excused.other_calls, TOLERATED_CALLS);
    }

    /// Charges a cost that growing the pool for this request would have avoided, which may raise
    /// the slack. `price` returns the nanoseconds that it takes to add some bytes to the request's
    /// pool.
    pub(crate) fn pay(&mut self, cost: Cost, price: impl Fn(u64) -> u64, at: &Situation) {
        // A request that sets a new peak needs new memory anyway, so slack would not have helped
        // it.
        if at.live + at.size > self.peaks.together() {
            return;
        }
        // Costs are excused until their bucket holds `grace`. Beyond that, each `rent` of cost
        // raises the slack by the size of the request.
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
        // The footprint may be above the target already, for example because of partly used pages.
        // Start from there, or the added slack would allow no growth.
        let held = at.reserved.saturating_sub(self.base(at));
        let most = self.ceiling(at).saturating_sub(self.base(at));
        self.slack = self.slack.max(most.min(self.slack.max(held).saturating_add(bytes)));
    }

    /// Called after a cleanup pass that has left `reserved` bytes. It drops the slack that those
    /// bytes do not use. If the pass `has_swept` any page, demand has fallen, so the older peaks
    /// are forgotten too.
    pub(crate) fn relax(&mut self, reserved: u64, has_swept: bool) {
        if has_swept {
            self.peaks.end_period();
        }
        self.slack = self.slack.min(reserved.saturating_sub(self.peaks.together()));
    }

    /// Forgets the peaks and the slack. A trim calls this, since it means that past demand no
    /// longer predicts future demand.
    pub(crate) fn forget(&mut self) {
        self.peaks.forget();
        self.slack = 0;
        self.excused = Excused::default();
    }

    fn peak(&self, at: &Situation) -> u64 {
        self.peaks.together().max(at.live + at.size)
    }

    fn ceiling(&self, at: &Situation) -> u64 {
        let overlapping = if at.ceiling_is_per_stream { self.peaks.side_by_side() } else { 0 };
        let bytes = (self.peak(at).max(overlapping) as f64 * at.ceiling) as u64;
        bytes.saturating_add(CEILING_MARGIN).min(at.most)
    }

    /// The target with no slack.
    fn base(&self, at: &Situation) -> u64 {
        ((self.peak(at) as f64 * at.headroom) as u64).max(FLOOR)
    }

    fn target(&self, at: &Situation) -> u64 {
        // The peak leaves out pending bytes. A pool that never waits for them needs that much extra
        // memory in their place.
        let wanted = self.slack.max(if at.waits_to_save_memory { 0 } else { at.pending });
        // The slack takes at most half of the remaining room. The other half is left for other
        // programs, and for a higher peak.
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

    /// Whether it is worth evicting pages, and waiting for their release, to cut the excess by
    /// `gain` bytes. If growing would pass the ceiling, any gain is worth it.
    pub(crate) fn is_worth_evicting(&self, at: &Situation, gain: u64) -> bool {
        gain > 0
            && (self.would_pass_ceiling(at)
                || gain >= self.excess(at).min(at.reserved / PARTS_WORTH_EVICTING))
    }

    /// Whether a miss that has already waited `waits` times for room should wait again rather than
    /// grow.
    pub(crate) fn is_worth_waiting(&self, at: &Situation, waits: u32) -> bool {
        waits == 0 || waits < WAITS_PAST_CEILING && self.would_pass_ceiling(at)
    }
}

#[cfg(test)]
mod tests;
