//! One pool on one stream, with the accounts that the manager keeps for it.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::mem::ManuallyDrop;

use super::gauge::Gauge;
use crate::pool::{AnyPool, Block, Page};
use crate::slab::Slab;
use crate::storage::{ComputeStorage, PageId};

/// The end of the list of idle pages.
const END: u32 = u32::MAX;

/// What is behind a page, and so how it is given up.
pub(crate) enum Backing<S: ComputeStorage> {
    Page(S::Page),
    /// A virtual pool's address range, which its arena owns.
    Arena,
    /// A growable buffer's address range, by its key.
    Growable(u32),
    /// Memory of the caller's, freed by dropping its owner. Like a page that is never released, the
    /// owner is leaked if work may still touch the memory at the manager's end.
    Adopted(ManuallyDrop<Box<dyn Send>>),
}

pub(crate) struct PageEntry<S: ComputeStorage> {
    pub(crate) id: PageId,
    pub(crate) size: u64,
    pub(crate) resource: S::Resource,
    pub(crate) backing: Backing<S>,
    /// The lane's tick when the page last became idle.
    pub(crate) freed_at: u64,
    /// Blocks and locks. With none the page is idle.
    pub(crate) users: u32,
    older: u32,
    newer: u32,
    /// The low bits of the resource's address, for alignment.
    pub(crate) address: u32,
    pub(crate) locked: bool,
    pub(crate) preallocated: bool,
    pub(crate) single_use: bool,
}

impl<S: ComputeStorage> PageEntry<S> {
    pub(crate) fn new(
        storage: &S,
        id: PageId,
        size: u64,
        resource: S::Resource,
        backing: Backing<S>,
    ) -> Self {
        let address = storage.address(&resource) as u32;
        Self {
            id,
            size,
            resource,
            backing,
            freed_at: 0,
            users: 0,
            older: END,
            newer: END,
            address,
            locked: false,
            preallocated: false,
            single_use: false,
        }
    }

    fn as_page(&self, key: u32) -> Page {
        Page { preallocated: self.preallocated, ..Page::new(key, self.size) }
    }

    #[inline]
    fn cached_bytes(&self) -> u64 {
        if self.preallocated { 0 } else { self.size }
    }
}

pub(crate) struct Instance<S: ComputeStorage> {
    pub(crate) pool: AnyPool,
    /// The largest request routed here.
    pub(crate) up_to: u64,
    pub(crate) alignment: u64,
    pub(crate) gauge: Gauge,
    pub(crate) reserves: u64,
    pub(crate) misses: u64,
    pub(crate) pages: Slab<PageEntry<S>>,
    oldest: u32,
    newest: u32,
    /// Bytes of idle pages, other than preallocated ones. Zero in a virtual pool.
    pub(crate) cached: u64,
    /// Bytes of all pages or frames.
    pub(crate) owned: u64,
    /// Bytes of blocks that are returned but not yet free.
    pub(crate) pending: u64,
    /// Pages that were idle at this tick are marked.
    pub(crate) mark: u64,
    /// This instance's share of its pool's `max_parked`.
    pub(crate) allowance: u64,
    /// A page above this could never be cached under the caps, so it goes at once.
    pub(crate) largest_cached: u64,
    /// The key of each locked page, once for each lock.
    pub(crate) locks: Vec<u32>,
    /// Free blocks of locked pages, kept from the pool until a lock ends.
    set_aside: Vec<Block>,
}

impl<S: ComputeStorage> Instance<S> {
    pub(crate) fn new(pool: AnyPool, up_to: u64, alignment: u64) -> Self {
        Self {
            pool,
            up_to,
            alignment,
            gauge: Gauge::default(),
            reserves: 0,
            misses: 0,
            pages: Slab::default(),
            oldest: END,
            newest: END,
            cached: 0,
            owned: 0,
            pending: 0,
            mark: 0,
            allowance: u64::MAX,
            largest_cached: u64::MAX,
            locks: Vec::new(),
            set_aside: Vec::new(),
        }
    }

    /// Counts a user of a page.
    #[inline]
    pub(crate) fn enter(&mut self, key: u32) {
        let page = &mut self.pages[key];
        page.users += 1;
        if page.users == 1 {
            self.unlist(key);
        }
    }

    /// Counts a user out, and returns true if that made the page idle.
    #[inline]
    pub(crate) fn leave(&mut self, key: u32, tick: u64) -> bool {
        let page = &mut self.pages[key];
        page.users -= 1;
        let idle = page.users == 0;
        if idle {
            self.list(key, tick);
        }
        idle
    }

    #[inline]
    fn list(&mut self, key: u32, tick: u64) {
        let older = core::mem::replace(&mut self.newest, key);
        let page = &mut self.pages[key];
        (page.freed_at, page.older, page.newer) = (tick, older, END);
        self.cached += page.cached_bytes();
        *(if older == END { &mut self.oldest } else { &mut self.pages[older].newer }) = key;
    }

    #[inline]
    fn unlist(&mut self, key: u32) {
        let page = &self.pages[key];
        let (older, newer) = (page.older, page.newer);
        self.cached -= page.cached_bytes();
        *(if older == END { &mut self.oldest } else { &mut self.pages[older].newer }) = newer;
        *(if newer == END { &mut self.newest } else { &mut self.pages[newer].older }) = older;
    }

    /// The idle pages, oldest first.
    pub(crate) fn idle(&self) -> impl Iterator<Item = (u32, &PageEntry<S>)> {
        let entry = |key: u32| Some((key, self.pages.get(key)?));
        core::iter::successors(entry(self.oldest), move |(_, page)| entry(page.newer))
    }

    /// Whether an idle page must go at once.
    #[inline]
    pub(crate) fn expels(&self, key: u32) -> bool {
        let page = &self.pages[key];
        page.single_use || page.cached_bytes() > self.largest_cached
    }

    /// Gives the pool a page, idle since `tick`.
    pub(crate) fn add_page(&mut self, entry: PageEntry<S>, tick: u64) -> u32 {
        self.owned += entry.size;
        let key = self.pages.insert(entry);
        self.list(key, tick);
        self.pool.get_mut().add_page(self.pages[key].as_page(key));
        key
    }

    /// Takes an idle page from the pool.
    pub(crate) fn remove_page(&mut self, key: u32) -> PageEntry<S> {
        self.unlist(key);
        let entry = self.pages.remove(key);
        self.owned -= entry.size;
        self.pool.get_mut().remove_page(entry.as_page(key));
        entry
    }

    /// Bytes in no block.
    pub(crate) fn free_bytes(&self) -> u64 {
        self.owned.saturating_sub(self.gauge.now.footprint() + self.pending)
    }

    /// At least the cached bytes. A virtual pool's exact figure needs its arena.
    pub(crate) fn cached_bound(&self) -> u64 {
        if matches!(self.pool, AnyPool::Virtual(_)) { self.free_bytes() } else { self.cached }
    }

    /// Asks the pool for a block outside the locked pages. Blocks inside them are set aside, in
    /// doubling sizes so that a large locked page is used up quickly.
    pub(crate) fn find_unlocked(&mut self, size: u64) -> Option<Block> {
        let mut asked = size;
        loop {
            match self.pool.reserve(asked) {
                Some(block) if self.pages[block.page].locked => {
                    self.set_aside.push(block);
                    self.pool.get_mut().prepare();
                    asked = asked.checked_mul(2).unwrap_or(size);
                    continue;
                }
                found if asked == size => return found,
                Some(block) => self.pool.get_mut().free(block),
                None => {}
            }
            asked = size;
        }
    }

    pub(crate) fn lock_page(&mut self, key: u32) {
        self.enter(key);
        self.pages[key].locked = true;
        self.locks.push(key);
    }

    /// Ends one lock. The caller then lets it `leave` the page.
    pub(crate) fn unlock_page(&mut self, key: u32) {
        if let Some(at) = self.locks.iter().rposition(|&locked| locked == key) {
            self.locks.swap_remove(at);
        }
        if !self.locks.contains(&key) {
            self.pages[key].locked = false;
            self.set_aside
                .extract_if(.., |block| block.page == key)
                .for_each(|block| self.pool.get_mut().free(block));
        }
    }
}
