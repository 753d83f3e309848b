//! Whole free pages, in one ring buffer for each size bucket.
//!
//! ```text
//!            swept <- [ oldest | ... | newest ] <-> freed and reused
//! ```
//!
//! Both ends take constant time. A ring has room for every page of its bucket, so a hit and a free
//! never allocate.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::string::String;
use alloc::vec::Vec;

use hashbrown::HashMap;

use super::bins::{Bins, NONE, bin_of};
use super::{Block, Page, ensure};
use crate::slab::push_snugly;

/// How many pages of the request's own bucket are tried before a larger bucket is.
const PROBES: usize = 8;

#[derive(Debug, Default)]
struct Ring {
    /// The keys of the free pages, the oldest at the front.
    free: VecDeque<u32>,
    /// The pages of the bucket, free or not.
    pages: usize,
    /// `None` for a bucket of one exact size.
    bin: Option<u16>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    size: u64,
    ring: u32,
}

#[derive(Debug)]
pub(super) struct Rings {
    /// By page key.
    entries: Vec<Entry>,
    /// The ring at `NONE` is always empty.
    rings: Vec<Ring>,
    /// Rings whose buckets have no page left.
    spare: Vec<u32>,
    /// The ring of each bin. A bin is occupied while its ring has a free page.
    bins: Box<Bins>,
    /// The ring of each size from `exact_from` up, where sizes must match exactly.
    exact: HashMap<u64, u32>,
    /// Smaller pages are in `bins` even so. They were cut short of the smallest class, to a size
    /// that no request names.
    exact_from: u64,
    /// The size and number of the preallocated pages, which serve any request that fits.
    preallocated: (u64, u32),
}

impl Rings {
    pub(super) fn new(exact_from: Option<u64>) -> Self {
        Self {
            entries: Vec::new(),
            rings: alloc::vec![Ring::default()],
            spare: Vec::new(),
            bins: Bins::new(),
            exact: HashMap::new(),
            exact_from: exact_from.unwrap_or(u64::MAX),
            preallocated: (0, 0),
        }
    }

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
        let ring = self.spare.pop().unwrap_or_else(|| {
            self.rings.push(Ring::default());
            self.rings.len() as u32 - 1
        });
        let bin = (size < self.exact_from).then(|| bin_of(size));
        self.rings[ring as usize].bin = bin.map(|bin| bin as u16);
        match bin {
            Some(bin) => self.bins.set_head(bin, ring),
            None => _ = self.exact.insert(size, ring),
        }
        ring
    }

    pub(super) fn add(&mut self, page: Page) {
        while self.entries.len() <= page.key as usize {
            push_snugly(&mut self.entries, Entry::default());
        }
        let ring = match self.ring_of(page.size) {
            NONE => self.add_ring(page.size),
            ring => ring,
        };
        self.entries[page.key as usize] = Entry { size: page.size, ring };
        let ring = &mut self.rings[ring as usize];
        ring.pages += 1;
        ring.free.reserve(ring.pages - ring.free.len());
        if page.preallocated {
            self.preallocated = (self.preallocated.0.max(page.size), self.preallocated.1 + 1);
        }
        self.put(page.key);
    }

    /// Removes a free page, in time that grows with its distance from the nearer end of its ring.
    /// The manager gives up the oldest pages first, so a sweep finds each at the front.
    pub(super) fn remove(&mut self, page: Page) {
        let id = self.entries[page.key as usize].ring;
        let free = &self.rings[id as usize].free;
        let mut from_the_ends = (0..free.len()).flat_map(|at| [at, free.len() - 1 - at]);
        let at = from_the_ends.find(|&at| free[at] == page.key).expect("the page is free");
        self.take_at(id, at);
        let ring = &mut self.rings[id as usize];
        ring.pages -= 1;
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
    pub(super) fn put(&mut self, key: u32) {
        let ring = &mut self.rings[self.entries[key as usize].ring as usize];
        ring.free.push_back(key);
        if let Some(bin) = ring.bin {
            self.bins.occupy(bin.into());
        }
    }

    /// Takes a page of `size..=largest` bytes: the newest of the lowest bucket that has one.
    #[inline(always)]
    pub(super) fn take(&mut self, size: u64, largest: u64) -> Option<Block> {
        let id = if size < self.exact_from {
            self.bins.head(self.bins.first_from(bin_of(size))?)
        } else {
            self.ring_of(size)
        };
        let ring = &mut self.rings[id as usize];
        let newest = ring.free.back().map(|&key| (key, self.entries[key as usize].size));
        let Some((key, bytes)) = newest.filter(|(_, bytes)| (size..=largest).contains(bytes))
        else {
            return self.search(size, largest);
        };
        ring.free.pop_back();
        if let Some(bin) = ring.bin {
            self.bins.vacate_if(bin.into(), ring.free.is_empty());
        }
        Some(Block::new(key, 0, bytes))
    }

    fn search(&mut self, size: u64, largest: u64) -> Option<Block> {
        let allowed = size..=largest.max(self.preallocated.0);
        let probe = |id: u32| {
            let free = &self.rings[id as usize].free;
            let fits = |&at: &usize| allowed.contains(&self.entries[free[at] as usize].size);
            (0..free.len()).rev().take(PROBES).find(fits).map(|at| (id, at))
        };
        let (id, at) = if size < self.exact_from {
            self.bins.occupied(bin_of(size)).take(2).find_map(|bin| probe(self.bins.head(bin)))
        } else {
            probe(self.ring_of(self.preallocated.0))
        }?;
        self.take_at(id, at)
    }

    fn take_at(&mut self, id: u32, at: usize) -> Option<Block> {
        let ring = &mut self.rings[id as usize];
        let key = ring.free.remove(at)?;
        if let Some(bin) = ring.bin {
            self.bins.vacate_if(bin.into(), ring.free.is_empty());
        }
        Some(Block::new(key, 0, self.entries[key as usize].size))
    }

    pub(super) fn validate(&self) -> Result<(), String> {
        let mut occupied = Vec::new();
        for (id, ring) in (0..).zip(&self.rings) {
            ensure!(ring.free.capacity() >= ring.pages, "ring {id} has no room for its pages");
            for &key in &ring.free {
                let entry = self.entries[key as usize];
                let in_place = entry.ring == id && self.ring_of(entry.size) == id;
                ensure!(in_place, "page {key} is in the wrong ring");
            }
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
    pub(super) fn new(factor: f64) -> Self {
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

    #[test]
    fn pages_are_reused_from_one_end_and_swept_from_the_other() {
        let mut rings = rings_with(4);
        rings.remove(Page::new(0, 4096));
        assert_eq!(rings.take(4096, 4096).map(|block| block.page), Some(3));
        assert_eq!(rings.rings[1].free, [1, 2]);
        rings.validate().unwrap();
    }

    #[test]
    fn a_ring_has_room_for_the_pages_that_are_in_use() {
        let mut rings = rings_with(0);
        for key in 0..100 {
            rings.add(Page::new(key, 4096));
            rings.take(4096, 4096).unwrap();
        }
        let capacity = rings.rings[1].free.capacity();
        (0..100).for_each(|key| rings.put(key));
        assert_eq!(rings.rings[1].free.capacity(), capacity);
    }

    #[test]
    fn the_ring_of_an_emptied_bucket_serves_another() {
        let mut rings = rings_with(1);
        rings.remove(Page::new(0, 4096));
        rings.add(Page::new(0, 1 << 20));
        assert_eq!((rings.rings.len(), rings.take(4096, 8192)), (2, None));
        rings.validate().unwrap();
    }
}
