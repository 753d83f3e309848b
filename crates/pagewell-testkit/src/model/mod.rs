//! The shadow model: it plays a runtime, and checks the manager's contracts from outside.
//!
//! It shares no code with the pools. It learns where memory is from bindings and from the calls
//! that reach the storage. Every allocation gets work on the device, which finishes only when the
//! sequence says so; the simulated device then notices any reuse or release that comes too early.

mod allocation;
mod audit;
mod ceiling;
mod ledger;
mod others;
mod owning;
mod placing;
mod run;
mod sleep;
mod undeclared;
mod upkeep;
mod waits;
mod work;

use std::collections::{HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use pagewell::storage::{Limits, SimFence, SimResource, SimStorage, SimStream};
use pagewell::{Error, GraphPool, MemoryLock, MemoryManagement, PageId, StreamId};

use self::allocation::Allocation;
use self::ledger::Ledger;
use self::work::{Encoder, Graph, Recording};
use crate::failure::{Checked, ensure};
use crate::sequence::{Device, Op, Verb, fault};
use crate::{Failure, Fault, FaultyStorage, Reach, Sequence};

type Storage = FaultyStorage<SimStorage>;

/// The slow checks run once in this many operations.
const THOROUGH_EVERY: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Stream {
    id: StreamId,
    device: SimStream,
}

/// What a lock names: a page, or else the allocation with this tag.
struct Lock {
    _guard: MemoryLock<Storage>,
    page: Option<SimResource>,
    tag: u64,
}

pub(crate) struct Model {
    device: SimStorage,
    storage: Storage,
    limits: Limits,
    /// `None` once the sequence has dropped it.
    memory: Option<MemoryManagement<Storage>>,
    ledger: Ledger,
    allocations: Vec<Allocation>,
    locks: Vec<Lock>,
    /// Each is registered when it is first named.
    streams: [Option<Stream>; 4],
    /// Registrations so far.
    registered: u16,
    /// The streams whose memory may be used anywhere, with the undeclared work that each has yet to wait for.
    undeclared: HashMap<SimStream, Vec<SimFence>>,
    fences: Vec<SimFence>,
    encoders: [Option<Encoder>; 2],
    recording: Option<Recording>,
    graphs: Vec<Graph>,
    graph_pools: [GraphPool; 2],
    /// The last work on memory of those pools. All such work is kept in one order, as they require.
    pooled_work: Option<SimFence>,
    asleep: bool,
    /// The present operation may take memory from under live allocations, as a sleep does.
    may_empty: bool,
    /// The devices that have been granted access.
    peers: Vec<u32>,
    /// Names allocations and batches.
    serial: u64,
    handle_ids: HashSet<u64>,
    /// The resource of each page id that was seen, and whether its release was announced.
    page_ids: HashMap<PageId, (SimResource, bool)>,
    announced: Arc<Mutex<Vec<PageId>>>,
    limit: Option<u64>,
    /// A multiple of the live peak.
    ceiling: f64,
    /// The configuration promises that a request adds no wait while there is room.
    never_waits: bool,
    own_waits: Arc<AtomicU64>,
    max_cached: Option<u64>,
    peak_live: u64,
    peak_held: u64,
    /// No growable buffer has copied, so the model knows every reserve that was made.
    exact: bool,
    /// Injected faults before the present operation.
    faults_before: u64,
    /// The present operation may wait for the device.
    may_wait: bool,
    reach: Reach,
}

impl Model {
    pub(crate) fn run(sequence: &Sequence, fault: Option<Fault>) -> Checked<Reach> {
        let run = || {
            let mut model = Self::new(&sequence.device);
            let blocks_unmapping = fault.as_ref().is_some_and(Fault::blocks_unmapping);
            fault.into_iter().for_each(|fault| model.storage.inject(fault));
            if model.start(sequence)? {
                for (at, op) in sequence.ops.iter().enumerate() {
                    let place = |why: Failure| why.within(format_args!("operation {at}, `{op}`"));
                    model.step(op).map_err(place)?;
                    if !sequence.quiet {
                        model.audit(at % THOROUGH_EVERY == THOROUGH_EVERY - 1).map_err(place)?;
                    }
                }
            } else if blocks_unmapping && model.device.stats().mappings > 0 {
                return model.finish_stranded();
            }
            model.finish().map_err(|why| why.within("at the end"))
        };
        catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("");
            Err(Failure::new(format_args!("a panic: {text}")))
        })
    }

    fn new(device: &Device) -> Self {
        let (limits, device) = (device.limits, device.open());
        let storage = FaultyStorage::new(device.clone());
        storage.state().events = Some(Vec::new());
        let default = Stream { id: StreamId::DEFAULT, device: SimStream::DEFAULT };
        Self {
            device,
            storage,
            limits,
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
            ceiling: f64::INFINITY,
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

    /// Makes the manager. Returns false if an injected fault prevented that.
    fn start(&mut self, sequence: &Sequence) -> Checked<bool> {
        let memory = match MemoryManagement::new(self.storage.clone(), sequence.config.clone()) {
            Ok(memory) => memory,
            Err(_) if self.faulted() => return Ok(false),
            Err(error) => return Err(error.into()),
        };
        let announced = self.announced.clone();
        memory
            .on_release(move |page| announced.lock().expect("nothing panics under it").push(page));
        (self.limit, self.ceiling) = (memory.usage().limit, ceiling::factor(&sequence.config));
        match waits::promise(&sequence.config, &self.limits) {
            waits::Promise::Ceiling => {}
            promise => {
                (self.never_waits, self.ceiling) =
                    (promise == waits::Promise::NoWait, f64::INFINITY)
            }
        }
        self.memory = Some(memory);
        self.absorb().map(|()| true)
    }

    fn step(&mut self, op: &Op) -> Checked {
        use Verb as V;
        if self.asleep && sleep::needs_memory(op.verb) {
            self.step(&Op { verb: V::Wake, ..*op })?;
            if self.asleep {
                return Ok(());
            }
        }
        self.faults_before = self.storage.faults();
        self.may_wait = self.memory.is_none()
            || matches!(op.verb, V::Reserve | V::Trim | V::Cap | V::Limit | V::Compact | V::Close)
            || matches!(op.verb, V::Growable | V::Resize | V::Sleep | V::Wake);
        let asleep = self
            .memory
            .iter()
            .filter(|_| self.asleep)
            .map(|it| it.totals().bytes_asleep)
            .sum::<u64>();
        let held = self.storage.bytes_reserved();
        let peak = std::mem::replace(&mut self.storage.state().peak_bytes, held);
        self.peak_held = self.peak_held.max(peak);
        match op.verb {
            V::Reserve | V::TryReserve => self.reserve_and_check_waits(op)?,
            V::Adopt => self.adopt(op)?,
            V::Growable => self.reserve_growable(op)?,
            V::Resize => self.resize(op)?,
            V::Compact => self.compact(op)?,
            V::Drop => self.drop_keeper(op)?,
            V::Clone | V::Slice | V::Bind => self.add_keeper(op)?,
            V::Export => self.export(op)?,
            V::Lock => self.lock(op)?,
            V::Unlock => self.unlock(op.item),
            V::Use => self.use_on(op)?,
            V::AllowUndeclared => self.allow_undeclared_uses(op)?,
            V::UseUndeclared => self.use_undeclared(op)?,
            V::Finish => self.finish_fence(op),
            V::Step => self.device.step(),
            V::Retire => self.retire(op)?,
            V::Record => self.record(op)?,
            V::Submit | V::Discard => self.end_encoder(op.scope, op.verb == V::Submit)?,
            V::Capture => self.capture(op)?,
            V::EndCapture => self.end_capture(op.item % 4 != 3)?,
            V::Replay => self.replay(op)?,
            V::DropGraph => self.drop_graph(op.item),
            V::Cleanup => self.memory.iter().for_each(MemoryManagement::cleanup),
            V::Trim => self.trim()?,
            V::Cap => self.set_max_cached(op)?,
            V::Limit => self.set_limit(op)?,
            // At its end a manager rightly leaks what a failing storage keeps it from releasing.
            V::Fail if self.memory.is_none() => {}
            V::Fail => self.storage.inject(fault(op.item, op.kind)),
            V::Heal => self.storage.heal(),
            V::Close => self.close()?,
            V::Sleep => self.sleep(op)?,
            V::Wake => self.wake()?,
            V::Share => self.share(op)?,
            V::Grant => self.grant(op)?,
        }
        self.reach.operations += 1;
        self.absorb()?;
        let peak = self.storage.state().peak_bytes;
        ensure!(
            peak <= self.limit.unwrap_or(u64::MAX).max(held + asleep),
            "{peak} bytes pass the limit"
        );
        Ok(())
    }

    /// Whether an injected fault has struck in the present operation.
    fn faulted(&self) -> bool {
        self.storage.faults() > self.faults_before
    }

    /// Lets a storage error pass if it was injected. Returns true if the call succeeded.
    fn tolerate(&self, outcome: Result<(), Error>) -> Checked<bool> {
        match outcome {
            Err(Error::Storage(_)) if self.faulted() => Ok(false),
            outcome => Ok(outcome.map(|()| true)?),
        }
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// The position of the allocation that `item` picks among those that `admit` lets through.
    fn pick(&self, item: u64, admit: impl Fn(&Allocation) -> bool) -> Option<usize> {
        let admitted = || (0..self.allocations.len()).filter(|&at| admit(&self.allocations[at]));
        admitted().nth(index(item, admitted().count())?)
    }

    /// Forgets the allocations that claim nothing any more.
    fn forget_unclaimed(&mut self) {
        self.allocations
            .retain(|allocation| allocation.is_live() || !allocation.batches.is_empty());
    }
}

/// What `item` picks among `count` things.
fn index(item: u64, count: usize) -> Option<usize> {
    item.checked_rem(count as u64).map(|at| at as usize)
}
