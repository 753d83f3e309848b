//! A lane's handle to the range that all lanes share.

use super::{FINISHED, Range, SMALL, shelf_of};
use crate::pool::Block;
use crate::sync::{Arc, ShortLock};

/// Its lock is taken after a lane's, and is never held across a storage call.
pub(crate) type SharedRange = Arc<ShortLock<Range>>;

pub(crate) struct RangeHandle {
    range: SharedRange,
    lane: u32,
    /// Whether the lane has the address range as its page. Until then it could not bind a block, so
    /// every reserve misses.
    pub(crate) is_open: bool,
}

impl RangeHandle {
    pub(crate) fn new(range: SharedRange, lane: u32) -> Self {
        range.lock().admit(lane);
        Self { range, lane, is_open: false }
    }

    #[inline(always)]
    pub(in crate::pool) fn reserve(&mut self, size: u64) -> Option<Block> {
        if self.is_open { self.range.lock().reserve(self.lane, size) } else { None }
    }

    #[inline(always)]
    pub(in crate::pool) fn free(&mut self, block: &Block, tick: u64) {
        self.range.lock().free(self.lane, block, tick);
    }

    pub(in crate::pool) fn put_back(&mut self, block: &Block, tick: u64) {
        self.range.lock().put_back(self.lane, block, tick);
    }

    pub(in crate::pool) fn prepare(&mut self) {
        let index = &mut self.range.lock().index;
        if !index.has_spares() {
            index.add_spares();
        }
    }

    pub(in crate::pool) fn has_spares(&self) -> bool {
        self.range.lock().index.has_spares()
    }

    pub(in crate::pool) fn split(&mut self, block: Block, size: u64) -> (Block, Block) {
        self.range.lock().split(block, size)
    }

    pub(in crate::pool) fn join(&mut self, lower: Block, upper: Block) -> Option<Block> {
        self.range.lock().join(lower, upper)
    }

    /// The largest hole that the lane could use at once.
    pub(in crate::pool) fn largest_hole(&self) -> u64 {
        let (range, own) = (self.range.lock(), shelf_of(self.lane));
        let shelves = [own, own | SMALL, FINISHED, FINISHED | SMALL];
        shelves.into_iter().map(|shelf| range.index.largest(shelf)).fold(0, u64::max)
    }

    /// The bytes of the holes of all lanes.
    pub(crate) fn free_bytes(&self) -> u64 {
        self.range.lock().free_bytes()
    }

    /// See [`Range::withhold`].
    pub(crate) fn withhold(&mut self, withholds: bool) {
        self.range.lock().withhold(self.lane, withholds);
    }
}
