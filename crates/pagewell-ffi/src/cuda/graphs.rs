//! Graph captures that C callers begin without telling us.
//!
//! A capture is noticed at the first call on one of its streams, is seen to have ended at a later
//! call, and keeps its memory until the driver reports that its graph is gone.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use pagewell::{Capture, GraphMemory, MemoryManagement};
use pagewell_cuda::{CudaStorage, KnownCapture};

use super::probe::Capturing;
use super::streams::{Known, Streams};
use crate::failure::{Failure, Result};
use crate::pointers::lock;

/// Finished graphs are checked once in this many allocations, and whenever it matters.
const CHECK_EVERY: u32 = 64;

struct Open {
    id: u64,
    capture: Capture<CudaStorage>,
    streams: Vec<Arc<Known>>,
    life: Life,
    _known: KnownCapture,
}

/// What keeps a graph's memory.
struct Life {
    destroyed: Arc<AtomicBool>,
    groups: Vec<u64>,
}

#[derive(Default)]
struct State {
    open: Vec<Open>,
    finished: Vec<(Life, GraphMemory<CudaStorage>)>,
    /// The groups that are not released. An open one has a capture of no stream, which keeps the
    /// manager from touching fences.
    groups: BTreeMap<u64, Option<Capture<CudaStorage>>>,
    last_group: u64,
    calls: u32,
}

#[derive(Default)]
pub(super) struct Graphs {
    state: Mutex<State>,
    /// False while there is no graph, so that programs with none take no lock.
    any: AtomicBool,
}

impl Graphs {
    /// Says that a registered stream is in a capture.
    ///
    /// # Safety
    ///
    /// The capture is still in progress.
    pub(super) unsafe fn join(
        &self,
        memory: &MemoryManagement<CudaStorage>,
        stream: &Arc<Known>,
        seen: Capturing,
    ) -> Result<()> {
        let mut state = lock(&self.state);
        self.any.store(true, Ordering::Release);
        if !state.open.iter().any(|open| open.id == seen.id) {
            let groups = state
                .groups
                .iter()
                .filter(|(_, open)| open.is_some())
                .map(|(group, _)| *group)
                .collect();
            // SAFETY: the caller's promise is the same.
            let life = Life { destroyed: unsafe { seen.watch() }?, groups };
            state.open.push(Open {
                id: seen.id,
                _known: memory.storage().note_capture(),
                capture: memory.begin_capture(&[])?,
                streams: Vec::new(),
                life,
            });
        }
        for open in state.open.iter_mut().filter(|open| {
            open.id == seen.id && !open.streams.iter().any(|known| known.id == stream.id)
        }) {
            open.capture.include(stream.id)?;
            open.streams.push(stream.clone());
        }
        Ok(())
    }

    /// Ends the captures that are over. Frees the memory of the graphs that are gone, if `thorough`
    /// and otherwise now and then. Returns true if it freed any.
    pub(super) fn update(&self, streams: &Streams, thorough: bool) -> bool {
        if !self.any.load(Ordering::Acquire) {
            return false;
        }
        let state = &mut *lock(&self.state);
        let still_in =
            |known: &Arc<Known>, id| streams.capture_of(known).is_some_and(|seen| seen.id == id);
        let over = state
            .open
            .extract_if(.., |open| !open.streams.iter().any(|known| still_in(known, open.id)));
        state.finished.extend(over.map(|open| (open.life, open.capture.finish())));
        let before = state.finished.len();
        state.calls = (state.calls + 1) % CHECK_EVERY;
        if thorough || state.calls == 0 {
            state.finished.retain(|(life, _)| {
                !life.destroyed.load(Ordering::Acquire)
                    || life.groups.iter().any(|group| state.groups.contains_key(group))
            });
        }
        self.any.store(!state.open.is_empty() || !state.finished.is_empty(), Ordering::Release);
        state.finished.len() < before
    }

    pub(super) fn begin_group(&self, memory: &MemoryManagement<CudaStorage>) -> Result<u64> {
        let state = &mut *lock(&self.state);
        state.last_group += 1;
        state.groups.insert(state.last_group, Some(memory.begin_capture(&[])?));
        Ok(state.last_group)
    }

    pub(super) fn end_group(&self, group: u64, release: bool) -> Result<()> {
        let mut state = lock(&self.state);
        *state.groups.get_mut(&group).ok_or_else(|| {
            Failure::argument(format!("{group} is not a capture group of this manager"))
        })? = None;
        if release {
            state.groups.remove(&group);
        }
        Ok(())
    }
}
