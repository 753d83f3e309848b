//! Free lists by size class.

use alloc::string::String;

use super::bins::round_to_step;
use super::direct::DirectPool;
use super::rings::{Factor, Rings};
use super::{Block, MemoryPool, Need, Page};
use crate::size::align_up;

/// The classes of a size-class pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Classes {
    /// Each size is a class.
    Exact,
    /// Powers of two.
    PowerOfTwo,
    /// This many evenly spaced classes in each doubling, from 1 to 32.
    Steps(u32),
}

#[derive(Debug)]
pub(crate) struct SizeClassPool {
    pub(super) rings: Rings,
    /// Serves requests above the largest class.
    oversize: DirectPool,
    /// Classes in a doubling; zero for exact sizes.
    steps: u64,
    smallest: u64,
    largest: u64,
    borrow: Factor,
    alignment: u64,
}

impl SizeClassPool {
    /// `smallest` and `largest` are multiples of `alignment`.
    pub(crate) fn new(
        classes: Classes,
        smallest: u64,
        largest: u64,
        borrow: f64,
        alignment: u64,
    ) -> Self {
        let steps = match classes {
            Classes::Exact => 0,
            Classes::PowerOfTwo => 1,
            Classes::Steps(steps) => steps.into(),
        };
        let rings = Rings::new((steps == 0 && borrow <= 1.0).then_some(smallest));
        Self {
            rings,
            oversize: DirectPool::default(),
            steps,
            smallest,
            largest,
            borrow: Factor::new(borrow),
            alignment,
        }
    }

    /// An empty pool with the same settings.
    pub(super) fn empty_copy(&self) -> Self {
        Self { rings: self.rings.empty_copy(), oversize: DirectPool::default(), ..*self }
    }

    fn class_of(&self, size: u64) -> u64 {
        let class = if self.steps == 0 || size <= self.smallest {
            size
        } else {
            round_to_step(size, self.steps)
        };
        align_up(class, self.alignment).clamp(self.smallest, self.largest)
    }

    /// Searches again with the request rounded up to its class, which may be larger than `borrow`
    /// alone allows.
    fn find_by_class(&mut self, size: u64) -> Option<u32> {
        let class = self.class_of(size);
        let largest = self.borrow.times(size).max(class);
        // A page may be smaller than its class, if the storage or the limit had no room for more.
        self.rings.find(class, largest).or_else(|| self.rings.find(size, largest))
    }
}

impl MemoryPool for SizeClassPool {
    #[inline(always)]
    fn reserve(&mut self, size: u64) -> Option<Block> {
        if size > self.largest {
            return self.oversize.reserve(size);
        }
        // Pages have class sizes, so the smallest that fits is in the lowest class that can serve.
        let floor = size.max(self.smallest);
        let ring = match self.rings.find(floor, self.borrow.times(size).max(floor)) {
            None => self.find_by_class(size)?,
            Some(ring) => ring,
        };
        self.rings.take(ring)
    }

    fn need(&self, size: u64) -> Need {
        if size > self.largest {
            return self.oversize.need(size);
        }
        let class = self.class_of(size);
        Need::page(class).or_up_to(self.borrow.times(size).max(class))
    }

    #[inline(always)]
    fn free(&mut self, block: Block) {
        if block.size <= self.largest {
            self.rings.put(block);
        }
    }

    fn add_page(&mut self, page: Page) {
        if page.size > self.largest { self.oversize.add_page(page) } else { self.rings.add(page) }
    }

    fn remove_page(&mut self, page: Page) {
        if page.size > self.largest {
            self.oversize.remove_page(page)
        } else {
            self.rings.remove(page)
        }
    }

    fn validate(&self) -> Result<(), String> {
        self.rings.validate()
    }
}
