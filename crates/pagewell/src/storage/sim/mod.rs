//! A simulated device, which keeps accounts in place of memory.

mod contents;
mod device;
mod inspector;
mod work;

use alloc::string::String;
use alloc::vec::Vec;
use core::task::{Context, Poll};

use self::contents::{Piece, Source};
use self::device::{Device, Form};
use self::work::Clock;
#[cfg(all(feature = "share", unix))]
use super::PageToken;
use super::{ComputeStorage, CopyRange, Inspector, Limits, MemoryKind, StorageError, ThreadSafe};
use crate::sync::{Arc, LongLock};

/// A simulated device that tracks pages and work, and has no real memory. By default it has 80 GiB,
/// every optional ability and 256-byte alignment. Clones share one device, so a second manager on a
/// clone behaves like another process.
///
/// Its work finishes only at a [`step`](Self::step), or when the host waits for it. It refuses the
/// calls that the CUDA driver refuses. Releasing, unmapping or reusing memory that unfinished work
/// touches is recorded in [`violations`](Self::violations).
///
/// ```
/// use pagewell::storage::{SimStorage, SimStream};
/// use pagewell::{MemoryConfiguration, MemoryManagement};
///
/// let device = SimStorage::new();
/// let memory = MemoryManagement::new(device.clone(), MemoryConfiguration::default())?;
/// let tensor = memory.reserve(40 << 30)?;
/// device.launch(SimStream::DEFAULT, &tensor.bind());
/// drop(tensor);
/// memory.trim()?; // waits for the launch
/// assert_eq!(device.stats().bytes_reserved, 0);
/// assert!(device.violations().is_empty());
/// # Ok::<(), pagewell::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct SimStorage {
    limits: Limits,
    addresses: Option<u64>,
    peers: u32,
    has_device_events: bool,
    tells_free_memory: bool,
    id: Option<u128>,
    device: Arc<LongLock<Device>>,
}

/// A page, frame or address range of [`SimStorage`].
#[derive(Debug)]
pub struct SimPage(u64);

/// The resource of [`SimStorage`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SimResource(u64);

/// A resource, an offset and a size.
type Span = (SimResource, u64, u64);

/// A stream of [`SimStorage`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SimStream(usize);

impl SimStream {
    /// The default stream.
    pub const DEFAULT: Self = Self(0);

    /// The stream with this number. Zero is the default stream.
    pub const fn new(number: u16) -> Self {
        Self(number as usize)
    }
}

/// A fence of [`SimStorage`].
#[derive(Clone, Debug)]
pub struct SimFence {
    work: Clock,
    /// The fence passes only once the device has been synchronised this many times. It is zero for
    /// an ordinary fence, which can be polled.
    synchronisations: u64,
}

impl SimFence {
    fn after(work: Clock) -> Self {
        Self { work, synchronisations: 0 }
    }
}

/// The simulated device's own accounts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SimStats {
    /// Bytes of all pages and frames.
    pub bytes_reserved: u64,
    /// Pages and frames that exist.
    pub pages: u64,
    /// Mappings that exist.
    pub mappings: u64,
    /// Bytes of all address ranges.
    pub bytes_of_addresses: u64,
    /// Pages created, released, mapped and unmapped so far.
    pub storage_calls: u64,
    /// Fences recorded, polled and waited for so far.
    pub fence_calls: u64,
    /// Waits of the host so far.
    pub host_waits: u64,
    /// Bytes of the pages and frames on the host, which `bytes_reserved` leaves out.
    pub bytes_on_host: u64,
}

impl SimStorage {
    /// The default device.
    pub fn new() -> Self {
        Self::with_size(80 << 30)
    }

    /// The default device, with another size.
    pub fn with_size(size: u64) -> Self {
        Self::with_limits(
            Limits::new(256, size)
                .with_capacity(size)
                .with_mapping(2 << 20)
                .with_copy()
                .with_access()
                .with_host_frames()
                .with_device_fence(),
        )
    }

    /// A device with other limits.
    pub fn with_limits(limits: Limits) -> Self {
        Self {
            limits,
            addresses: None,
            peers: 0,
            has_device_events: true,
            tells_free_memory: true,
            id: None,
            device: Arc::new(LongLock::new(Device::default())),
        }
    }

    /// Limits the address ranges that can be reserved to this many bytes in total.
    #[must_use]
    pub fn with_addresses(self, bytes: u64) -> Self {
        Self { addresses: Some(bytes), ..self }
    }

    /// Makes a fence over the whole device pass only once the host has waited for it, as on a CUDA driver
    /// that has no event for a context.
    #[must_use]
    pub fn without_device_events(self) -> Self {
        Self { has_device_events: false, ..self }
    }

    /// Makes the device not report its free memory, so that the manager learns that it is full only
    /// when an allocation is refused.
    #[must_use]
    pub fn without_free_memory(self) -> Self {
        Self { tells_free_memory: false, ..self }
    }

    /// Gives the device an [id](ComputeStorage::device_id), so that the managers on its clones ask
    /// each other for their caches.
    #[must_use]
    pub fn with_id(self, id: u128) -> Self {
        Self { id: Some(id), ..self }
    }

    /// Simulates another program that holds `bytes` of the device, replacing any earlier amount.
    /// Those bytes are not counted in [`stats`](Self::stats).
    pub fn set_neighbour(&self, bytes: u64) {
        self.device.lock().neighbour = bytes;
    }

    /// Gives the device `count` peers, at most 63, which can be granted access to it. They are
    /// numbered from 1, and this device is number 0.
    #[must_use]
    pub fn with_peers(self, count: u32) -> Self {
        Self { peers: count.min(63), ..self }
    }

    fn peer_bit(&self, peer: u32) -> Result<u64, StorageError> {
        if peer <= self.peers { Ok(1 << peer) } else { Err(super::PEERS) }
    }

    pub(crate) fn is_open_to(&self, peer: u32, (page, offset, size): Span) -> bool {
        peer == 0
            || self
                .peer_bit(peer)
                .is_ok_and(|bit| self.device.lock().reaches(bit, page.0, offset, size))
    }

    #[cfg(all(feature = "share", unix))]
    fn export(&self, id: u64, form: Form) -> Result<PageToken, StorageError> {
        self.device.lock().check_shareable(id, form, 0)?;
        Ok(PageToken::new(id.to_le_bytes(), None))
    }

    #[cfg(all(feature = "share", unix))]
    fn import(&self, token: PageToken, form: Form, size: u64) -> Result<SimPage, StorageError> {
        let id = token.bytes.try_into().map_err(|_| super::FOREIGN_TOKEN)?;
        self.device.lock().import(u64::from_le_bytes(id), form, size).map(SimPage)
    }

    /// Queues work on `stream` that touches bytes of the allocation `id`.
    pub(crate) fn launch_on(&self, stream: SimStream, id: u64, (page, offset, size): Span) {
        let mut device = self.device.lock();
        let work = device.streams.issue(stream.0);
        // A failure is on the list of violations.
        let _ = device.touch(work, Some(id), page.0, offset, size);
    }

    /// Keeps `stream` busy until the next step: every fence that is recorded on it meanwhile has
    /// unfinished work before it.
    pub fn keep_busy(&self, stream: SimStream) {
        self.device.lock().streams.keep_busy(stream.0);
    }

    /// Finishes the work before `fence`, as the device would by itself.
    pub fn finish(&self, fence: &SimFence) {
        self.device.lock().streams.finish(&fence.work);
    }

    /// Finishes all work.
    pub fn step(&self) {
        self.device.lock().streams.finish_all();
    }

    pub(crate) fn has_work_on(&self, (page, offset, size): Span) -> bool {
        self.device.lock().has_work_on(page.0, offset, size)
    }

    pub(crate) fn host_bytes_in(&self, (page, offset, size): Span) -> u64 {
        self.device.lock().bytes_on_host(page.0, offset, size)
    }

    pub(crate) fn write_tag(&self, (page, offset, len): Span, tag: u64) {
        // A failure is on the list of violations.
        let _ = self.device.lock().store(
            page.0,
            offset,
            &Piece { source: Source::Tag(tag), skip: 0, len },
        );
    }

    pub(crate) fn has_tag(&self, (page, offset, size): Span, tag: u64) -> bool {
        let intact = |(at, piece): &&(u64, Piece)| {
            matches!(piece.source, Source::Tag(found) if found == tag) && piece.skip == *at
        };
        let pieces = self.device.lock().load(page.0, offset, size);
        pieces.is_ok_and(|pieces| {
            pieces.iter().filter(intact).map(|(_, piece)| piece.len).sum::<u64>() == size
        })
    }

    /// The device's accounts.
    pub fn stats(&self) -> SimStats {
        self.device.lock().stats
    }

    /// The first hundred calls that a driver would have refused, or that could have corrupted
    /// memory.
    pub fn violations(&self) -> Vec<String> {
        self.device.lock().violations.clone()
    }

    fn fence_call<T>(&self, call: impl FnOnce(&mut Device) -> T) -> Result<T, StorageError> {
        let mut device = self.device.lock();
        device.stats.fence_calls += 1;
        Ok(call(&mut device))
    }
}

impl Default for SimStorage {
    fn default() -> Self {
        Self::new()
    }
}

fn declared(ability: bool, name: &'static str) -> Result<(), StorageError> {
    if ability { Ok(()) } else { Err(StorageError::Unsupported(name)) }
}

impl ComputeStorage for SimStorage {
    type Page = SimPage;
    type Resource = SimResource;
    type Stream = SimStream;
    type Fence = SimFence;

    fn limits(&self, _: MemoryKind) -> Result<Limits, StorageError> {
        Ok(self.limits)
    }

    fn create(&self, _: MemoryKind, size: u64) -> Result<SimPage, StorageError> {
        self.device.lock().create(&self.limits, size, Form::Page).map(SimPage)
    }

    fn release(&self, page: SimPage) {
        let mut device = self.device.lock();
        if self.limits.release_blocks && device.is_plain_page(page.0) {
            device.stats.host_waits += 1;
            device.streams.finish_all();
        }
        device.release(page.0);
    }

    fn resolve(&self, page: &SimPage) -> SimResource {
        SimResource(self.device.lock().resolve(page.0))
    }

    fn default_stream(&self) -> SimStream {
        SimStream::DEFAULT
    }

    fn record_fence(&self, stream: &SimStream) -> Result<SimFence, StorageError> {
        self.fence_call(|device| SimFence::after(device.streams.fence(stream.0)))
    }

    fn free_memory(&self, _: MemoryKind) -> Option<u64> {
        self.device.lock().free_memory(&self.limits).filter(|_| self.tells_free_memory)
    }

    fn record_device_fence(&self) -> Result<SimFence, StorageError> {
        declared(self.limits.can_fence_device, "a fence over the whole device")?;
        self.fence_call(|device| SimFence {
            work: device.streams.fence_all(),
            synchronisations: if self.has_device_events { 0 } else { device.synchronisations + 1 },
        })
    }

    fn poll_fence(&self, fence: &SimFence) -> Result<bool, StorageError> {
        self.fence_call(|device| {
            fence.synchronisations <= device.synchronisations
                && device.streams.has_passed(&fence.work)
        })
    }

    fn wait_fence(&self, fence: &SimFence) -> Result<(), StorageError> {
        self.fence_call(|device| {
            device.stats.host_waits += 1;
            device.streams.finish(&fence.work);
            if fence.synchronisations > device.synchronisations {
                device.streams.finish_all();
                device.synchronisations += 1;
            }
        })
    }

    /// Only a wait passes a fence over a device that has no event for that, so this blocks there.
    fn await_fence(
        &self,
        fence: &SimFence,
        context: &mut Context<'_>,
    ) -> Poll<Result<(), StorageError>> {
        if fence.synchronisations > self.device.lock().synchronisations {
            self.wait_fence(fence)?;
        }
        if self.poll_fence(fence)? {
            return Poll::Ready(Ok(()));
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }

    fn wait_on_device(&self, stream: &SimStream, fence: &SimFence) -> Result<(), StorageError> {
        declared(fence.synchronisations == 0, "waits on the device for this fence")?;
        self.fence_call(|device| device.streams.wait(stream.0, &fence.work))
    }

    fn device_id(&self, _: MemoryKind) -> Option<u128> {
        self.id
    }

    fn thread_safe() -> Option<ThreadSafe<Self>> {
        Some(ThreadSafe::new())
    }

    fn empty_resource(&self, _: MemoryKind) -> Option<SimResource> {
        Some(SimResource(0))
    }

    unsafe fn write(
        &self,
        stream: &SimStream,
        to: &SimResource,
        offset: u64,
        data: &[u8],
    ) -> Result<(), StorageError> {
        declared(self.limits.can_access, "writing bytes")?;
        let mut device = self.device.lock();
        let (work, len) = (device.streams.issue(stream.0), data.len() as u64);
        device.touch(work, None, to.0, offset, len)?;
        device.store(to.0, offset, &Piece { source: Source::Bytes(data.into()), skip: 0, len })
    }

    unsafe fn read(
        &self,
        stream: &SimStream,
        from: &SimResource,
        offset: u64,
        data: &mut [u8],
    ) -> Result<(), StorageError> {
        declared(self.limits.can_access, "reading bytes")?;
        let mut device = self.device.lock();
        let before = device.streams.fence(stream.0);
        device.streams.finish(&before);
        data.fill(0);
        for (at, piece) in device.load(from.0, offset, data.len() as u64)? {
            let part = &mut data[at as usize..][..piece.len as usize];
            match piece.source {
                Source::Tag(tag) => part.fill(tag as u8),
                Source::Bytes(bytes) => {
                    part.copy_from_slice(&bytes[piece.skip as usize..][..part.len()])
                }
            }
        }
        Ok(())
    }

    unsafe fn copy(
        &self,
        stream: &SimStream,
        copies: &[CopyRange<SimResource>],
    ) -> Result<(), StorageError> {
        declared(self.limits.can_copy, "copying bytes")?;
        let mut device = self.device.lock();
        let work = device.streams.issue(stream.0);
        for copy in copies {
            device.touch(work, None, copy.from.0, copy.from_offset, copy.size)?;
            device.touch(work, None, copy.to.0, copy.to_offset, copy.size)?;
            let pieces = device.load(copy.from.0, copy.from_offset, copy.size)?;
            device.store(
                copy.to.0,
                copy.to_offset,
                &Piece { source: Source::Tag(0), skip: 0, len: copy.size },
            )?;
            for (at, piece) in pieces {
                device.store(copy.to.0, copy.to_offset + at, &piece)?;
            }
        }
        Ok(())
    }

    fn inspector(&self) -> Option<&dyn Inspector<SimResource, SimStream>> {
        self.limits.can_access.then_some(self)
    }

    fn reserve_range(&self, _: MemoryKind, size: u64) -> Result<SimPage, StorageError> {
        self.device.lock().reserve_range(&self.limits, size, self.addresses).map(SimPage)
    }

    fn create_frame(&self, _: MemoryKind, size: u64) -> Result<SimPage, StorageError> {
        self.device.lock().create(&self.limits, size, Form::Frame).map(SimPage)
    }

    fn map(&self, range: &SimPage, offset: u64, frames: &[&SimPage]) -> Result<(), StorageError> {
        let mut device = self.device.lock();
        let frames: Vec<u64> = frames.iter().map(|frame| device.resolve(frame.0)).collect();
        device.map(&self.limits, range.0, offset, &frames)
    }

    fn unmap(&self, range: &SimPage, offset: u64, size: u64) -> Result<(), StorageError> {
        self.device.lock().unmap(range.0, offset, size)
    }

    fn create_host_frame(&self, size: u64) -> Result<SimPage, StorageError> {
        declared(self.limits.has_host_frames, "frames in host memory")?;
        self.device.lock().create(&self.limits, size, Form::HostFrame).map(SimPage)
    }

    fn create_on_host(&self, size: u64) -> Result<SimPage, StorageError> {
        self.device.lock().create(&self.limits, size, Form::OnHost).map(SimPage)
    }

    fn add_peer(&self, peer: u32) -> Result<(), StorageError> {
        self.peer_bit(peer).map(|bit| self.device.lock().peers |= bit)
    }

    fn open_to_peer(
        &self,
        range: &SimPage,
        offset: u64,
        size: u64,
        peer: u32,
    ) -> Result<(), StorageError> {
        self.device.lock().open_to_peer(range.0, offset, size, self.peer_bit(peer)?)
    }

    #[cfg(all(feature = "share", unix))]
    fn create_shareable_page(&self, kind: MemoryKind, size: u64) -> Result<SimPage, StorageError> {
        self.create(kind, size)
    }

    #[cfg(all(feature = "share", unix))]
    fn create_shareable_frame(&self, kind: MemoryKind, size: u64) -> Result<SimPage, StorageError> {
        self.create_frame(kind, size)
    }

    #[cfg(all(feature = "share", unix))]
    fn export_page(&self, resource: &SimResource) -> Result<PageToken, StorageError> {
        self.export(resource.0, Form::Page)
    }

    #[cfg(all(feature = "share", unix))]
    fn export_frame(&self, frame: &SimPage) -> Result<PageToken, StorageError> {
        self.export(frame.0, Form::Frame)
    }

    #[cfg(all(feature = "share", unix))]
    unsafe fn import_page(&self, token: PageToken, size: u64) -> Result<SimPage, StorageError> {
        self.import(token, Form::Page, size)
    }

    #[cfg(all(feature = "share", unix))]
    unsafe fn import_frame(&self, token: PageToken, size: u64) -> Result<SimPage, StorageError> {
        self.import(token, Form::Frame, size)
    }
}
