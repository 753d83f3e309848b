//! Graph capture, with the memory that the graph uses.

use std::fmt;

use cudarc::driver::{CudaGraph, result, sys};
use pagewell::storage::StorageError;
use pagewell::{Capture, Error, GraphMemory};

use crate::driver::lift;
use crate::{CudaStorage, PoolStream};

/// A stream capture in progress. Buffers can be made and dropped in it. Dropping it ends the
/// capture and throws the graph away.
#[derive(Debug)]
#[must_use]
pub struct GraphCapture {
    stream: PoolStream,
    /// `None` once it has ended.
    capture: Option<Capture<CudaStorage>>,
}

/// A captured graph. Every pooled buffer that it uses stays untouched until it is dropped, even one
/// that was dropped before.
pub struct PooledGraph {
    graph: CudaGraph,
    _memory: GraphMemory<CudaStorage>,
    _stream: PoolStream,
}

impl PoolStream {
    /// Begins capturing this stream, which is not the default one, in thread-local mode.
    pub fn begin_capture(&self) -> Result<GraphCapture, Error> {
        let capture = self.pool().memory().begin_capture(&[self.id()])?;
        lift(
            "cuStreamBeginCapture",
            self.stream()
                .begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL),
        )?;
        Ok(GraphCapture { stream: self.clone(), capture: Some(capture) })
    }
}

impl GraphCapture {
    /// Says that another stream joins the capture, before it does so by waiting for this one.
    pub fn include(&self, other: &PoolStream) -> Result<(), Error> {
        self.capture.as_ref().map_or(Ok(()), |capture| capture.include(other.id()))
    }

    /// Ends the capture, and instantiates the graph.
    pub fn finish(mut self) -> Result<PooledGraph, Error> {
        let capture = self.capture.take();
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = lift("cuStreamEndCapture", self.stream.stream().end_capture(flags))?;
        let (graph, capture) = graph
            .zip(capture)
            .ok_or_else(|| StorageError::Failed("the capture gave no graph".into()))?;
        Ok(PooledGraph { graph, _memory: capture.finish(), _stream: self.stream.clone() })
    }
}

impl Drop for GraphCapture {
    fn drop(&mut self) {
        if self.capture.is_some() {
            // SAFETY: the stream is alive, and the graph, if there is one, is ours.
            let _ = unsafe {
                result::stream::end_capture(self.stream.stream().cu_stream())
                    .map(|graph| result::graph::destroy(graph))
            };
        }
    }
}

impl PooledGraph {
    /// Launches the graph on the stream that it was captured on.
    pub fn launch(&self) -> Result<(), Error> {
        Ok(lift("cuGraphLaunch", self.graph.launch())?)
    }

    /// cudarc's graph.
    pub fn inner(&self) -> &CudaGraph {
        &self.graph
    }
}

impl fmt::Debug for PooledGraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PooledGraph").finish_non_exhaustive()
    }
}
