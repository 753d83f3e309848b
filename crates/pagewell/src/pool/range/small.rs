//! Keeps small requests together, so that a long-lived one pins little more memory than its own.
//!
//! A frame can be released only when all of it is free, so a small block between large ones would
//! pin a whole frame, or two. Small requests therefore claim whole *zones*, the aligned stretches
//! of addresses that frames lie in. The rest of a claimed zone is kept for other small requests.
//! When the last small block in a zone is freed, large requests can use the zone again.
//!
//! Large requests fill a hole from its bottom and small ones from its top, so each kind stays in one piece:
//!
//! ```text
//! [ large ][ large ] -->    hole    <-- | rest [ small ][ small ][ small ]|
//!                                       ^ the edges of zones              ^
//! ```

use super::{FINISHED, Range, SMALL};
use crate::pool::Hole;

impl Range {
    #[inline(always)]
    pub(crate) fn is_small(&self, size: u64) -> bool {
        size <= self.zone / 2
    }

    /// Where to place a large request that fits in one zone, if at the bottom of `hole` it would
    /// cross into a second and so pin two frames. That is worth a gap only right above a block of
    /// several zones, whose release would otherwise leave the request alone in both frames.
    #[inline(always)]
    pub(super) fn start_of_next_zone(&self, hole: u32, size: u64) -> Option<u64> {
        if size > self.zone {
            return None;
        }
        let (range, [below, _]) = (self.index.range(hole), self.index.neighbours(hole));
        let start = range.offset.next_multiple_of(self.zone);
        let is_worth_a_gap = (1..size).contains(&(start - range.offset))
            && range.size >= 2 * self.zone
            && self.index.range(below).size > 2 * self.zone;
        (is_worth_a_gap && self.index.has_spares()).then_some(start)
    }

    /// Finds a hole for a small request, after the small half of the shelf `source` had none.
    #[inline(never)]
    pub(super) fn find_for_small(&mut self, source: u32, size: u64) -> Option<u32> {
        if !self.index.has_spares() {
            return None;
        }
        let stray = |range: &Self, shelf| {
            range
                .index
                .find(shelf, size)
                .filter(|&hole| !range.is_kept_for_large(range.index.range(hole)))
        };
        self.claim_zones(source, size)
            .or_else(|| self.index.find(FINISHED | SMALL, size))
            .or_else(|| self.claim_zones(FINISHED, size))
            .or_else(|| stray(self, source))
            .or_else(|| stray(self, FINISHED))
    }

    /// Whether a hole is the unused end of the last frame that the pool grew by. The next growth
    /// will extend this hole, so a small block placed there would end up between large ones.
    pub(crate) fn is_kept_for_large(&self, hole: Hole) -> bool {
        let [_, above] = self.index.neighbours(hole.node);
        self.grows_by_frames()
            && hole.size < self.usual_frame
            && self.index.is_hole(above)
            && !self.is_free(above)
    }

    /// Whether a hole is the unused bottom of a zone that small blocks are filling from the top.
    pub(super) fn is_rest_of_zone(&self, hole: u32) -> bool {
        let [_, above] = self.index.neighbours(hole);
        let Hole { offset, size, .. } = self.index.range(hole);
        self.is_claimed(hole)
            && size < self.zone
            && offset % self.zone == 0
            && self.is_claimed(above)
            && !self.index.is_hole(above)
    }

    /// Claims zones for a small request: moves the top of a large hole to the small half of its
    /// shelf. Returns the resulting hole in that half.
    fn claim_zones(&mut self, shelf: u32, size: u64) -> Option<u32> {
        // A hole as long as two zones always contains a whole aligned zone. If no hole is that
        // long, claim a stretch of the usual frame size instead.
        let find = |unit: u64| Some((unit, self.index.range(self.index.find(shelf, 2 * unit)?)));
        let (unit, hole) = find(self.zone).or_else(|| find(self.usual_frame))?;
        let [_, above] = self.index.neighbours(hole.node);
        let end = if self.is_claimed(above) { hole.end() } else { hole.end() / unit * unit };
        let merges = self.index.is_hole(above) && self.index.shelf(above) == shelf | SMALL;
        let had = if merges { self.index.range(above).size.min(size - 1) } else { 0 };
        let offset = (end + had - size) / unit * unit;
        Some(self.reshelve(Hole { offset, size: end - offset, ..hole }, shelf | SMALL))
    }

    /// Gives zones back to large requests after a small free. The hole `node` moves to the large
    /// half of its shelf, except for the parts that share a zone with a small neighbour.
    #[inline(always)]
    pub(super) fn give_back_zones(&mut self, node: u32) {
        let (hole, [below, above]) = (self.index.range(node), self.index.neighbours(node));
        let (keeps_bottom, keeps_top) = (self.is_claimed(below), self.is_claimed(above));
        if keeps_bottom && keeps_top && hole.size < self.zone {
            return;
        }
        let offset =
            if keeps_bottom { hole.offset.next_multiple_of(self.zone) } else { hole.offset };
        let end = if keeps_top { self.zone_start(hole.end()) } else { hole.end() };
        // A free must not allocate, so skip the move if there are no spare nodes. A miss can still
        // use the hole on the shelf where it is.
        if offset < end && self.index.has_spares() {
            let shelf = self.index.shelf(node) & !SMALL;
            self.reshelve(Hole { node, offset, size: end - offset }, shelf);
        }
    }

    /// Whether a node is a small block, or a hole that is kept for small requests.
    #[inline(always)]
    fn is_claimed(&self, node: u32) -> bool {
        let shelf = self.index.shelf(node);
        shelf & SMALL != 0 && shelf >= FINISHED
    }

    pub(super) fn zone_start(&self, offset: u64) -> u64 {
        offset - offset % self.zone
    }

    /// Moves the bytes `part` of the hole `part.node` to another shelf, and returns the resulting
    /// hole on that shelf.
    pub(super) fn reshelve(&mut self, part: Hole, shelf: u32) -> u32 {
        let node = self.index.take_at(part.node, part.offset, part.size).token;
        self.put(node, shelf, self.tick(node))
    }
}
