//! cubecl's storage as pagewell's.
//!
//! cubecl queues tasks, and submits them later, so a fence is at first *unsubmitted*. It goes to wgpu
//! once the caller has had every stream submit.

use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Context, Poll, Waker};

use cubecl_server::storage::{ComputeStorage as CubeStorage, StorageId};
use pagewell::storage::{Limits, StorageError};
use pagewell::{ComputeStorage, MemoryKind};
use pagewell_wgpu::{WgpuFence, WgpuStorage, wgpu};

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Empty while it is unsubmitted.
type Fence = Arc<OnceLock<WgpuFence>>;

pub(crate) struct Pages<S> {
    pub(crate) storage: Arc<Mutex<S>>,
    limits: Limits,
    /// With none, every fence has passed. That is safe for one stream, since cubecl only drops a
    /// buffer, which wgpu then keeps for the work that uses it.
    queue: Option<WgpuStorage>,
    unsubmitted: Mutex<Vec<Fence>>,
}

impl<S: CubeStorage + 'static> Pages<S> {
    pub(crate) fn new(storage: Arc<Mutex<S>>, limits: Limits, queue: Option<WgpuStorage>) -> Self {
        Self { storage, limits, queue, unsubmitted: Mutex::default() }
    }

    /// Runs one of the manager's `async` calls to its end. Whenever it has made a fence, `submit` has
    /// cubecl submit the work of every stream.
    pub(crate) fn run<T>(&self, call: impl Future<Output = T>, mut submit: impl FnMut()) -> T {
        let mut call = pin!(call);
        loop {
            let progress = call.as_mut().poll(&mut Context::from_waker(Waker::noop()));
            let fences = std::mem::take(&mut *lock(&self.unsubmitted));
            if let Some(queue) = self.queue.as_ref().filter(|_| !fences.is_empty()) {
                submit();
                for fence in fences {
                    fence.get_or_init(|| queue.record_fence(&()).expect("it cannot fail on wgpu"));
                }
            }
            if let Poll::Ready(value) = progress {
                return value;
            }
        }
    }
}

impl<S: CubeStorage + 'static> ComputeStorage for Pages<S> {
    type Page = StorageId;
    type Resource = StorageId;
    type Stream = ();
    type Fence = Fence;

    fn limits(&self, _: MemoryKind) -> Result<Limits, StorageError> {
        Ok(self.limits)
    }

    fn create(&self, _: MemoryKind, size: u64) -> Result<StorageId, StorageError> {
        let device = self.queue.as_ref().map(WgpuStorage::device);
        let scope = device.map(|device| device.push_error_scope(wgpu::ErrorFilter::OutOfMemory));
        let created = lock(&self.storage).alloc(size);
        let answer =
            scope.map(|scope| pin!(scope.pop()).poll(&mut Context::from_waker(Waker::noop())));
        match created {
            Ok(page) if matches!(answer, Some(Poll::Ready(Some(_)))) => {
                self.release(page.id);
                Err(StorageError::OutOfMemory)
            }
            Ok(page) => Ok(page.id),
            Err(error) if error.may_succeed_after_reclaim() => Err(StorageError::OutOfMemory),
            Err(error) => Err(StorageError::Failed(error.to_string())),
        }
    }

    fn release(&self, page: StorageId) {
        let mut storage = lock(&self.storage);
        storage.dealloc(page);
        storage.flush();
    }

    fn resolve(&self, page: &StorageId) -> StorageId {
        *page
    }

    fn default_stream(&self) {}

    fn record_fence(&self, (): &()) -> Result<Fence, StorageError> {
        let fence = Fence::default();
        lock(&self.unsubmitted).push(fence.clone());
        Ok(fence)
    }

    fn poll_fence(&self, fence: &Fence) -> Result<bool, StorageError> {
        let Some(queue) = &self.queue else { return Ok(true) };
        fence.get().map_or(Ok(false), |fence| queue.poll_fence(fence))
    }

    fn wait_fence(&self, fence: &Fence) -> Result<(), StorageError> {
        let Some(queue) = &self.queue else { return Ok(()) };
        queue.wait_fence(
            fence.get().ok_or(StorageError::Unsupported("waiting for unsubmitted work"))?,
        )
    }

    /// It is pending only until [`run`](Self::run) has had the fence submitted.
    fn await_fence(&self, fence: &Fence, _: &mut Context<'_>) -> Poll<Result<(), StorageError>> {
        let unsubmitted = self.queue.is_some() && fence.get().is_none();
        if unsubmitted { Poll::Pending } else { Poll::Ready(self.wait_fence(fence)) }
    }

    fn progress(&self) {
        self.queue.iter().for_each(WgpuStorage::progress);
    }

    /// The streams share one queue, and `run` has the fence's work submitted before the stream that
    /// waits is given any.
    fn wait_on_device(&self, (): &(), _: &Fence) -> Result<(), StorageError> {
        Ok(())
    }
}
