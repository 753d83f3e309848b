//! Pages as wgpu buffers, and the queue as the one stream.

mod failures;
mod kinds;
mod transfer;

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::task::{Context, Poll};

use pagewell::storage::{CopyRange, Limits, Sharing, StorageError};
use pagewell::{ComputeStorage, MemoryKind};
use wgpu::{Buffer, BufferUsages, ErrorFilter};

#[allow(unused_imports, reason = "only older versions of wgpu need them elsewhere")]
pub(crate) use self::failures::{contain, poll_once};
pub use self::kinds::kind;
use self::kinds::{COPYABLE, MAPPABLE};
pub(crate) use self::transfer::{WORD, words};
use crate::version;

const IN_BROWSER: bool = cfg!(target_family = "wasm");

/// The label of what we create for no one allocation.
const LABEL: &str = "pagewell";

/// The size of the blocks that wgpu cuts buffers from, under [`memory_hints`]. Smaller ones waste
/// less, but each is one of the 4,096 allocations that Vulkan promises.
const BLOCK: u64 = 16 << 20;

/// The hints to open a device with.
///
/// wgpu cuts buffers from blocks of its own, and frees a block only when it is empty. By default they
/// are 128 to 256 MiB, and a few small buffers keep a whole one. These hints make them 16 MiB, and
/// half that for memory that the host can map. A larger buffer gets an allocation to itself, so a
/// driver that allows only 4,096 allocations still has room for 64 GiB. Only Vulkan and DX12 take hints.
pub fn memory_hints() -> wgpu::MemoryHints {
    wgpu::MemoryHints::Manual { suballocated_device_memory_block_size: BLOCK..BLOCK }
}

/// A wgpu device. A memory [`kind`] is a set of usage flags, and the default kind is
/// `STORAGE | COPY_SRC | COPY_DST`.
///
/// Mappable buffers are always pooled whole. A `MAP_READ` one is handed out unmapped. A `MAP_WRITE`
/// one is created mapped, and is reused as it was left: for uploads, use [`Staging`](crate::Staging).
///
/// In a browser nothing blocks, so use the `async` calls. The others still work where they need no
/// wait, but a failed allocation then reaches only the device's error handler.
#[derive(Clone, Debug)]
pub struct WgpuStorage {
    device: wgpu::Device,
    queue: wgpu::Queue,
    default_usage: BufferUsages,
    lost: Arc<OnceLock<String>>,
    /// Reading them from a browser is slow.
    pub(crate) limits: Arc<wgpu::Limits>,
    /// The pages that are dropped at their release, and not destroyed.
    spared: Arc<Mutex<HashSet<Buffer>>>,
}

/// A page of [`WgpuStorage`]. Its resource is the buffer.
#[derive(Debug)]
pub struct WgpuPage(Buffer);

/// The fence of [`WgpuStorage`].
#[derive(Debug)]
pub struct WgpuFence(Arc<AtomicBool>);

impl WgpuStorage {
    /// Uses `device`, with its real limits. It installs no callback on it.
    pub fn new(device: &wgpu::Device, queue: &wgpu::Queue) -> Self {
        Self {
            device: device.clone(),
            queue: queue.clone(),
            default_usage: BufferUsages::STORAGE | COPYABLE,
            lost: Arc::default(),
            limits: Arc::new(device.limits()),
            spared: Arc::default(),
        }
    }

    /// Sets the usage flags of the default kind.
    #[must_use]
    pub fn with_default_usage(self, default_usage: BufferUsages) -> Self {
        Self { default_usage, ..self }
    }

    /// The device.
    pub fn device(&self) -> &wgpu::Device {
        &self.device
    }

    /// The queue.
    pub fn queue(&self) -> &wgpu::Queue {
        &self.queue
    }

    /// The bytes that wgpu holds from the driver for the whole device: its blocks, with their unused
    /// parts and with what is not this manager's. Only Vulkan and DX12 tell. It takes time in
    /// proportion to the buffers.
    pub fn bytes_held(&self) -> Option<u64> {
        self.device.generate_allocator_report().map(|report| report.total_reserved_bytes)
    }

    /// Returns a function for your device-lost callback to call with its message. On native a loss
    /// is noticed without it, at the next miss or transfer; in a browser it is not.
    pub fn loss_reporter(&self) -> impl Fn(String) + Send + Sync + use<> {
        let lost = self.lost.clone();
        move |message| _ = lost.set(message)
    }

    /// Blocks until all submitted work is done, and its callbacks have run.
    pub(crate) fn wait(&self) -> Result<(), StorageError> {
        if IN_BROWSER {
            return Err(StorageError::Unsupported("waiting in a browser"));
        }
        self.check_alive()?;
        version::poll(&self.device, true).map_err(|error| self.explain(error))
    }

    /// Awaits all submitted work.
    pub(crate) async fn wait_async(&self) -> Result<(), StorageError> {
        let fence = self.record_fence(&())?;
        std::future::poll_fn(|context| self.await_fence(&fence, context)).await
    }

    /// Has the release of a page leave its memory to any encoder or bind group that still uses it.
    pub(crate) fn spare(&self, page: &Buffer) {
        self.spared.lock().unwrap_or_else(PoisonError::into_inner).insert(page.clone());
    }

    fn poll(&self) {
        if self.lost.get().is_none() && version::poll(&self.device, false).is_err() {
            let _ = self.check_alive();
        }
    }

    fn buffer(&self, usage: BufferUsages, size: u64, label: &str) -> Result<Buffer, StorageError> {
        self.check_alive()?;
        let mapped_at_creation = usage.contains(BufferUsages::MAP_WRITE);
        let descriptor =
            wgpu::BufferDescriptor { label: Some(label), size, usage, mapped_at_creation };
        self.catch(|| self.device.create_buffer(&descriptor))
    }
}

impl ComputeStorage for WgpuStorage {
    type Page = WgpuPage;
    type Resource = Buffer;
    type Stream = ();
    type Fence = WgpuFence;

    fn limits(&self, kind: MemoryKind) -> Result<Limits, StorageError> {
        let (usage, device) = (self.usage(kind)?, &self.limits);
        let needs = [
            (BufferUsages::STORAGE, device.min_storage_buffer_offset_alignment),
            (BufferUsages::UNIFORM, device.min_uniform_buffer_offset_alignment),
            (BufferUsages::QUERY_RESOLVE, wgpu::QUERY_RESOLVE_BUFFER_ALIGNMENT as u32),
        ];
        let alignment = needs
            .iter()
            .filter(|(flag, _)| usage.contains(*flag))
            .map(|(_, alignment)| u64::from(*alignment))
            .fold(wgpu::MAP_ALIGNMENT, u64::max);
        let limits = Limits::new(alignment, device.max_buffer_size)
            .with_block_size(BLOCK)
            .with_deferred_release();
        Ok(if usage & MAPPABLE == BufferUsages::MAP_READ {
            limits.with_reset()
        } else if usage.intersects(MAPPABLE) {
            limits.with_sharing(Sharing::Never)
        } else if usage.contains(COPYABLE) {
            limits.with_sharing(Sharing::Restricted).with_copy().with_access()
        } else {
            limits.with_sharing(Sharing::Restricted)
        })
    }

    fn create(&self, kind: MemoryKind, size: u64) -> Result<WgpuPage, StorageError> {
        self.create_labelled(kind, size, LABEL)
    }

    fn create_labelled(
        &self,
        kind: MemoryKind,
        size: u64,
        label: &str,
    ) -> Result<WgpuPage, StorageError> {
        self.buffer(self.usage(kind)?, size, label).map(WgpuPage)
    }

    fn confirm_pages(
        &self,
        calls: &mut dyn FnMut(),
    ) -> impl Future<Output = Result<(), StorageError>> + use<> {
        let scope = IN_BROWSER.then(|| self.device.push_error_scope(ErrorFilter::OutOfMemory));
        calls();
        let answer = scope.map(wgpu::ErrorScopeGuard::pop);
        async move {
            let Some(answer) = answer else { return Ok(()) };
            answer.await.map_or(Ok(()), |_| Err(StorageError::OutOfMemory))
        }
    }

    fn reset(&self, buffer: &Buffer) -> Result<(), StorageError> {
        // Older versions of wgpu report it as an error if the buffer is not mapped.
        match self.catch(|| contain(|| buffer.unmap())) {
            Ok(Err(_)) => Err(StorageError::Failed(
                "a mapped view of a dropped allocation is still alive".into(),
            )),
            _ => Ok(()),
        }
    }

    fn release(&self, page: WgpuPage) {
        if self.spared.lock().unwrap_or_else(PoisonError::into_inner).remove(&page.0) {
            return;
        }
        // A drop would leave the memory to any bind group that still names it. Only a mapped view
        // that is still alive makes this panic, and the memory then goes with that view.
        let _ = contain(|| page.0.destroy());
    }

    fn resolve(&self, page: &WgpuPage) -> Buffer {
        page.0.clone()
    }

    /// wgpu binds at least one word, so an empty allocation needs a buffer of its own.
    fn empty_resource(&self, kind: MemoryKind) -> Option<Buffer> {
        self.buffer(self.usage(kind).ok()?, wgpu::MAP_ALIGNMENT, LABEL).ok()
    }

    fn default_stream(&self) {}

    fn record_fence(&self, (): &()) -> Result<WgpuFence, StorageError> {
        let passed = Arc::new(AtomicBool::new(false));
        let flag = passed.clone();
        self.queue.on_submitted_work_done(move || flag.store(true, Ordering::Release));
        Ok(WgpuFence(passed))
    }

    fn poll_fence(&self, fence: &WgpuFence) -> Result<bool, StorageError> {
        self.check_not_known_lost().map(|()| fence.0.load(Ordering::Acquire))
    }

    fn wait_fence(&self, fence: &WgpuFence) -> Result<(), StorageError> {
        if !self.poll_fence(fence)? {
            self.wait()?;
            // Another thread's poll may have taken the callback, and not yet have run it.
            fence.0.store(true, Ordering::Release);
        }
        Ok(())
    }

    fn await_fence(
        &self,
        fence: &WgpuFence,
        context: &mut Context<'_>,
    ) -> Poll<Result<(), StorageError>> {
        self.poll();
        if self.poll_fence(fence)? {
            return Poll::Ready(Ok(()));
        }
        let waker = context.waker().clone();
        if IN_BROWSER {
            self.queue.on_submitted_work_done(move || waker.wake());
        } else {
            // A callback would run only if something else polled the device.
            waker.wake();
        }
        Poll::Pending
    }

    #[cfg(not(target_family = "wasm"))]
    fn thread_safe() -> Option<pagewell::storage::ThreadSafe<Self>> {
        Some(pagewell::storage::ThreadSafe::new())
    }

    fn progress(&self) {
        self.poll();
    }

    unsafe fn write(
        &self,
        (): &(),
        to: &Buffer,
        offset: u64,
        data: &[u8],
    ) -> Result<(), StorageError> {
        self.write_bytes(to, offset, data)
    }

    unsafe fn read(
        &self,
        (): &(),
        from: &Buffer,
        offset: u64,
        data: &mut [u8],
    ) -> Result<(), StorageError> {
        self.read_bytes(from, offset, data)
    }

    unsafe fn copy(&self, (): &(), copies: &[CopyRange<Buffer>]) -> Result<(), StorageError> {
        self.copy_ranges(copies)
    }
}
