//! Pages as wgpu buffers, and the queue as the one stream.

mod transfer;

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};

use pagewell::storage::{CopyRange, Limits, Sharing, StorageError};
use pagewell::{ComputeStorage, MemoryKind};
use wgpu::{Buffer, BufferUsages, ErrorFilter};

pub(crate) use self::transfer::{WORD, words};

const MAPPABLE: BufferUsages = BufferUsages::MAP_READ.union(BufferUsages::MAP_WRITE);
const COPYABLE: BufferUsages = BufferUsages::COPY_SRC.union(BufferUsages::COPY_DST);

/// The kind of memory whose buffers have these usage flags. Its number has WebGPU's flags in the low
/// 16 bits, and wgpu's own above them.
pub const fn kind(usage: BufferUsages) -> MemoryKind {
    MemoryKind::new(usage.buffer_usages_webgpu.bits() | usage.buffer_usages_wgpu.bits() << 16)
}

fn usage_of(kind: MemoryKind) -> Option<BufferUsages> {
    let standard = wgpu::wgt::BufferUsagesWebGPU::from_bits(kind.bits() & 0xffff)?;
    Some(BufferUsages::from_internal_flags(
        standard,
        wgpu::wgt::BufferUsagesWGPU::from_bits(kind.bits() >> 16)?,
    ))
}

/// A wgpu device. A memory [`kind`] is a set of usage flags, and the default kind is
/// `STORAGE | COPY_SRC | COPY_DST`.
///
/// Mappable buffers are always pooled whole, and a `MAP_WRITE` one is created mapped. In a browser
/// nothing waits, and wgpu reports a failed allocation only later, to the device's error handler.
#[derive(Clone, Debug)]
pub struct WgpuStorage {
    device: wgpu::Device,
    queue: wgpu::Queue,
    default_usage: BufferUsages,
    lost: Arc<OnceLock<String>>,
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

    /// Returns a function for your device-lost callback to call with its message. On native a loss
    /// is noticed without it, at the next miss or transfer; in a browser it is not.
    pub fn loss_reporter(&self) -> impl Fn(String) + Send + Sync + use<> {
        let lost = self.lost.clone();
        move |message| _ = lost.set(message)
    }

    fn usage(&self, kind: MemoryKind) -> Result<BufferUsages, StorageError> {
        let usage =
            if kind == MemoryKind::DEFAULT { Some(self.default_usage) } else { usage_of(kind) };
        let usage = usage.filter(|usage| !usage.is_empty()).ok_or_else(|| {
            StorageError::Failed(format!("kind {} is not a set of usage flags", kind.bits()))
        })?;
        let staging = [
            BufferUsages::MAP_READ | BufferUsages::COPY_DST,
            BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC,
        ];
        let allowed = staging.iter().any(|flags| flags.contains(usage))
            || self.device.features().contains(wgpu::Features::MAPPABLE_PRIMARY_BUFFERS);
        if usage.intersects(MAPPABLE) && !allowed {
            return Err(StorageError::Failed(format!(
                "{usage:?}: MAP_READ goes only with COPY_DST, and MAP_WRITE only with COPY_SRC"
            )));
        }
        Ok(usage)
    }

    /// Runs wgpu calls, and returns their error where it would have been a panic.
    pub(crate) fn catch<T>(&self, calls: impl FnOnce() -> T) -> Result<T, StorageError> {
        // A browser answers later, and by then a scope would only hide the error.
        if cfg!(target_family = "wasm") {
            return Ok(calls());
        }
        let scopes = [ErrorFilter::Validation, ErrorFilter::OutOfMemory]
            .map(|filter| self.device.push_error_scope(filter));
        let value = calls();
        let pop = |scope: wgpu::ErrorScopeGuard| match pin!(scope.pop())
            .poll(&mut Context::from_waker(Waker::noop()))
        {
            Poll::Ready(error) => error,
            Poll::Pending => None,
        };
        let [invalid, exhausted] = scopes;
        match (pop(exhausted), pop(invalid)) {
            (Some(_), _) => Err(StorageError::OutOfMemory),
            (None, Some(error)) => Err(StorageError::Failed(error.to_string())),
            (None, None) => Ok(value),
        }
    }

    /// A lost device reports no errors, and makes invalid buffers that look like any others.
    pub(crate) fn check_alive(&self) -> Result<(), StorageError> {
        #[cfg(not(target_family = "wasm"))]
        if self.device.as_core().is_some_and(|device| !device.is_valid()) {
            let _ = self.lost.set("it was destroyed, or its driver failed".into());
        }
        self.lost.get().map_or(Ok(()), |why| Err(StorageError::DeviceLost(why.clone())))
    }

    /// Blames a failure on the loss of the device, if it is lost.
    pub(crate) fn explain(&self, failure: impl std::fmt::Display) -> StorageError {
        self.check_alive().err().unwrap_or_else(|| StorageError::Failed(failure.to_string()))
    }

    /// Blocks until all submitted work is done, and its callbacks have run.
    pub(crate) fn wait(&self) -> Result<(), StorageError> {
        if cfg!(target_family = "wasm") {
            return Err(StorageError::Unsupported("waiting in a browser"));
        }
        self.check_alive()?;
        self.device
            .poll(wgpu::PollType::wait_indefinitely())
            .map(drop)
            .map_err(|error| self.explain(error))
    }

    pub(crate) fn buffer(&self, usage: BufferUsages, size: u64) -> Result<Buffer, StorageError> {
        self.check_alive()?;
        let mapped_at_creation = usage.contains(BufferUsages::MAP_WRITE);
        let descriptor =
            wgpu::BufferDescriptor { label: Some("pagewell"), size, usage, mapped_at_creation };
        self.catch(|| self.device.create_buffer(&descriptor))
    }
}

impl ComputeStorage for WgpuStorage {
    type Page = WgpuPage;
    type Resource = Buffer;
    type Stream = ();
    type Fence = WgpuFence;

    fn limits(&self, kind: MemoryKind) -> Result<Limits, StorageError> {
        let (usage, device) = (self.usage(kind)?, self.device.limits());
        let needs = [
            (BufferUsages::STORAGE, device.min_storage_buffer_offset_alignment),
            (BufferUsages::UNIFORM, device.min_uniform_buffer_offset_alignment),
        ];
        let alignment = needs
            .iter()
            .filter(|(flag, _)| usage.contains(*flag))
            .map(|(_, alignment)| u64::from(*alignment))
            .fold(wgpu::MAP_ALIGNMENT, u64::max);
        let limits = Limits::new(alignment, device.max_buffer_size);
        Ok(if usage.intersects(MAPPABLE) {
            limits.with_sharing(Sharing::Never)
        } else if usage.contains(COPYABLE) {
            limits.with_sharing(Sharing::Restricted).with_copy().with_access()
        } else {
            limits.with_sharing(Sharing::Restricted)
        })
    }

    fn create(&self, kind: MemoryKind, size: u64) -> Result<WgpuPage, StorageError> {
        self.buffer(self.usage(kind)?, size).map(WgpuPage)
    }

    fn release(&self, page: WgpuPage) {
        // A drop would leave the memory to any bind group that still names it.
        page.0.destroy();
    }

    fn resolve(&self, page: &WgpuPage) -> Buffer {
        page.0.clone()
    }

    /// wgpu binds at least one word, so an empty allocation needs a buffer of its own.
    fn empty_resource(&self, kind: MemoryKind) -> Option<Buffer> {
        self.buffer(self.usage(kind).ok()?, wgpu::MAP_ALIGNMENT).ok()
    }

    fn default_stream(&self) {}

    fn record_fence(&self, (): &()) -> Result<WgpuFence, StorageError> {
        let passed = Arc::new(AtomicBool::new(false));
        let flag = passed.clone();
        self.queue.on_submitted_work_done(move || flag.store(true, Ordering::Release));
        Ok(WgpuFence(passed))
    }

    fn poll_fence(&self, fence: &WgpuFence) -> Result<bool, StorageError> {
        self.lost.get().map_or_else(
            || Ok(fence.0.load(Ordering::Acquire)),
            |why| Err(StorageError::DeviceLost(why.clone())),
        )
    }

    fn wait_fence(&self, fence: &WgpuFence) -> Result<(), StorageError> {
        if !self.poll_fence(fence)? {
            self.wait()?;
            // Another thread's poll may have taken the callback, and not yet have run it.
            fence.0.store(true, Ordering::Release);
        }
        Ok(())
    }

    fn progress(&self) {
        if self.lost.get().is_none() {
            let _ = self.device.poll(wgpu::PollType::Poll);
        }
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
