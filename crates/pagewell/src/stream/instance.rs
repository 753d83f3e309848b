//! One pool on one stream, with the accounts that are kept for it.
//!
//! The accounts add up: `owned` = live + padding + pending + lent + free. An instance of the
//! virtual pool owns no bytes, because its one page is an address range that all lanes share.

use alloc::string::String;
use alloc::vec::Vec;

use hashbrown::HashMap;

use super::gauge::{Gauge, Tally};
use crate::budget::UNCAPPED;
use crate::pool::{AnyPool, Block, Page, ensure};
use crate::size::align_up;
use crate::slab::Slab;
use crate::storage::PageId;

/// The end of the list of idle pages.
const END: u32 = u32::MAX;

pub(crate) struct PageEntry<R> {
    pub(crate) id: PageId,
    pub(crate) size: u64,
    pub(crate) resource: R,
    /// Where the page starts in its resource. It is not zero for a loan, or for memory opened from
    /// another process.
    pub(crate) start: u64,
    /// The low bits of the resource's address, for alignment.
    pub(crate) address: u32,
    /// The key by which the backing identifies the page.
    pub(crate) ticket: u32,
    pub(crate) preallocated: bool,
    /// It leaves the pool as soon as it is idle.
    pub(crate) single_use: bool,
    /// The page is a loan, or has had holes lent out, so other lanes may have parts with the same
    /// id.
    pub(crate) shared: bool,
    /// The lane's tick when the page last became idle.
    freed_at: u64,
    /// The number of blocks and locks in the page. At zero the page is idle.
    users: u32,
    older: u32,
    newer: u32,
    locked: bool,
}

impl<R> PageEntry<R> {
    pub(crate) fn new(id: PageId, size: u64, resource: R, address: u64, ticket: u32) -> Self {
        Self {
            id,
            size,
            resource,
            start: 0,
            address: address as u32,
            ticket,
            preallocated: false,
            single_use: false,
            shared: false,
            freed_at: 0,
            users: 0,
            older: END,
            newer: END,
            locked: false,
        }
    }

    pub(crate) fn freed_at(&self) -> u64 {
        self.freed_at
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.users == 0
    }

    pub(super) fn users(&self) -> u32 {
        self.users
    }

    pub(super) fn is_locked(&self) -> bool {
        self.locked
    }

    fn as_page(&self, key: u32) -> Page {
        Page { preallocated: self.preallocated, ..Page::new(key, self.size) }
    }
}

pub(crate) struct Instance<R> {
    pub(crate) pool: AnyPool,
    pub(super) alignment: u64,
    pub(super) gauge: Gauge,
    pub(super) reserves: u64,
    pub(super) misses: u64,
    pub(super) pending: u64,
    /// What the census last saw.
    pub(super) counted: Tally,
    pages: Slab<PageEntry<R>>,
    /// The key of each page, if the pool can be asked for a given page.
    keys: HashMap<PageId, u32>,
    oldest: u32,
    newest: u32,
    /// The bytes and number of idle pages: at index 0 the cached ones, and at 1 the preallocated
    /// ones.
    idle: [(u64, u64); 2],
    owned: u64,
    preallocated_pages: u32,
    /// Bytes of blocks that other instances use as pages.
    lent: u64,
    /// Whether a `MemoryLock` can lock its pages. That is false for a virtual pool, and for the
    /// pools of whole-page allocations such as adopted memory.
    pub(super) lockable: bool,
    /// The lane's tick at the last cleanup pass. A page that has been idle since then counts as
    /// marked.
    pub(crate) mark: u64,
    /// This instance's share of its pool's `max_parked`.
    pub(super) allowance: u64,
    /// A page larger than this could never stay cached under the caps, so it is evicted as soon as
    /// it is idle.
    pub(super) largest_cached: u64,
    /// The key of each locked page, once for each lock.
    locks: Vec<u32>,
    /// Free blocks of locked pages, kept from the pool until a lock ends.
    set_aside: Vec<Block>,
}

impl<R> Instance<R> {
    pub(crate) fn new(pool: AnyPool, alignment: u64) -> Self {
        Self {
            lockable: pool.range().is_none(),
            pool,
            alignment,
            gauge: Gauge::default(),
            reserves: 0,
            misses: 0,
            pending: 0,
            counted: Tally::default(),
            pages: Slab::default(),
            keys: HashMap::new(),
            oldest: END,
            newest: END,
            idle: [(0, 0); 2],
            owned: 0,
            preallocated_pages: 0,
            lent: 0,
            mark: 0,
            allowance: UNCAPPED,
            largest_cached: UNCAPPED,
            locks: Vec::new(),
            set_aside: Vec::new(),
        }
    }

    pub(crate) fn pages(&self) -> &Slab<PageEntry<R>> {
        &self.pages
    }

    pub(crate) fn has_preallocated(&self) -> bool {
        self.preallocated_pages > 0
    }

    /// Counts a user of a page.
    #[inline(always)]
    pub(super) fn enter(&mut self, key: u32) {
        let page = &mut self.pages[key];
        page.users += 1;
        if page.users == 1 {
            self.unlist(key);
        }
    }

    /// Removes one user of a page. Returns true if the page is now idle and may not stay cached, so
    /// that the caller must evict it.
    #[inline(always)]
    pub(super) fn leave(&mut self, key: u32, tick: u64) -> bool {
        let page = &mut self.pages[key];
        page.users -= 1;
        if page.users > 0 {
            return false;
        }
        let goes = page.single_use || page.size > self.largest_cached && !page.preallocated;
        self.list(key, tick);
        goes
    }

    #[inline(always)]
    fn list(&mut self, key: u32, tick: u64) {
        let older = core::mem::replace(&mut self.newest, key);
        let page = &mut self.pages[key];
        page.freed_at = tick;
        page.older = older;
        page.newer = END;
        let idle = &mut self.idle[usize::from(page.preallocated)];
        *idle = (idle.0 + page.size, idle.1 + 1);
        *(if older == END { &mut self.oldest } else { &mut self.pages[older].newer }) = key;
    }

    #[inline(always)]
    fn unlist(&mut self, key: u32) {
        let page = &self.pages[key];
        let (older, newer) = (page.older, page.newer);
        let idle = &mut self.idle[usize::from(page.preallocated)];
        *idle = (idle.0 - page.size, idle.1 - 1);
        *(if older == END { &mut self.oldest } else { &mut self.pages[older].newer }) = newer;
        *(if newer == END { &mut self.newest } else { &mut self.pages[newer].older }) = older;
    }

    /// The idle pages, oldest first.
    pub(crate) fn idle(&self) -> impl Iterator<Item = (u32, &PageEntry<R>)> {
        let entry = |key: u32| Some((key, self.pages.get(key)?));
        core::iter::successors(entry(self.oldest), move |(_, page)| entry(page.newer))
    }

    /// Gives the pool a page, idle since `tick`.
    pub(crate) fn add_page(&mut self, entry: PageEntry<R>, tick: u64) -> u32 {
        self.owned += entry.size;
        self.preallocated_pages += u32::from(entry.preallocated);
        let key = self.pages.insert(entry);
        if self.pool.can_take_pages() {
            self.keys.insert(self.pages[key].id, key);
        }
        self.list(key, tick);
        self.pool.add_page(self.pages[key].as_page(key));
        key
    }

    /// Takes an idle page from the pool.
    pub(crate) fn remove_page(&mut self, key: u32) -> PageEntry<R> {
        self.unlist(key);
        let entry = self.pages.remove(key);
        self.owned -= entry.size;
        self.preallocated_pages -= u32::from(entry.preallocated);
        self.keys.remove(&entry.id);
        self.pool.remove_page(entry.as_page(key));
        entry
    }

    /// Reserves the whole of the page `id`, if it is idle and has at least `size` bytes.
    pub(super) fn take_page(&mut self, id: PageId, size: u64) -> Option<Block> {
        let key = *self.keys.get(&id)?;
        let page = &self.pages[key];
        let suits = page.is_idle() && !page.single_use && page.size >= size;
        self.pool.take_page(suits.then(|| page.as_page(key))?)
    }

    /// Changes the size of the page of a whole-page allocation, such as a growable buffer.
    pub(super) fn resize_page(&mut self, key: u32, size: u64) {
        self.owned = self.owned + size - core::mem::replace(&mut self.pages[key].size, size);
    }

    /// Marks a page that is in use to leave the pool as soon as it is idle. This has no effect on a
    /// virtual pool's range, which is never idle.
    pub(super) fn make_single_use(&mut self, key: u32) {
        self.pages[key].single_use = true;
    }

    /// Sets or clears the address range that is a virtual pool's only page. It gets one permanent
    /// user, so that it is never idle.
    pub(crate) fn set_range(&mut self, range: Option<PageEntry<R>>) {
        self.pages = Slab::default();
        self.pool.range_mut().into_iter().for_each(|handle| handle.is_open = range.is_some());
        range.into_iter().for_each(|range| _ = self.pages.insert(PageEntry { users: 1, ..range }));
    }

    /// Takes a block for another instance to use as a page.
    pub(crate) fn lend(&mut self, size: u64) -> Option<Block> {
        self.pool.prepare();
        let block = self.find_unlocked(size)?;
        self.enter(block.page);
        self.pages[block.page].shared = true;
        self.lent += block.size;
        Some(block)
    }

    pub(super) fn end_loan(&mut self, block: Block) {
        self.lent -= block.size;
    }

    /// The bytes that the instance holds, less those that it has lent.
    pub(crate) fn held(&self) -> u64 {
        self.owned - self.lent
    }

    /// Bytes in no block.
    pub(super) fn free_bytes(&self) -> u64 {
        self.held().saturating_sub(self.gauge.now().footprint() + self.pending)
    }

    /// The bytes of the idle pages that are not preallocated.
    pub(super) fn cached(&self) -> u64 {
        self.idle[0].0
    }

    /// An upper bound on the cached bytes, which is checked against the allowance. In a virtual
    /// pool only the backing knows which frames are wholly free, so every hole counts.
    pub(super) fn cached_bound(&self) -> u64 {
        self.pool.range().map_or(self.cached(), |range| range.free_bytes())
    }

    pub(super) fn tally(&self) -> Tally {
        Tally {
            live: self.gauge.now(),
            pending: self.pending,
            cached: self.idle[0].0,
            cached_pages: self.idle[0].1,
            preallocated: self.idle[1].0,
            lent: self.lent,
            reserves: self.reserves,
            misses: self.misses,
        }
    }

    /// Reserves a block outside the locked pages. A block that the pool returns from a locked page
    /// is set aside, and the pool is asked again. The size doubles with each try, so that a large
    /// locked page is used up in few steps.
    pub(super) fn find_unlocked(&mut self, size: u64) -> Option<Block> {
        let mut asked = size;
        loop {
            match self.pool.reserve(asked) {
                Some(block) if self.pages[block.page].locked => {
                    self.set_aside.push(block);
                    self.pool.prepare();
                    asked = asked.checked_mul(2).unwrap_or(size);
                    continue;
                }
                found if asked == size => return found,
                Some(block) => self.pool.free(&block, 0),
                None => {}
            }
            asked = size;
        }
    }

    /// Finds a block that holds `len` bytes starting at a multiple of `align`.
    ///
    /// It first tries a block of just `len` bytes, which may happen to be aligned. Otherwise it
    /// takes `padded` bytes, which are enough at any address, and gives back the unused ends if the
    /// pool can split blocks. `tick` is the tick of the lane's latest free.
    pub(super) fn find_aligned(
        &mut self,
        (len, align): (u64, u64),
        padded: u64,
        tick: u64,
    ) -> Option<Block> {
        let size = align_up(len.max(1), self.alignment);
        if padded <= size {
            return self.find_unlocked(padded);
        }
        let lead = |pages: &Slab<PageEntry<R>>, block: &Block| {
            let start =
                u64::from(pages[block.page].address) + pages[block.page].start + block.offset;
            start.next_multiple_of(align) - start
        };
        if let Some(block) = self.find_unlocked(size) {
            if lead(&self.pages, &block) + size <= block.size {
                return Some(block);
            }
            self.pool.put_back(&block, tick);
        }
        let mut block = self.find_unlocked(padded)?;
        if !self.pool.can_split_freely() {
            return Some(block);
        }
        let lead = lead(&self.pages, &block);
        if lead > 0
            && let Some((before, rest)) = self.pool.split(block, lead)
        {
            self.pool.put_back(&before, tick);
            block = rest;
        }
        if size < block.size
            && let Some((rest, after)) = self.pool.split(block, size)
        {
            self.pool.put_back(&after, tick);
            block = rest;
        }
        Some(block)
    }

    /// Reserves the largest hole that the pool reports, and counts the block as a user of its page.
    pub(super) fn take_largest_hole(&mut self) -> Option<Block> {
        let size = Some(self.pool.largest_free_range()).filter(|&size| size > 0)?;
        self.pool.search_fully(size);
        self.pool.prepare();
        self.find_unlocked(size).inspect(|block| self.enter(block.page))
    }

    pub(super) fn has_locks(&self) -> bool {
        !self.locks.is_empty()
    }

    pub(super) fn lock_page(&mut self, key: u32) {
        self.enter(key);
        self.pages[key].locked = true;
        self.locks.push(key);
    }

    /// Ends one lock on a page. The caller must then call `leave`, since a lock counts as a user.
    pub(super) fn unlock_page(&mut self, key: u32) {
        if let Some(at) = self.locks.iter().rposition(|&locked| locked == key) {
            self.locks.swap_remove(at);
        }
        if !self.locks.contains(&key) {
            self.pages[key].locked = false;
            self.set_aside
                .extract_if(.., |block| block.page == key)
                .for_each(|block| self.pool.free(&block, 0));
        }
    }

    /// Checks the pool, and the accounts against `blocks`, the bytes of its allocations.
    pub(crate) fn validate(&self, blocks: u64) -> Result<(), String> {
        self.pool.validate()?;
        let counted = self.gauge.now().footprint() + self.pending;
        ensure!(blocks == counted, "its counters do not match its blocks");
        let listed = self.idle().fold((0, 0), |sum, (_, page)| (sum.0 + page.size, sum.1 + 1));
        let [cached, preallocated] = self.idle;
        let idle = self.pages.iter().filter(|(_, page)| page.is_idle()).count() as u64;
        ensure!(
            listed == (cached.0 + preallocated.0, cached.1 + preallocated.1) && listed.1 == idle,
            "its idle pages are listed wrongly"
        );
        Ok(())
    }
}
