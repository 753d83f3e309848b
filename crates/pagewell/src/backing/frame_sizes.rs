//! How large new frames are.
//!
//! A driver call costs the same for a frame of any size, so the time to map a pool falls as its
//! frames grow. The memory that is lost in partly used frames rises with them. The sum of the two is
//! least where a frame is in proportion to the square root of the pool. Near a limit, lost memory
//! fails requests, so frames shrink again with the room that is left.

use crate::storage::Limits;

/// A pool has at least this many frames for each granule of one frame.
const FRAMES_PER_GRANULE: u64 = 4;
/// Frames are no larger than for a pool of this fraction of the room that is left.
const ROOM_PER_POOL: u64 = 8;
/// A pool grows in steps of this fraction of a frame, so that it overshoots its peak by little.
const STEPS_PER_FRAME: u64 = 8;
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

/// How memory is added: a whole number of steps, cut into frames of which the last may be short.
#[derive(Clone, Copy, Debug)]
pub(super) struct Growth {
    pub(super) frame: u64,
    pub(super) step: u64,
    granule: u64,
}

impl FrameSizes {
    pub(super) fn of(limits: &Limits) -> Self {
        let granule = limits.granularity.unwrap_or(limits.alignment);
        Self { granule, max_granules: (limits.max_page_size.min(1 << 40) / granule).max(1) }
    }

    fn growth(self, granules: u64, steps: u64) -> Growth {
        let (granules, granule) = (granules.clamp(1, self.max_granules), self.granule);
        Growth { frame: granules * granule, step: granules.div_ceil(steps) * granule, granule }
    }

    /// Frames of the size that a configuration names.
    pub(super) fn fixed(self, size: u64) -> Growth {
        self.growth(size / self.granule, 1)
    }

    /// For a virtual pool that will have `bytes`, and may yet grow by `room`.
    pub(super) fn for_pool(self, bytes: u64, room: u64) -> Growth {
        let granules =
            (bytes.min(room / ROOM_PER_POOL) / self.granule / FRAMES_PER_GRANULE).isqrt();
        self.growth(power_of_two_below(granules), STEPS_PER_FRAME)
    }

    /// For a growable buffer that will have `bytes`.
    pub(super) fn for_buffer(self, bytes: u64) -> Growth {
        let granules = bytes / self.granule / FRAMES_PER_BUFFER;
        self.growth(power_of_two_below(granules).min(MAX_BUFFER_GRANULES), 1)
    }
}

impl Growth {
    /// What to add in order to gain `bytes`: whole steps or, if `frugal`, whole granules.
    pub(super) fn total(self, bytes: u64, frugal: bool) -> u64 {
        bytes.next_multiple_of(if frugal { self.granule } else { self.step })
    }
}

fn power_of_two_below(count: u64) -> u64 {
    1 << count.max(1).ilog2()
}
