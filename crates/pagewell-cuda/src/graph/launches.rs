//! Orders the launches of a graph with other work on the buffers that the graph uses.
//!
//! A graph may use thousands of buffers, so a launch does not go through their events. It records one of
//! its own. Other work on one of those buffers waits for that, and has the next launch wait in turn.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaEvent, result};
use pagewell::storage::StorageError;

use crate::PoolStream;
use crate::buffer::Tracked;
use crate::driver::{call, enter, lift};
use crate::sync::lock;

/// The launches of one graph, from the start of its capture.
#[derive(Debug)]
pub(crate) struct Launches {
    stream: PoolStream,
    latest: CudaEvent,
    /// The buffers that other streams have used since the latest launch, by the address of their events.
    due: Mutex<HashMap<usize, Arc<Tracked>>>,
    /// The graphs of other streams that share a buffer with this one, which either writes.
    rivals: Mutex<Vec<Weak<Self>>>,
    /// Buffers whose own stream was in this capture at their drop, and could not wait for their events.
    parked: Mutex<Vec<Tracked>>,
    is_over: AtomicBool,
}

impl Launches {
    pub(super) fn new(stream: &PoolStream) -> Result<Arc<Self>, StorageError> {
        let latest = lift("cuEventCreate", stream.context().new_event(None))?;
        let (due, rivals, parked, is_over) = Default::default();
        Ok(Arc::new(Self { stream: stream.clone(), latest, due, rivals, parked, is_over }))
    }

    /// The stream that the graph is launched on.
    pub(crate) fn stream(&self) -> &PoolStream {
        &self.stream
    }

    /// Has the next launch follow the work that a buffer's events cover by then.
    pub(crate) fn follow(&self, buffer: &Arc<Tracked>) {
        if !self.is_over.load(Ordering::Acquire) {
            lock(&self.due).insert(Arc::as_ptr(buffer).addr(), buffer.clone());
        }
    }

    /// Has each of two graphs follow the other's latest launch.
    pub(crate) fn take_turns_with(self: &Arc<Self>, other: &Arc<Self>) {
        for (later, earlier) in [(self, other), (other, self)] {
            let (mut rivals, earlier) = (lock(&later.rivals), Arc::downgrade(earlier));
            rivals.retain(|known| known.strong_count() > 0 && !known.ptr_eq(&earlier));
            rivals.push(earlier);
        }
    }

    /// Makes `stream` wait for the latest launch.
    ///
    /// # Safety
    ///
    /// `stream` is live and, if it is a built-in handle, its context is current.
    pub(crate) unsafe fn precede(&self, stream: CUstream) -> Result<(), StorageError> {
        // SAFETY: the caller vouches for the stream, and the event is ours.
        unsafe { call!(cuStreamWaitEvent(stream, self.latest.cu_event(), 0)) }
    }

    /// Whether the graph has been dropped, and its last launch is done.
    pub(crate) fn are_finished(&self) -> bool {
        // SAFETY: the event is ours.
        let is_done = |_entered| unsafe { result::event::query(self.latest.cu_event()) }.is_ok();
        self.is_over.load(Ordering::Acquire) && enter(self.stream.context()).is_ok_and(is_done)
    }

    pub(super) fn launch(
        &self,
        launch: impl FnOnce() -> Result<(), StorageError>,
    ) -> Result<(), StorageError> {
        let (stream, _entered) = (self.stream.stream(), enter(self.stream.context())?);
        let due = std::mem::take(&mut *lock(&self.due));
        let rivals: Vec<_> = lock(&self.rivals).iter().filter_map(Weak::upgrade).collect();
        // SAFETY: the stream is alive, and its context is current.
        unsafe {
            due.values().try_for_each(|buffer| buffer.precede(stream.cu_stream()))?;
            rivals.iter().try_for_each(|rival| rival.precede(stream.cu_stream()))?;
        }
        launch()?;
        lift("cuEventRecord", self.latest.record(stream))
    }

    pub(crate) fn park(&self, buffer: Tracked) {
        lock(&self.parked).push(buffer);
    }

    pub(super) fn end_capture(&self) {
        let parked = std::mem::take(&mut *lock(&self.parked));
        drop(parked);
    }

    /// There will be no more launches.
    pub(super) fn end(&self) {
        self.is_over.store(true, Ordering::Release);
        let due = std::mem::take(&mut *lock(&self.due));
        drop(due);
    }
}
