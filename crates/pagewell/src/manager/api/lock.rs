//! Keeps pages from being handed out or released.

use alloc::vec::Vec;
use core::fmt;

use super::{Binding, Handle, MemoryManagement};
use crate::error::Error;
use crate::manager::lane::{Backing, Lane};
use crate::manager::shared::Shared;
use crate::storage::ComputeStorage;
use crate::sync::Arc;

/// A set of pages, none of whose bytes are handed out or released until the lock is dropped.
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
    /// Each with its pool and key.
    pages: Vec<(Arc<Lane<S>>, usize, u32)>,
    ranges: Vec<Binding<S>>,
}

impl<S: ComputeStorage> MemoryManagement<S> {
    /// Makes a lock that names no page yet.
    pub fn lock(&self) -> MemoryLock<S> {
        MemoryLock { shared: self.shared().clone(), pages: Vec::new(), ranges: Vec::new() }
    }
}

impl<S: ComputeStorage> MemoryLock<S> {
    /// Names the page of an allocation. A virtual pool is all one range, so there it names just the
    /// allocation, as a binding would.
    pub fn add(&mut self, handle: &Handle<S>) -> Result<(), Error> {
        let lane = handle.slot.lane();
        let stream = crate::StreamId { lane: lane.index, serial: 0 };
        let lane = self
            .shared
            .lane(stream)
            .filter(|own| core::ptr::eq(&***own, lane))
            .ok_or(Error::ForeignHandle)?;
        let mut state = lane.lock();
        state.touch(handle.slot);
        let data = *state.slots.data(handle.slot);
        let instance = &mut state.pools[usize::from(data.pool)];
        if matches!(instance.pages[data.block.page].backing, Backing::Page(_)) {
            instance.lock_page(data.block.page);
            state.refresh();
            self.pages.push((lane.clone(), data.pool.into(), data.block.page));
        } else {
            drop(state);
            self.ranges.push(handle.bind());
        }
        Ok(())
    }
}

impl<S: ComputeStorage> Drop for MemoryLock<S> {
    fn drop(&mut self) {
        let mut tend = false;
        for (lane, pool, key) in self.pages.drain(..).rev() {
            let mut state = lane.lock();
            state.pools[pool].unlock_page(key);
            state.tick += 1;
            state.leave_page(pool, key);
            state.refresh();
            tend |= state.needs_tending();
        }
        if tend {
            self.shared.lock().tend();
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
