//! The changes to an index that a hit or a free makes.

use super::{Lists, Node, Shelves, USED};
use crate::pool::Block;
use crate::pool::bins::bin_of;

/// Changes the links of an index. It borrows the tables directly, so the compiler need not reload
/// their addresses after each write.
pub(super) struct Editor<'a, B> {
    pub(super) nodes: &'a mut [Node],
    pub(super) lists: &'a mut Lists<B>,
}

impl<B: Shelves> Editor<'_, B> {
    #[inline(always)]
    fn node(&mut self, node: u32) -> &mut Node {
        &mut self.nodes[node as usize]
    }

    #[inline(always)]
    pub(super) fn recycle(&mut self, node: u32) {
        let spare = core::mem::replace(&mut self.lists.spare, node);
        let entry = self.node(node);
        entry.older = spare;
        entry.bin = USED;
    }

    #[inline(always)]
    pub(super) fn take_spare(&mut self) -> u32 {
        let node = self.lists.spare;
        self.lists.spare = self.node(node).older;
        node
    }

    #[inline(always)]
    pub(super) fn link(&mut self, node: u32, size: u64) {
        let (bin, shelf) = (bin_of(size), self.node(node).page);
        let older = self.lists.shelves.bins_mut(shelf).push(bin, node);
        let entry = self.node(node);
        entry.size = size;
        entry.bin = bin as u32;
        entry.older = older;
        self.node(older).newer = node;
    }

    #[inline(always)]
    pub(super) fn unlink(&mut self, node: u32, hole: &Node) {
        let bins = self.lists.shelves.bins_mut(hole.page);
        if bins.head(hole.bin as usize) == node {
            bins.pop(hole.bin as usize, hole.older);
        } else {
            self.node(hole.older).newer = hole.newer;
            self.node(hole.newer).older = hole.older;
        }
    }

    #[inline(always)]
    pub(super) fn take(&mut self, node: u32, size: u64) -> Block {
        let hole = *self.node(node);
        self.node(node).bin = USED;
        self.unlink(node, &hole);
        if hole.size > size {
            let rest = self.split(node, &hole, size);
            self.link(rest, hole.size - size);
        }
        Block { page: hole.page, token: node, offset: hole.offset, size }
    }

    #[inline(always)]
    pub(super) fn take_top(&mut self, node: u32, size: u64) -> Block {
        let hole = *self.node(node);
        if hole.size == size {
            return self.take(node, size);
        }
        self.unlink(node, &hole);
        let token = self.split(node, &hole, hole.size - size);
        self.link(node, hole.size - size);
        Block { page: hole.page, token, offset: hole.offset + hole.size - size, size }
    }

    /// Cuts `node` after `size` bytes; `whole` is a copy of the node from before the cut. Returns
    /// the upper part, which is marked as used because every spare node is.
    #[inline(always)]
    pub(super) fn split(&mut self, node: u32, whole: &Node, size: u64) -> u32 {
        let rest = self.take_spare();
        let lower = self.node(node);
        lower.size = size;
        lower.after = rest;
        self.node(whole.after).before = rest;
        self.lists.splits += 1;
        self.lists.shelves.note_split(node, rest);
        let upper = self.node(rest);
        upper.offset = whole.offset + size;
        upper.size = whole.size - size;
        upper.page = whole.page;
        upper.before = node;
        upper.after = whole.after;
        rest
    }

    /// Frees a used node, merges it with the holes beside it, and returns the resulting hole.
    #[inline(always)]
    pub(super) fn free(&mut self, mut node: u32) -> u32 {
        let Node { mut size, before, mut after, page, .. } = *self.node(node);
        let merges = |other: &Node| other.bin != USED && (!B::ARE_MANY || other.page == page);
        // Read both neighbours before acting on either, so that their cache misses overlap.
        let (merges_before, merges_after) = (merges(self.node(before)), merges(self.node(after)));
        if merges_after {
            let upper = *self.node(after);
            self.unlink(after, &upper);
            self.recycle(after);
            self.lists.shelves.note_merge(node, after);
            size += upper.size;
            after = upper.after;
        }
        if merges_before {
            let lower = *self.node(before);
            self.unlink(before, &lower);
            self.recycle(node);
            self.lists.shelves.note_merge(before, node);
            size += lower.size;
            node = before;
        }
        self.node(node).after = after;
        self.node(after).before = node;
        self.link(node, size);
        node
    }
}
