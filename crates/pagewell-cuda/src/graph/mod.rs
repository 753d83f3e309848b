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

/// A captured graph. Every pooled buffer that it uses stays untouched until it is dropped, even one
/// that was dropped before.
#[must_use]
pub struct PooledGraph {
    graph: CudaGraph,
    _memory: GraphMemory<CudaStorage>,
    launches: Arc<Launches>,
    included: Vec<PoolStream>,
}

impl PoolStream {
    /// Begins capturing this stream, which is not the default one, in thread-local mode. It first waits
    /// for the stream's work, since nothing can wait for that during the capture.
    pub fn begin_capture(&self) -> Result<GraphCapture, Error> {
        self.finish_work()?;
        self.start(self.pool().memory().begin_capture(&[self.id()])?)
    }

    /// Like [`begin_capture`](Self::begin_capture), and reuses the temporaries of the earlier graphs of
    /// `pool`. The caller makes the promises of
    /// [`begin_capture_in`](pagewell::MemoryManagement::begin_capture_in). Graphs of one stream are launched
    /// on it, so those never run at the same time.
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
    /// Says that another stream joins the capture, before it does so by waiting for this one. It
    /// first waits for that stream's work.
    pub fn include(&self, other: &PoolStream) -> Result<(), Error> {
        other.finish_work()?;
        self.capture.as_ref().map_or(Ok(()), |capture| capture.include(other.id()))?;
        other.set_capture_origin(Some(&self.stream));
        self.included.borrow_mut().push(other.clone());
        Ok(())
    }

    /// Ends the capture, and instantiates the graph. If that fails, the capture has ended too.
    pub fn finish(mut self) -> Result<PooledGraph, Error> {
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        // Another capture that this thread has open would otherwise forbid the instantiation.
        let _entered = enter(self.stream.context())?;
        // cudarc may return a deferred error without ending the capture, which the drop then does.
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
    /// Launches the graph on the stream that it was captured on. While cudarc tracks events, the launch is
    /// ordered with other streams' work on its buffers, as a kernel's would be. The later work of the streams
    /// that were included follows it.
    ///
    /// # Safety
    ///
    /// A launch borrows nothing, so the caller sees to this: all memory that the graph uses and the
    /// pool did not give is still alive, and no slice of a [`PinnedBuffer`](crate::PinnedBuffer) that
    /// it uses is borrowed, nor the [`inner`](crate::CudaBuffer::inner) slice of a buffer. No copy to another
    /// GPU still reads a buffer that it writes. If it shares a [`GraphPool`], no other graph of that is running.
    pub unsafe fn launch(&self) -> Result<(), Error> {
        self.launches.launch(|| lift("cuGraphLaunch", self.graph.launch()))?;
        let follow = |other: &PoolStream| other.stream().join(self.launches.stream().stream());
        Ok(lift("ordering two streams", self.included.iter().try_for_each(follow))?)
    }

    /// cudarc's graph.
    ///
    /// # Safety
    ///
    /// A launch through it needs what [`launch`](Self::launch) does, and is ordered with no other stream.
    pub unsafe fn inner(&self) -> &CudaGraph {
        &self.graph
    }
}

impl fmt::Debug for PooledGraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PooledGraph").finish_non_exhaustive()
    }
}
