//! Device memory, pinned memory and mapping, through the driver's own calls.

mod frames;
mod inspector;
#[cfg(unix)]
mod last_export;
mod page;
mod pinned;
#[cfg(unix)]
mod share;

use std::ffi::c_void;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::task::{self, Poll};
use std::{mem, ptr};

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUstream};
#[cfg(unix)]
use pagewell::storage::PageToken;
use pagewell::storage::{CopyRange, Inspector, Limits, StorageError, ThreadSafe};
use pagewell::{ComputeStorage, Error, MemoryKind};

use self::frames::Frames;
use self::inspector::Tools;
use self::page::Owned;
pub use self::page::{CudaPage, CudaResource};
use self::pinned::Pinned;
use crate::captures::{self, KnownCapture};
use crate::context::Context;
use crate::driver::{Entered, call, device_uuid, lift};
use crate::fence::{CudaFence, Events};
use crate::stream::{LEGACY, Stream};

/// Page-locked host memory, cached for reading, for uploads and read-back. See [`Stream::host`].
pub const PINNED: MemoryKind = MemoryKind::new(1);
const KIND_NAMES: &[(&str, u32)] = &[("device", 0), ("pinned", PINNED.bits())];

/// The alignment that `cuMemAlloc` gives, and that PyTorch's kernels and the CUDA libraries rely
/// on.
const ALIGNMENT: u64 = 512;
const MAX_PINNED: u64 = 1 << 40;

/// One CUDA context. The default kind is device memory, which can be mapped where the device
/// supports that; [`PINNED`] is the other kind. The default stream is the legacy one.
#[derive(Clone, Debug)]
pub struct CudaStorage {
    events: Arc<Events>,
    limits: Limits,
    id: Option<u128>,
    frames: Arc<Frames>,
    tools: Arc<OnceLock<Tools>>,
}

impl CudaStorage {
    /// Uses a context of cudarc's.
    pub fn new(context: &Arc<CudaContext>) -> Result<Self, Error> {
        Self::with_context(Context::of(context))
    }

    /// Uses the primary context of a device, which it opens only once it needs memory. Until then a
    /// manager can be configured and asked for its usage, and takes nothing of the device.
    pub fn for_device(ordinal: usize) -> Result<Self, Error> {
        Self::with_context(Context::primary(ordinal)?)
    }

    fn with_context(context: Context) -> Result<Self, Error> {
        let mut capacity = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuDeviceTotalMem_v2(&mut capacity, context.device)) }?;
        let (frames, capacity) = (Arc::new(Frames::of(context.device)), capacity as u64);
        let mut limits = Limits::new(ALIGNMENT, capacity)
            .with_kind_names(KIND_NAMES, 0)
            .with_capacity(capacity)
            .with_copy()
            .with_access()
            .with_blocking_release()
            .with_device_fence();
        limits.granularity = frames.granularity();
        limits.has_host_frames = frames.can_lie_on_host();
        let id = device_uuid(context.device);
        Ok(Self { events: Events::new(context), limits, id, frames, tools: Arc::default() })
    }

    /// Uses a context by its raw handle, as a runtime on another cudarc version has it. The context
    /// stays the caller's.
    ///
    /// # Safety
    ///
    /// `context` is a `CUcontext` that outlives the storage and all that comes from it: its manager,
    /// handles, fences, resources and clones of [`context`](Self::context).
    pub unsafe fn from_raw(context: *mut c_void) -> Result<Self, Error> {
        let mut device = 0;
        // SAFETY: the caller vouches for the context, and the pointers are to locals.
        let borrowed = unsafe {
            call!(cuCtxPushCurrent_v2(context.cast()))?;
            let outcome = call!(cuCtxGetDevice(&mut device));
            let borrowed = outcome.and_then(|()| {
                lift(
                    "wrapping the context",
                    CudaContext::from_raw_context(device as usize, device, context.cast()),
                )
            });
            let _ = sys::cuCtxPopCurrent_v2(&mut ptr::null_mut());
            borrowed?
        };
        // cudarc destroys the context when its last reference is dropped, so leak one reference.
        mem::forget(borrowed.clone());
        Self::new(&borrowed)
    }

    /// The context.
    ///
    /// # Panics
    ///
    /// If the storage is from [`for_device`](Self::for_device), and the context cannot be opened.
    pub fn context(&self) -> &Arc<CudaContext> {
        self.events.context.get().unwrap_or_else(|error| panic!("{error}"))
    }

    /// Announces a graph capture on the device. Until the result is dropped, no storage fences or waits for
    /// its whole context, which would invalidate the capture.
    ///
    /// Call it just after the manager's
    /// [`begin_capture`](pagewell::MemoryManagement::begin_capture), and before the driver's
    /// capture begins. If the driver's capture has already begun, call it before the manager's
    /// `begin_capture` instead.
    pub fn note_capture(&self) -> KnownCapture {
        self.events.captures.note()
    }

    /// Runs `grant`. Any peer added meanwhile gets access to mapped memory only, not to plain
    /// pages.
    pub(crate) fn with_only_mappings<T>(&self, grant: impl FnOnce() -> T) -> T {
        self.frames.adds_only_mappings.store(true, Ordering::Relaxed);
        let outcome = grant();
        self.frames.adds_only_mappings.store(false, Ordering::Relaxed);
        outcome
    }

    /// Waits for all the work of the context, unless a graph is being captured.
    pub(crate) fn finish_all_work(&self) {
        if self.events.context.is_open() {
            let _ = self.events.synchronise();
        }
    }

    pub(crate) fn events(&self) -> &Events {
        &self.events
    }

    /// Runs driver calls with the context current, and then restores what was.
    pub fn in_context<T>(&self, calls: impl FnOnce() -> T) -> Result<T, StorageError> {
        self.enter().map(|_entered| calls())
    }

    fn enter(&self) -> Result<Entered, StorageError> {
        self.events.context.enter()
    }

    /// Queues `copies` after the work of `stream`. If the stream has no handle, or if `wait` is
    /// set, the copies have finished when this returns.
    fn on(
        &self,
        stream: &Stream,
        wait: bool,
        copies: impl FnOnce(CUstream) -> Result<(), StorageError>,
    ) -> Result<(), StorageError> {
        let _entered = self.events.context.enter_for(stream)?;
        let handle = stream.handle();
        if handle.is_none() {
            self.record_fence(stream)?.wait()?;
        }
        let queued = copies(handle.unwrap_or(LEGACY));
        queued.and(if wait || handle.is_none() {
            // SAFETY: a `Stream` keeps its handle valid.
            unsafe { call!(cuStreamSynchronize(handle.unwrap_or(LEGACY))) }
        } else {
            Ok(())
        })
    }
}

impl ComputeStorage for CudaStorage {
    type Page = CudaPage;
    type Resource = CudaResource;
    type Stream = Stream;
    type Fence = CudaFence;

    fn limits(&self, kind: MemoryKind) -> Result<Limits, StorageError> {
        match kind {
            MemoryKind::DEFAULT => Ok(self.limits),
            PINNED => Ok(Limits::new(ALIGNMENT, MAX_PINNED)
                .with_kind_names(KIND_NAMES, 0)
                .with_copy()
                .with_access()
                .with_blocking_release()
                .without_custom_pools()),
            _ => Err(StorageError::Failed(format!(
                "kind {} is neither device memory (0) nor pinned memory (1)",
                kind.bits()
            ))),
        }
    }

    fn create(&self, kind: MemoryKind, size: u64) -> Result<CudaPage, StorageError> {
        let _entered = self.limits(kind).and(self.enter())?;
        let (mut address, mut host, mut pinned) = (0, ptr::null_mut(), None);
        if kind == PINNED {
            // SAFETY: the pointer is to a local.
            unsafe { call!(cuMemHostAlloc(&mut host, size as usize, 0)) }?;
            address = host.expose_provenance() as u64;
            pinned = Some(Arc::new(Pinned::new(address, size, self.context().clone())));
        } else {
            // SAFETY: the pointer is to a local.
            unsafe { call!(cuMemAlloc_v2(&mut address, size as usize)) }?;
        }
        let page = CudaPage(Owned::Memory(CudaResource { address, size, pinned }));
        if !address.is_multiple_of(ALIGNMENT) {
            self.release(page);
            return Err(StorageError::Failed(format!(
                "the driver gave memory that is not aligned to {ALIGNMENT} bytes"
            )));
        }
        Ok(page)
    }

    fn release(&self, page: CudaPage) {
        #[cfg(unix)]
        if let Owned::Frame { handle, .. } = page.0 {
            last_export::forget(handle);
        }
        // If this fails the context is gone, and its memory with it.
        let Ok(_entered) = self.enter() else { return };
        // SAFETY: the page owns what it names, and is consumed.
        let _ = unsafe {
            match page.0 {
                Owned::Memory(CudaResource { pinned: Some(_), .. }) => return,
                Owned::Memory(memory) => sys::cuMemFree_v2(memory.address),
                #[cfg(unix)]
                Owned::Imported(memory) => sys::cuIpcCloseMemHandle(memory.address),
                Owned::Range(range) => sys::cuMemAddressFree(range.address, range.size as usize),
                Owned::Frame { handle, .. } => sys::cuMemRelease(handle),
            }
        };
    }

    fn resolve(&self, page: &CudaPage) -> CudaResource {
        match &page.0 {
            Owned::Memory(resource) | Owned::Range(resource) => resource.clone(),
            #[cfg(unix)]
            Owned::Imported(resource) => resource.clone(),
            Owned::Frame { .. } => CudaResource { address: 0, size: 0, pinned: None },
        }
    }

    fn default_stream(&self) -> Stream {
        Stream::of(LEGACY, None)
    }

    fn record_fence(&self, stream: &Stream) -> Result<CudaFence, StorageError> {
        self.events.record(stream)
    }

    fn poll_fence(&self, fence: &CudaFence) -> Result<bool, StorageError> {
        fence.poll()
    }

    fn wait_fence(&self, fence: &CudaFence) -> Result<(), StorageError> {
        fence.wait()
    }

    fn record_device_fence(&self) -> Result<CudaFence, StorageError> {
        self.events.record_context(None)
    }

    fn free_memory(&self, kind: MemoryKind) -> Option<u64> {
        let _entered = (kind == MemoryKind::DEFAULT).then(|| self.enter().ok())??;
        self.frames.free_memory()
    }

    fn thread_safe() -> Option<ThreadSafe<Self>> {
        Some(ThreadSafe::new())
    }

    /// An announcement waits for the step to end. A capture that is not announced may begin at any
    /// moment, so the step then gets only the fences that cannot disturb one.
    fn in_background(&self, step: &mut dyn FnMut()) {
        if self.events.context.is_open()
            && let Ok(_entered) = self.enter()
            && let Some(_unforeseen) = captures::Unforeseen::begin()
            && let Ok(_no_capture) = self.events.captures.exclude()
        {
            step();
        }
    }

    fn device_id(&self, kind: MemoryKind) -> Option<u128> {
        self.id.filter(|_| kind == MemoryKind::DEFAULT)
    }

    fn await_fence(
        &self,
        fence: &CudaFence,
        context: &mut task::Context<'_>,
    ) -> Poll<Result<(), StorageError>> {
        if fence.needs_a_wait() {
            fence.wait()?;
        }
        if fence.poll()? {
            return Poll::Ready(Ok(()));
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }

    fn wait_on_device(&self, stream: &Stream, fence: &CudaFence) -> Result<(), StorageError> {
        fence.wait_on(stream)
    }

    fn address(&self, resource: &CudaResource) -> u64 {
        resource.address
    }

    unsafe fn write(
        &self,
        stream: &Stream,
        to: &CudaResource,
        offset: u64,
        data: &[u8],
    ) -> Result<(), StorageError> {
        let (to, from) =
            (to.at(offset, data.len() as u64)?, data.as_ptr().expose_provenance() as u64);
        // SAFETY: both ends were checked, and the wait ends the copy before `data` is given back.
        self.on(stream, true, |stream| unsafe {
            call!(cuMemcpyAsync(to, from, data.len(), stream))
        })
    }

    unsafe fn read(
        &self,
        stream: &Stream,
        from: &CudaResource,
        offset: u64,
        data: &mut [u8],
    ) -> Result<(), StorageError> {
        let (from, to) =
            (from.at(offset, data.len() as u64)?, data.as_mut_ptr().expose_provenance() as u64);
        // SAFETY: as in `write`.
        self.on(stream, true, |stream| unsafe {
            call!(cuMemcpyAsync(to, from, data.len(), stream))
        })
    }

    unsafe fn copy(
        &self,
        stream: &Stream,
        copies: &[CopyRange<CudaResource>],
    ) -> Result<(), StorageError> {
        self.on(stream, false, |stream| {
            copies.iter().try_for_each(|copy| {
                let (from, to) = (
                    copy.from.at(copy.from_offset, copy.size)?,
                    copy.to.at(copy.to_offset, copy.size)?,
                );
                // SAFETY: both ends were checked.
                unsafe { call!(cuMemcpyAsync(to, from, copy.size as usize, stream)) }
            })
        })
    }

    fn inspector(&self) -> Option<&dyn Inspector<CudaResource, Stream>> {
        Some(self)
    }

    fn reserve_range(&self, _: MemoryKind, size: u64) -> Result<CudaPage, StorageError> {
        let (_entered, mut address) = (self.enter()?, 0);
        // SAFETY: the pointer is to a local.
        unsafe { call!(cuMemAddressReserve(&mut address, size as usize, 0, 0, 0)) }?;
        Ok(CudaPage(Owned::Range(CudaResource { address, size, pinned: None })))
    }

    fn create_frame(&self, _: MemoryKind, size: u64) -> Result<CudaPage, StorageError> {
        let _entered = self.enter()?;
        self.frames.create(size)
    }

    fn map(&self, range: &CudaPage, offset: u64, frames: &[&CudaPage]) -> Result<(), StorageError> {
        let _entered = self.enter()?;
        self.frames.map(range.range()?, offset, frames)
    }

    fn unmap(&self, range: &CudaPage, offset: u64, size: u64) -> Result<(), StorageError> {
        let address = range.range()?.at(offset, size)?;
        // SAFETY: the addresses lie in our range.
        match self.enter().and_then(|_entered| unsafe { call!(cuMemUnmap(address, size as usize)) })
        {
            Err(StorageError::DeviceLost(_)) => Ok(()),
            outcome => outcome,
        }
    }

    fn create_host_frame(&self, size: u64) -> Result<CudaPage, StorageError> {
        let _entered = self.enter()?;
        self.frames.create_on_host(size)
    }

    fn create_on_host(&self, size: u64) -> Result<CudaPage, StorageError> {
        self.create(PINNED, size)
    }

    fn add_peer(&self, peer: u32) -> Result<(), StorageError> {
        self.frames.add_peer(&self.events.context, peer as usize)
    }

    fn open_to_peer(
        &self,
        range: &CudaPage,
        offset: u64,
        size: u64,
        peer: u32,
    ) -> Result<(), StorageError> {
        let _entered = self.enter()?;
        frames::set_access(
            range.range()?.at(offset, size)?,
            size,
            [crate::driver::device(peer as usize)?],
        )
    }

    #[cfg(unix)]
    fn create_shareable_page(&self, kind: MemoryKind, size: u64) -> Result<CudaPage, StorageError> {
        if kind == PINNED {
            return Err(share::PINNED_MEMORY);
        }
        let size = size.next_multiple_of(share::IPC_UNIT);
        let page = self.create(kind, size)?;
        let cleared = self.in_context(|| share::clear(self.resolve(&page).address, size));
        self.unless_failed(page, cleared.and_then(|it| it))
    }

    #[cfg(unix)]
    fn create_shareable_frame(
        &self,
        kind: MemoryKind,
        size: u64,
    ) -> Result<CudaPage, StorageError> {
        let frame = self.create_frame(kind, size)?;
        let cleared = self.frames.check_exportable().and_then(|()| self.clear_frame(&frame, size));
        self.unless_failed(frame, cleared)
    }

    #[cfg(unix)]
    fn export_page(&self, resource: &CudaResource) -> Result<PageToken, StorageError> {
        self.in_context(|| share::export_page(resource))?
    }

    #[cfg(unix)]
    fn export_frame(&self, frame: &CudaPage) -> Result<PageToken, StorageError> {
        self.frames.check_exportable()?;
        self.in_context(|| share::export_frame(frame))?
    }

    #[cfg(unix)]
    unsafe fn import_page(&self, token: PageToken, size: u64) -> Result<CudaPage, StorageError> {
        self.in_context(|| share::import_page(token, size))?
    }

    #[cfg(unix)]
    unsafe fn import_frame(&self, token: PageToken, size: u64) -> Result<CudaPage, StorageError> {
        self.in_context(|| share::import_frame(token, size))?
    }
}
