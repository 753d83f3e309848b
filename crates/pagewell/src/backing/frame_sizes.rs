//! How large new frames are.
//!
//! A driver call costs the same for a frame of any size, so the time to map a pool falls as its
//! frames grow. The memory that is lost in partly used frames rises with them. The sum of the two is
//! least where a frame is in proportion to the square root of the pool. Near a limit, lost memory
//! fails requests, so frames shrink again with the room that is left.
//!
//! What is left over at the end of a growth goes to the next small request, which may outlive the
//! large one by far. So where frames are large, the step suits the request and not the frame, and
//! the last step is a frame of its own.

use crate::storage::Limits;

/// A pool has at least this many frames for each granule of one frame.
const FRAMES_PER_GRANULE: u64 = 2;
/// Frames are no larger than for a pool of this fraction of the room that is left.
const ROOM_PER_POOL: u64 = 16;
/// A pool grows in steps of this fraction of a frame, so that it overshoots its peak by little.
const STEPS_PER_FRAME: u64 = 8;
/// From this many granules on, a frame is too large for what is left over of it to serve others.
const LARGE_FRAME: u64 = 16;
/// A last frame of up to this many is small enough to hold the leftover.
const SMALL_FRAME: u64 = 4;
/// With large frames, a step is one granule, or this fraction of the request.
const STEPS_PER_REQUEST: u64 = 1024;
/// A growable buffer keeps its last frame to itself, so that is at most this fraction of it...
const FRAMES_PER_BUFFER: u64 = 24;
/// ...and at most this many granules.
const MAX_BUFFER_GRANULES: u64 = 32;

/// The frames that a storage can create.
#[derive(Clone, Copy, Debug)]
pub(super) struct FrameSizes {
    pub(super) granule: u64,
    max_granules: u64,
}

/// How memory is added: a whole number of steps, cut evenly into frames of about `frame` bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Growth {
    pub(super) frame: u64,
    step: u64,
    sizes: FrameSizes,
    /// A step that is only partly needed is short, and a frame of its own.
    splits_leftover: bool,
}

/// The frames of one growth.
#[derive(Clone, Copy, Debug)]
pub(super) struct Batch {
    pub(super) total: u64,
    size: u64,
    /// The bytes at the end that are a frame of their own.
    leftover: u64,
}

impl Batch {
    pub(super) fn has_leftover(self) -> bool {
        self.leftover > 0
    }

    pub(super) fn sizes(self) -> impl Iterator<Item = u64> {
        let body = self.total - self.leftover;
        let frame = move |count: u64| self.size.min(body - count * self.size);
        (0..body.div_ceil(self.size)).map(frame).chain(Some(self.leftover).filter(|&size| size > 0))
    }
}

impl FrameSizes {
    pub(super) fn of(limits: &Limits) -> Self {
        let granule = limits.granularity.unwrap_or(limits.alignment);
        Self { granule, max_granules: (limits.max_page_size.min(1 << 40) / granule).max(1) }
    }

    fn growth(self, granules: u64, steps: u64) -> Growth {
        let (granules, granule) = (granules.clamp(1, self.max_granules), self.granule);
        Growth {
            frame: granules * granule,
            step: granules.div_ceil(steps) * granule,
            sizes: self,
            splits_leftover: false,
        }
    }

    /// Frames of the size that a configuration names.
    pub(super) fn fixed(self, size: u64) -> Growth {
        self.growth(size / self.granule, 1)
    }

    /// For a virtual pool that will have `bytes`, and may yet grow by `room`.
    pub(super) fn for_pool(self, bytes: u64, room: u64) -> Growth {
        let granules =
            (bytes.min(room / ROOM_PER_POOL) / self.granule / FRAMES_PER_GRANULE).isqrt();
        let growth = self.growth(power_of_two_below(granules), STEPS_PER_FRAME);
        Growth { splits_leftover: growth.frame >= LARGE_FRAME * self.granule, ..growth }
    }

    /// For a growable buffer that will have `bytes`.
    pub(super) fn for_buffer(self, bytes: u64) -> Growth {
        let granules = bytes / self.granule / FRAMES_PER_BUFFER;
        self.growth(power_of_two_below(granules).min(MAX_BUFFER_GRANULES), 1)
    }
}

impl Growth {
    /// In whole frames of twice the size, for a pool that is known to need more than this request.
    pub(super) fn ahead(self) -> Self {
        self.sizes.fixed(2 * self.frame)
    }

    pub(super) fn step(self, bytes: u64, exact: bool) -> u64 {
        let granule = self.sizes.granule;
        let short = power_of_two_below(bytes / STEPS_PER_REQUEST / granule) * granule;
        match (exact, self.splits_leftover) {
            (true, _) => granule,
            (false, true) => short.min(self.step),
            (false, false) => self.step,
        }
    }

    /// What to add in order to gain `bytes`: whole steps or, if `exact`, whole granules.
    pub(super) fn batch(self, bytes: u64, exact: bool) -> Batch {
        let step = self.step(bytes, exact);
        let total = bytes.next_multiple_of(step);
        let last = total.saturating_sub(1) % self.frame + 1;
        let leftover = match self.splits_leftover && total > bytes {
            true if last > SMALL_FRAME * self.sizes.granule => step,
            true => last,
            false => 0,
        };
        let size = if exact { self.frame } else { self.even_frame(total - leftover) };
        Batch { total, size, leftover }
    }

    /// The size of the frames that make up `bytes`, with no short one that costs its calls for little.
    fn even_frame(self, bytes: u64) -> u64 {
        let count = (bytes.saturating_add(self.frame / 2) / self.frame).max(1);
        let granules = bytes.div_ceil(count).div_ceil(self.sizes.granule);
        granules.clamp(1, self.sizes.max_granules) * self.sizes.granule
    }
}

fn power_of_two_below(count: u64) -> u64 {
    1 << count.max(1).ilog2()
}

#[cfg(test)]
mod tests {
    use alloc::vec::Vec;

    use super::*;

    const MIB: u64 = 1 << 20;

    fn frames_in_mib(pool: u64, bytes: u64) -> Vec<u64> {
        let sizes = FrameSizes::of(&Limits::new(256, u64::MAX).with_mapping(2 * MIB));
        sizes.for_pool(pool, u64::MAX).batch(bytes, false).sizes().map(|size| size / MIB).collect()
    }

    #[test]
    fn a_step_is_an_eighth_of_a_small_frame_and_follows_the_request_with_large_ones() {
        let sizes = FrameSizes::of(&Limits::new(256, u64::MAX).with_mapping(2 * MIB));
        let growth = |pool| sizes.for_pool(pool * MIB, u64::MAX);
        assert_eq!([1023, 1024].map(|pool| growth(pool).frame / MIB), [16, 32]);
        assert_eq!([1023, 1024].map(|pool| growth(pool).splits_leftover), [false, true]);
        let steps = [100, 4095, 4096, 65536].map(|bytes| growth(16384).step(bytes * MIB, false));
        assert_eq!(steps.map(|step| step / MIB), [2, 2, 4, 16]);
    }

    #[test]
    fn only_a_small_frame_has_room_left_over() {
        assert_eq!(frames_in_mib(256 * MIB, 21 * MIB), [22]);
        assert_eq!(frames_in_mib(4096 * MIB, 85 * MIB), [84, 2]);
        assert_eq!(frames_in_mib(4096 * MIB, 86 * MIB), [86]);
        assert_eq!(frames_in_mib(4096 * MIB, 71 * MIB), [64, 8]);
        assert_eq!(frames_in_mib(4096 * MIB, 73 * MIB), [72, 2]);
        assert_eq!(frames_in_mib(4096 * MIB, 7 * MIB), [8]);
    }

    #[test]
    fn a_growth_is_cut_evenly_into_the_nearest_number_of_frames() {
        assert_eq!(frames_in_mib(4096 * MIB, 94 * MIB), [94]);
        assert_eq!(frames_in_mib(4096 * MIB, 96 * MIB), [48, 48]);
        assert_eq!(frames_in_mib(4096 * MIB, 202 * MIB), [68, 68, 66]);
    }

    #[test]
    fn no_frame_is_larger_than_the_storage_allows() {
        let frames = |largest_mib: u64, ahead| {
            let sizes = FrameSizes::of(&Limits::new(256, largest_mib * MIB).with_mapping(2 * MIB));
            let growth = sizes.for_pool(4096 * MIB, u64::MAX);
            let batch = if ahead { growth.ahead() } else { growth }.batch(90 * MIB, false);
            batch.sizes().map(|size| size / MIB).collect::<Vec<_>>()
        };
        assert_eq!([frames(1024, false), frames(1024, true)], [[90], [128]]);
        assert_eq!([frames(64, false), frames(64, true)], [[64, 26], [64, 64]]);
    }
}
