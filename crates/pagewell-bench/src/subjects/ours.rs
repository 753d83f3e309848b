//! pagewell, through its public thread-safe handles, with the preset as it ships.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use pagewell::storage::{SimStorage, SimStream};
use pagewell::{ComputeStorage, Handle, MemoryManagement, Preset, Request, StreamId};
use pagewell_cuda::CudaStorage;
use pagewell_cuda::cudarc::driver::CudaContext;
use pagewell_trace::{Counted, Trace};

use crate::harness::Subject;

type Step = Box<dyn Fn(&[u16])>;

pub struct Pagewell<S: ComputeStorage> {
    memory: MemoryManagement<Counted<S>>,
    streams: Vec<StreamId>,
    step: Step,
}

impl<S: ComputeStorage> Pagewell<S> {
    fn new(
        trace: &Trace,
        storage: S,
        preset: Preset,
        stream: impl Fn(u16) -> Result<S::Stream>,
        step: Step,
    ) -> Result<Self> {
        let memory = MemoryManagement::new(Counted::new(storage), preset)?;
        let others =
            (1..trace.streams()).map(|number| Ok(memory.register_stream(stream(number)?)?));
        let streams = [Ok(StreamId::DEFAULT)].into_iter().chain(others).collect::<Result<_>>()?;
        Ok(Self { memory, streams, step })
    }
}

impl Pagewell<SimStorage> {
    pub fn simulated(trace: &Trace, preset: Preset) -> Result<Self> {
        let (storage, device) = {
            let storage = SimStorage::new();
            (storage.clone(), storage)
        };
        let step = move |next: &[u16]| {
            device.step();
            next.iter().for_each(|&stream| device.keep_busy(SimStream::new(stream)));
        };
        Self::new(trace, storage, preset, |number| Ok(SimStream::new(number)), Box::new(step))
    }
}

impl Pagewell<CudaStorage> {
    /// The GPU is idle, as it is for the CUDA peers.
    pub fn on_cuda(trace: &Trace, context: &Arc<CudaContext>) -> Result<Self> {
        Self::new(
            trace,
            CudaStorage::new(context)?,
            Preset::Auto,
            |_| Ok(context.new_stream()?.into()),
            Box::new(|_| {}),
        )
    }
}

impl<S: ComputeStorage> Subject for Pagewell<S> {
    type Allocation = Handle<Counted<S>>;
    const PATIENCE: Duration = Duration::MAX;

    #[inline]
    fn alloc(&mut self, bytes: u64, stream: u16) -> Self::Allocation {
        self.memory
            .reserve_with(Request::new(bytes).on(self.streams[usize::from(stream)]))
            .expect("pagewell serves the trace")
    }

    fn use_on(&mut self, handle: &Self::Allocation, stream: u16) {
        handle.use_on(self.streams[usize::from(stream)]).expect("the stream is registered");
    }

    fn step(&mut self, next: &[u16]) {
        (self.step)(next);
    }

    fn accounts(&mut self) -> (Option<u64>, Option<u64>) {
        let counts = self.memory.storage().counts();
        (Some(counts.peak_bytes_reserved), Some(counts.storage_calls))
    }
}
