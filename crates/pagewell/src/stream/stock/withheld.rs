//! Keeps a capture away from free memory that earlier work may still touch.
//!
//! A stream reuses its own free memory at once, because its work runs in order. A graph can be launched
//! on any stream, so that order does not protect it. Unless the stream's work is known to be done when it
//! joins a capture, the lane's free memory is therefore *withheld* until the capture ends. The capture
//! then takes memory that other lanes have finished with, or new memory.

use alloc::vec::Vec;

use super::Stock;
use crate::pool::Block;

#[derive(Default)]
pub(super) struct Withheld {
    /// The withheld blocks, each with its pool. They count as users of their pages.
    blocks: Vec<(usize, Block)>,
    /// The pool and key of each page that is withheld by locking it. That is the fallback for a
    /// pool that does not report all its holes.
    pages: Vec<(usize, u32)>,
}

impl Withheld {
    pub(super) fn add(&mut self, pool: usize, block: Block) {
        self.blocks.push((pool, block));
    }
}

impl<R> Stock<R> {
    pub(in crate::stream) fn is_capturing(&self) -> bool {
        self.withheld.is_some()
    }

    pub(in crate::stream) fn begin_capture(&mut self) {
        let (mut withheld, is_settled) = (Withheld::default(), self.is_settled());
        for (pool, instance) in self.instances_mut().filter(|_| !is_settled) {
            if let Some(range) = instance.pool.range_mut() {
                range.withhold(true);
                continue;
            }
            let mut free = instance.free_bytes();
            while let Some(block) = instance.take_largest_hole() {
                free = free.saturating_sub(block.size);
                withheld.blocks.push((pool, block));
            }
            if free > 0 && instance.lockable {
                let keys: Vec<u32> = instance.pages().iter().map(|(key, _)| key).collect();
                keys.iter().for_each(|&key| instance.lock_page(key));
                withheld.pages.extend(keys.into_iter().map(|key| (pool, key)));
            }
        }
        self.withheld = Some(withheld);
    }

    pub(in crate::stream) fn end_capture(&mut self) {
        let Withheld { blocks, pages } = self.withheld.take().unwrap_or_default();
        let ranges = self.pools.iter_mut().flatten().filter_map(|it| it.pool.range_mut());
        ranges.for_each(|range| range.withhold(false));
        blocks.into_iter().for_each(|(pool, block)| self.free_block(pool, block));
        pages.into_iter().rev().for_each(|(pool, key)| self.unlock_page(pool, key));
    }
}
