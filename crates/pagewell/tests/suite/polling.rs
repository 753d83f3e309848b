//! When the manager polls a device that notices finished work only then. On wgpu a poll takes the
//! device's locks and runs the program's callbacks.

use std::sync::atomic::{AtomicU64, Ordering};

use pagewell::storage::{
    Limits, SimFence, SimPage, SimResource, SimStorage, SimStream, StorageError,
};
use pagewell::{ComputeStorage, MemoryKind, MemoryManagement, Preset, StreamId};

use crate::support::*;

struct Polled(SimStorage, AtomicU64);

impl ComputeStorage for Polled {
    type Page = SimPage;
    type Resource = SimResource;
    type Stream = SimStream;
    type Fence = SimFence;

    fn limits(&self, _: MemoryKind) -> Result<Limits, StorageError> {
        Ok(Limits::new(256, GIB))
    }
    fn create(&self, kind: MemoryKind, size: u64) -> Result<SimPage, StorageError> {
        self.0.create(kind, size)
    }
    fn release(&self, page: SimPage) {
        self.0.release(page);
    }
    fn resolve(&self, page: &SimPage) -> SimResource {
        self.0.resolve(page)
    }
    fn default_stream(&self) -> SimStream {
        SimStream::DEFAULT
    }
    fn record_fence(&self, stream: &SimStream) -> Result<SimFence, StorageError> {
        self.0.record_fence(stream)
    }
    fn poll_fence(&self, fence: &SimFence) -> Result<bool, StorageError> {
        self.0.poll_fence(fence)
    }
    fn wait_fence(&self, fence: &SimFence) -> Result<(), StorageError> {
        self.0.wait_fence(fence)
    }
    fn progress(&self) {
        self.1.fetch_add(1, Ordering::Relaxed);
    }
}

#[test]
fn a_miss_polls_only_while_freed_memory_awaits_the_device_and_never_in_a_capture() {
    let device = Device(SimStorage::new());
    let storage = Polled(device.clone(), AtomicU64::new(0));
    let memory = MemoryManagement::new(storage, Preset::Exclusive).unwrap();
    let mut live = Vec::new();
    let mut polls_in_a_miss = || {
        memory.storage().1.store(0, Ordering::Relaxed);
        live.push(memory.reserve(8 * MIB).unwrap());
        memory.storage().1.load(Ordering::Relaxed)
    };
    assert_eq!(polls_in_a_miss(), 0, "nothing is in flight");

    let (other, in_flight) = (SimStream::new(1), memory.reserve(MIB).unwrap());
    in_flight.use_on(memory.register_stream(other).unwrap()).unwrap();
    device.launch(other, &in_flight.bind());
    drop(in_flight);
    assert!(polls_in_a_miss() > 0, "a free awaits the other stream");

    let capture = memory.begin_capture(&[StreamId::DEFAULT]).unwrap();
    assert_eq!(polls_in_a_miss(), 0, "a capture is in progress");
    drop(capture);
}
