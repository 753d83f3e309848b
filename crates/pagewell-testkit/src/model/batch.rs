//! Batches: commands that are recorded now and run later, in an encoder or a graph.

use pagewell::{Capture, GraphMemory, Scope};

use super::device::{Storage, Stream};

/// Commands that are recorded and not yet submitted.
#[derive(Clone, Debug)]
pub(super) struct Encoder {
    pub(super) serial: u64,
    pub(super) scope: Scope,
    pub(super) stream: Stream,
}

/// A graph capture in progress.
pub(super) struct Recording {
    pub(super) serial: u64,
    /// The number of its graph pool, or zero for none.
    pub(super) pool: u64,
    pub(super) capture: Capture<Storage>,
    pub(super) streams: Vec<Stream>,
}

pub(super) struct Graph {
    pub(super) serial: u64,
    pub(super) _memory: GraphMemory<Storage>,
}
