//! The changes to an index that a hit or a free makes.

use super::{LOG_FLAGS, Lists, Node, USED};
use crate::pool::Block;
use crate::pool::bins::bin_of;

/// Changes the links of an index. It holds the tables' addresses, which would otherwise be read
/// again after each write.
pub(super) struct Editor<'a, const LOGGED: bool> {
    pub(super) nodes: &'a mut [Node],
    pub(super) lists: &'a mut Lists,
}

impl<const LOGGED: bool> Editor<'_, LOGGED> {
    #[inline(always)]
    fn node(&mut self, node: u32) -> &mut Node {
        &mut self.nodes[node as usize]
    }

    #[inline(always)]
    fn log(&mut self, node: u32) {
        if LOGGED {
            self.lists.changed[node as usize % LOG_FLAGS] = 1;
        }
    }

    #[inline(always)]
    pub(super) fn recycle(&mut self, node: u32) {
        let spare = core::mem::replace(&mut self.lists.spare, node);
        let entry = self.node(node);
        (entry.older, entry.bin) = (spare, USED);
    }

    #[inline(always)]
    pub(super) fn take_spare(&mut self) -> u32 {
        let node = self.lists.spare;
        self.lists.spare = self.node(node).older;
        node
    }

    #[inline(always)]
    pub(super) fn link(&mut self, node: u32, size: u64) {
        self.log(node);
        let bin = bin_of(size);
        let older = self.lists.bins.push(bin, node);
        let entry = self.node(node);
        (entry.size, entry.bin, entry.older) = (size, bin as u32, older);
        self.node(older).newer = node;
    }

    #[inline(always)]
    pub(super) fn unlink(&mut self, node: u32, hole: &Node) {
        self.log(node);
        if self.lists.bins.head(hole.bin as usize) == node {
            self.lists.bins.pop(hole.bin as usize, hole.older);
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

    /// Cuts `node`, which was `whole`, after `size` bytes. Returns the upper part, marked used as
    /// every spare node is.
    #[inline(always)]
    pub(super) fn split(&mut self, node: u32, whole: &Node, size: u64) -> u32 {
        let rest = self.take_spare();
        let lower = self.node(node);
        (lower.size, lower.after) = (size, rest);
        self.node(whole.after).before = rest;
        self.lists.splits += 1;
        let upper = self.node(rest);
        (upper.offset, upper.size, upper.page) =
            (whole.offset + size, whole.size - size, whole.page);
        (upper.before, upper.after) = (node, whole.after);
        rest
    }

    #[inline(always)]
    pub(super) fn free(&mut self, mut node: u32) {
        let Node { mut size, before, mut after, .. } = *self.node(node);
        // Both are read before either is acted on, so that their cache misses overlap.
        let (bin_before, bin_after) = (self.node(before).bin, self.node(after).bin);
        if bin_after != USED {
            let upper = *self.node(after);
            self.unlink(after, &upper);
            self.recycle(after);
            (size, after) = (size + upper.size, upper.after);
        }
        if bin_before != USED {
            let lower = *self.node(before);
            self.unlink(before, &lower);
            self.recycle(node);
            (size, node) = (size + lower.size, before);
        }
        self.node(node).after = after;
        self.node(after).before = node;
        self.link(node, size);
    }
}
