//! Keeps small requests together, so that one which lives long pins little more than itself.
//!
//! A frame can be released only when all of it is free. A small block between large ones would keep a whole
//! frame, or two. So small requests claim whole *slots*, the aligned stretches that frames lie in, and only they
//! use the rest of a claimed slot. A slot goes back when its last small block does.
//!
//! Large requests fill a hole from its bottom and small ones from its top, so each kind stays in one piece:
//!
//! ```text
//! [ large ][ large ] -->    hole    <-- | rest [ small ][ small ][ small ]|
//!                                       ^ the edges of slots              ^
//! ```

use super::{FINISHED, Range, SMALL};
use crate::pool::Hole;

impl Range {
    #[inline(always)]
    pub(crate) fn is_small(&self, size: u64) -> bool {
        size <= self.zone / 2
    }

    /// A hole for a small request that the small half of `source` has none for.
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

    /// Whether a hole is what a growth has left of its last frame. The next growth will extend it, and a
    /// small block there would end up between large ones.
    pub(crate) fn is_kept_for_large(&self, hole: Hole) -> bool {
        let [_, above] = self.index.neighbours(hole.node);
        self.grows_by_frames()
            && hole.size < self.usual_frame
            && self.index.is_hole(above)
            && !self.is_free(above)
    }

    /// Whether a hole is what small blocks have left of their slot. They fill a slot from its top.
    pub(super) fn is_rest_of_zone(&self, hole: u32) -> bool {
        let [_, above] = self.index.neighbours(hole);
        let Hole { offset, size, .. } = self.index.range(hole);
        self.is_claimed(hole)
            && size < self.zone
            && offset % self.zone == 0
            && self.is_claimed(above)
            && !self.index.is_hole(above)
    }

    /// Moves the top of a large hole to the small half of its shelf, and returns the hole there.
    fn claim_zones(&mut self, shelf: u32, size: u64) -> Option<u32> {
        // A hole of two slots always has a whole one in it. Where no hole is that large, part of a slot must do.
        let find = |unit: u64| Some((unit, self.index.range(self.index.find(shelf, 2 * unit)?)));
        let (unit, hole) = find(self.zone).or_else(|| find(self.usual_frame))?;
        let [_, above] = self.index.neighbours(hole.node);
        let end = if self.is_claimed(above) { hole.end() } else { hole.end() / unit * unit };
        let merges = self.index.is_hole(above) && self.index.shelf(above) == shelf | SMALL;
        let had = if merges { self.index.range(above).size.min(size - 1) } else { 0 };
        let offset = (end + had - size) / unit * unit;
        Some(self.reshelve(Hole { offset, size: end - offset, ..hole }, shelf | SMALL))
    }

    /// Moves to the large half what a small hole has beyond the slots of its small neighbours.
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
        // A free never allocates, and a miss can still use the hole where it is.
        if offset < end && self.index.has_spares() {
            let shelf = self.index.shelf(node) & !SMALL;
            self.reshelve(Hole { node, offset, size: end - offset }, shelf);
        }
    }

    /// Whether a node is a small block, or a hole that is kept for such.
    #[inline(always)]
    fn is_claimed(&self, node: u32) -> bool {
        let shelf = self.index.shelf(node);
        shelf & SMALL != 0 && shelf >= FINISHED
    }

    pub(super) fn zone_start(&self, offset: u64) -> u64 {
        offset - offset % self.zone
    }

    /// Moves `part` of the hole that its node names to another shelf, and returns the hole there.
    pub(super) fn reshelve(&mut self, part: Hole, shelf: u32) -> u32 {
        let node = self.index.take_at(part.node, part.offset, part.size).token;
        self.put(node, shelf, self.tick(node))
    }
}
