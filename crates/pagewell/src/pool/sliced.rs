//! Many allocations a page.

use alloc::string::String;
use alloc::vec::Vec;

use super::bins::{Bins, NONE, round_to_step};
use super::index::{Hole, RangeIndex};
use super::rings::Factor;
use super::{Block, MemoryPool, Need, Page};

/// A request does not use an empty page that is more than this many times the size of the page that
/// it would otherwise get. It would pin the large page, which could be released instead.
const MAX_OVERSIZE: Factor = Factor::new(2.5);
/// How many more holes are tried when the best one is an empty page that is too large.
const PROBES: usize = 32;
/// Pages sized to demand come in this many sizes to a doubling, so a slightly larger request fits.
const STEPS: u64 = 32;
/// The size of the first page that small requests share. Each later one is about as large as all
/// the earlier ones together, up to the pool's `shared_page`.
const FIRST_PAGE: u64 = 64 << 10;
/// In a pool that scales, a shared page is at most the pool's size divided by this. Its unused end
/// then wastes no larger a fraction than rounding to `STEPS` does for a large request.
const SHARED_PAGES: u64 = STEPS;

#[derive(Clone, Copy, Debug)]
struct Entry {
    first_node: u32,
    /// Any request may use it, however small.
    open: bool,
    /// The page was no larger than `shared_page` when it was added.
    shared: bool,
    size: u64,
}

const VACANT: Entry = Entry { first_node: NONE, open: false, shared: false, size: 0 };

#[derive(Debug)]
pub(crate) struct SlicedPool {
    pub(super) index: RangeIndex,
    pages: Vec<Entry>,
    /// The bytes of all pages, and of those that are `shared`.
    bytes: u64,
    shared_bytes: u64,
    /// Every preallocated page has a key below this.
    preallocated: usize,
    /// The size of the pages that smaller requests share.
    shared_page: u64,
    /// Every shared page has the size `shared_page`, including the first.
    fixed: bool,
    /// If `shared_page` scales with the size of the pool, its minimum.
    scales_from: Option<u64>,
    pub(super) is_stable: bool,
}

impl SlicedPool {
    pub(crate) fn new(shared_page: u64, fixed: bool) -> Self {
        Self {
            index: RangeIndex::new(Bins::new()),
            pages: Vec::new(),
            bytes: 0,
            shared_bytes: 0,
            preallocated: 0,
            shared_page,
            fixed,
            scales_from: None,
            is_stable: false,
        }
    }

    /// A pool whose shared pages grow past `least` once it is large.
    pub(crate) fn scaling(least: u64) -> Self {
        Self { scales_from: Some(least), ..Self::new(least, false) }
    }

    fn set_bytes(&mut self, bytes: u64) {
        self.bytes = bytes;
        if let Some(least) = self.scales_from {
            self.shared_page = least.max(1 << (bytes / SHARED_PAGES).max(1).ilog2());
        }
    }

    pub(super) fn has_fixed_pages(&self) -> bool {
        self.fixed
    }

    /// A pool that lets any request open any page.
    pub(super) fn without_size_rule() -> Self {
        Self::new(u64::MAX, false)
    }

    #[inline(always)]
    fn largest_page_for(&self, size: u64) -> u64 {
        MAX_OVERSIZE.times(size.max(self.shared_page))
    }

    /// Reserves every hole of a page, so that nothing is placed there until the returned blocks are
    /// freed.
    pub(super) fn take_holes(&mut self, page: u32) -> Vec<Block> {
        let holes: Vec<_> =
            self.index.holes_of_page(self.pages[page as usize].first_node).collect();
        holes.iter().map(|hole| self.index.take(hole.node, hole.size)).collect()
    }

    /// Opens to every request the best oversized page that has room for `size`, if there is one.
    pub(super) fn open_oversized(&mut self, size: u64) -> bool {
        let page = self.index.find(0, size).and_then(|hole| self.index.whole_page(hole));
        page.map(|(page, _)| self.pages[page as usize].open = true).is_some()
    }

    /// Whether a request of `size` should stay out of `page`, which has `free` contiguous free
    /// bytes. See `MAX_OVERSIZE`.
    #[inline(always)]
    pub(super) fn is_oversized(&self, page: u32, free: u64, size: u64) -> bool {
        free > self.largest_page_for(size)
            && matches!(self.pages[page as usize], Entry { open: false, size, .. } if size == free)
    }

    #[inline(always)]
    fn admits(&self, hole: u32, size: u64) -> bool {
        self.index.whole_page(hole).is_none_or(|(page, free)| !self.is_oversized(page, free, size))
    }

    #[inline(always)]
    fn find(&self, size: u64) -> Option<u32> {
        let hole = self.index.find(0, size)?;
        let hole =
            if self.is_stable { self.find_first_of_best(size).unwrap_or(hole) } else { hole };
        if self.admits(hole, size) { Some(hole) } else { self.find_admitted(size) }
    }

    /// The smallest hole that fits, and the lowest of equal ones. Unlike the head of a bin, that
    /// does not depend on the order of the frees, as long as the bin has at most `PROBES` holes.
    #[inline(never)]
    fn find_first_of_best(&self, size: u64) -> Option<u32> {
        let holes = self.index.holes(0, size).take(PROBES);
        let fitting = holes.filter(|hole| self.admits(hole.node, size));
        // Here a node's shelf is its page.
        let place = |hole: &Hole| (hole.size, self.index.shelf(hole.node), hole.offset);
        fitting.min_by_key(place).map(|hole| hole.node)
    }

    /// Whether the pool has a hole elsewhere that fits `size` more tightly than `block` does,
    /// counting the holes beside `block` as part of it.
    pub(super) fn has_tighter_hole(&self, block: Block, size: u64) -> bool {
        self.find(size).is_some_and(|hole| {
            !self.index.neighbours(block.token).contains(&hole)
                && self.index.range(hole).size < self.index.with_holes(block).size
        })
    }

    /// Goes on with a search whose best hole was an oversized page. It tries the next few holes,
    /// and then the preallocated pages.
    #[inline(never)]
    fn find_admitted(&self, size: u64) -> Option<u32> {
        let near = self.index.holes(0, size).take(PROBES).find(|hole| self.admits(hole.node, size));
        let first_pages = self.pages.iter().take(self.preallocated);
        let mut holes = first_pages
            .filter(|page| page.open)
            .flat_map(|page| self.index.holes_of_page(page.first_node));
        near.or_else(|| holes.find(|hole| hole.size >= size)).map(|hole| hole.node)
    }
}

impl MemoryPool for SlicedPool {
    #[inline(always)]
    fn reserve(&mut self, size: u64) -> Option<Block> {
        let hole = self.find(size)?;
        Some(self.index.take(hole, size))
    }

    fn need(&self, size: u64) -> Need {
        let page = if self.fixed {
            self.shared_page.max(size)
        } else if size <= self.shared_page / 2 {
            self.shared_bytes
                .max(2 * size)
                .max(FIRST_PAGE)
                .next_power_of_two()
                .min(self.shared_page)
        } else {
            round_to_step(size, STEPS)
        };
        Need::page(page).or_up_to(self.largest_page_for(size))
    }

    #[inline(always)]
    fn free(&mut self, block: Block) {
        self.index.free(block.token);
    }

    fn add_page(&mut self, page: Page) {
        let first_node = self.index.add_used(page.key, page.size);
        self.index.free(first_node);
        self.pages.resize(self.pages.len().max(page.key as usize + 1), VACANT);
        let shared = page.size <= self.shared_page;
        self.pages[page.key as usize] =
            Entry { first_node, open: page.preallocated, shared, size: page.size };
        self.shared_bytes += if shared { page.size } else { 0 };
        self.set_bytes(self.bytes + page.size);
        if page.preallocated {
            self.preallocated = self.preallocated.max(page.key as usize + 1);
        }
    }

    fn remove_page(&mut self, page: Page) {
        let entry = core::mem::replace(&mut self.pages[page.key as usize], VACANT);
        self.index.remove_page(entry.first_node);
        self.shared_bytes -= if entry.shared { page.size } else { 0 };
        self.set_bytes(self.bytes - page.size);
    }

    fn prepare(&mut self) {
        self.index.prepare();
    }

    fn largest_free_range(&self) -> u64 {
        self.index.largest(0)
    }

    fn validate(&self) -> Result<(), String> {
        self.index.validate(self.pages.iter().map(|page| (page.first_node, page.size)))
    }
}
