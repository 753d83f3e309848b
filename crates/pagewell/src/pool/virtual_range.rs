//! One stream's share of a virtual pool: the sliced pool's index, over one long address range.
//!
//! The index covers the whole range. What the stream does not hold is a used node, a *gap*. Which
//! frames lie where, and what is stitched, is the business of the manager's arena.

use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::vec::Vec;

use super::index::{Hole, RangeIndex};
use super::{Block, MemoryPool, Need, Page, ensure};
use crate::sync::Arc;

const RANGE: u64 = 1 << 62;
/// Marks the token of a stitched block, which then indexes `stitched`.
const STITCHED: u32 = 1 << 31;

/// The frees that started in one granule: how far they reached, and when the last was. It lets
/// cleanup tell which frames were used, at a constant cost to a free of any size.
#[derive(Clone, Copy, Debug, Default)]
struct Wear {
    end: u64,
    tick: u64,
}

/// The home ranges of a stitched block.
#[derive(Debug, Default)]
struct Stitched {
    nodes: Vec<u32>,
    /// Keeps the stitch from being evicted.
    user: Option<Arc<()>>,
}

#[derive(Debug)]
pub(crate) struct VirtualPool {
    index: RangeIndex,
    first_node: u32,
    /// The node of each gap, by offset. No two gaps are neighbours.
    gaps: BTreeMap<u64, u32>,
    stitched: Vec<Stitched>,
    spare_stitched: Vec<u32>,
    wear: Vec<Wear>,
    granule_bits: u32,
    /// The time of the latest free or arrival of frames. Work before it may touch any hole.
    pub(crate) now: u64,
    /// Another stream has taken the free frames, so the next request misses and looks for them.
    /// Placing it among the leftovers would give a new layout, and new stitches, on every turn.
    pub(crate) lent: bool,
}

impl VirtualPool {
    pub(crate) fn new(granularity: u64) -> Self {
        let mut index = RangeIndex::new();
        let first_node = index.add_used(0, RANGE);
        Self {
            index,
            first_node,
            gaps: BTreeMap::from([(0, first_node)]),
            stitched: Vec::new(),
            spare_stitched: Vec::new(),
            wear: Vec::new(),
            granule_bits: granularity.ilog2(),
            now: 0,
            lent: false,
        }
    }

    /// Replaces `holes` with those that may hold or touch a whole frame, in address order.
    pub(crate) fn large_holes(&self, holes: &mut Vec<Hole>) {
        holes.clear();
        holes.extend(self.index.holes(1 << self.granule_bits >> 1));
        holes.sort_unstable_by_key(|hole| hole.offset);
    }

    /// Makes a block at `address` out of home ranges, each named by the node of its hole.
    pub(crate) fn take_stitched(
        &mut self,
        pieces: &mut [Hole],
        address: u64,
        user: Arc<()>,
    ) -> Block {
        let key = self.spare_stitched.pop().unwrap_or_else(|| {
            self.stitched.push(Stitched::default());
            self.spare_stitched.reserve(self.stitched.len());
            self.stitched.len() as u32 - 1
        });
        // A hole's node stays with its lowest part, so pieces of one hole are taken from the top.
        pieces.sort_unstable_by_key(|piece| core::cmp::Reverse(piece.offset));
        let entry = &mut self.stitched[key as usize];
        entry.user = Some(user);
        entry.nodes.extend(
            pieces
                .iter()
                .map(|piece| self.index.take_at(piece.node, piece.offset, piece.size).token),
        );
        Block::new(0, address, pieces.iter().map(|piece| piece.size).sum())
            .with_token(key | STITCHED)
    }

    /// The home ranges of a block.
    pub(crate) fn homes_of(&self, block: &Block) -> Vec<Hole> {
        match block.token & STITCHED {
            0 => alloc::vec![self.index.range(block.token)],
            _ => self.stitched[(block.token ^ STITCHED) as usize]
                .nodes
                .iter()
                .map(|&node| self.index.range(node))
                .collect(),
        }
    }

    /// The ranges that the stream holds, as start and end.
    pub(crate) fn spans(&self) -> Vec<(u64, u64)> {
        let mut end = 0;
        let before = |(&offset, &node): (&u64, &u32)| {
            (core::mem::replace(&mut end, self.index.range(node).end()), offset)
        };
        self.gaps.iter().map(before).filter(|(start, end)| start < end).collect()
    }

    /// Reports, and forgets, the start, end and time of the frees since the last call.
    pub(crate) fn drain_wear(&mut self, mut report: impl FnMut(u64, u64, u64)) {
        for (granule, wear) in (0u64..).zip(&mut self.wear).filter(|(_, wear)| wear.end != 0) {
            report(granule << self.granule_bits, wear.end, wear.tick);
            *wear = Wear::default();
        }
    }

    pub(super) fn splits_and_merges(&self) -> (u64, u64) {
        self.index.splits_and_merges()
    }

    #[inline(always)]
    fn free_home(&mut self, node: u32, offset: u64, size: u64) {
        let wear = &mut self.wear[(offset >> self.granule_bits) as usize];
        *wear = Wear { end: wear.end.max(offset + size), tick: self.now };
        self.index.free(node);
    }

    #[cold]
    fn free_stitched(&mut self, key: u32) {
        while let Some(node) = self.stitched[key as usize].nodes.pop() {
            let home = self.index.range(node);
            self.free_home(node, home.offset, home.size);
        }
        self.stitched[key as usize].user = None;
        self.spare_stitched.push(key);
    }
}

/// Here a "page" is a run of frames at its home.
impl MemoryPool for VirtualPool {
    #[inline(always)]
    fn reserve(&mut self, size: u64) -> Option<Block> {
        let hole = self.index.find(size).filter(|_| !self.lent)?;
        Some(self.index.take(hole, size))
    }

    fn need(&self, size: u64) -> Need {
        Need::page(size)
    }

    #[inline(always)]
    fn free(&mut self, block: Block) {
        if block.token & STITCHED == 0 {
            self.free_home(block.token, block.offset, block.size);
        } else {
            self.free_stitched(block.token ^ STITCHED);
        }
    }

    fn add_page(&mut self, page: Page) {
        let end = page.home + page.size;
        let (_, &gap) = self.gaps.range(..=page.home).next_back().expect("the run lies in a gap");
        let gap = self.index.range(gap);
        let node = if gap.offset < page.home {
            self.index.split_used(gap.node, page.home)
        } else {
            gap.node
        };
        self.gaps.remove(&page.home);
        if end < gap.end() {
            self.gaps.insert(end, self.index.split_used(node, end));
        }
        self.index.free(node);
        self.wear.resize(self.wear.len().max((end >> self.granule_bits) as usize), Wear::default());
    }

    fn remove_page(&mut self, page: Page) {
        let end = page.home + page.size;
        let hole =
            self.index.holes(page.size).find(|hole| hole.offset <= page.home && end <= hole.end());
        let node =
            self.index.take_at(hole.expect("the run is free").node, page.home, page.size).token;
        if self.gaps.remove(&end).is_some() {
            self.index.join_used(node);
        }
        match self.gaps.range(..page.home).next_back() {
            Some((_, &lower)) if self.index.range(lower).end() == page.home => {
                self.index.join_used(lower)
            }
            _ => drop(self.gaps.insert(page.home, node)),
        }
    }

    fn prepare(&mut self) {
        self.index.prepare();
    }

    fn largest_free_range(&self) -> u64 {
        self.index.largest()
    }

    fn validate(&self) -> Result<(), String> {
        let mut end = None;
        for (&offset, &node) in &self.gaps {
            let gap = self.index.range(node);
            ensure!(
                gap.offset == offset && end != Some(offset),
                "the gap at {offset} is misfiled or not merged"
            );
            end = Some(gap.end());
        }
        self.index.validate([(self.first_node, RANGE)].into_iter())
    }
}
