//! One allocation a page. Free pages wait in [ring buffers](super::rings), one for each size bucket.

use alloc::string::String;

use super::bins::round_to_step;
use super::rings::{Factor, Rings};
use super::{Block, MemoryPool, Need, Page};

/// Pages come in this many sizes to a doubling, so that a slightly larger request can reuse one.
const STEPS: u64 = 32;

#[derive(Debug)]
pub(crate) struct ExclusivePool {
    pub(super) rings: Rings,
    borrow: Factor,
}

impl ExclusivePool {
    pub(crate) fn new(borrow: f64) -> Self {
        Self { rings: Rings::new(None), borrow: Factor::new(borrow) }
    }

    /// An empty pool with the same settings.
    pub(super) fn empty_copy(&self) -> Self {
        Self { rings: self.rings.empty_copy(), ..*self }
    }

    #[inline(always)]
    fn largest_page_for(&self, size: u64) -> u64 {
        self.borrow.times(size).max(size + size / STEPS)
    }
}

impl MemoryPool for ExclusivePool {
    #[inline(always)]
    fn reserve(&mut self, size: u64) -> Option<Block> {
        let ring = self.rings.find(size, self.largest_page_for(size))?;
        self.rings.take(ring)
    }

    fn need(&self, size: u64) -> Need {
        Need::page(round_to_step(size, STEPS)).or_up_to(self.largest_page_for(size))
    }

    #[inline(always)]
    fn free(&mut self, block: Block) {
        self.rings.put(block);
    }

    fn add_page(&mut self, page: Page) {
        self.rings.add(page);
    }

    fn remove_page(&mut self, page: Page) {
        self.rings.remove(page);
    }

    fn validate(&self) -> Result<(), String> {
        self.rings.validate()
    }
}
