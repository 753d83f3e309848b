//! Whole free pages, in one ring buffer for each size bucket.
//!
//! ```text
//!            swept <- [ oldest | ... | newest ] <-> freed and reused
//! ```
//!
//! Both ends take constant time. A ring has room for every page of its bucket, so a hit and a free
//! never allocate.
//!
//! With *stable placement* a ring is instead sorted by page key, and the lowest key is reused
//! first. What a request gets then depends on which pages are free, but not on the order of their
//! frees. A free costs a binary search, and moves the entries on the shorter side of its place.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::string::String;
use alloc::vec::Vec;

use hashbrown::HashMap;

use super::bins::{Bins, NONE, bin_of};
use super::{Block, Page, ensure};
use crate::slab::room_to_add;

/// How many pages of the request's own bucket are tried before a larger bucket is.
const PROBES: usize = 8;

/// A free page. The struct is packed because the rings reserve one entry for every page, and these
/// pools have a page for every allocation.
#[derive(Clone, Copy, Debug)]
#[repr(C, packed(4))]
struct Free {
    size: u64,
    key: u32,
}

#[derive(Debug, Default)]
struct Ring {
    /// The oldest is at the front.
    free: VecDeque<Free>,
    /// The pages of the bucket, free or not.
    pages: usize,
    /// Bounds on the sizes of the bucket's pages.
    smallest: u64,
    largest: u64,
    /// `None` for a bucket of one exact size.
    bin: Option<u16>,
}

impl Ring {
    #[inline(never)]
    fn insert_sorted(&mut self, page: Free) {
        self.free.insert(self.free.partition_point(|other| other.key > page.key), page);
    }
}

/// The token of a block is the number of its ring.
#[derive(Debug)]
pub(super) struct Rings {
    /// The ring at `NONE` is always empty.
    rings: Vec<Ring>,
    /// Rings whose buckets have no page left.
    spare: Vec<u32>,
    /// The ring of each bin. A bin is occupied while its ring has a free page.
    bins: Box<Bins>,
    /// For a pool that matches sizes exactly: the ring of each size from `exact_from` up.
    exact: HashMap<u64, u32>,
    /// Pages below this size are in `bins` even in a pool of exact sizes. A lack of memory cut them
    /// short of the smallest class, so no request would look up their exact size.
    exact_from: u64,
    /// The size and number of the preallocated pages, which serve any request that fits.
    preallocated: (u64, u32),
    pub(super) is_stable: bool,
}

impl Rings {
    pub(super) fn new(exact_from: Option<u64>) -> Self {
        Self {
            rings: alloc::vec![Ring::default()],
            spare: Vec::new(),
            bins: Box::new(Bins::new()),
            exact: HashMap::new(),
            exact_from: exact_from.unwrap_or(u64::MAX),
            preallocated: (0, 0),
            is_stable: false,
        }
    }

    /// The copy is for a scope, which starts empty and so repeats without being sorted.
    pub(super) fn empty_copy(&self) -> Self {
        Self::new(Some(self.exact_from))
    }

    #[inline(always)]
    fn ring_of(&self, size: u64) -> u32 {
        if size < self.exact_from {
            self.bins.head(bin_of(size))
        } else {
            self.exact.get(&size).copied().unwrap_or(NONE)
        }
    }

    fn add_ring(&mut self, size: u64) -> u32 {
        let id = self.spare.pop().unwrap_or_else(|| {
            self.rings.push(Ring::default());
            self.rings.len() as u32 - 1
        });
        let (ring, bin) =
            (&mut self.rings[id as usize], (size < self.exact_from).then(|| bin_of(size)));
        ring.smallest = size;
        ring.largest = size;
        ring.bin = bin.map(|bin| bin as u16);
        match bin {
            Some(bin) => self.bins.set_head(bin, id),
            None => _ = self.exact.insert(size, id),
        }
        id
    }

    pub(super) fn add(&mut self, page: Page) {
        let id = match self.ring_of(page.size) {
            NONE => self.add_ring(page.size),
            id => id,
        };
        let ring = &mut self.rings[id as usize];
        if ring.pages == ring.free.capacity() {
            ring.free.reserve_exact(ring.pages - ring.free.len() + room_to_add(ring.pages));
        }
        ring.pages += 1;
        ring.smallest = ring.smallest.min(page.size);
        ring.largest = ring.largest.max(page.size);
        if page.preallocated {
            self.preallocated = (self.preallocated.0.max(page.size), self.preallocated.1 + 1);
        }
        self.put(Block::new(page.key, 0, page.size).with_token(id));
    }

    /// Removes a free page, in time that grows with its distance from the nearer end of its ring.
    /// The manager gives up the oldest pages first, so a sweep finds each at the front.
    pub(super) fn remove(&mut self, page: Page) {
        let id = self.ring_of(page.size);
        let free = &self.rings[id as usize].free;
        let mut from_the_ends = (0..free.len()).flat_map(|at| [at, free.len() - 1 - at]);
        let at = match self.is_stable {
            true => Some(free.partition_point(|other| other.key > page.key)),
            false => from_the_ends.find(|&at| free[at].key == page.key),
        };
        let at = at.expect("the page is free");
        let ring = &mut self.rings[id as usize];
        ring.free.remove(at);
        ring.pages -= 1;
        if let Some(bin) = ring.bin {
            self.bins.vacate_if(bin.into(), ring.free.is_empty());
        }
        if ring.pages == 0 {
            match ring.bin {
                Some(bin) => self.bins.set_head(bin.into(), NONE),
                None => _ = self.exact.remove(&page.size),
            }
            self.spare.push(id);
        }
        if page.preallocated {
            let (size, count) = self.preallocated;
            self.preallocated = if count > 1 { (size, count - 1) } else { (0, 0) };
        }
    }

    #[inline(always)]
    pub(super) fn put(&mut self, block: Block) {
        let ring = &mut self.rings[block.token as usize];
        if let Some(bin) = ring.bin {
            self.bins.occupy(bin.into());
        }
        let page = Free { size: block.size, key: block.page };
        if self.is_stable { ring.insert_sorted(page) } else { ring.free.push_back(page) }
    }

    /// Finds a page of `size..=largest` bytes, preferring the lowest bucket and the newest page in
    /// it. Returns the ring, from which `take` then gets that page.
    #[inline(always)]
    pub(super) fn find(&mut self, size: u64, largest: u64) -> Option<u32> {
        let id = if size < self.exact_from {
            self.bins.head(self.bins.first_from(bin_of(size))?)
        } else {
            self.ring_of(size)
        };
        match self.rings[id as usize].free.back() {
            Some(page) if page.size >= size && page.size <= largest => Some(id),
            _ => self.search(size, largest),
        }
    }

    /// Takes the newest page of a ring.
    #[inline(always)]
    pub(super) fn take(&mut self, id: u32) -> Option<Block> {
        let ring = &mut self.rings[id as usize];
        let page = *ring.free.back()?;
        if let Some(bin) = ring.bin {
            self.bins.vacate_if(bin.into(), ring.free.len() == 1);
        }
        ring.free.pop_back();
        Some(Block::new(page.key, 0, page.size).with_token(id))
    }

    /// Takes the given page, if it is free. The rings must be stable.
    pub(super) fn take_page(&mut self, page: Page) -> Option<Block> {
        let id = self.ring_of(page.size);
        let ring = &mut self.rings[id as usize];
        let at = ring.free.binary_search_by(|other| page.key.cmp(&{ other.key })).ok()?;
        ring.free.remove(at);
        if let Some(bin) = ring.bin {
            self.bins.vacate_if(bin.into(), ring.free.is_empty());
        }
        Some(Block::new(page.key, 0, page.size).with_token(id))
    }

    fn search(&mut self, size: u64, largest: u64) -> Option<u32> {
        let largest = largest.max(self.preallocated.0);
        if size >= self.exact_from {
            return self.search_ring(self.ring_of(self.preallocated.0), size, largest);
        }
        let first = self.bins.first_from(bin_of(size))?;
        self.search_ring(self.bins.head(first), size, largest).or_else(|| {
            let second = self.bins.first_from(first + 1)?;
            self.search_ring(self.bins.head(second), size, largest)
        })
    }

    /// Looks among the newest pages of a ring for one that fits, and makes it the newest.
    #[inline(always)]
    fn search_ring(&mut self, id: u32, size: u64, largest: u64) -> Option<u32> {
        let ring = &mut self.rings[id as usize];
        if ring.largest < size || ring.smallest > largest {
            return None;
        }
        let (len, free) = (ring.free.len(), &mut ring.free);
        let fits = |&at: &usize| (size..=largest).contains(&{ free[at].size });
        let at = (len.saturating_sub(PROBES)..len).rev().find(fits)?;
        (at + 1..len).for_each(|at| free.swap(at - 1, at));
        Some(id)
    }

    pub(super) fn validate(&self) -> Result<(), String> {
        let mut occupied = Vec::new();
        for (id, ring) in (0..).zip(&self.rings) {
            ensure!(ring.free.capacity() >= ring.pages, "ring {id} has no room for its pages");
            for &Free { size, key } in &ring.free {
                let in_place =
                    self.ring_of(size) == id && (ring.smallest..=ring.largest).contains(&size);
                ensure!(in_place, "page {key} is in the wrong ring");
            }
            let is_sorted = ring.free.iter().rev().is_sorted_by_key(|page| page.key);
            ensure!(is_sorted || !self.is_stable, "ring {id} is out of order");
            occupied.extend(ring.bin.filter(|_| !ring.free.is_empty()).map(usize::from));
        }
        occupied.sort_unstable();
        ensure!(self.bins.occupied(0).eq(occupied), "the bitmap does not match the rings");
        Ok(())
    }
}

/// A factor of at least one, in sixteenths.
#[derive(Clone, Copy, Debug)]
pub(super) struct Factor(u64);

impl Factor {
    pub(super) const fn new(factor: f64) -> Self {
        Self((factor * 16.0) as u64)
    }

    #[inline(always)]
    pub(super) fn times(self, size: u64) -> u64 {
        (size.saturating_mul(self.0) / 16).max(size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rings_with(pages: u32) -> Rings {
        let mut rings = Rings::new(None);
        (0..pages).for_each(|key| rings.add(Page::new(key, 4096)));
        rings
    }

    fn take(rings: &mut Rings, size: u64) -> Option<Block> {
        rings.find(size, size).and_then(|ring| rings.take(ring))
    }

    #[test]
    fn pages_are_reused_from_one_end_and_swept_from_the_other() {
        let mut rings = rings_with(4);
        rings.remove(Page::new(0, 4096));
        assert_eq!(take(&mut rings, 4096).map(|block| block.page), Some(3));
        assert!(rings.rings[1].free.iter().map(|page| page.key).eq([1, 2]));
        rings.validate().unwrap();
    }

    #[test]
    fn a_ring_has_room_for_the_pages_that_are_in_use() {
        let mut rings = rings_with(0);
        let add_and_take = |key| {
            rings.add(Page::new(key, 4096));
            take(&mut rings, 4096).unwrap()
        };
        let blocks: Vec<Block> = (0..100).map(add_and_take).collect();
        let capacity = rings.rings[1].free.capacity();
        blocks.into_iter().for_each(|block| rings.put(block));
        assert_eq!(rings.rings[1].free.capacity(), capacity);
    }

    #[test]
    fn validation_names_each_broken_rule() {
        type Damage = fn(&mut Rings);
        let damages: [(&str, Damage); 4] = [
            ("no room", |rings| rings.rings[1].pages = 1000),
            ("wrong ring", |rings| rings.rings[1].largest = 0),
            ("wrong ring", |rings| rings.bins.set_head(bin_of(4096), NONE)),
            ("bitmap", |rings| rings.bins.occupy(0)),
        ];
        for (complaint, damage) in damages {
            let mut rings = rings_with(2);
            damage(&mut rings);
            assert!(rings.validate().unwrap_err().contains(complaint), "{complaint}");
        }
    }

    #[test]
    fn the_ring_of_an_emptied_bucket_serves_another() {
        let mut rings = rings_with(1);
        rings.remove(Page::new(0, 4096));
        rings.add(Page::new(0, 1 << 20));
        assert_eq!((rings.rings.len(), rings.find(4096, 8192)), (2, None));
        rings.validate().unwrap();
    }
}
