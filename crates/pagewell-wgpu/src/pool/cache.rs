//! The cache of wgpu's bind groups.
//!
//! A group is known by the places that it binds, and not by the allocations that lie there. So the
//! cache keeps no memory from being reused, and a later allocation in the same place finds the
//! group again. A group is evicted when one of its pages is released, or when the cache is full.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};

use foldhash::HashMap;
use pagewell::PageId;

use crate::aliases::WgpuMemory;
use crate::lock::lock;

/// Sizes and offsets can vary without end while no page is released, so the cache needs a bound.
/// This many groups take some tens of mebibytes on the host.
const CAPACITY: usize = 1 << 15;

/// What one binding covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Range {
    pub(super) binding: u32,
    pub(super) page: PageId,
    pub(super) offset: u64,
    pub(super) size: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Key {
    /// The id of the layout.
    pub(super) layout: u64,
    pub(super) ranges: Vec<Range>,
}

#[derive(Debug)]
struct Cached {
    group: wgpu::BindGroup,
    /// Whether it has been used since the search for a group to evict last passed it.
    is_used: bool,
}

#[derive(Debug, Default)]
pub(super) struct Groups {
    cached: HashMap<Arc<Key>, Cached>,
    /// Groups are numbered in the order in which they were created.
    by_number: BTreeMap<u64, Arc<Key>>,
    by_page: BTreeSet<(PageId, u64)>,
    /// The number at which the next search for a group to evict starts.
    hand: u64,
    pub(super) created: u64,
}

impl Groups {
    pub(super) fn len(&self) -> usize {
        self.cached.len()
    }

    /// The caller holds the pages of the group, so none is released before it is indexed.
    pub(super) fn insert(&mut self, key: Key, group: wgpu::BindGroup) {
        self.created += 1;
        if self.cached.contains_key(&key) {
            return;
        }
        while self.len() >= CAPACITY {
            self.advance_hand();
        }
        let key = Arc::new(key);
        self.by_page.extend(key.ranges.iter().map(|range| (range.page, self.created)));
        self.by_number.insert(self.created, key.clone());
        self.cached.insert(key, Cached { group, is_used: false });
    }

    /// Evicts the next group, unless it has been used since the hand last passed it.
    fn advance_hand(&mut self) {
        let Some((&number, key)) = self.by_number.range(self.hand..).next() else {
            self.hand = 0;
            return;
        };
        self.hand = number + 1;
        if !self.cached.get_mut(key).is_some_and(|it| std::mem::take(&mut it.is_used)) {
            self.evict(number);
        }
    }

    fn evict(&mut self, number: u64) {
        let Some(key) = self.by_number.remove(&number) else { return };
        key.ranges.iter().for_each(|range| _ = self.by_page.remove(&(range.page, number)));
        self.cached.remove(&key);
    }

    fn evict_page(&mut self, page: PageId) {
        while let Some(&(_, number)) = self.by_page.range((page, 0)..=(page, u64::MAX)).next() {
            self.evict(number);
        }
    }
}

#[derive(Debug)]
pub(super) struct Cache {
    groups: Mutex<Groups>,
    /// The pages whose groups are yet to be evicted. The manager's callback cannot own the groups
    /// themselves, because in a browser they are not `Send`. They keep no memory meanwhile, since
    /// releasing a page destroys its buffer.
    released: Arc<Mutex<Vec<PageId>>>,
}

impl Cache {
    pub(super) fn new(memory: &WgpuMemory) -> Self {
        let released = Arc::<Mutex<Vec<PageId>>>::default();
        let list = Arc::downgrade(&released);
        memory.on_release(move |page| list.upgrade().iter().for_each(|it| lock(it).push(page)));
        Self { groups: Mutex::default(), released }
    }

    pub(super) fn evict_released(&self) {
        let released = std::mem::take(&mut *lock(&self.released));
        released.into_iter().for_each(|page| lock(&self.groups).evict_page(page));
    }

    /// The groups, without those of released pages.
    pub(super) fn groups(&self) -> MutexGuard<'_, Groups> {
        self.evict_released();
        lock(&self.groups)
    }

    pub(super) fn get(&self, key: &Key) -> Option<wgpu::BindGroup> {
        let mut groups = lock(&self.groups);
        let cached = groups.cached.get_mut(key)?;
        cached.is_used = true;
        Some(cached.group.clone())
    }

    pub(super) fn clear(&self) {
        let mut groups = self.groups();
        *groups = Groups { created: groups.created, ..Groups::default() };
    }
}
