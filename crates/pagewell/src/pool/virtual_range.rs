//! One stream's share of a virtual pool: the sliced pool's index, over one long address range.
//!
//! The index covers the whole range. What the stream does not hold is a used node, a *gap*. The
//! pool's backing moves bytes in and out, and alone knows which frames lie where.

use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::vec::Vec;

use super::index::{Hole, RangeIndex};
use super::{Block, MemoryPool, Need, Page, ensure};
use crate::slab::Slab;
use crate::sync::Arc;

const RANGE: u64 = 1 << 62;
/// Marks the token of a stitched block, which then indexes `stitched`.
const STITCHED: u32 = 1 << 31;

/// The frees that started in one granule: how far they reached, and when the last was. It gives
/// the age of every frame, at a constant cost to a free of any size.
#[derive(Clone, Copy, Debug, Default)]
struct FrameAge {
    end: u64,
    tick: u64,
}

/// A block that is made of several home ranges.
#[derive(Debug)]
struct Stitched {
    /// In the order in which they are mapped.
    nodes: Vec<u32>,
    /// Keeps the stitch from being evicted.
    user: Arc<()>,
}

/// How the large holes differ from those last reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HoleChange {
    Gone {
        offset: u64,
    },
    New(Hole),
    /// It is as it was, but may have been used in between.
    Same {
        offset: u64,
    },
}

#[derive(Debug)]
pub(crate) struct VirtualPool {
    pub(super) index: RangeIndex<true>,
    first_node: u32,
    /// The node of each gap, by offset. No two gaps are neighbours.
    gaps: BTreeMap<u64, u32>,
    stitched: Slab<Stitched>,
    /// Emptied lists of nodes, kept so that stitching does not allocate. It has room for all.
    spare_lists: Vec<Vec<u32>>,
    /// By granule.
    ages: Vec<FrameAge>,
    /// The granules whose age is set. It has room for all.
    aged: Vec<u32>,
    /// By node: the start and end of the hole that was last reported there, or zeros.
    reported: Vec<(u64, u64)>,
    granule_bits: u32,
    last_free: u64,
}

impl VirtualPool {
    pub(crate) fn new(granularity: u64) -> Self {
        let mut index = RangeIndex::new();
        let first_node = index.add_used(0, RANGE);
        Self {
            index,
            first_node,
            gaps: BTreeMap::from([(0, first_node)]),
            stitched: Slab::default(),
            spare_lists: Vec::new(),
            ages: Vec::new(),
            aged: Vec::new(),
            reported: Vec::new(),
            granule_bits: granularity.ilog2(),
            last_free: 0,
        }
    }

    /// The tick of the latest free. Work before it may touch any hole.
    pub(crate) fn last_free(&self) -> u64 {
        self.last_free
    }

    /// Lists how the holes have changed since the last call. A hole counts if it has half a granule
    /// or borders a gap: any other can neither hold a frame nor join another stream's hole.
    pub(crate) fn drain_changes(&mut self, changes: &mut Vec<HoleChange>) {
        let (gaps, reported, least) = (&self.gaps, &mut self.reported, 1 << self.granule_bits >> 1);
        self.index.drain_log(|index, node, hole| {
            let is_gap = |&node: &u32| gaps.get(&index.range(node).offset) == Some(&node);
            let hole =
                hole.filter(|hole| hole.size >= least || index.neighbours(node).iter().any(is_gap));
            let new = hole.map_or((0, 0), |hole| (hole.offset, hole.end()));
            if hole.is_some() && reported.len() <= node as usize {
                reported.resize(node as usize + 1, (0, 0));
            }
            let old =
                reported.get_mut(node as usize).map_or((0, 0), |old| core::mem::replace(old, new));
            if old == new {
                return changes.extend(hole.map(|hole| HoleChange::Same { offset: hole.offset }));
            }
            changes.extend((old.1 > 0).then_some(HoleChange::Gone { offset: old.0 }));
            changes.extend(hole.map(HoleChange::New));
        });
    }

    /// Reports, and forgets, the start, end and tick of the frees since the last call.
    pub(crate) fn drain_ages(&mut self, mut report: impl FnMut(u64, u64, u64)) {
        for granule in self.aged.drain(..) {
            let age = core::mem::take(&mut self.ages[granule as usize]);
            report(u64::from(granule) << self.granule_bits, age.end, age.tick);
        }
    }

    /// Uses `part` of the hole that its node names. That node stays with the hole's lowest bytes.
    pub(crate) fn take(&mut self, part: Hole) -> Block {
        self.index.take_at(part.node, part.offset, part.size)
    }

    /// Makes a block of bytes that lie in a gap.
    pub(crate) fn receive(&mut self, offset: u64, size: u64) -> Block {
        let end = offset + size;
        let (_, &gap) = self.gaps.range(..=offset).next_back().expect("the bytes lie in a gap");
        let gap = self.index.range(gap);
        let node =
            if gap.offset < offset { self.index.split_used(gap.node, offset) } else { gap.node };
        self.gaps.remove(&offset);
        if end < gap.end() {
            self.gaps.insert(end, self.index.split_used(node, end));
        }
        let granules = end.div_ceil(1 << self.granule_bits) as usize;
        self.ages.resize(self.ages.len().max(granules), FrameAge::default());
        self.aged.reserve(self.ages.len() - self.aged.len());
        Block::new(0, offset, size).with_token(node)
    }

    /// Makes a hole of bytes that lie in a gap. The stream's work up to `tick` may touch them.
    pub(crate) fn receive_free(&mut self, offset: u64, size: u64, tick: u64) {
        let block = self.receive(offset, size);
        self.last_free = self.last_free.max(tick);
        self.index.free(block.token);
    }

    /// Turns `part` of the hole that its node names into a gap.
    pub(crate) fn surrender(&mut self, part: Hole) {
        let node = self.take(part).token;
        if self.gaps.remove(&part.end()).is_some() {
            self.index.join_used(node);
        }
        match self.gaps.range(..part.offset).next_back() {
            Some((_, &lower)) if self.index.range(lower).end() == part.offset => {
                self.index.join_used(lower)
            }
            _ => _ = self.gaps.insert(part.offset, node),
        }
    }

    /// Makes one block of `parts`, which are mapped side by side at `address`.
    pub(crate) fn stitch(&mut self, parts: &[Block], address: u64, user: Arc<()>) -> Block {
        let mut nodes = self.spare_lists.pop().unwrap_or_default();
        nodes.extend(parts.iter().map(|part| part.token));
        let size = parts.iter().map(|part| part.size).sum();
        self.add_stitched(Stitched { nodes, user }, address, size)
    }

    fn add_stitched(&mut self, stitched: Stitched, address: u64, size: u64) -> Block {
        let key = self.stitched.insert(stitched);
        self.spare_lists.reserve(self.stitched.len());
        Block::new(0, address, size).with_token(key | STITCHED)
    }

    pub(super) fn split(&mut self, block: Block, size: u64) -> (Block, Block) {
        if block.token & STITCHED == 0 {
            return self.index.split_block(block, size);
        }
        let whole = &mut self.stitched[block.token ^ STITCHED];
        let (mut at, mut left) = (0, size);
        while left > 0 {
            let home = self.index.range(whole.nodes[at]);
            at += 1;
            if home.size > left {
                whole.nodes.insert(at, self.index.split_used(home.node, home.offset + left));
            }
            left = left.saturating_sub(home.size);
        }
        let rest = Stitched { nodes: whole.nodes.split_off(at), user: whole.user.clone() };
        (Block { size, ..block }, self.add_stitched(rest, block.offset + size, block.size - size))
    }

    pub(crate) fn join(&mut self, lower: Block, upper: Block) -> Option<Block> {
        if (lower.token | upper.token) & STITCHED == 0 {
            return self.index.join_blocks(lower, upper);
        }
        let user = |block: Block| Some(&self.stitched.get(block.token ^ STITCHED)?.user);
        if !Arc::ptr_eq(user(lower)?, user(upper)?) {
            return None;
        }
        let nodes = self.stitched.remove(upper.token ^ STITCHED).nodes;
        self.stitched[lower.token ^ STITCHED].nodes.extend(nodes);
        Some(Block { size: lower.size + upper.size, ..lower })
    }

    /// The home ranges of a block.
    pub(crate) fn homes_of(&self, block: &Block) -> Vec<Hole> {
        let nodes = match block.token & STITCHED {
            0 => core::slice::from_ref(&block.token),
            _ => &self.stitched[block.token ^ STITCHED].nodes,
        };
        nodes.iter().map(|&node| self.index.range(node)).collect()
    }

    /// The ranges that the stream holds, as start and end.
    pub(crate) fn spans(&self) -> Vec<(u64, u64)> {
        let mut end = 0;
        let before = |(&offset, &node): (&u64, &u32)| {
            (core::mem::replace(&mut end, self.index.range(node).end()), offset)
        };
        self.gaps.iter().map(before).filter(|(start, end)| start < end).collect()
    }

    #[inline(always)]
    pub(crate) fn free_at(&mut self, block: Block, tick: u64) {
        self.last_free = tick;
        if block.token & STITCHED == 0 {
            self.free_home(block.token, block.offset, block.size);
        } else {
            self.free_stitched(block.token ^ STITCHED);
        }
    }

    #[inline(always)]
    fn free_home(&mut self, node: u32, offset: u64, size: u64) {
        let granule = offset >> self.granule_bits;
        let age = &mut self.ages[granule as usize];
        if age.end == 0 {
            self.aged.push(granule as u32);
        }
        *age = FrameAge { end: age.end.max(offset + size), tick: self.last_free };
        self.index.free(node);
    }

    #[cold]
    fn free_stitched(&mut self, key: u32) {
        let mut nodes = self.stitched.remove(key).nodes;
        for node in nodes.drain(..) {
            let home = self.index.range(node);
            self.free_home(node, home.offset, home.size);
        }
        self.spare_lists.push(nodes);
    }
}

/// The address range is the pool's one page, and none of it is free until bytes are received.
impl MemoryPool for VirtualPool {
    #[inline(always)]
    fn reserve(&mut self, size: u64) -> Option<Block> {
        let hole = self.index.find(size)?;
        Some(self.index.take(hole, size))
    }

    fn need(&self, size: u64) -> Need {
        Need::page(size)
    }

    #[inline(always)]
    fn free(&mut self, block: Block) {
        self.free_at(block, self.last_free);
    }

    fn add_page(&mut self, _: Page) {}

    fn remove_page(&mut self, _: Page) {}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn validation_finds_a_gap_that_is_misfiled_or_not_merged() {
        let damages: [fn(&mut VirtualPool); 2] = [
            |pool| _ = pool.gaps.insert(5, pool.first_node),
            |pool| _ = pool.gaps.insert(5, pool.index.split_used(pool.first_node, 5)),
        ];
        for damage in damages {
            let mut pool = VirtualPool::new(1024);
            pool.receive_free(1024, 1024, 0);
            assert_eq!(pool.validate(), Ok(()));
            damage(&mut pool);
            assert_eq!(pool.validate(), Err("the gap at 5 is misfiled or not merged".into()));
        }
    }
}
