//! A storage with few abilities, whose calls a test can interrupt or count.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use pagewell::storage::{
    CopyRange, Limits, SimFence, SimPage, SimResource, SimStorage, SimStream, StorageError,
};
use pagewell::{ComputeStorage, MemoryKind};

use crate::support::GIB;

type Hook = Box<dyn FnOnce() -> bool + Send>;

#[derive(Default)]
pub struct Hooked {
    device: SimStorage,
    /// Runs before the next copy. If it returns true, the copy lands in a graph and is not run.
    pub before_copy: Mutex<Option<Hook>>,
    /// Runs before the next page is created. Creating the page fails unless it returns true.
    pub before_create: Mutex<Option<Hook>>,
    /// The calls to `progress`.
    pub polls: AtomicU64,
}

impl Hooked {
    pub fn new(device: SimStorage) -> Self {
        Self { device, ..Self::default() }
    }
}

impl ComputeStorage for Hooked {
    type Page = SimPage;
    type Resource = SimResource;
    type Stream = SimStream;
    type Fence = SimFence;

    fn limits(&self, _: MemoryKind) -> Result<Limits, StorageError> {
        Ok(Limits::new(256, GIB).with_copy())
    }
    fn create(&self, kind: MemoryKind, size: u64) -> Result<SimPage, StorageError> {
        let hook = self.before_create.lock().unwrap().take();
        if hook.is_some_and(|hook| !hook()) {
            return Err(StorageError::Failed("the hook gave up".into()));
        }
        self.device.create(kind, size)
    }
    fn release(&self, page: SimPage) {
        self.device.release(page);
    }
    fn resolve(&self, page: &SimPage) -> SimResource {
        self.device.resolve(page)
    }
    fn default_stream(&self) -> SimStream {
        SimStream::DEFAULT
    }
    fn record_fence(&self, stream: &SimStream) -> Result<SimFence, StorageError> {
        self.device.record_fence(stream)
    }
    fn poll_fence(&self, fence: &SimFence) -> Result<bool, StorageError> {
        self.device.poll_fence(fence)
    }
    fn wait_fence(&self, fence: &SimFence) -> Result<(), StorageError> {
        self.device.wait_fence(fence)
    }
    fn progress(&self) {
        self.polls.fetch_add(1, Ordering::Relaxed);
    }
    unsafe fn copy(
        &self,
        stream: &SimStream,
        copies: &[CopyRange<SimResource>],
    ) -> Result<(), StorageError> {
        let hook = self.before_copy.lock().unwrap().take();
        if hook.is_some_and(|hook| hook()) {
            return Ok(());
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.device.copy(stream, copies) }
    }
}
