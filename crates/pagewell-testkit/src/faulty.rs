//! A storage that fails when it is told to, and counts what it holds.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};

#[cfg(unix)]
use pagewell::storage::PageToken;
use pagewell::storage::{CopyRange, Inspector, Limits, StorageError, ThreadSafe};
use pagewell::{ComputeStorage, MemoryKind};

/// The class of a storage call. Each class is a subset of the one before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Call {
    Any,
    Creation,
    FrameCreation,
}

/// Which calls a [`FaultyStorage`] fails, and how.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Fault {
    skip: u64,
    for_good: bool,
    /// The widest class of calls that the fault applies to.
    least: Call,
    error: StorageError,
}

impl Fault {
    /// Lets `calls` calls through, and fails the next one with [`StorageError::Failed`].
    pub fn after(calls: u64) -> Self {
        let error = StorageError::Failed("an injected fault".into());
        Self { skip: calls, for_good: false, least: Call::Any, error }
    }

    /// Fails every later call too, until the storage is [healed](FaultyStorage::heal).
    pub fn for_good(self) -> Self {
        Self { for_good: true, ..self }
    }

    /// Counts and fails only the calls that create a page or a frame.
    pub fn only_creations(self) -> Self {
        Self { least: Call::Creation, ..self }
    }

    /// Counts and fails only the calls that create a frame.
    pub fn only_frames(self) -> Self {
        Self { least: Call::FrameCreation, ..self }
    }

    /// Whether the fault lasts and applies to every call, so that the manager cannot unmap either.
    pub(crate) fn blocks_unmapping(&self) -> bool {
        self.for_good && self.least == Call::Any
    }

    /// Fails with this error.
    pub fn error(self, error: StorageError) -> Self {
        Self { error, ..self }
    }
}

/// Wraps a storage, fails the calls that a [`Fault`] names, and counts calls and bytes
/// independently of the manager. A call that is made to fail never reaches the wrapped storage.
/// Clones share the storage, the fault and the counts.
///
/// ```
/// use pagewell::storage::HostStorage;
/// use pagewell::{Error, MemoryManagement, Preset};
/// use pagewell_testkit::{Fault, FaultyStorage};
///
/// let storage = FaultyStorage::new(HostStorage::new());
/// let memory = MemoryManagement::new(storage.clone(), Preset::Sliced)?;
/// storage.inject(Fault::after(0).for_good());
/// assert!(matches!(memory.reserve(4096), Err(Error::Storage(_))));
/// storage.heal();
/// drop(memory.reserve(4096)?);
/// memory.trim()?;
/// assert_eq!(storage.bytes_reserved(), 0);
/// # Ok::<(), Error>(())
/// ```
pub struct FaultyStorage<S: ComputeStorage> {
    inner: Arc<S>,
    state: Arc<Mutex<State<S::Resource>>>,
}

/// A page, frame or address range of [`FaultyStorage`].
#[derive(Debug)]
pub struct FaultyPage<P> {
    page: P,
    /// The device memory that it uses. This is zero for an address range, a page on the host, and
    /// memory that was imported from another process.
    size: u64,
    /// For a frame, the bytes that a mapping of it covers.
    extent: u64,
}

/// A call that reached the storage, for the shadow model.
#[derive(Clone, Debug)]
pub(crate) enum Event<R> {
    Created(R),
    CreatedOnHost(R),
    RangeReserved(R),
    Released(R),
    Mapped { range: R, offset: u64, frame: R, size: u64 },
    Unmapped { range: R, offset: u64 },
    FenceTouched,
    HostWaited,
}

pub(crate) struct State<R> {
    fault: Option<Fault>,
    calls: u64,
    faults: u64,
    bytes: u64,
    pub(crate) peak_bytes: u64,
    /// Pages, frames and address ranges that exist.
    pub(crate) objects: u64,
    pub(crate) creations: u64,
    /// Lowers the `max_page_size` that the wrapped storage states.
    pub(crate) max_page_size: u64,
    /// A creation that would take `bytes` above this is refused. The limits do not reveal it, so
    /// the manager learns of it only from a refusal.
    pub(crate) ceiling: u64,
    /// The log of calls. It is `None`, and nothing is logged, unless the shadow model turns it on.
    pub(crate) events: Option<Vec<Event<R>>>,
}

impl<S: ComputeStorage> FaultyStorage<S> {
    /// Wraps `storage`, with no fault yet.
    pub fn new(storage: S) -> Self {
        Self::sharing(Arc::new(storage))
    }

    /// Wraps a storage that other wrappers use too. The new wrapper's counts start at zero.
    pub(crate) fn sharing(inner: Arc<S>) -> Self {
        let state = State {
            fault: None,
            calls: 0,
            faults: 0,
            bytes: 0,
            peak_bytes: 0,
            objects: 0,
            creations: 0,
            max_page_size: u64::MAX,
            ceiling: u64::MAX,
            events: None,
        };
        Self { inner, state: Arc::new(Mutex::new(state)) }
    }

    /// Sets the fault, in place of any other. It counts calls from now.
    pub fn inject(&self, fault: Fault) {
        self.state().fault = Some(fault);
    }

    /// Lets every call through again.
    pub fn heal(&self) {
        self.state().fault = None;
    }

    /// The number of fallible calls so far, not counting `limits` and `reset`, which are never made
    /// to fail.
    pub(crate) fn calls(&self) -> u64 {
        self.state().calls
    }

    /// The calls so far that were made to fail.
    pub fn faults(&self) -> u64 {
        self.state().faults
    }

    /// The bytes of the pages and frames that were created and not released.
    pub fn bytes_reserved(&self) -> u64 {
        self.state().bytes
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State<S::Resource>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Counts a call, and fails it if its turn has come.
    fn admit(&self, call: Call) -> Result<(), StorageError> {
        let state = &mut *self.state();
        state.calls += 1;
        let fault = state.fault.as_mut().filter(|fault| call >= fault.least);
        let Some(fault) = fault else { return Ok(()) };
        if fault.skip > 0 {
            fault.skip -= 1;
            return Ok(());
        }
        let error = fault.error.clone();
        state.fault.take_if(|fault| !fault.for_good);
        state.faults += 1;
        Err(error)
    }

    fn note(&self, event: impl FnOnce() -> Event<S::Resource>) {
        if let Some(events) = &mut self.state().events {
            events.push(event());
        }
    }

    fn admit_fence_call(&self, event: Event<S::Resource>) -> Result<(), StorageError> {
        self.note(|| event);
        self.admit(Call::Any)
    }

    /// Makes something that takes none of the device's memory.
    fn uncharged(
        &self,
        make: impl FnOnce() -> Result<S::Page, StorageError>,
    ) -> Result<FaultyPage<S::Page>, StorageError> {
        self.admit(Call::Any)?;
        let page = make()?;
        self.state().objects += 1;
        Ok(FaultyPage { page, size: 0, extent: 0 })
    }

    fn charge_page(
        &self,
        size: u64,
        create: impl FnOnce() -> Result<S::Page, StorageError>,
    ) -> Result<FaultyPage<S::Page>, StorageError> {
        if size > self.state().max_page_size {
            return Err(StorageError::Failed(format!("{size} bytes are over the largest page")));
        }
        self.charge(Call::Creation, size, create)
    }

    fn charge(
        &self,
        call: Call,
        size: u64,
        create: impl FnOnce() -> Result<S::Page, StorageError>,
    ) -> Result<FaultyPage<S::Page>, StorageError> {
        self.admit(call)?;
        let room = {
            let state = self.state();
            state.ceiling.saturating_sub(state.bytes)
        };
        if size > room {
            return Err(StorageError::OutOfMemory);
        }
        let page = create()?;
        self.note(|| Event::Created(self.inner.resolve(&page)));
        let mut state = self.state();
        state.bytes += size;
        state.peak_bytes = state.peak_bytes.max(state.bytes);
        state.objects += 1;
        state.creations += 1;
        Ok(FaultyPage { page, size, extent: size })
    }
}

impl<S: ComputeStorage> Clone for FaultyStorage<S> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), state: self.state.clone() }
    }
}

impl<S: ComputeStorage> fmt::Debug for FaultyStorage<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = self.state();
        f.debug_struct("FaultyStorage")
            .field("fault", &state.fault)
            .field("calls", &state.calls)
            .field("bytes_held", &state.bytes)
            .finish_non_exhaustive()
    }
}

impl<S: ComputeStorage> ComputeStorage for FaultyStorage<S> {
    type Page = FaultyPage<S::Page>;
    type Resource = S::Resource;
    type Stream = S::Stream;
    type Fence = S::Fence;

    fn limits(&self, kind: MemoryKind) -> Result<Limits, StorageError> {
        let mut limits = self.inner.limits(kind)?;
        limits.max_page_size = limits.max_page_size.min(self.state().max_page_size);
        Ok(limits)
    }

    fn create(&self, kind: MemoryKind, size: u64) -> Result<Self::Page, StorageError> {
        self.charge_page(size, || self.inner.create(kind, size))
    }

    fn release(&self, page: Self::Page) {
        self.note(|| Event::Released(self.inner.resolve(&page.page)));
        self.inner.release(page.page);
        let mut state = self.state();
        state.bytes -= page.size;
        state.objects -= 1;
    }

    fn resolve(&self, page: &Self::Page) -> S::Resource {
        self.inner.resolve(&page.page)
    }

    fn default_stream(&self) -> S::Stream {
        self.inner.default_stream()
    }

    fn record_fence(&self, stream: &S::Stream) -> Result<S::Fence, StorageError> {
        self.admit_fence_call(Event::FenceTouched)?;
        self.inner.record_fence(stream)
    }

    fn free_memory(&self, kind: MemoryKind) -> Option<u64> {
        self.inner.free_memory(kind)
    }

    fn overhead(&self, kind: MemoryKind, reserved: u64, allowed: u64) -> u64 {
        self.inner.overhead(kind, reserved, allowed)
    }

    fn record_device_fence(&self) -> Result<S::Fence, StorageError> {
        self.admit_fence_call(Event::FenceTouched)?;
        self.inner.record_device_fence()
    }

    fn poll_fence(&self, fence: &S::Fence) -> Result<bool, StorageError> {
        self.admit_fence_call(Event::FenceTouched)?;
        self.inner.poll_fence(fence)
    }

    fn wait_fence(&self, fence: &S::Fence) -> Result<(), StorageError> {
        self.admit_fence_call(Event::HostWaited)?;
        self.inner.wait_fence(fence)
    }

    fn progress(&self) {
        self.inner.progress();
    }

    fn thread_safe() -> Option<ThreadSafe<Self>> {
        // SAFETY: this type holds only `S` and its resources, behind an `Arc` and a `Mutex`.
        S::thread_safe().map(|proof| unsafe { proof.for_wrapper() })
    }

    fn in_background(&self, step: &mut dyn FnMut()) {
        self.inner.in_background(step);
    }

    fn await_fence(
        &self,
        fence: &S::Fence,
        context: &mut Context<'_>,
    ) -> Poll<Result<(), StorageError>> {
        self.admit_fence_call(Event::FenceTouched)?;
        self.inner.await_fence(fence, context)
    }

    fn create_labelled(
        &self,
        kind: MemoryKind,
        size: u64,
        label: &str,
    ) -> Result<Self::Page, StorageError> {
        self.charge_page(size, || self.inner.create_labelled(kind, size, label))
    }

    fn reset(&self, resource: &S::Resource) -> Result<(), StorageError> {
        self.inner.reset(resource)
    }

    fn confirm_pages(
        &self,
        calls: &mut dyn FnMut(),
    ) -> impl Future<Output = Result<(), StorageError>> + use<S> {
        self.inner.confirm_pages(calls)
    }

    fn wait_on_device(&self, stream: &S::Stream, fence: &S::Fence) -> Result<(), StorageError> {
        self.admit_fence_call(Event::FenceTouched)?;
        self.inner.wait_on_device(stream, fence)
    }

    fn empty_resource(&self, kind: MemoryKind) -> Option<S::Resource> {
        self.inner.empty_resource(kind)
    }

    fn address(&self, resource: &S::Resource) -> u64 {
        self.inner.address(resource)
    }

    unsafe fn write(
        &self,
        stream: &S::Stream,
        to: &S::Resource,
        offset: u64,
        data: &[u8],
    ) -> Result<(), StorageError> {
        self.admit(Call::Any)?;
        // SAFETY: the caller's promise is the same.
        unsafe { self.inner.write(stream, to, offset, data) }
    }

    unsafe fn read(
        &self,
        stream: &S::Stream,
        from: &S::Resource,
        offset: u64,
        data: &mut [u8],
    ) -> Result<(), StorageError> {
        self.admit(Call::Any)?;
        // SAFETY: the caller's promise is the same.
        unsafe { self.inner.read(stream, from, offset, data) }
    }

    unsafe fn copy(
        &self,
        stream: &S::Stream,
        copies: &[CopyRange<S::Resource>],
    ) -> Result<(), StorageError> {
        self.admit(Call::Any)?;
        // SAFETY: the caller's promise is the same.
        unsafe { self.inner.copy(stream, copies) }
    }

    fn inspector(&self) -> Option<&dyn Inspector<S::Resource, S::Stream>> {
        self.inner.inspector()
    }

    fn reserve_range(&self, kind: MemoryKind, size: u64) -> Result<Self::Page, StorageError> {
        let range = self.uncharged(|| self.inner.reserve_range(kind, size))?;
        self.note(|| Event::RangeReserved(self.resolve(&range)));
        Ok(range)
    }

    fn create_frame(&self, kind: MemoryKind, size: u64) -> Result<Self::Page, StorageError> {
        self.charge(Call::FrameCreation, size, || self.inner.create_frame(kind, size))
    }

    fn map(
        &self,
        range: &Self::Page,
        mut offset: u64,
        frames: &[&Self::Page],
    ) -> Result<(), StorageError> {
        self.admit(Call::Any)?;
        let pages: Vec<&S::Page> = frames.iter().map(|frame| &frame.page).collect();
        self.inner.map(&range.page, offset, &pages)?;
        for frame in frames {
            self.note(|| Event::Mapped {
                range: self.resolve(range),
                offset,
                frame: self.resolve(frame),
                size: frame.extent,
            });
            offset += frame.extent;
        }
        Ok(())
    }

    fn unmap(&self, range: &Self::Page, offset: u64, size: u64) -> Result<(), StorageError> {
        self.admit(Call::Any)?;
        self.inner.unmap(&range.page, offset, size)?;
        self.note(|| Event::Unmapped { range: self.resolve(range), offset });
        Ok(())
    }

    fn create_host_frame(&self, size: u64) -> Result<Self::Page, StorageError> {
        let page = self.uncharged(|| self.inner.create_host_frame(size))?;
        self.note(|| Event::CreatedOnHost(self.resolve(&page)));
        Ok(FaultyPage { extent: size, ..page })
    }

    fn create_on_host(&self, size: u64) -> Result<Self::Page, StorageError> {
        self.uncharged(|| self.inner.create_on_host(size))
    }

    fn add_peer(&self, peer: u32) -> Result<(), StorageError> {
        self.admit(Call::Any).and_then(|()| self.inner.add_peer(peer))
    }

    fn open_to_peer(
        &self,
        range: &Self::Page,
        offset: u64,
        size: u64,
        peer: u32,
    ) -> Result<(), StorageError> {
        self.admit(Call::Any)
            .and_then(|()| self.inner.open_to_peer(&range.page, offset, size, peer))
    }

    #[cfg(unix)]
    fn create_shareable_page(
        &self,
        kind: MemoryKind,
        size: u64,
    ) -> Result<Self::Page, StorageError> {
        self.charge_page(size, || self.inner.create_shareable_page(kind, size))
    }

    #[cfg(unix)]
    fn create_shareable_frame(
        &self,
        kind: MemoryKind,
        size: u64,
    ) -> Result<Self::Page, StorageError> {
        self.charge(Call::FrameCreation, size, || self.inner.create_shareable_frame(kind, size))
    }

    #[cfg(unix)]
    fn export_page(&self, resource: &S::Resource) -> Result<PageToken, StorageError> {
        self.admit(Call::Any).and_then(|()| self.inner.export_page(resource))
    }

    #[cfg(unix)]
    fn export_frame(&self, frame: &Self::Page) -> Result<PageToken, StorageError> {
        self.admit(Call::Any).and_then(|()| self.inner.export_frame(&frame.page))
    }

    #[cfg(unix)]
    unsafe fn import_page(&self, token: PageToken, size: u64) -> Result<Self::Page, StorageError> {
        // SAFETY: the caller's promise is the same.
        self.uncharged(|| unsafe { self.inner.import_page(token, size) })
    }

    #[cfg(unix)]
    unsafe fn import_frame(&self, token: PageToken, size: u64) -> Result<Self::Page, StorageError> {
        // SAFETY: the caller's promise is the same.
        self.uncharged(|| unsafe { self.inner.import_frame(token, size) })
    }
}
