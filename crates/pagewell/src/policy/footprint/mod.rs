//! The rule for the footprint.
//!
//! The *target* is the recent live peak times the pool's headroom, or the footprint that the workload
//! has *earned* if that is more. It is earned by a [`Cost`] that more memory would have saved. The
//! *ceiling* bounds it, and a sweep that finds idle memory takes it back.

mod creep;
mod regrowth;

use hashbrown::HashMap;

use self::creep::Creep;
pub(crate) use self::regrowth::Counts;
use self::regrowth::Regrowth;

/// A footprint this small is never worth a wait.
const FLOOR: u64 = 8 << 20;
/// The ceiling is this much above its multiple of the live peak, since a small program minds
/// driver calls more than memory.
const CEILING_MARGIN: u64 = 64 << 20;
/// Evicting less than one part in this many of the footprint is not worth the calls and the wait.
const PARTS_WORTH_EVICTING: u64 = 128;
/// Freed memory may need a wait for each of its stages: a block in flight, the loan that it lay in, and
/// the release of the page. More would only chase what other threads go on freeing.
const WAITS_PAST_CEILING: u32 = 3;
/// The budget for stitches is one map for this many allocations. With its later unmap, that adds
/// about a microsecond to each on CUDA, which is what the driver's own pool takes.
const ALLOCATIONS_PER_MAP: u64 = 50;
/// The budget starts with, and saves up to, this many maps for each frame: a new shape of step maps
/// every frame several times before its stitches repeat.
const MAPS_SAVED_PER_FRAME: u64 = 16;
/// It takes this many stitches to earn room for one of them, since the need for new stitches often
/// ends by itself. A request that needs one as many times, in the same state, has shown that it will not.
const STITCHES_PER_GROWTH: u32 = 4;
/// A miss counts as a repeat only after this many allocations. The layers of one step repeat too, but
/// are soon over, and it is cheaper to pay for them than to grow for good.
const REPEAT_DISTANCE: u64 = 256;
/// A size that creeps may have room for two more of itself above the peak: one for the copy, and one for
/// the holes to merge in. That is small beside the peak only for one of at least this many parts.
const CREEPING_PARTS: u64 = 16;
/// Misses that are remembered before all are forgotten.
const REMEMBERED_MISSES: usize = 1 << 14;

/// The figures at a miss.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Situation {
    /// The bytes asked for, and the bytes by which serving them would grow the footprint.
    pub(crate) size: u64,
    pub(crate) growth: u64,
    pub(crate) live: u64,
    pub(crate) reserved: u64,
    pub(crate) limit: u64,
    /// Allocations so far.
    pub(crate) allocations: u64,
    /// Of the pool that would grow. `ceiling` is infinite if there is none.
    pub(crate) headroom: f64,
    pub(crate) ceiling: f64,
}

/// What a workload pays for holding less memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cost {
    /// A fence, to take memory from another stream.
    Fence,
    /// Pages are evicted and created for a miss that has cost that before.
    Refault,
    /// A stitch that is over the budget, or that is made again and again.
    Stitch,
    /// The host waited for memory in flight, or a thread took memory that another is using.
    Wait,
    /// A stream sat idle behind a wait for memory.
    Stall,
}

#[derive(Debug, Default)]
pub(crate) struct Footprint {
    /// The peak of live bytes since the sweep before last, and since the last.
    peak: u64,
    recent_peak: u64,
    earned: u64,
    /// The misses that have cost storage calls, by their size and the live bytes: the count of
    /// allocations at the last repeat, and the number of repeats.
    misses: HashMap<(u64, u64), (u64, u32)>,
    /// The count of allocations at which all maps so far are paid for.
    maps_paid_at: u64,
    creep: Creep,
    regrowth: Regrowth,
}

impl Footprint {
    /// Notes bytes that were live at one moment.
    pub(crate) fn observe(&mut self, live: u64) {
        self.peak = self.peak.max(live);
        self.recent_peak = self.recent_peak.max(live);
    }

    /// A sweep found idle memory and left `reserved` bytes, so demand has fallen.
    pub(crate) fn relax(&mut self, reserved: u64) {
        self.peak = core::mem::take(&mut self.recent_peak);
        self.earned = self.earned.min(reserved);
    }

    /// A trim forgets all, but a workload that keeps growing back has earned the peak that it grows to.
    pub(crate) fn note_trim(&mut self, now: Counts) {
        let regrowth = self.regrowth.after(now, self.peak);
        *self = Self { earned: regrowth.peak, regrowth, ..Self::default() };
    }

    fn times_peak(&self, at: &Situation, factor: f64) -> u64 {
        (self.peak.max(at.live + at.size) as f64 * factor) as u64
    }

    fn ceiling(&self, at: &Situation) -> u64 {
        self.times_peak(at, at.ceiling).saturating_add(CEILING_MARGIN).min(at.limit)
    }

    fn target(&self, at: &Situation) -> u64 {
        self.times_peak(at, at.headroom).max(FLOOR).max(self.earned).min(self.ceiling(at))
    }

    /// The bytes by which growing would pass the target.
    pub(crate) fn excess(&self, at: &Situation) -> u64 {
        (at.reserved + at.growth).saturating_sub(self.target(at))
    }

    pub(crate) fn is_within_target(&self, at: &Situation) -> bool {
        self.excess(at) == 0
    }

    /// Notes a miss, and says whether its size creeps upwards and is small enough to be given room.
    pub(crate) fn creeps(&mut self, at: &Situation) -> bool {
        self.creep.note(at.size) && at.size <= at.live / CREEPING_PARTS
    }

    pub(crate) fn has_room_to_creep(&self, at: &Situation) -> bool {
        let room = self.times_peak(at, 1.0).saturating_add(2 * at.size + FLOOR);
        at.reserved + at.growth <= room.min(self.ceiling(at))
    }

    /// Whether growing stays within what has been earned, and not just within the headroom.
    pub(crate) fn has_earned(&self, at: &Situation) -> bool {
        at.reserved + at.growth <= self.earned.min(self.ceiling(at))
    }

    /// Whether the footprint is past the ceiling even before it grows.
    pub(crate) fn is_past_ceiling(&self, at: &Situation) -> bool {
        at.reserved > self.ceiling(at)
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

    fn would_pass_ceiling(&self, at: &Situation) -> bool {
        at.reserved + at.growth > self.ceiling(at)
    }

    /// Raises the target, since growing would have saved a cost.
    pub(crate) fn earn(&mut self, cost: Cost, at: &Situation) {
        let wanted = match cost {
            // A fence costs a hundredth of what a page does, so it earns little.
            Cost::Fence => (at.reserved + at.growth).min(self.times_peak(at, 1.0) + FLOOR),
            Cost::Stitch => {
                self.earned.max(at.reserved) + at.growth / u64::from(STITCHES_PER_GROWTH)
            }
            // Few stalls are seen, so each earns half as much again as all before it.
            Cost::Stall => {
                let level = self.earned.max(at.reserved);
                level.saturating_add(
                    at.growth.max(level.saturating_sub(self.times_peak(at, 1.0)) / 2),
                )
            }
            Cost::Refault | Cost::Wait => at.reserved + at.growth,
        };
        self.earned = self.earned.max(wanted.min(self.ceiling(at)));
    }

    /// Notes a miss that is about to evict, and says whether it has before: for the same size, at the
    /// same live bytes to within half a percent.
    pub(crate) fn is_refault(&mut self, at: &Situation) -> bool {
        let coarse = at.live.max(1).ilog2().saturating_sub(8);
        self.repeats((at.size, at.live >> coarse << coarse), at.allocations) > 0
    }

    /// Notes a miss, and returns how often it has now been repeated.
    fn repeats(&mut self, miss: (u64, u64), now: u64) -> u32 {
        if self.misses.len() >= REMEMBERED_MISSES {
            self.misses.clear();
        }
        let (last, repeats) = self.misses.entry(miss).or_insert((now, 0));
        if now - *last >= REPEAT_DISTANCE {
            (*last, *repeats) = (now, repeats.saturating_add(1));
        }
        *repeats
    }

    /// The maps that are spent and not yet paid for.
    fn maps_owed(&self, allocations: u64) -> u64 {
        self.maps_paid_at.saturating_sub(allocations).div_ceil(ALLOCATIONS_PER_MAP)
    }

    /// Whether a pool of so many frames has spent over half of its budget for stitches.
    pub(crate) fn is_short_of_maps(&self, at: &Situation, frames: u64) -> bool {
        self.maps_owed(at.allocations) > frames * MAPS_SAVED_PER_FRAME / 2
    }

    /// Notes a new stitch of `maps` frames, in a pool that has `frames`.
    pub(crate) fn note_stitch(&mut self, at: &Situation, maps: u64, frames: u64) {
        let affordable = self.maps_owed(at.allocations) + maps <= frames * MAPS_SAVED_PER_FRAME;
        if affordable {
            self.maps_paid_at = self.maps_paid_at.max(at.allocations) + maps * ALLOCATIONS_PER_MAP;
        }
        let times = self.repeats((at.size, at.live), at.allocations).saturating_add(1);
        if !affordable || times >= STITCHES_PER_GROWTH {
            self.earn(Cost::Stitch, at);
        }
    }
}

#[cfg(test)]
mod tests;
