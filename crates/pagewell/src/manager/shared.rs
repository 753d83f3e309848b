//! What the manager and every handle keep alive, and the way in and out of the central lock.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ops::{Deref, DerefMut};

use spin::Once;

use super::central::{Central, MAX_STREAMS};
use super::lane::Lane;
use crate::config::{Clock, Plan};
use crate::error::{Error, OutOfMemory};
use crate::request::StreamId;
use crate::storage::{ComputeStorage, PageId, StorageError};
use crate::sync::{Arc, LongGuard, LongLock, ShortLock, contain};

const CHUNK: usize = 64;

type Chunk<S> = Box<[Once<Arc<Lane<S>>>; CHUNK]>;
pub(super) type PressureCallback = Arc<dyn Fn(&OutOfMemory) + Send + Sync>;
pub(super) type ReleaseCallback = Arc<dyn Fn(PageId) + Send + Sync>;

pub(crate) struct Shared<S: ComputeStorage> {
    pub(super) storage: Arc<S>,
    central: LongLock<Central<S>>,
    /// The lanes again, where a hit can find them with no lock.
    lanes: [Once<Chunk<S>>; MAX_STREAMS / CHUNK],
    pub(super) clock: Option<Clock>,
    pub(super) on_pressure: ShortLock<Vec<PressureCallback>>,
    pub(super) on_release: ShortLock<Vec<ReleaseCallback>>,
    #[cfg(feature = "std")]
    pub(super) recorder: LongLock<Option<crate::Recorder>>,
}

impl<S: ComputeStorage> Shared<S> {
    pub(super) fn new(storage: S, plan: Plan, clock: Option<Clock>) -> Self {
        let storage = Arc::new(storage);
        Self {
            central: LongLock::new(Central::new(storage.clone(), plan, clock.clone())),
            storage,
            lanes: [const { Once::new() }; MAX_STREAMS / CHUNK],
            clock,
            on_pressure: ShortLock::new(Vec::new()),
            on_release: ShortLock::new(Vec::new()),
            #[cfg(feature = "std")]
            recorder: LongLock::new(None),
        }
    }

    pub(super) fn lock(&self) -> Locked<'_, S> {
        Locked { shared: self, guard: Some(self.central.lock()) }
    }

    /// The lane that a stream has or had. Its `serial` says whether it still has.
    #[inline]
    pub(super) fn lane(&self, stream: StreamId) -> Option<&Arc<Lane<S>>> {
        let index = stream.lane as usize;
        self.lanes.get(index / CHUNK)?.get()?[index % CHUNK].get()
    }

    pub(super) fn add_stream(self: &Arc<Self>, stream: S::Stream) -> Result<StreamId, Error> {
        let mut central = self.lock();
        let id = central.add_stream(stream, &Arc::downgrade(self))?;
        let index = id.lane as usize;
        let chunk =
            self.lanes[index / CHUNK].call_once(|| Box::new([const { Once::new() }; CHUNK]));
        chunk[index % CHUNK].call_once(|| central.lanes[index].clone());
        Ok(id)
    }

    /// The manager is gone: gives up the cache, and leaves the rest to the handles.
    pub(super) fn close(self: &Arc<Self>) {
        let mut central = self.lock();
        central.closed = true;
        for lane in &central.lanes {
            let mut state = lane.lock();
            state.closed = true;
            state.keep_alive = (state.gauge.now.count > 0).then(|| self.clone());
            state.refresh();
        }
        if !central.lanes.is_empty() {
            let _ = central.trim();
        }
    }
}

impl<S: ComputeStorage> Drop for Shared<S> {
    /// What cannot be shown to be safe is dropped without being released.
    fn drop(&mut self) {
        let mut central = self.lock();
        if central.lanes.is_empty() {
            return;
        }
        if central.trim().is_err() {
            let _ = central.trim();
        }
    }
}

/// The central lock. Callbacks that came due while it was held run when it is dropped.
pub(super) struct Locked<'a, S: ComputeStorage> {
    pub(super) shared: &'a Shared<S>,
    /// `None` only within `unlocked`.
    guard: Option<LongGuard<'a, Central<S>>>,
}

impl<S: ComputeStorage> Locked<'_, S> {
    fn unlock(&mut self) {
        let Some(mut guard) = self.guard.take() else { return };
        if guard.released.is_empty() {
            return;
        }
        let (released, orphans) =
            (core::mem::take(&mut guard.released), core::mem::take(&mut guard.orphans));
        drop(guard);
        let observers = self.shared.on_release.lock().clone();
        for page in released {
            observers.iter().for_each(|observer| _ = contain(|| observer(page)));
        }
        orphans.into_iter().for_each(|owner| _ = contain(|| drop(owner)));
    }

    /// Runs `call` with no lock held.
    pub(super) fn unlocked<T>(&mut self, call: impl FnOnce(&S) -> T) -> T {
        self.unlock();
        let result = call(&self.shared.storage);
        self.guard = Some(self.shared.central.lock());
        result
    }

    /// Lets the storage report finished work, and finishes what waited for it.
    pub(super) fn progress(&mut self) {
        if self.awaits_device() {
            self.unlocked(S::progress);
        }
        self.service();
    }

    /// Waits for the submitted work that anything freed is waiting for, and finishes it.
    pub(super) fn drain(&mut self) -> Result<(), StorageError> {
        if !self.awaits_device() {
            return Ok(());
        }
        let mut outcome = Ok(());
        for milestone in self.outstanding()? {
            match self.unlocked(|storage| storage.wait_fence(&milestone.1)) {
                Ok(()) | Err(StorageError::DeviceLost(_)) => self.reached(&milestone),
                Err(StorageError::Unsupported(_)) => {}
                Err(error) => outcome = Err(error),
            }
        }
        self.progress();
        outcome
    }

    /// Drains. That frees blocks, which may empty pages, so the caps are restored even if it fails.
    pub(super) fn drain_within_caps(&mut self) -> Result<(), StorageError> {
        let drained = self.drain();
        self.restore_caps();
        drained
    }

    /// Releases all that can be released, waiting for the device as needed.
    pub(super) fn trim(&mut self) -> Result<(), StorageError> {
        self.take_failure();
        self.progress();
        // Blocks in flight come first, because freeing them makes more pages idle.
        let blocks = self.drain();
        self.give_up_all();
        blocks.and(self.drain()).and(self.take_failure().map_or(Ok(()), Err))
    }
}

impl<S: ComputeStorage> Drop for Locked<'_, S> {
    fn drop(&mut self) {
        self.unlock();
    }
}

impl<S: ComputeStorage> Deref for Locked<'_, S> {
    type Target = Central<S>;

    fn deref(&self) -> &Central<S> {
        self.guard.as_ref().expect("the lock is held")
    }
}

impl<S: ComputeStorage> DerefMut for Locked<'_, S> {
    fn deref_mut(&mut self) -> &mut Central<S> {
        self.guard.as_mut().expect("the lock is held")
    }
}
