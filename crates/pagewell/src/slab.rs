//! A table whose keys are small, dense and used again.

use alloc::vec::Vec;
use core::ops::{Index, IndexMut};

#[derive(Debug)]
enum Entry<T> {
    Used(T),
    /// A vacant entry, with the next key of the free list.
    Vacant(u32),
}

#[derive(Debug)]
pub(crate) struct Slab<T> {
    entries: Vec<Entry<T>>,
    /// The key that was vacated last or, if none is vacant, the number of entries.
    next: u32,
    len: u32,
}

impl<T> Default for Slab<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), next: 0, len: 0 }
    }
}

impl<T> Slab<T> {
    pub(crate) fn insert(&mut self, value: T) -> u32 {
        let key = self.next;
        if key as usize == self.entries.len() {
            if self.entries.len() == self.entries.capacity() {
                self.entries.reserve_exact(room_to_add(self.entries.len()));
            }
            self.entries.push(Entry::Vacant(key + 1));
        }
        match core::mem::replace(&mut self.entries[key as usize], Entry::Used(value)) {
            Entry::Vacant(next) => {
                self.next = next;
                self.len += 1;
            }
            Entry::Used(_) => unreachable!("the next key is vacant"),
        }
        key
    }

    /// It never allocates.
    pub(crate) fn remove(&mut self, key: u32) -> T {
        let vacant = Entry::Vacant(self.next);
        let Entry::Used(value) = core::mem::replace(&mut self.entries[key as usize], vacant) else {
            not_in_use()
        };
        self.next = key;
        self.len -= 1;
        value
    }

    pub(crate) fn get(&self, key: u32) -> Option<&T> {
        if let Entry::Used(value) = self.entries.get(key as usize)? { Some(value) } else { None }
    }

    pub(crate) fn len(&self) -> usize {
        self.len as usize
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        (0..self.entries.len() as u32).filter_map(|key| Some((key, self.get(key)?)))
    }

    pub(crate) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        let entries = self.entries.iter_mut();
        entries.filter_map(|entry| if let Entry::Used(value) = entry { Some(value) } else { None })
    }
}

#[cold]
fn not_in_use() -> ! {
    panic!("the key is not in use")
}

impl<T> Index<u32> for Slab<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, key: u32) -> &T {
        let Some(Entry::Used(value)) = self.entries.get(key as usize) else { not_in_use() };
        value
    }
}

impl<T> IndexMut<u32> for Slab<T> {
    #[inline(always)]
    fn index_mut(&mut self, key: u32) -> &mut T {
        let Some(Entry::Used(value)) = self.entries.get_mut(key as usize) else { not_in_use() };
        value
    }
}

/// How many rows to add to a full table of `rows`. Tables with a row for each allocation grow by an
/// eighth, because doubling would waste too much host memory.
pub(crate) fn room_to_add(rows: usize) -> usize {
    rows / 8 + 8
}
