//! Orders the launches of a graph with other work on the buffers that the graph uses.
//!
//! A graph may use thousands of buffers, so a launch does not record each buffer's events. It
//! records a single event for the whole graph. Other work on one of the buffers waits for that
//! event, and adds the buffer to a list that the next launch waits for.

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
    /// The buffers that other streams have used since the latest launch, which the next launch must
    /// wait for. The key is the address of the `Tracked`.
    due: Mutex<HashMap<usize, Arc<Tracked>>>,
    /// The graphs on other streams that share a buffer with this graph, where at least one of the
    /// two writes the buffer.
    rivals: Mutex<Vec<Weak<Self>>>,
    /// Buffers that were dropped while their own stream was in this capture. That stream could not
    /// wait for their events then, so they are kept until the capture ends.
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

    /// Makes the next launch wait for the buffer's events, as they stand at the time of that
    /// launch.
    pub(crate) fn follow(&self, buffer: &Arc<Tracked>) {
        if !self.is_over.load(Ordering::Acquire) {
            lock(&self.due).insert(Arc::as_ptr(buffer).addr(), buffer.clone());
        }
    }

    /// Makes every launch of either graph wait for the latest launch of the other.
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
