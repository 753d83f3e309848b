//! The model's state, and the queries that its operations share.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use pagewell::storage::{Limits, SimFence, SimResource, SimStorage, SimStream, StorageError};
use pagewell::{Error, GraphPool, MemoryLock, MemoryManagement, PageId, StreamId};

use super::allocation::Allocation;
use super::batch::{Encoder, Graph, Recording};
use super::device::{Storage, Stream};
use super::ledger::Ledger;
use crate::failure::Checked;
use crate::faulty::FaultyStorage;
use crate::reach::Reach;
use crate::sequence::device::Device;

/// A lock, and what it holds: `page` if the allocation lies in one, or else the allocation with
/// `tag`.
pub(super) struct Lock {
    pub(super) _guard: MemoryLock<Storage>,
    pub(super) page: Option<SimResource>,
    pub(super) tag: u64,
}

pub(super) struct Model {
    pub(super) device: SimStorage,
    pub(super) storage: Storage,
    pub(super) limits: Limits,
    /// The device may refuse an address range, which memory on the host needs too.
    pub(super) has_few_addresses: bool,
    /// The manager, or `None` once the sequence has dropped it.
    pub(super) memory: Option<MemoryManagement<Storage>>,
    pub(super) ledger: Ledger,
    pub(super) allocations: Vec<Allocation>,
    pub(super) locks: Vec<Lock>,
    /// The streams that operations can name. Each is registered when an operation first names it.
    pub(super) streams: [Option<Stream>; 4],
    /// The number of streams that have been registered so far, including retired ones.
    pub(super) registered: u16,
    /// The streams that allow undeclared uses. Each has the fences of the undeclared uses of its
    /// memory that it has not yet waited for.
    pub(super) undeclared: HashMap<SimStream, Vec<SimFence>>,
    pub(super) fences: Vec<SimFence>,
    pub(super) encoders: [Option<Encoder>; 2],
    pub(super) recording: Option<Recording>,
    pub(super) graphs: Vec<Graph>,
    pub(super) graph_pools: [GraphPool; 2],
    /// The fence of the latest work on any graph pool's memory. The next such work waits for it,
    /// because the graphs of a pool must run one at a time.
    pub(super) pooled_work: Option<SimFence>,
    pub(super) asleep: bool,
    /// Whether the present operation may unmap the memory of live allocations, as a sleep does.
    pub(super) may_empty: bool,
    /// The devices that have been granted access.
    pub(super) peers: Vec<u32>,
    /// The latest serial number. Each allocation and each batch gets a new one.
    pub(super) serial: u64,
    pub(super) handle_ids: HashSet<u64>,
    /// The resource of each page id that was seen, and whether its release was announced.
    pub(super) page_ids: HashMap<PageId, (SimResource, bool)>,
    pub(super) announced: Arc<Mutex<Vec<PageId>>>,
    pub(super) limit: Option<u64>,
    /// The configuration's `spill`, and whether an offload has moved anything.
    pub(super) spill: u64,
    pub(super) has_offloaded: bool,
    /// The ceiling on the footprint, as a multiple of the peak of live bytes.
    pub(super) ceiling: f64,
    /// Each stream may have that much.
    pub(super) ceiling_is_per_stream: bool,
    /// The configuration promises that a request adds no wait while there is room.
    pub(super) never_waits: bool,
    pub(super) own_waits: Arc<AtomicU64>,
    pub(super) max_cached: Option<u64>,
    pub(super) peak_live: u64,
    pub(super) peak_held: u64,
    /// True until a growable buffer that copies is resized. Such a resize reserves memory that the
    /// model does not see, so some counters can no longer be checked exactly.
    pub(super) exact: bool,
    /// The number of faults that had been injected before the present operation.
    pub(super) faults_before: u64,
    /// The present operation may wait for the device.
    pub(super) may_wait: bool,
    pub(super) reach: Reach,
}

impl Model {
    pub(super) fn new(device: &Device) -> Self {
        let has_few_addresses = device.addresses.is_some();
        let (limits, device) = (device.limits, device.open());
        let storage = FaultyStorage::new(device.clone());
        storage.state().events = Some(Vec::new());
        let default = Stream { id: StreamId::DEFAULT, device: SimStream::DEFAULT };
        Self {
            device,
            storage,
            limits,
            has_few_addresses,
            memory: None,
            ledger: Ledger::default(),
            allocations: Vec::new(),
            locks: Vec::new(),
            streams: [Some(default), None, None, None],
            registered: 0,
            undeclared: HashMap::new(),
            fences: Vec::new(),
            encoders: [None, None],
            recording: None,
            graphs: Vec::new(),
            graph_pools: Default::default(),
            pooled_work: None,
            asleep: false,
            may_empty: false,
            peers: Vec::new(),
            serial: 0,
            handle_ids: HashSet::new(),
            page_ids: HashMap::new(),
            announced: Arc::default(),
            limit: None,
            spill: 0,
            has_offloaded: false,
            ceiling: f64::INFINITY,
            ceiling_is_per_stream: false,
            never_waits: false,
            own_waits: Arc::default(),
            max_cached: None,
            peak_live: 0,
            peak_held: 0,
            exact: true,
            faults_before: 0,
            may_wait: true,
            reach: Reach { sequences: 1, ..Reach::default() },
        }
    }

    /// Whether an injected fault has struck in the present operation.
    pub(super) fn faulted(&self) -> bool {
        self.storage.faults() > self.faults_before
    }

    /// Returns true if the call succeeded, and false if an injected fault made it fail. Any other
    /// error fails the run.
    pub(super) fn tolerate(&self, outcome: Result<(), Error>) -> Checked<bool> {
        match outcome {
            Err(Error::Storage(_)) if self.faulted() => Ok(false),
            outcome => Ok(outcome.map(|()| true)?),
        }
    }

    /// As `tolerate`, for a move to or from the host, which may also fail for lack of addresses.
    pub(super) fn tolerate_move(&self, outcome: Result<(), Error>) -> Checked<bool> {
        match outcome {
            Err(Error::Storage(StorageError::Failed(why)))
                if self.has_few_addresses && why.contains("no addresses") =>
            {
                Ok(false)
            }
            outcome => self.tolerate(outcome),
        }
    }

    pub(super) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// The position of the allocation that `item` picks among those that `admit` lets through.
    pub(super) fn pick(&self, item: u64, admit: impl Fn(&Allocation) -> bool) -> Option<usize> {
        let admitted = || (0..self.allocations.len()).filter(|&at| admit(&self.allocations[at]));
        admitted().nth(index(item, admitted().count())?)
    }

    /// The serial number of the graph that `stream` is being captured into, if there is one.
    pub(super) fn capture_on(&self, stream: Stream) -> Option<u64> {
        let recording = self.recording.as_ref()?;
        recording.streams.contains(&stream).then_some(recording.serial)
    }

    /// Whether a graph or an encoder exists. Either may hold dropped memory, which waiting for the
    /// device would not free.
    pub(super) fn has_batches(&self) -> bool {
        !self.graphs.is_empty() || self.encoders.iter().any(Option::is_some)
    }

    /// Forgets the allocations that are neither live nor used by a batch.
    pub(super) fn forget_unclaimed(&mut self) {
        self.allocations
            .retain(|allocation| allocation.is_live() || !allocation.batches.is_empty());
    }
}

/// The index that `item` picks among `count` things, or `None` if there are none.
pub(super) fn index(item: u64, count: usize) -> Option<usize> {
    item.checked_rem(count as u64).map(|at| at as usize)
}
