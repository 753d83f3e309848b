//! Adapts cubecl's storage to pagewell's `ComputeStorage`.
//!
//! cubecl queues tasks and submits them later, so a wgpu fence would miss the tasks that are still
//! queued. A new fence is therefore only a placeholder, called *unsubmitted*. `Pages::run` records
//! the real wgpu fence after every stream has submitted its work.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::task::{Context, Poll, Waker};

use cubecl_server::storage::{ComputeStorage as CubeStorage, StorageId};
use pagewell::storage::{ByteRange, Inspector, Limits, StorageError};
use pagewell::{ComputeStorage, MemoryKind};
use pagewell_wgpu::{WgpuFence, WgpuStorage, wgpu};

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The wgpu fence, or nothing while the fence is unsubmitted.
type Fence = Arc<OnceLock<WgpuFence>>;

pub(crate) struct Pages<S: CubeStorage> {
    pub(crate) storage: Arc<Mutex<S>>,
    limits: Limits,
    /// `None` in a private manager, where every fence counts as passed. That is safe because such a
    /// manager has one stream, and cubecl releases a buffer only by dropping it. wgpu keeps a
    /// dropped buffer alive for the work that uses it.
    queue: Option<WgpuStorage>,
    unsubmitted: Mutex<Vec<Fence>>,
    /// For the check mode: how to find a page's buffer, and the buffer of each page.
    buffer_of: Option<fn(S::Resource) -> wgpu::Buffer>,
    buffers: Mutex<HashMap<StorageId, wgpu::Buffer>>,
}

impl<S: CubeStorage + 'static> Pages<S> {
    pub(crate) fn new(storage: Arc<Mutex<S>>, limits: Limits, queue: Option<WgpuStorage>) -> Self {
        Self {
            storage,
            limits,
            queue,
            unsubmitted: Mutex::default(),
            buffer_of: None,
            buffers: Mutex::default(),
        }
    }

    /// Lets the check mode reach the buffers.
    pub(crate) fn inspected(self, buffer_of: fn(S::Resource) -> wgpu::Buffer) -> Self {
        Self { buffer_of: Some(buffer_of), ..self }
    }

    /// The storage of the queue, and `ranges` in its terms.
    fn on_queue(
        &self,
        ranges: &[ByteRange<StorageId>],
    ) -> Result<(&WgpuStorage, Vec<ByteRange<wgpu::Buffer>>), StorageError> {
        let buffers = lock(&self.buffers);
        let convert = |it: &ByteRange<_>| {
            Some(ByteRange::new(buffers.get(&it.resource)?.clone(), it.offset, it.size))
        };
        let converted = self.queue.as_ref().zip(ranges.iter().map(convert).collect());
        converted.ok_or(StorageError::Unsupported("examining this memory"))
    }

    /// Runs one of the manager's `async` calls to its end. Whenever the call has made new fences,
    /// this calls `submit`, which makes every stream submit its work, and then records the fences
    /// on wgpu.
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
            Ok(page) => {
                let resource = self.buffer_of.zip(lock(&self.storage).get(&page).ok());
                lock(&self.buffers)
                    .extend(resource.map(|(buffer_of, it)| (page.id, buffer_of(it))));
                Ok(page.id)
            }
            Err(error) if error.may_succeed_after_reclaim() => Err(StorageError::OutOfMemory),
            Err(error) => Err(StorageError::Failed(error.to_string())),
        }
    }

    fn release(&self, page: StorageId) {
        lock(&self.buffers).remove(&page);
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

    /// Returns `Pending` until [`run`](Self::run) has recorded the fence on wgpu, and then blocks.
    fn await_fence(&self, fence: &Fence, _: &mut Context<'_>) -> Poll<Result<(), StorageError>> {
        let unsubmitted = self.queue.is_some() && fence.get().is_none();
        if unsubmitted { Poll::Pending } else { Poll::Ready(self.wait_fence(fence)) }
    }

    fn inspector(&self) -> Option<&dyn Inspector<StorageId, ()>> {
        self.queue.as_ref()?.inspector().and(self.buffer_of).and(Some(self))
    }

    fn progress(&self) {
        self.queue.iter().for_each(WgpuStorage::progress);
    }

    /// There is nothing to do, because the streams share one queue, which runs work in order. `run`
    /// submits the fence's work before the waiting stream can queue any work on the memory.
    fn wait_on_device(&self, (): &(), _: &Fence) -> Result<(), StorageError> {
        Ok(())
    }
}

impl<S: CubeStorage + 'static> Inspector<StorageId, ()> for Pages<S> {
    fn word(&self, kind: MemoryKind) -> Option<u64> {
        self.queue.as_ref()?.word(kind)
    }

    fn batch(&self) -> usize {
        self.queue.as_ref().map_or(1, Inspector::batch)
    }

    unsafe fn poison(&self, ranges: &[ByteRange<StorageId>]) -> Result<(), StorageError> {
        let (queue, ranges) = self.on_queue(ranges)?;
        // SAFETY: the caller's promise is the same.
        unsafe { queue.poison(&ranges) }
    }

    unsafe fn find_changes(
        &self,
        ranges: &[ByteRange<StorageId>],
    ) -> Result<Vec<Option<u64>>, StorageError> {
        let (queue, ranges) = self.on_queue(ranges)?;
        // SAFETY: the caller's promise is the same.
        unsafe { queue.find_changes(&ranges) }
    }
}
