//! Wraps a custom pool, so that its bugs cannot corrupt the manager.

use alloc::boxed::Box;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use super::{Block, DirectPool, MemoryPool, Need, Page};
use crate::sync::contain;

/// Catches a custom pool's panics, and checks the blocks that it returns. After a panic or a bad
/// block, the pool is never called again. Its pages are still released, because the manager counts
/// their users itself.
pub(crate) struct Guarded {
    pool: Box<dyn MemoryPool>,
    /// By page key: the size of the page and its free bytes. Both are zero for an unused key.
    pages: Vec<(u64, u64)>,
    alignment: u64,
    /// The storage does not let allocations share a page.
    whole_pages: bool,
    pub(super) failure: Option<String>,
}

impl Guarded {
    pub(crate) fn new(pool: Box<dyn MemoryPool>, alignment: u64, whole_pages: bool) -> Self {
        Self { pool, pages: Vec::new(), alignment, whole_pages, failure: None }
    }

    fn call<T>(&mut self, name: &str, call: impl FnOnce(&mut dyn MemoryPool) -> T) -> Option<T> {
        if self.failure.is_some() {
            return None;
        }
        let outcome = contain(|| call(&mut *self.pool));
        if outcome.is_none() {
            self.failure = Some(format!("it panicked in `{name}`"));
        }
        outcome
    }

    fn ask<T>(&self, call: impl FnOnce(&dyn MemoryPool) -> T) -> Option<T> {
        self.failure.is_none().then(|| contain(|| call(&*self.pool))).flatten()
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        let pool = core::mem::replace(&mut self.pool, Box::new(DirectPool::default()));
        contain(|| drop(pool));
    }
}

impl MemoryPool for Guarded {
    fn reserve(&mut self, size: u64) -> Option<Block> {
        let block = self.call("reserve", |pool| pool.reserve(size))??;
        let (page, free) = self.pages.get(block.page as usize).copied().unwrap_or_default();
        let inside = block.offset.checked_add(block.size).is_some_and(|end| end <= page);
        let fault = if !inside {
            "lies outside its page"
        } else if block.size < size {
            "is too short"
        } else if block.offset % self.alignment != 0 {
            "is misaligned"
        } else if self.whole_pages && block.offset != 0 {
            "shares a page, in a kind of memory where each allocation needs its own (on wgpu, a \
             mappable buffer); give this pool a `kind`, and list a built-in pool for the others"
        } else if block.size > free {
            "overlaps another: the page has fewer bytes left"
        } else {
            self.pages[block.page as usize].1 -= block.size;
            return Some(block);
        };
        self.failure = Some(format!("asked for {size} bytes, it gave {block:?}, which {fault}"));
        None
    }

    fn need(&self, size: u64) -> Need {
        self.ask(|pool| pool.need(size)).unwrap_or(Need::page(size))
    }

    fn free(&mut self, block: Block) {
        self.pages[block.page as usize].1 += block.size;
        self.call("free", |pool| pool.free(block));
    }

    fn add_page(&mut self, page: Page) {
        self.pages.resize(self.pages.len().max(page.key as usize + 1), (0, 0));
        self.pages[page.key as usize] = (page.size, page.size);
        self.call("add_page", |pool| pool.add_page(page));
    }

    fn remove_page(&mut self, page: Page) {
        self.pages[page.key as usize] = (0, 0);
        self.call("remove_page", |pool| pool.remove_page(page));
    }

    fn prepare(&mut self) {
        self.call("prepare", |pool| pool.prepare());
    }

    fn largest_free_range(&self) -> u64 {
        self.ask(|pool| pool.largest_free_range()).unwrap_or(0)
    }

    fn validate(&self) -> Result<(), String> {
        let failed = || Err(self.failure.clone().unwrap_or("it panicked in `validate`".into()));
        self.ask(|pool| pool.validate()).unwrap_or_else(failed)
    }
}
