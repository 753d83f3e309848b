//! One allocation a page.

use alloc::string::String;

use super::bins::round_to_step;
use super::shelves::{Factor, Shelves};
use super::{Block, MemoryPool, Need, Page};

/// Pages come in this many sizes to a doubling, so that a slightly larger request can reuse one.
const STEPS: u64 = 16;

#[derive(Debug)]
pub(crate) struct ExclusivePool {
    shelves: Shelves,
    borrow: Factor,
}

impl ExclusivePool {
    pub(crate) fn new(borrow: f64) -> Self {
        Self { shelves: Shelves::new(None), borrow: Factor::new(borrow) }
    }

    #[inline(always)]
    fn largest_page_for(&self, size: u64) -> u64 {
        self.borrow.times(size).max(size + size / STEPS)
    }
}

impl MemoryPool for ExclusivePool {
    #[inline(always)]
    fn reserve(&mut self, size: u64) -> Option<Block> {
        self.shelves.take(size, self.largest_page_for(size))
    }

    fn need(&self, size: u64) -> Need {
        Need::page(round_to_step(size, STEPS)).or_up_to(self.largest_page_for(size))
    }

    #[inline(always)]
    fn free(&mut self, block: Block) {
        self.shelves.put(block.page, block.size);
    }

    fn add_page(&mut self, page: Page) {
        self.shelves.add(page);
    }

    fn remove_page(&mut self, page: Page) {
        self.shelves.remove(page);
    }

    fn validate(&self) -> Result<(), String> {
        self.shelves.validate()
    }
}
