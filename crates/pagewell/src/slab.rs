//! A table whose keys are small, dense and used again.

use alloc::vec::Vec;
use core::ops::{Index, IndexMut};

#[derive(Debug)]
pub(crate) struct Slab<T> {
    entries: Vec<Option<T>>,
    /// Has room for every key, so `remove` never allocates.
    vacant: Vec<u32>,
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), vacant: Vec::new() }
    }
}

impl<T> Slab<T> {
    pub(crate) fn insert(&mut self, value: T) -> u32 {
        if let Some(key) = self.vacant.pop() {
            self.entries[key as usize] = Some(value);
            return key;
        }
        push_snugly(&mut self.entries, Some(value));
        self.vacant.reserve_exact(self.entries.capacity());
        self.entries.len() as u32 - 1
    }

    pub(crate) fn remove(&mut self, key: u32) -> T {
        let value = self.entries[key as usize].take().expect("the key is in use");
        self.vacant.push(key);
        value
    }

    pub(crate) fn get(&self, key: u32) -> Option<&T> {
        self.entries.get(key as usize)?.as_ref()
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len() - self.vacant.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        (0..).zip(&self.entries).filter_map(|(key, entry)| Some((key, entry.as_ref()?)))
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.entries.iter_mut().flatten()
    }
}

impl<T> Index<u32> for Slab<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, key: u32) -> &T {
        self.entries[key as usize].as_ref().expect("the key is in use")
    }
}

impl<T> IndexMut<u32> for Slab<T> {
    #[inline(always)]
    fn index_mut(&mut self, key: u32) -> &mut T {
        self.entries[key as usize].as_mut().expect("the key is in use")
    }
}

/// Pushes, growing by a quarter rather than doubling: these tables have a row for each allocation.
pub(crate) fn push_snugly<T>(table: &mut Vec<T>, value: T) {
    if table.len() == table.capacity() {
        table.reserve_exact(table.len() / 4 + 8);
    }
    table.push(value);
}
