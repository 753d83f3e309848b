//! No reuse: a new page for every request, so that sanitizers see each allocation.

use super::{Block, MemoryPool, Need, Page};

#[derive(Debug, Default)]
pub(crate) struct DirectPool {
    /// The page that was just added, for the request that missed.
    fresh: Option<Page>,
}

impl MemoryPool for DirectPool {
    #[inline(always)]
    fn reserve(&mut self, size: u64) -> Option<Block> {
        let page = self.fresh.filter(|page| page.size >= size)?;
        self.fresh = None;
        Some(Block::new(page.key, 0, page.size))
    }

    fn need(&self, size: u64) -> Need {
        Need::page(size).single_use()
    }

    #[inline(always)]
    fn free(&mut self, _: Block) {}

    fn add_page(&mut self, page: Page) {
        self.fresh = Some(page);
    }

    fn remove_page(&mut self, page: Page) {
        self.fresh.take_if(|fresh| fresh.key == page.key);
    }
}
