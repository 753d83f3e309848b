//! Graph capture, with the memory that the graph uses.

mod launches;

use std::cell::RefCell;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use cudarc::driver::{CudaGraph, result, sys};
use pagewell::storage::StorageError;
use pagewell::{Capture, ComputeStorage, Error, GraphMemory, GraphPool};

pub(crate) use self::launches::Launches;
use crate::driver::{enter, lift};
use crate::{CudaStorage, KnownCapture, PoolStream};

/// A stream capture in progress. Buffers can be made and dropped in it. Dropping it ends the
/// capture and throws the graph away. It stays on the thread that began it, as the driver requires.
///
/// ```no_run
/// # let context = pagewell_cuda::context(0)?;
/// # let on = pagewell_cuda::CudaPool::shared(&context)?.on(&context.new_stream()?)?;
/// let mut output = on.alloc_zeros::<f32>(1024)?;
/// let capture = on.begin_capture()?;
/// on.stream().memcpy_dtod(&on.alloc_zeros::<f32>(1024)?, &mut output)?;
/// let graph = capture.finish()?; // the temporary stays untouched until this is dropped
/// // SAFETY: the graph uses only pooled device memory.
/// unsafe { graph.launch() }?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping it ends the capture"]
pub struct GraphCapture {
    stream: PoolStream,
    included: RefCell<Vec<PoolStream>>,
    /// `None` once it has ended.
    capture: Option<Capture<CudaStorage>>,
    known: Option<KnownCapture>,
    launches: Arc<Launches>,
    this_thread: PhantomData<*const ()>,
}

/// A captured graph. The memory of every pooled buffer that the graph uses is kept from reuse until
/// the graph is dropped, even if the buffer is dropped first.
#[must_use]
pub struct PooledGraph {
    graph: CudaGraph,
    _memory: GraphMemory<CudaStorage>,
    launches: Arc<Launches>,
    included: Vec<PoolStream>,
}

impl PoolStream {
    /// Begins capturing this stream, in thread-local mode. The default stream cannot be captured.
    /// It first waits for the stream's work, since nothing can wait for that work during the
    /// capture.
    pub fn begin_capture(&self) -> Result<GraphCapture, Error> {
        self.finish_work()?;
        self.start(self.pool().memory().begin_capture(&[self.id()])?)
    }

    /// Like [`begin_capture`](Self::begin_capture), and reuses the temporaries of the earlier
    /// graphs of `pool`. The caller makes the promises of
    /// [`begin_capture_in`](pagewell::MemoryManagement::begin_capture_in). A graph is launched on
    /// the stream that it was captured on, so graphs captured on one stream never run at the same
    /// time.
    pub fn begin_capture_in(&self, pool: &GraphPool) -> Result<GraphCapture, Error> {
        self.finish_work()?;
        self.start(self.pool().memory().begin_capture_in(pool, &[self.id()])?)
    }

    fn start(&self, capture: Capture<CudaStorage>) -> Result<GraphCapture, Error> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        let (known, launches) =
            (self.pool().memory().storage().note_capture(), Launches::new(self)?);
        lift("cuStreamBeginCapture", self.stream().begin_capture(mode))?;
        self.pool().change_captures(|captures| captures.push(launches.clone()));
        self.set_capture_origin(Some(self));
        Ok(GraphCapture {
            stream: self.clone(),
            included: RefCell::default(),
            capture: Some(capture),
            known: Some(known),
            launches,
            this_thread: PhantomData,
        })
    }

    pub(crate) fn finish_work(&self) -> Result<(), StorageError> {
        let storage = self.pool().memory().storage();
        if self.is_capturing() {
            return Ok(());
        }
        storage.wait_fence(&storage.record_fence(&self.stream().clone().into())?)
    }
}

impl GraphCapture {
    /// Declares that `other` will join the capture. Call it before `other` joins by waiting for the
    /// capturing stream. It first waits for the work of `other`.
    pub fn include(&self, other: &PoolStream) -> Result<(), Error> {
        other.finish_work()?;
        self.capture.as_ref().map_or(Ok(()), |capture| capture.include(other.id()))?;
        other.set_capture_origin(Some(&self.stream));
        self.included.borrow_mut().push(other.clone());
        Ok(())
    }

    /// Ends the capture, and instantiates the graph. The capture ends even if this call fails.
    pub fn finish(mut self) -> Result<PooledGraph, Error> {
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        // Another capture that this thread has open would otherwise forbid the instantiation.
        let _entered = enter(self.stream.context())?;
        // cudarc may return a deferred error without ending the capture. Our `Drop` then ends it.
        let graph = lift("cuStreamEndCapture", self.stream.stream().end_capture(flags))?;
        let (graph, capture) = graph
            .zip(self.capture.take())
            .ok_or_else(|| StorageError::Failed("the capture gave no graph".into()))?;
        Ok(PooledGraph {
            graph,
            _memory: capture.finish(),
            launches: self.launches.clone(),
            included: self.included.get_mut().clone(),
        })
    }
}

impl Drop for GraphCapture {
    fn drop(&mut self) {
        let abandoned = self.capture.take();
        if abandoned.is_some() {
            // SAFETY: the stream is alive, and the graph, if there is one, is ours.
            let _ = unsafe {
                result::stream::end_capture(self.stream.stream().cu_stream())
                    .map(|graph| result::graph::destroy(graph))
            };
        }
        for stream in self.included.get_mut().iter().chain([&self.stream]) {
            stream.set_capture_origin(None);
        }
        let pool = self.stream.pool();
        pool.change_captures(|captures| captures.retain(|it| !Arc::ptr_eq(it, &self.launches)));
        self.launches.end_capture();
        if abandoned.is_some() {
            self.launches.end();
        }
        drop((abandoned, self.known.take()));
        pool.retire_unviewed();
        pool.drop_after_all_work(None);
    }
}

impl Drop for PooledGraph {
    fn drop(&mut self) {
        self.launches.end();
    }
}

impl PooledGraph {
    /// Launches the graph on the stream that it was captured on. While cudarc tracks events, the
    /// launch is ordered against other streams' work on the graph's buffers, as a kernel would be.
    /// Later work on the streams that were included in the capture waits for the launch.
    ///
    /// # Safety
    ///
    /// A launch borrows nothing, so the caller must ensure all of the following.
    ///
    /// Any memory that the graph uses and that did not come from the pool is still alive. No slice
    /// of a [`PinnedBuffer`](crate::PinnedBuffer) that the graph uses is borrowed, nor is the
    /// [`inner`](crate::CudaBuffer::inner) slice of any of its buffers. No copy to another GPU is
    /// still reading a buffer that the graph writes. If the graph shares a [`GraphPool`], no other
    /// graph of that pool is running.
    pub unsafe fn launch(&self) -> Result<(), Error> {
        self.launches.launch(|| lift("cuGraphLaunch", self.graph.launch()))?;
        let follow = |other: &PoolStream| other.stream().join(self.launches.stream().stream());
        Ok(lift("ordering two streams", self.included.iter().try_for_each(follow))?)
    }

    /// cudarc's graph.
    ///
    /// # Safety
    ///
    /// Launching the returned graph has the same requirements as [`launch`](Self::launch), and such
    /// a launch is not ordered against any other stream.
    pub unsafe fn inner(&self) -> &CudaGraph {
        &self.graph
    }
}

impl fmt::Debug for PooledGraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PooledGraph").finish_non_exhaustive()
    }
}
