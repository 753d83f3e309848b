//! The cache of wgpu's bind groups.
//!
//! A group is known by the places that it binds, and not by the allocations that lie there. So the
//! cache keeps no memory from being reused, and a later allocation in the same place finds the
//! group again. A group is evicted when one of its pages is released, or when the cache is full.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard};

use pagewell::{Error, PageId};

use crate::aliases::WgpuMemory;
use crate::lock::lock;

/// Sizes and offsets can vary without end while no page is released, so the cache needs a bound.
/// This many groups take some tens of mebibytes on the host.
const CAPACITY: usize = 1 << 15;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub(super) layout: wgpu::BindGroupLayout,
    /// The number, page, offset and size of each binding.
    pub(super) bindings: Vec<(u32, PageId, u64, u64)>,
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

    fn insert(&mut self, key: Key, group: wgpu::BindGroup) {
        self.created += 1;
        if self.cached.contains_key(&key) {
            return;
        }
        while self.len() >= CAPACITY {
            self.advance_hand();
        }
        let key = Arc::new(key);
        self.by_page.extend(key.bindings.iter().map(|&(_, page, ..)| (page, self.created)));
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
        key.bindings.iter().for_each(|&(_, page, ..)| _ = self.by_page.remove(&(page, number)));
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

    /// The groups, without those of released pages.
    pub(super) fn groups(&self) -> MutexGuard<'_, Groups> {
        let released = std::mem::take(&mut *lock(&self.released));
        let mut groups = lock(&self.groups);
        released.into_iter().for_each(|page| groups.evict_page(page));
        groups
    }

    /// The cached group for `key`, or else a new one from `create`. The caller holds the pages.
    pub(super) fn get(
        &self,
        key: Key,
        create: impl FnOnce(&Key) -> Result<wgpu::BindGroup, Error>,
    ) -> Result<wgpu::BindGroup, Error> {
        if let Some(cached) = lock(&self.groups).cached.get_mut(&key) {
            cached.is_used = true;
            return Ok(cached.group.clone());
        }
        create(&key).inspect(|group| self.groups().insert(key, group.clone()))
    }

    pub(super) fn clear(&self) {
        let mut groups = self.groups();
        *groups = Groups { created: groups.created, ..Groups::default() };
    }
}
