//! The free-range index of the sliced and virtual pools: good fit, exact split and merge on free,
//! each in constant time.
//!
//! Each page is covered by nodes, and each node is a used block or a hole. `before` and `after`
//! link a node to its neighbours in the page. `newer` and `older` link the holes of one size bin
//! into a free list.
//!
//! ```text
//! page    [ used ]-[ hole ]-[ used ]-[ used ]-[ hole ]
//!                     |                          |
//! bins          4 KiB: hole -> hole        1 MiB: hole
//! ```

mod editor;
mod shelves;

use alloc::boxed::Box;
use alloc::string::String;
use alloc::vec::Vec;

use self::editor::Editor;
pub(super) use self::shelves::{Shelves, Stamped};
use super::bins::{Bins, NONE, bin_of};
use super::{Block, ensure};

/// How many holes of the request's own bin are tried before a larger bin is.
const PROBES: usize = 4;
/// How many are tried if there is no larger bin. A bound keeps the cost of a miss constant.
const LAST_PROBES: usize = 64;
/// The `bin` of a node that is not a hole.
const USED: u32 = u32::MAX;
/// The most nodes that one request or one free of any pool adds.
const MOST_SPLITS: usize = 4;

#[derive(Clone, Copy, Debug)]
struct Node {
    offset: u64,
    size: u64,
    before: u32,
    after: u32,
    /// This is stale in the head of a list, so that removing a head need not touch the next hole.
    newer: u32,
    /// Also links the spare nodes.
    older: u32,
    page: u32,
    bin: u32,
}

const BLANK: Node = Node {
    offset: 0,
    size: 0,
    before: NONE,
    after: NONE,
    newer: NONE,
    older: NONE,
    page: 0,
    bin: USED,
};

/// A free range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hole {
    pub(crate) node: u32,
    pub(crate) offset: u64,
    pub(crate) size: u64,
}

impl Hole {
    pub(crate) fn end(&self) -> u64 {
        self.offset + self.size
    }
}

/// Adjacent holes of one shelf are always merged. A split or a merge keeps the lower node, so the
/// first node of a page never changes.
#[derive(Debug)]
pub(super) struct RangeIndex<B = Bins> {
    nodes: Vec<Node>,
    lists: Box<Lists<B>>,
}

/// All of an index but its nodes.
#[derive(Debug)]
struct Lists<B> {
    shelves: B,
    spare: u32,
    /// The number of pages. Each adds one node without a split, which the count of merges allows
    /// for.
    pages: u64,
    splits: u64,
}

impl<B: Shelves> RangeIndex<B> {
    pub(super) fn new(mut shelves: B) -> Self {
        shelves.resize(1);
        let lists = Lists { shelves, spare: NONE, pages: 0, splits: 0 };
        Self { nodes: alloc::vec![BLANK], lists: Box::new(lists) }
    }

    #[inline(always)]
    fn edit(&mut self) -> Editor<'_, B> {
        Editor { nodes: &mut self.nodes, lists: &mut self.lists }
    }

    #[inline(always)]
    pub(super) fn shelves(&self) -> &B {
        &self.lists.shelves
    }

    #[inline(always)]
    pub(super) fn shelves_mut(&mut self) -> &mut B {
        &mut self.lists.shelves
    }

    #[inline(always)]
    fn node(&mut self, node: u32) -> &mut Node {
        &mut self.nodes[node as usize]
    }

    /// Makes sure of a spare node, which `find` needs.
    #[inline]
    pub(super) fn prepare(&mut self) {
        if self.lists.spare == NONE {
            self.add_spares();
        }
    }

    /// Whether any one request or free could be served with no heap allocation.
    pub(super) fn has_spares(&self) -> bool {
        self.chain(self.lists.spare, |node| node.older).nth(MOST_SPLITS - 1).is_some()
    }

    #[cold]
    pub(super) fn add_spares(&mut self) {
        let (old, more) = (self.nodes.len(), self.nodes.len() / 4 + 64);
        self.nodes.reserve_exact(more);
        self.nodes.resize(old + more, BLANK);
        self.lists.shelves.resize(old + more);
        (old..old + more).rev().for_each(|node| self.edit().recycle(node as u32));
    }

    /// Adds a page as one used node, and returns it.
    pub(super) fn add_used(&mut self, page: u32, size: u64) -> u32 {
        self.prepare();
        self.lists.pages += 1;
        let node = self.edit().take_spare();
        *self.node(node) = Node { size, page, ..BLANK };
        node
    }

    /// Removes the hole that covers a whole page.
    pub(super) fn remove_page(&mut self, node: u32) {
        let hole = *self.node(node);
        self.edit().unlink(node, &hole);
        self.edit().recycle(node);
        self.lists.pages -= 1;
    }

    /// Finds a hole of at least `size` bytes, in the lowest bin that has one.
    ///
    /// Returns `None` if there is no such hole, or no spare node for the split. It also gives up if
    /// the only holes that fit lie behind `LAST_PROBES` smaller ones in the request's own bin;
    /// `promote` cures that.
    #[inline(always)]
    pub(super) fn find(&self, shelf: u32, size: u64) -> Option<u32> {
        if self.lists.spare == NONE {
            return None;
        }
        let (bins, own) = (self.shelves().bins(shelf), bin_of(size));
        let head = bins.head(bins.first_from(own)?);
        if self.nodes[head as usize].size >= size {
            Some(head)
        } else {
            self.find_past_head(bins, own, size)
        }
    }

    /// Goes on with a search after the head of the request's own bin proved too small. That bin
    /// holds sizes both below and above the request.
    fn find_past_head(&self, bins: &Bins, own: usize, size: u64) -> Option<u32> {
        let mut holes = self.list(bins, own);
        let fits = |hole: Hole| (hole.size >= size).then_some(hole.node);
        let near = holes.by_ref().take(PROBES).find_map(fits);
        near.or_else(|| bins.first_from(own + 1).map(|bin| bins.head(bin)))
            .or_else(|| holes.take(LAST_PROBES).find_map(fits))
    }

    /// Searches all of the bin of `size`, and moves the holes that fit to its head.
    pub(super) fn promote(&mut self, shelf: u32, size: u64) {
        let holes = self.list(self.shelves().bins(shelf), bin_of(size));
        let fitting: Vec<Hole> = holes.filter(|hole| hole.size >= size).collect();
        for hole in fitting {
            let node = *self.node(hole.node);
            self.edit().unlink(hole.node, &node);
            self.edit().link(hole.node, hole.size);
        }
    }

    /// The page of a hole, and its size if it is the whole page.
    #[inline(always)]
    pub(super) fn whole_page(&self, node: u32) -> Option<(u32, u64)> {
        let node = &self.nodes[node as usize];
        (node.before | node.after == NONE).then_some((node.page, node.size))
    }

    /// Uses the first `size` bytes of a hole. There must be a spare node.
    #[inline(always)]
    pub(super) fn take(&mut self, node: u32, size: u64) -> Block {
        self.edit().take(node, size)
    }

    /// Uses the last `size` bytes of a hole. There must be a spare node.
    #[inline(always)]
    pub(super) fn take_top(&mut self, node: u32, size: u64) -> Block {
        self.edit().take_top(node, size)
    }

    /// Cuts a used node in two at `offset`, and returns the upper part.
    pub(super) fn split_used(&mut self, node: u32, offset: u64) -> u32 {
        self.prepare();
        let whole = *self.node(node);
        self.edit().split(node, &whole, offset - whole.offset)
    }

    /// Joins a used node with the used node after it.
    pub(super) fn join_used(&mut self, node: u32) {
        let upper = self.node(node).after;
        let Node { size, after, .. } = *self.node(upper);
        self.node(node).size += size;
        self.node(node).after = after;
        self.node(after).before = node;
        self.edit().recycle(upper);
    }

    /// The nodes before and after a node, or `NONE`.
    #[inline(always)]
    pub(super) fn neighbours(&self, node: u32) -> [u32; 2] {
        let Node { before, after, .. } = self.nodes[node as usize];
        [before, after]
    }

    /// Cuts a block after `size` bytes, and returns both parts.
    pub(super) fn split_block(&mut self, block: Block, size: u64) -> (Block, Block) {
        let offset = block.offset + size;
        let token = self.split_used(block.token, offset);
        (Block { size, ..block }, Block { token, offset, size: block.size - size, ..block })
    }

    /// Makes one block of two, if `upper` comes straight after `lower`.
    pub(super) fn join_blocks(&mut self, lower: Block, upper: Block) -> Option<Block> {
        (self.node(lower.token).after == upper.token).then(|| {
            self.join_used(lower.token);
            Block { size: lower.size + upper.size, ..lower }
        })
    }

    /// The holes before and after a used node.
    fn holes_beside(&self, node: u32) -> [Option<Hole>; 2] {
        let hole = |node: u32| self.is_hole(node).then(|| self.range(node));
        self.neighbours(node).map(hole)
    }

    /// The range of a block together with the holes beside it.
    pub(super) fn with_holes(&self, block: Block) -> Block {
        let [before, after] =
            self.holes_beside(block.token).map(|hole| hole.map_or(0, |it| it.size));
        Block { offset: block.offset - before, size: before + block.size + after, ..block }
    }

    /// Extends a block over the whole hole before it. If the block is still shorter than `size`, it
    /// also takes what it lacks from the hole after it.
    pub(super) fn widen(&mut self, mut block: Block, size: u64) -> Block {
        let [before, after] = self.holes_beside(block.token);
        if let Some(hole) = before {
            let lower = self.take(hole.node, hole.size);
            self.join_used(lower.token);
            block = Block { size: lower.size + block.size, ..lower };
        }
        if let Some(hole) = after.filter(|_| block.size < size) {
            self.prepare();
            block.size += self.take(hole.node, hole.size.min(size - block.size)).size;
            self.join_used(block.token);
        }
        block
    }

    /// Uses `size` bytes at `offset`, which lie within the hole `node`. It allocates only if
    /// `has_spares` is false.
    pub(super) fn take_at(&mut self, mut node: u32, offset: u64, size: u64) -> Block {
        // It may split the hole twice, so the one spare node of `prepare` is not enough.
        if !self.has_spares() {
            self.add_spares();
        }
        let hole = *self.node(node);
        if offset > hole.offset {
            self.edit().unlink(node, &hole);
            let upper = self.edit().split(node, &hole, offset - hole.offset);
            self.edit().link(node, offset - hole.offset);
            self.edit().link(upper, hole.offset + hole.size - offset);
            node = upper;
        }
        self.take(node, size)
    }

    /// Frees a used node, and merges it with the holes beside it. Returns the hole.
    #[inline(always)]
    pub(super) fn free(&mut self, node: u32) -> u32 {
        self.edit().free(node)
    }

    #[inline(always)]
    pub(super) fn is_hole(&self, node: u32) -> bool {
        self.nodes[node as usize].bin != USED
    }

    #[inline(always)]
    pub(super) fn shelf(&self, node: u32) -> u32 {
        self.nodes[node as usize].page
    }

    /// Says which shelf a used node goes on when it is freed.
    #[inline(always)]
    pub(super) fn set_shelf(&mut self, node: u32, shelf: u32) {
        self.node(node).page = shelf;
    }

    /// The range of any node, hole or not.
    #[inline(always)]
    pub(super) fn range(&self, node: u32) -> Hole {
        let Node { offset, size, .. } = self.nodes[node as usize];
        Hole { node, offset, size }
    }

    fn chain<F: Fn(&Node) -> u32>(
        &self,
        first: u32,
        next: F,
    ) -> impl Iterator<Item = u32> + use<'_, B, F> {
        let present = |node: u32| (node != NONE).then_some(node);
        core::iter::successors(present(first), move |&node| {
            present(next(&self.nodes[node as usize]))
        })
    }

    fn list(&self, bins: &Bins, bin: usize) -> impl Iterator<Item = Hole> + use<'_, B> {
        self.chain(bins.head(bin), |node| node.older).map(|node| self.range(node))
    }

    /// The holes of at least `size` bytes, smallest first to within a bin.
    pub(super) fn holes(&self, shelf: u32, size: u64) -> impl Iterator<Item = Hole> {
        let bins = self.shelves().bins(shelf);
        let listed = bins.occupied(bin_of(size)).flat_map(|bin| self.list(bins, bin));
        listed.filter(move |hole| hole.size >= size)
    }

    /// All holes, largest first to within a bin.
    pub(super) fn holes_from_largest(&self, shelf: u32) -> impl Iterator<Item = Hole> {
        let bins = self.shelves().bins(shelf);
        bins.occupied_downwards().flat_map(|bin| self.list(bins, bin))
    }

    /// The nodes from `first` to the end of its page.
    pub(super) fn nodes_from(&self, first: u32) -> impl Iterator<Item = Hole> {
        self.chain(first, |node| node.after).map(|node| self.range(node))
    }

    /// The holes of the page that starts with `first`.
    pub(super) fn holes_of_page(&self, first: u32) -> impl Iterator<Item = Hole> {
        self.nodes_from(first).filter(|range| self.is_hole(range.node))
    }

    /// The size of the largest hole. Only the first `LAST_PROBES` holes of the top bin are read, so
    /// the result may be up to 1/32 too small.
    pub(super) fn largest(&self, shelf: u32) -> u64 {
        let bins = self.shelves().bins(shelf);
        let sizes = |bin| self.list(bins, bin).take(LAST_PROBES).map(|hole| hole.size).max();
        bins.occupied_downwards().next().and_then(sizes).unwrap_or(0)
    }

    /// The splits and merges so far. Takes time in proportion to the nodes.
    pub(super) fn splits_and_merges(&self) -> (u64, u64) {
        let in_use = self.nodes.len() - 1 - self.chain(self.lists.spare, |node| node.older).count();
        (self.lists.splits, self.lists.splits + self.lists.pages - in_use as u64)
    }

    /// Checks the index against its pages, each given as its first node and size.
    pub(super) fn validate(&self, pages: impl Iterator<Item = (u32, u64)>) -> Result<(), String> {
        let (mut holes, mut seen) = (0, 0);
        for (first, size) in pages {
            let (mut end, mut previous, mut was_hole) = (0, NONE, false);
            for id in self.chain(first, |node| node.after) {
                let node = &self.nodes[id as usize];
                let is_hole = node.bin != USED;
                ensure!(
                    node.offset == end && node.size > 0 && node.before == previous,
                    "node {id} does not follow its neighbour"
                );
                let is_alike = node.page == self.shelf(previous);
                ensure!(!(is_hole && was_hole && is_alike), "hole {id} is not merged");
                ensure!(
                    !is_hole || node.bin as usize == bin_of(node.size),
                    "hole {id} is in the wrong bin"
                );
                end += node.size;
                previous = id;
                was_hole = is_hole;
                holes += usize::from(is_hole);
                seen += 1;
            }
            ensure!(end == size, "nodes cover {end} bytes of a page of {size}");
        }
        let spare = self.chain(self.lists.spare, |node| node.older).count();
        ensure!(seen + spare + 1 == self.nodes.len(), "a node is lost");
        let shelves = self.shelves().all();
        let is_on = |shelf, hole: &Hole| !B::ARE_MANY || self.shelf(hole.node) == shelf;
        let listed = |shelf| self.holes(shelf, 1).filter(|hole| is_on(shelf, hole)).count();
        ensure!(
            shelves.iter().all(Bins::is_consistent)
                && (0..shelves.len() as u32).map(listed).sum::<usize>() == holes,
            "the bins do not list the holes"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests;
