//! The memory that only one scope may reuse: an encoder's or a capture's dropped temporaries.
//!
//! A `ScopePool` is a second pool of the same type as the stream's, which is given the dropped
//! blocks as its pages. So a request within the scope is placed by the usual rules. The nested pool
//! only chooses a block. The request's bytes are then cut from that block in the stream's pool, and
//! become an ordinary allocation, which may outlive the scope.

use alloc::vec::Vec;

use hashbrown::HashMap;

use crate::pool::{AnyPool, Block, Page};

pub(super) struct ScopePool {
    pool: AnyPool,
    /// The key of each block, indexed by its page and start offset, and by its page and end offset.
    starts: HashMap<(u32, u64), u32>,
    ends: HashMap<(u32, u64), u32>,
}

impl ScopePool {
    pub(super) fn new(pool: AnyPool) -> Self {
        Self { pool, starts: HashMap::new(), ends: HashMap::new() }
    }

    pub(super) fn add(&mut self, key: u32, block: Block) {
        self.starts.insert((block.page, block.offset), key);
        self.ends.insert((block.page, block.offset + block.size), key);
        self.pool.add_page(Page::new(key, block.size));
    }

    pub(super) fn remove(&mut self, key: u32, block: Block) {
        self.starts.remove(&(block.page, block.offset));
        self.ends.remove(&(block.page, block.offset + block.size));
        self.pool.remove_page(Page::new(key, block.size));
    }

    /// The keys of the blocks that end where `block` starts, and that start where it ends.
    pub(super) fn neighbours(&self, block: Block) -> [Option<u32>; 2] {
        let below = self.ends.get(&(block.page, block.offset));
        [below.copied(), self.starts.get(&(block.page, block.offset + block.size)).copied()]
    }

    /// The key of the block that should serve `size`, and how many of its bytes.
    pub(super) fn choose(&mut self, size: u64) -> Option<(u32, u64)> {
        self.pool.prepare();
        let chosen = self.pool.reserve(size)?;
        self.pool.free(&chosen, 0);
        Some((chosen.page, chosen.size))
    }

    /// The keys of all blocks, in no particular order.
    pub(super) fn keys(&self) -> impl Iterator<Item = u32> {
        self.starts.values().copied()
    }

    /// Empties the pool, and returns the keys in order.
    pub(super) fn drain(&mut self, block_of: impl Fn(u32) -> Block) -> Vec<u32> {
        let mut keys: Vec<u32> = self.keys().collect();
        keys.sort_unstable();
        keys.iter().for_each(|&key| self.remove(key, block_of(key)));
        keys
    }
}
