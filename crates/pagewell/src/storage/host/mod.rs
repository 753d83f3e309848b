//! Host memory as a synchronous device.

mod inspector;
#[cfg(all(feature = "std", target_os = "linux", target_pointer_width = "64"))]
#[path = "memfd/mod.rs"]
mod mapping;
#[cfg(not(all(feature = "std", target_os = "linux", target_pointer_width = "64")))]
#[path = "unmappable.rs"]
mod mapping;

use alloc::alloc::{Layout, alloc_zeroed, dealloc};
use alloc::format;
use alloc::vec::Vec;
use core::ptr::{self, NonNull};

#[cfg(all(feature = "std", target_os = "linux", target_pointer_width = "64"))]
pub(crate) use self::mapping::install_fork_hooks;
use super::{
    AlwaysDone, ComputeStorage, CopyRange, Inspector, Limits, MemoryKind, StorageError, ThreadSafe,
};
use crate::sync::{Arc, LongLock};

const ALIGNMENT: usize = 256;

/// Host memory, for CPU runtimes and for tests with real bytes. On Linux it can map pages, and share
/// shareable ones with other processes.
///
/// Clones share one device, and every kind is the same memory. As with `malloc`, a forked child gets the
/// memory as it was at the fork, and neither process sees the other's later writes. Mapped pages are copied
/// during the fork to achieve that; under the preset `sliced` the kernel copies them on write instead.
#[derive(Clone, Debug)]
pub struct HostStorage {
    limits: Limits,
    /// Held while bytes are touched or mappings change, so that safe calls cannot race.
    state: Arc<LongLock<State>>,
}

#[derive(Debug)]
struct State {
    reserved: u64,
    frames: mapping::Frames,
}

/// A page, frame or address range of [`HostStorage`].
#[derive(Debug)]
pub struct HostPage(Owned);

#[derive(Debug)]
enum Owned {
    Memory(HostResource),
    Frame(mapping::Frame),
    /// A frame that plays the host's part, and so does not count against the capacity.
    Uncounted(mapping::Frame),
}

/// The resource of [`HostStorage`]: a base pointer.
#[derive(Clone, Debug)]
pub struct HostResource(Option<Arc<Region>>);

#[derive(Debug)]
enum Region {
    Heap(Heap),
    Range(mapping::Range),
}

#[derive(Debug)]
struct Heap {
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: `Heap` owns its allocation, and hands out nothing but raw pointers.
unsafe impl Send for Heap {}
// SAFETY: as above.
unsafe impl Sync for Heap {}

impl Heap {
    /// Allocates extra bytes and aligns within them, because the system allocator zeroes memory
    /// lazily only for its default alignment.
    fn new(size: u64) -> Option<Self> {
        let layout =
            Layout::array::<u8>(usize::try_from(size).ok()?.checked_add(ALIGNMENT)?).ok()?;
        // SAFETY: the layout is at least `ALIGNMENT` bytes long.
        Some(Self { start: NonNull::new(unsafe { alloc_zeroed(layout) })?, layout })
    }

    fn base(&self) -> *mut u8 {
        self.start.as_ptr().map_addr(|address| address.next_multiple_of(ALIGNMENT))
    }

    fn size(&self) -> u64 {
        (self.layout.size() - ALIGNMENT) as u64
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        // SAFETY: `start` came from `alloc_zeroed` with this layout.
        unsafe { dealloc(self.start.as_ptr(), self.layout) }
    }
}

impl HostResource {
    /// The base pointer. Add a binding's offset to reach its bytes, which are valid while the
    /// binding lives.
    pub fn as_ptr(&self) -> *mut u8 {
        match self.0.as_deref() {
            Some(Region::Heap(heap)) => heap.base(),
            Some(Region::Range(range)) => range.base(),
            None => ptr::null_mut(),
        }
    }

    /// A pointer to `len` bytes that stay valid while the storage's lock is held.
    fn span(&self, state: &State, offset: u64, len: u64) -> Result<*mut u8, StorageError> {
        let valid = offset.checked_add(len).is_some_and(|end| match self.0.as_deref() {
            Some(Region::Heap(heap)) => end <= heap.size(),
            Some(Region::Range(range)) => state.frames.backs(range, offset, end),
            None => false,
        });
        if !valid {
            return Err(StorageError::Failed(format!(
                "no memory behind {len} bytes at offset {offset}"
            )));
        }
        Ok(self.as_ptr().wrapping_add(offset as usize))
    }
}

impl HostPage {
    fn of(region: Region) -> Self {
        Self(Owned::Memory(HostResource(Some(Arc::new(region)))))
    }

    fn region(&self) -> Option<&Region> {
        match &self.0 {
            Owned::Memory(memory) => memory.0.as_deref(),
            Owned::Uncounted(_) | Owned::Frame(_) => None,
        }
    }

    fn range(&self) -> Result<&mapping::Range, StorageError> {
        match self.region() {
            Some(Region::Range(range)) => Ok(range),
            _ => Err(StorageError::Failed("not an address range".into())),
        }
    }
}

impl HostStorage {
    /// The machine's memory. Where pages can be mapped, the granularity is 2 MiB.
    pub fn new() -> Self {
        let mut limits = Limits::new(ALIGNMENT as u64, isize::MAX as u64 / 2 + 1)
            .with_copy()
            .with_access()
            .with_host_frames()
            .with_device_fence();
        limits.capacity = mapping::physical_memory();
        limits.granularity = mapping::system_page().map(|page| page.max(2 << 20));
        Self {
            limits,
            state: Arc::new(LongLock::new(State { reserved: 0, frames: mapping::Frames::new() })),
        }
    }

    /// Refuses to hold more than `capacity` bytes.
    #[must_use]
    pub fn with_capacity(self, capacity: u64) -> Self {
        Self { limits: self.limits.with_capacity(capacity), ..self }
    }

    /// Maps in units of `granularity`, a power of two that is raised to the system's page size.
    /// `None` turns mapping off.
    #[must_use]
    pub fn with_granularity(mut self, granularity: Option<u64>) -> Self {
        self.limits.granularity =
            granularity.zip(mapping::system_page()).map(|(unit, page)| unit.max(page));
        self
    }

    /// The bytes of all pages and frames that exist.
    pub fn bytes_reserved(&self) -> u64 {
        self.state.lock().reserved
    }

    fn charge(
        &self,
        size: u64,
        make: impl FnOnce(&mut State) -> Result<HostPage, StorageError>,
    ) -> Result<HostPage, StorageError> {
        let mut state = self.state.lock();
        if size > self.limits.capacity.unwrap_or(u64::MAX).saturating_sub(state.reserved) {
            return Err(StorageError::OutOfMemory);
        }
        let page = make(&mut state)?;
        state.reserved += size;
        Ok(page)
    }
}

impl Default for HostStorage {
    fn default() -> Self {
        Self::new()
    }
}

impl ComputeStorage for HostStorage {
    type Page = HostPage;
    type Resource = HostResource;
    type Stream = ();
    type Fence = AlwaysDone;

    fn limits(&self, _: MemoryKind) -> Result<Limits, StorageError> {
        Ok(self.limits)
    }

    fn create(&self, _: MemoryKind, size: u64) -> Result<HostPage, StorageError> {
        self.charge(size, |_| {
            Heap::new(size).map(Region::Heap).map(HostPage::of).ok_or(StorageError::OutOfMemory)
        })
    }

    fn release(&self, page: HostPage) {
        let mut state = self.state.lock();
        let size = match (page.region(), &page.0) {
            (Some(Region::Heap(heap)), _) => heap.size(),
            (Some(Region::Range(range)), _) => state.frames.forget(range),
            (None, Owned::Frame(frame)) => state.frames.release(frame),
            (None, Owned::Uncounted(frame)) => {
                state.frames.release(frame);
                0
            }
            (None, Owned::Memory(_)) => 0,
        };
        state.reserved = state.reserved.saturating_sub(size);
    }

    fn resolve(&self, page: &HostPage) -> HostResource {
        match &page.0 {
            Owned::Memory(memory) => memory.clone(),
            Owned::Frame(_) | Owned::Uncounted(_) => HostResource(None),
        }
    }

    fn default_stream(&self) {}

    fn record_fence(&self, (): &()) -> Result<AlwaysDone, StorageError> {
        Ok(AlwaysDone)
    }

    fn record_device_fence(&self) -> Result<AlwaysDone, StorageError> {
        Ok(AlwaysDone)
    }

    fn thread_safe() -> Option<ThreadSafe<Self>> {
        Some(ThreadSafe::new())
    }

    fn poll_fence(&self, _: &AlwaysDone) -> Result<bool, StorageError> {
        Ok(true)
    }

    fn wait_fence(&self, _: &AlwaysDone) -> Result<(), StorageError> {
        Ok(())
    }

    fn address(&self, resource: &HostResource) -> u64 {
        resource.as_ptr().expose_provenance() as u64
    }

    unsafe fn write(
        &self,
        (): &(),
        to: &HostResource,
        offset: u64,
        data: &[u8],
    ) -> Result<(), StorageError> {
        let state = self.state.lock();
        let to = to.span(&state, offset, data.len() as u64)?;
        // SAFETY: `span` checked the target, and the lock keeps other safe calls away from it.
        unsafe { ptr::copy(data.as_ptr(), to, data.len()) };
        Ok(())
    }

    unsafe fn read(
        &self,
        (): &(),
        from: &HostResource,
        offset: u64,
        data: &mut [u8],
    ) -> Result<(), StorageError> {
        let state = self.state.lock();
        let from = from.span(&state, offset, data.len() as u64)?;
        // SAFETY: as in `write`; pages start zeroed, so the bytes are initialised.
        unsafe { ptr::copy(from, data.as_mut_ptr(), data.len()) };
        Ok(())
    }

    unsafe fn copy(&self, (): &(), copies: &[CopyRange<HostResource>]) -> Result<(), StorageError> {
        let state = self.state.lock();
        for copy in copies {
            let from = copy.from.span(&state, copy.from_offset, copy.size)?;
            let to = copy.to.span(&state, copy.to_offset, copy.size)?;
            // SAFETY: as in `write`, for both ends.
            unsafe { ptr::copy(from, to, copy.size as usize) };
        }
        Ok(())
    }

    fn inspector(&self) -> Option<&dyn Inspector<HostResource, ()>> {
        Some(self)
    }

    fn reserve_range(&self, _: MemoryKind, size: u64) -> Result<HostPage, StorageError> {
        mapping::Range::new(size).map(Region::Range).map(HostPage::of)
    }

    fn create_frame(&self, _: MemoryKind, size: u64) -> Result<HostPage, StorageError> {
        self.charge(size, |state| state.frames.create(size).map(Owned::Frame).map(HostPage))
    }

    fn map(&self, range: &HostPage, offset: u64, frames: &[&HostPage]) -> Result<(), StorageError> {
        let frames = frames.iter().map(|page| match &page.0 {
            Owned::Frame(frame) | Owned::Uncounted(frame) => Ok(frame),
            _ => Err(StorageError::Failed("only frames can be mapped".into())),
        });
        self.state.lock().frames.map(
            range.range()?,
            offset,
            &frames.collect::<Result<Vec<_>, _>>()?,
        )
    }

    fn unmap(&self, range: &HostPage, offset: u64, size: u64) -> Result<(), StorageError> {
        self.state.lock().frames.unmap(range.range()?, offset, size)
    }

    fn create_host_frame(&self, size: u64) -> Result<HostPage, StorageError> {
        self.state.lock().frames.create(size).map(Owned::Uncounted).map(HostPage)
    }

    #[cfg(all(feature = "share", target_os = "linux", target_pointer_width = "64"))]
    fn export_frame(&self, frame: &HostPage) -> Result<super::PageToken, StorageError> {
        let (Owned::Frame(frame) | Owned::Uncounted(frame)) = &frame.0 else {
            return Err(super::SHARING);
        };
        frame.export()
    }

    #[cfg(all(feature = "share", target_os = "linux", target_pointer_width = "64"))]
    fn create_shareable_frame(&self, _: MemoryKind, size: u64) -> Result<HostPage, StorageError> {
        self.charge(size, |_| mapping::Frame::shareable(size).map(Owned::Frame).map(HostPage))
    }

    #[cfg(all(feature = "share", target_os = "linux", target_pointer_width = "64"))]
    unsafe fn import_frame(
        &self,
        token: super::PageToken,
        size: u64,
    ) -> Result<HostPage, StorageError> {
        mapping::Frame::import(token, size).map(Owned::Frame).map(HostPage)
    }
}
