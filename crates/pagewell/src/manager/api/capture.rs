//! Graph capture.

use core::fmt;

use super::MemoryManagement;
use crate::error::Error;
use crate::manager::shared::Shared;
use crate::request::StreamId;
use crate::scope::{GraphPool, Scope};
use crate::storage::ComputeStorage;
use crate::sync::Arc;

/// Declares that streams are being captured into a graph. Create it before the driver's capture
/// begins, and finish it after the driver's capture has ended.
///
/// In between, the manager touches no fence and releases no memory, because either would break the
/// capture. All memory that the captured streams reserve, bind or drop is held for the graph. A
/// temporary that is dropped during the capture may be reused by a later request of the same
/// capture.
///
/// A graph can be launched on any stream, so a capture gets only memory that no earlier work still
/// touches. To let it reuse the memory that a stream has cached, wait for that stream before you
/// begin the capture.
///
/// ```
/// # use pagewell::{MemoryManagement, Preset, StreamId, storage::SimStorage};
/// # let memory = MemoryManagement::new(SimStorage::new(), Preset::Auto)?;
/// let capture = memory.begin_capture(&[StreamId::DEFAULT])?;
/// drop(memory.reserve(16 << 20)?); // a temporary that the graph's kernels use
/// let graph_memory = capture.finish();
/// memory.trim()?;
/// assert_eq!(memory.usage().total.bytes_pending, 16 << 20);
/// drop(graph_memory); // along with the graph
/// memory.trim()?;
/// assert_eq!(memory.usage().total.bytes_reserved, 0);
/// # Ok::<(), pagewell::Error>(())
/// ```
#[must_use = "dropping it ends the capture"]
pub struct Capture<S: ComputeStorage> {
    shared: Arc<Shared<S>>,
    scope: Scope,
    pool: Option<Scope>,
}

/// Holds the memory that a captured graph uses. Drop it once the graph's last launch has been
/// queued. That launch must be on a stream that is registered with the manager.
#[must_use = "dropping it lets the graph's memory be reused"]
pub struct GraphMemory<S: ComputeStorage> {
    shared: Arc<Shared<S>>,
    scope: Scope,
    pool: Option<Scope>,
}

impl<S: ComputeStorage> MemoryManagement<S> {
    /// Begins a [`Capture`] of `streams`. More streams can be [included](Capture::include) later.
    /// If another thread is in [`compact`](Self::compact), this waits until that thread has
    /// submitted its current round of copies.
    pub fn begin_capture(&self, streams: &[StreamId]) -> Result<Capture<S>, Error> {
        self.capture(Scope::open(true), None, streams)
    }

    /// Begins a [`Capture`] that reuses the temporaries of the earlier graphs of `pool`. Capture
    /// the graphs on the same streams, largest first. Together they then need only as much memory
    /// as the largest.
    ///
    /// The caller promises two things:
    ///
    /// - No two graphs of the pool run at the same time.
    /// - Memory that was reserved in one capture, such as that graph's output, is not read after
    ///   another graph of the pool has run, until it has been written again. The other graph may
    ///   have overwritten it. The exception is a chain: graphs that run in the order of their
    ///   capture may pass results on, in allocations that are still live.
    ///
    /// ```
    /// # use pagewell::{GraphPool, MemoryManagement, Preset, StreamId, storage::SimStorage};
    /// # let memory = MemoryManagement::new(SimStorage::new(), Preset::Auto)?;
    /// let (pool, mut graphs) = (GraphPool::new(), Vec::new());
    /// for batch in [64, 32, 16] {
    ///     let capture = memory.begin_capture_in(&pool, &[StreamId::DEFAULT])?;
    ///     drop(memory.reserve(batch << 20)?);
    ///     graphs.push(capture.finish());
    /// }
    /// assert_eq!(memory.usage().total.bytes_reserved, 64 << 20);
    /// # Ok::<(), pagewell::Error>(())
    /// ```
    pub fn begin_capture_in(
        &self,
        pool: &GraphPool,
        streams: &[StreamId],
    ) -> Result<Capture<S>, Error> {
        let (scope, pool) = pool.add_graph();
        self.capture(scope, Some(pool), streams)
    }

    fn capture(
        &self,
        scope: Scope,
        pool: Option<Scope>,
        streams: &[StreamId],
    ) -> Result<Capture<S>, Error> {
        #[cfg(feature = "std")]
        self.shared().checking().iter().for_each(|checking| checking.prepare_capture());
        let copying = self.shared().copying.lock();
        let mut central = self.shared().lock();
        central.sleep.check_awake()?;
        central.service_within_caps();
        // Fences cannot be polled during a capture, so find out now which work has finished.
        for point in central.lanes.present_points(None) {
            if central.fences.passed(point) {
                central.lanes[point.lane].lock_untracked().stock.settle(point.tick);
            }
        }
        central.fences.begin_capture();
        drop((copying, central));
        let capture = Capture { shared: self.shared().clone(), scope, pool };
        streams.iter().try_for_each(|&stream| capture.include(stream)).map(|()| capture)
    }
}

impl<S: ComputeStorage> Capture<S> {
    /// Says that another stream has joined the capture.
    pub fn include(&self, stream: StreamId) -> Result<(), Error> {
        let (central, graph) = (self.shared.lock(), self.scope.state());
        let mut state = central.lanes[central.check_stream(stream)?].lock();
        if state.holds.capture().is_some_and(|other| !Arc::ptr_eq(other, graph)) {
            return Err(Error::InvalidState("the stream is already in another capture"));
        }
        state.join_capture(graph);
        Ok(())
    }

    /// Ends the capture, and keeps its memory for the graph. If no graph came of the capture, drop
    /// the `Capture` instead, which frees that memory.
    pub fn finish(self) -> GraphMemory<S> {
        GraphMemory {
            shared: self.shared.clone(),
            scope: self.scope.clone(),
            pool: self.pool.clone(),
        }
    }
}

impl<S: ComputeStorage> Drop for Capture<S> {
    fn drop(&mut self) {
        let mut central = self.shared.lock();
        for lane in central.lanes.iter() {
            if lane
                .lock_untracked()
                .holds
                .capture()
                .is_some_and(|graph| Arc::ptr_eq(graph, self.scope.state()))
            {
                lane.lock().leave_capture();
            }
        }
        central.fences.end_capture();
        // Dropping the scopes ends them, unless `finish` gave a `GraphMemory` clones of them.
        self.scope = Scope::new();
        self.pool = None;
        central.service_within_caps();
    }
}

impl<S: ComputeStorage> Drop for GraphMemory<S> {
    fn drop(&mut self) {
        self.scope.end();
        self.pool = None;
        self.shared.lock().service_within_caps();
    }
}

impl<S: ComputeStorage> fmt::Debug for Capture<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Capture").finish_non_exhaustive()
    }
}

impl<S: ComputeStorage> fmt::Debug for GraphMemory<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GraphMemory").finish_non_exhaustive()
    }
}
