//! The address range and frames of one virtual pool, which all streams share.
//!
//! ```text
//! |<-------- homes -------->|<------------- stitches ------------->|
//! [ f0 | f1 | f2 | f3 | f4 ]    [ f1 | f3 | f4 ]   [ f4 | f0 ]
//! ```
//!
//! Each frame is mapped at its home for life, and in any number of stitches. Whether its bytes are
//! free is recorded only at home, in the `VirtualPool` of the lane that holds it.

use alloc::vec::Vec;
use core::ops::Range;

use super::addresses::Addresses;
use super::frame_sizes::FrameSizes;
use super::stitch::Stitches;
use crate::pool::{Hole, VirtualPool};
use crate::storage::{ComputeStorage, Limits, MemoryKind, PageId, StorageError};

/// The most that a pool can hold, where the storage states no capacity.
const DEFAULT_SPAN: u64 = 1 << 38;
/// Addresses for homes, and for homes and stitches together, as multiples of the span. Homes get
/// spare room because frames differ in size.
const HOMES: u64 = 2;
const WHOLE: u64 = 16;

pub(super) struct Frame<S: ComputeStorage> {
    pub(super) home: u64,
    pub(super) size: u64,
    pub(super) page: S::Page,
    /// No earlier than the last free of any of its bytes, as of the last `read_wear`.
    pub(super) freed_at: u64,
    pub(super) marked: bool,
    pub(super) preallocated: bool,
}

pub(super) struct Arena<S: ComputeStorage> {
    pub(super) id: PageId,
    pub(super) range: S::Page,
    pub(super) homes: Addresses,
    /// Sorted by home. It includes frames that have left their lane and wait to be released.
    pub(super) frames: Vec<Frame<S>>,
    pub(super) stitches: Stitches,
    /// The large holes of the pool last looked at, kept so that looking does not allocate.
    pub(super) holes: Vec<Hole>,
}

impl<S: ComputeStorage> Arena<S> {
    /// The most that a pool can hold.
    pub(super) fn span(limits: &Limits) -> u64 {
        limits.capacity.unwrap_or(DEFAULT_SPAN).min(1 << 44)
    }

    /// Reserves the addresses, and makes do with fewer if the storage is short of them.
    pub(super) fn new(
        storage: &S,
        id: PageId,
        kind: MemoryKind,
        limits: &Limits,
    ) -> Result<Self, StorageError> {
        let granularity = FrameSizes::of(limits).granule;
        let span = Self::span(limits).next_multiple_of(granularity);
        let mut size = WHOLE * span;
        let range = loop {
            match storage.reserve_range(kind, size) {
                Err(StorageError::OutOfMemory | StorageError::Failed(_))
                    if size >= 64 * granularity =>
                {
                    size = (size / 2).next_multiple_of(granularity)
                }
                outcome => break outcome?,
            }
        };
        let homes = (HOMES * span).min((size / 2).next_multiple_of(granularity));
        Ok(Self {
            id,
            range,
            homes: Addresses::new(0, homes),
            frames: Vec::new(),
            stitches: Stitches::new(homes, size),
            holes: Vec::new(),
        })
    }

    /// The indices of the frames that lie wholly within `start..end`.
    pub(super) fn within(&self, start: u64, end: u64) -> Range<usize> {
        let first = self.frames.partition_point(|frame| frame.home < start);
        first..self.frames.partition_point(|frame| frame.home + frame.size <= end).max(first)
    }

    /// The indices of the frames that have a byte in `start..end`.
    pub(super) fn touching(&self, start: u64, end: u64) -> Range<usize> {
        self.frames.partition_point(|frame| frame.home + frame.size <= start)
            ..self.frames.partition_point(|frame| frame.home < end)
    }

    /// The start and end of frames that lie side by side.
    pub(super) fn extent(&self, run: &Range<usize>) -> (u64, u64) {
        let last = &self.frames[run.end - 1];
        (self.frames[run.start].home, last.home + last.size)
    }

    /// The runs of wholly free frames in a lane's pool, in address order.
    pub(super) fn free_runs(
        &mut self,
        pool: &VirtualPool,
    ) -> impl Iterator<Item = Range<usize>> + use<'_, S> {
        pool.large_holes(&mut self.holes);
        let arena = &*self;
        arena
            .holes
            .iter()
            .map(move |hole| arena.within(hole.offset, hole.end()))
            .filter(|run| !run.is_empty())
    }

    /// Learns which frames a lane has used. Returns true if it has used any.
    pub(super) fn read_wear(&mut self, pool: &mut VirtualPool) -> bool {
        let mut any = false;
        pool.drain_wear(|start, end, tick| {
            let touched = self.touching(start, end);
            for frame in &mut self.frames[touched] {
                (frame.freed_at, frame.marked) = (frame.freed_at.max(tick), false);
            }
            any = true;
        });
        any
    }

    pub(super) fn mark_only(&mut self, homes: impl Iterator<Item = u64>) {
        self.frames.iter_mut().for_each(|frame| frame.marked = false);
        for home in homes {
            let at = self.touching(home, home + 1).start;
            self.frames[at].marked = true;
        }
    }
}
