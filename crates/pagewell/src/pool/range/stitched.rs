//! Blocks that are made of several ranges, which a stitch maps side by side.

use alloc::vec::Vec;

use super::Range;
use crate::pool::{Block, Hole};
use crate::slab::Slab;
use crate::sync::Arc;

/// Marks the token of a stitched block, whose other bits are its key.
pub(super) const STITCHED: u32 = 1 << 31;

#[derive(Debug)]
struct Stitched {
    /// In the order in which they are mapped.
    nodes: Vec<u32>,
    /// A clone of the stitch's `users`, which keeps the stitch from being evicted.
    user: Arc<()>,
}

#[derive(Debug, Default)]
pub(super) struct StitchedBlocks {
    blocks: Slab<Stitched>,
    /// Emptied lists of nodes, kept so that a free does not touch the heap. Its capacity covers
    /// every stitched block.
    spare_lists: Vec<Vec<u32>>,
}

impl StitchedBlocks {
    fn add(&mut self, stitched: Stitched, address: u64, size: u64) -> Block {
        let key = self.blocks.insert(stitched);
        self.spare_lists.reserve(self.blocks.len());
        Block::new(0, address, size).with_token(key | STITCHED)
    }
}

impl Range {
    /// Makes one block of `parts`, which are mapped side by side at `address`.
    pub(crate) fn stitch(&mut self, parts: &[Block], address: u64, user: Arc<()>) -> Block {
        let mut nodes = self.stitched.spare_lists.pop().unwrap_or_default();
        nodes.extend(parts.iter().map(|part| part.token));
        let size = parts.iter().map(|part| part.size).sum();
        self.stitched.add(Stitched { nodes, user }, address, size)
    }

    #[cold]
    pub(super) fn free_stitched(&mut self, token: u32, tick: u64) {
        let mut nodes = self.stitched.blocks.remove(token ^ STITCHED).nodes;
        nodes.drain(..).for_each(|node| self.free_node(node, tick));
        self.stitched.spare_lists.push(nodes);
    }

    /// Cuts any block after `size` bytes.
    pub(super) fn split(&mut self, block: Block, size: u64) -> (Block, Block) {
        if block.token & STITCHED == 0 {
            return self.index.split_block(block, size);
        }
        let whole = &mut self.stitched.blocks[block.token ^ STITCHED];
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
        (Block { size, ..block }, self.stitched.add(rest, block.offset + size, block.size - size))
    }

    /// Joins two adjacent blocks. Returns `None` unless both are unstitched, or both lie in the
    /// same stitch.
    pub(super) fn join(&mut self, lower: Block, upper: Block) -> Option<Block> {
        if (lower.token | upper.token) & STITCHED == 0 {
            return self.index.join_blocks(lower, upper);
        }
        let blocks = &mut self.stitched.blocks;
        let user = |block: Block| Some(&blocks.get(block.token ^ STITCHED)?.user);
        if !Arc::ptr_eq(user(lower)?, user(upper)?) {
            return None;
        }
        let nodes = blocks.remove(upper.token ^ STITCHED).nodes;
        blocks[lower.token ^ STITCHED].nodes.extend(nodes);
        Some(Block { size: lower.size + upper.size, ..lower })
    }

    /// The home ranges of a block: one for a plain block, and one for each piece of a stitched one.
    pub(crate) fn homes_of(&self, block: &Block) -> Vec<Hole> {
        let nodes = match block.token & STITCHED {
            0 => core::slice::from_ref(&block.token),
            _ => &self.stitched.blocks[block.token ^ STITCHED].nodes,
        };
        nodes.iter().map(|&node| self.index.range(node)).collect()
    }
}
