//! Graph captures that callers begin on raw streams, without telling the pool.
//!
//! The pool notices a capture at the first call that involves one of its streams, and finds at a
//! later call that the capture has ended. It keeps the capture's memory until the driver reports
//! that the graph has been destroyed.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use pagewell::{Capture, GraphMemory, GraphPool, MemoryManagement};

use super::handle::Capturing;
use super::table::{Known, Streams};
use crate::captures::KnownCapture;
use crate::raw_error::{RawError, Result};
use crate::storage::CudaStorage;
use crate::sync::lock;

/// An `update` looks for destroyed graphs once in this many calls, or whenever it is `thorough`.
const CHECK_EVERY: u32 = 64;

struct Open {
    id: u64,
    capture: Capture<CudaStorage>,
    streams: Vec<Arc<Known>>,
    life: Life,
    _known: KnownCapture,
}

/// What decides how long a graph's memory is kept: until the graph has been destroyed, and all its
/// groups have been released.
struct Life {
    destroyed: Arc<AtomicBool>,
    groups: Vec<u64>,
    /// The graph pool that the graph shares, and the caller's number for that pool.
    pool: Option<(u64, GraphPool)>,
}

#[derive(Default)]
struct State {
    open: Vec<Open>,
    finished: Vec<(Life, GraphMemory<CudaStorage>)>,
    /// The groups that have not been released. An open group holds a capture with no streams, which
    /// stops the manager from touching fences while the group's captures may be in progress.
    groups: BTreeMap<u64, Option<(Capture<CudaStorage>, KnownCapture)>>,
    last_group: u64,
    calls: u32,
}

impl State {
    /// # Safety
    ///
    /// The capture is still in progress.
    unsafe fn open_capture(
        &self,
        memory: &MemoryManagement<CudaStorage>,
        seen: Capturing,
        pool: Option<u64>,
    ) -> Result<Open> {
        let lives = self
            .open
            .iter()
            .map(|open| &open.life)
            .chain(self.finished.iter().map(|(life, _)| life));
        let known =
            lives.filter_map(|life| life.pool.as_ref()).find(|(number, _)| Some(*number) == pool);
        let pool = known.cloned().or(pool.map(|number| (number, GraphPool::new())));
        let groups = self.groups.iter().filter(|(_, open)| open.is_some()).map(|(group, _)| *group);
        // SAFETY: the caller's promise is the same.
        let (destroyed, _known) = (unsafe { seen.watch() }?, memory.storage().note_capture());
        let capture = match &pool {
            Some((_, pool)) => memory.begin_capture_in(pool, &[])?,
            None => memory.begin_capture(&[])?,
        };
        let life = Life { destroyed, groups: groups.collect(), pool };
        Ok(Open { id: seen.id, capture, streams: Vec::new(), life, _known })
    }
}

#[derive(Default)]
pub(crate) struct NoticedCaptures {
    state: Mutex<State>,
    /// False while there is no graph, so that programs with none take no lock.
    any: AtomicBool,
}

impl fmt::Debug for NoticedCaptures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NoticedCaptures").finish_non_exhaustive()
    }
}

impl NoticedCaptures {
    /// Records that a registered stream is in a capture. If `pool` is given, the capture shares
    /// that graph pool from now on.
    ///
    /// # Safety
    ///
    /// The capture is still in progress.
    pub(crate) unsafe fn join(
        &self,
        memory: &MemoryManagement<CudaStorage>,
        stream: &Arc<Known>,
        seen: Capturing,
        pool: Option<u64>,
    ) -> Result<()> {
        let state = &mut *lock(&self.state);
        self.any.store(true, Ordering::Release);
        let at = state.open.iter().position(|open| open.id == seen.id);
        let suits =
            |at: usize| pool.is_none() || pool == state.open[at].life.pool.as_ref().map(|it| it.0);
        if !at.is_some_and(suits) {
            // SAFETY: the caller's promise is the same.
            let mut new = unsafe { state.open_capture(memory, seen, pool) }?;
            // The capture is changing pools. What it has reserved so far stays out of the new pool,
            // and is kept as if it belonged to a separate graph.
            if let Some(old) = at.map(|at| state.open.remove(at)) {
                state.finished.push((old.life, old.capture.finish()));
                new.streams = old.streams;
            }
            let included = new.streams.iter().try_for_each(|known| new.capture.include(known.id));
            state.open.push(new);
            included?;
        }
        for open in state.open.iter_mut().filter(|open| {
            open.id == seen.id && !open.streams.iter().any(|known| known.id == stream.id)
        }) {
            open.capture.include(stream.id)?;
            open.streams.push(stream.clone());
        }
        Ok(())
    }

    /// Ends the captures that are over, and frees the memory of the graphs that have been
    /// destroyed. Unless `thorough` is set, it looks for destroyed graphs only once in
    /// `CHECK_EVERY` calls. Returns true if it freed any graph's memory.
    pub(crate) fn update<V: Send + Sync + 'static>(
        &self,
        streams: &Streams<V>,
        thorough: bool,
    ) -> bool {
        self.any.load(Ordering::Acquire) && self.update_locked(lock(&self.state), streams, thorough)
    }

    /// A thorough update, unless another is in progress. That one may be running a callback which has called this.
    pub(crate) fn try_update<V: Send + Sync + 'static>(&self, streams: &Streams<V>) {
        if self.any.load(Ordering::Acquire)
            && let Ok(state) = self.state.try_lock()
        {
            self.update_locked(state, streams, true);
        }
    }

    fn update_locked<V: Send + Sync + 'static>(
        &self,
        mut guard: MutexGuard<'_, State>,
        streams: &Streams<V>,
        thorough: bool,
    ) -> bool {
        let state = &mut *guard;
        let still_in =
            |known: &Arc<Known>, id| streams.capture_of(known).is_some_and(|seen| seen.id == id);
        let over = state
            .open
            .extract_if(.., |open| !open.streams.iter().any(|known| still_in(known, open.id)));
        state.finished.extend(over.map(|open| (open.life, open.capture.finish())));
        state.calls = (state.calls + 1) % CHECK_EVERY;
        let mut dead = Vec::new();
        if thorough || state.calls == 0 {
            dead.extend(state.finished.extract_if(.., |(life, _)| {
                life.destroyed.load(Ordering::Acquire)
                    && !life.groups.iter().any(|group| state.groups.contains_key(group))
            }));
        }
        self.any.store(!state.open.is_empty() || !state.finished.is_empty(), Ordering::Release);
        // Freeing a graph's memory may run the caller's callbacks.
        drop(guard);
        !dead.is_empty()
    }

    pub(crate) fn begin_group(&self, memory: &MemoryManagement<CudaStorage>) -> Result<u64> {
        let state = &mut *lock(&self.state);
        state.last_group += 1;
        // No driver capture has begun yet, so the manager may still poll its fences. That is why
        // `begin_capture` comes before `note_capture`.
        let open = (memory.begin_capture(&[])?, memory.storage().note_capture());
        state.groups.insert(state.last_group, Some(open));
        Ok(state.last_group)
    }

    /// Whether a group is known to have had graphs of its own, and they have all been destroyed.
    pub(crate) fn are_destroyed(&self, group: u64) -> bool {
        let state = lock(&self.state);
        let mut lives = state
            .finished
            .iter()
            .map(|(life, _)| life)
            .filter(|life| life.groups == [group])
            .peekable();
        lives.peek().is_some() && lives.all(|life| life.destroyed.load(Ordering::Acquire))
    }

    pub(crate) fn end_group(&self, group: u64, release: bool) -> Result<()> {
        let mut state = lock(&self.state);
        *state.groups.get_mut(&group).ok_or_else(|| {
            RawError::Argument(format!("{group} is not a capture group of this manager"))
        })? = None;
        if release {
            state.groups.remove(&group);
        }
        Ok(())
    }
}
