//! Keeps pages from being handed out or released.

use alloc::vec::Vec;
use core::fmt;

use super::{Binding, Handle, MemoryManagement};
use crate::error::Error;
use crate::manager::shared::Shared;
use crate::storage::{ComputeStorage, PageId};
use crate::stream::ManagerHooks;
use crate::sync::Arc;

/// Locks a set of pages. None of their bytes are handed out or released until the lock is dropped.
///
/// ```
/// # use pagewell::{MemoryManagement, Preset, storage::SimStorage};
/// # let memory = MemoryManagement::new(SimStorage::new(), Preset::Exclusive)?;
/// let input = memory.reserve(4096)?;
/// let page = input.bind().page_id();
/// let mut lock = memory.lock();
/// lock.add(&input)?;
/// drop(input);
/// assert_ne!(memory.reserve(4096)?.bind().page_id(), page);
/// # Ok::<(), pagewell::Error>(())
/// ```
#[must_use = "dropping it ends the lock"]
pub struct MemoryLock<S: ComputeStorage> {
    shared: Arc<Shared<S>>,
    /// The lane, pool and key of each locked page.
    pages: Vec<(u32, usize, u32)>,
    ranges: Vec<Binding<S>>,
}

impl<S: ComputeStorage> MemoryManagement<S> {
    /// Makes an empty lock. Add pages to it with [`MemoryLock::add`].
    pub fn lock(&self) -> MemoryLock<S> {
        MemoryLock { shared: self.shared().clone(), pages: Vec::new(), ranges: Vec::new() }
    }
}

impl<S: ComputeStorage> MemoryLock<S> {
    /// Locks the page that an allocation lies in. A virtual pool is one address range with no
    /// separate pages, so there this holds only the allocation itself, as a binding would.
    pub fn add(&mut self, handle: &Handle<S>) -> Result<(), Error> {
        if !self.shared.owns(handle) {
            return Err(Error::ForeignHandle);
        }
        let lane = handle.allocation.lane();
        let mut state = lane.lock();
        match state
            .lockable_page(&handle.allocation)
            .map(|(pool, key, page)| (pool, key, page.id, page.shared))
        {
            Some((pool, key, id, shared)) => {
                state.lock_page(pool, key);
                drop(state);
                self.pages.push((lane.index(), pool, key));
                if shared {
                    self.add_parts(pool, id);
                }
            }
            None => {
                drop(state);
                self.ranges.push(handle.bind());
            }
        }
        Ok(())
    }

    /// Locks every part of a page whose holes have been lent to other lanes. The central lock keeps
    /// the parts from changing lanes meanwhile.
    fn add_parts(&mut self, pool: usize, id: PageId) {
        let _central = self.shared.lock();
        for lane in self.shared.lanes.iter() {
            let mut state = lane.lock();
            let pages =
                state.stock.instance(pool).into_iter().flat_map(|instance| instance.pages().iter());
            let keys: Vec<u32> =
                pages.filter(|(_, page)| page.id == id).map(|(key, _)| key).collect();
            keys.iter().for_each(|&key| state.lock_page(pool, key));
            self.pages.extend(keys.into_iter().map(|key| (lane.index(), pool, key)));
        }
    }
}

impl<S: ComputeStorage> Drop for MemoryLock<S> {
    fn drop(&mut self) {
        let mut needs_service = false;
        for (lane, pool, key) in self.pages.drain(..).rev() {
            let mut state = self.shared.lanes[lane].lock();
            state.unlock_page(pool, key);
            needs_service |= state.needs_service();
        }
        if needs_service {
            self.shared.service();
        }
    }
}

impl<S: ComputeStorage> fmt::Debug for MemoryLock<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryLock")
            .field("pages", &(self.pages.len() + self.ranges.len()))
            .finish()
    }
}
