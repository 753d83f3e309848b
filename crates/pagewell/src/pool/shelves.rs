//! Whole free pages, listed by size. Each list is reused from its warm end.

use alloc::boxed::Box;
use alloc::string::String;
use alloc::vec::Vec;

use hashbrown::HashMap;

use super::bins::{Bins, NONE, bin_of};
use super::{Block, Page, ensure};
use crate::slab::push_snugly;

/// How many pages of the request's own bin are tried before a larger bin is.
const PROBES: usize = 8;

/// The entry of a page is at its key plus one.
#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    size: u64,
    newer: u32,
    older: u32,
}

#[derive(Debug)]
pub(super) struct Shelves {
    entries: Vec<Entry>,
    bins: Box<Bins>,
    /// If sizes must match exactly, they are listed here and not in `bins`: the newest free page of
    /// each size, and how many pages have it.
    exact: Option<HashMap<u64, (u32, u32)>>,
    /// Smaller pages are in `bins` even so. They were cut short of the smallest class, to a size
    /// that no request names.
    exact_from: u64,
    /// Preallocated pages serve any request that fits, so a search goes on up to their size.
    preallocated: (u64, u32),
}

impl Shelves {
    pub(super) fn new(exact_from: Option<u64>) -> Self {
        Self {
            entries: alloc::vec![Entry::default()],
            bins: Bins::new(),
            exact: exact_from.map(|_| HashMap::new()),
            exact_from: exact_from.unwrap_or(0),
            preallocated: (0, 0),
        }
    }

    /// The exact lists, if pages of `size` are in them.
    #[inline(always)]
    fn exact(&mut self, size: u64) -> Option<&mut HashMap<u64, (u32, u32)>> {
        self.exact.as_mut().filter(|_| size >= self.exact_from)
    }

    pub(super) fn add(&mut self, page: Page) {
        while self.entries.len() < page.key as usize + 2 {
            push_snugly(&mut self.entries, Entry::default());
        }
        if let Some(exact) = self.exact(page.size) {
            exact.entry(page.size).or_insert((NONE, 0)).1 += 1;
        }
        if page.preallocated {
            self.preallocated = (self.preallocated.0.max(page.size), self.preallocated.1 + 1);
        }
        self.put(page.key, page.size);
    }

    pub(super) fn remove(&mut self, page: Page) {
        self.unlink(page.key + 1);
        if let Some(exact) = self.exact(page.size) {
            exact.entry(page.size).and_replace_entry_with(|_, (head, pages)| {
                (pages > 1).then_some((head, pages - 1))
            });
        }
        if page.preallocated {
            let (size, count) = self.preallocated;
            self.preallocated = if count > 1 { (size, count - 1) } else { (0, 0) };
        }
    }

    #[inline(always)]
    pub(super) fn put(&mut self, key: u32, size: u64) {
        let entry = key + 1;
        let older = match self.exact(size) {
            None => self.bins.push(bin_of(size), entry),
            Some(exact) => {
                exact.get_mut(&size).map_or(NONE, |list| core::mem::replace(&mut list.0, entry))
            }
        };
        self.entries[entry as usize] = Entry { size, newer: NONE, older };
        self.entries[older as usize].newer = entry;
    }

    #[inline(always)]
    fn unlink(&mut self, entry: u32) -> u64 {
        let Entry { size, newer, older } = self.entries[entry as usize];
        self.entries[older as usize].newer = newer;
        if newer != NONE {
            self.entries[newer as usize].older = older;
        } else if let Some(exact) = self.exact(size) {
            exact.entry(size).and_modify(|list| list.0 = older);
        } else {
            self.bins.pop(bin_of(size), older);
        }
        size
    }

    /// Takes a page of `size..=largest` bytes, from the lowest bin that has one.
    #[inline(always)]
    pub(super) fn take(&mut self, size: u64, largest: u64) -> Option<Block> {
        let fits = |entry: &u32| (size..=largest).contains(&self.entries[*entry as usize].size);
        let quick = match self.exact.as_ref().filter(|_| size >= self.exact_from) {
            None => Some(self.bins.head(self.bins.first_from(bin_of(size))?)).filter(fits),
            Some(exact) => exact.get(&size).map(|list| list.0).filter(|&head| head != NONE),
        };
        let entry = quick.or_else(|| self.search(size, largest))?;
        Some(Block::new(entry - 1, 0, self.unlink(entry)))
    }

    fn search(&self, size: u64, largest: u64) -> Option<u32> {
        let allowed = size..=largest.max(self.preallocated.0);
        let fits = |entry: &u32| allowed.contains(&self.entries[*entry as usize].size);
        if let Some(exact) = self.exact.as_ref().filter(|_| size >= self.exact_from) {
            return self.list(exact.get(&self.preallocated.0)?.0).next().filter(fits);
        }
        let bins = self.bins.occupied(bin_of(size)).take(2);
        bins.flat_map(|bin| self.list(self.bins.head(bin)).take(PROBES)).find(fits)
    }

    fn list(&self, head: u32) -> impl Iterator<Item = u32> {
        let present = |entry: u32| (entry != NONE).then_some(entry);
        core::iter::successors(present(head), move |&entry| {
            present(self.entries[entry as usize].older)
        })
    }

    pub(super) fn validate(&self) -> Result<(), String> {
        ensure!(self.bins.is_consistent(), "the bitmap does not match the bins");
        let binned = self.bins.occupied(0).map(|bin| (self.bins.head(bin), bin));
        let exact = self.exact.iter().flatten().map(|(&size, list)| (list.0, bin_of(size)));
        for (head, bin) in binned.chain(exact) {
            let mut newer = NONE;
            for id in self.list(head) {
                let entry = &self.entries[id as usize];
                ensure!(
                    entry.newer == newer && bin_of(entry.size) == bin,
                    "page {} is listed wrongly",
                    id - 1
                );
                newer = id;
            }
        }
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
