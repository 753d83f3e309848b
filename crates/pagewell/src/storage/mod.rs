//! The device, as the manager sees it: pages, streams and fences, with no policy.

mod host;
mod inspector;
mod kind_names;
mod limits;
mod sim;
mod thread_safe;
#[cfg(all(feature = "share", unix))]
mod token;

use alloc::string::String;
use core::fmt;
use core::task::{Context, Poll};

use serde::{Deserialize, Serialize};

#[cfg(all(feature = "std", target_os = "linux", target_pointer_width = "64"))]
pub(crate) use host::install_fork_hooks;
pub use host::{HostPage, HostResource, HostStorage};
pub use inspector::{ByteRange, Inspector, POISON, first_change};
pub use limits::{Costs, Limits, Sharing};
pub use sim::{SimFence, SimPage, SimResource, SimStats, SimStorage, SimStream};
pub use thread_safe::ThreadSafe;
#[cfg(all(feature = "share", unix))]
pub use token::PageToken;

/// A kind of memory. The storage defines what the number means: usage flags on wgpu, and device or
/// pinned memory on CUDA. Allocations of different kinds never share a page.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct MemoryKind(u32);

impl MemoryKind {
    /// The storage's ordinary memory.
    pub const DEFAULT: Self = Self(0);

    /// The kind with this number.
    pub const fn new(bits: u32) -> Self {
        Self(bits)
    }

    /// The kind's number.
    pub const fn bits(self) -> u32 {
        self.0
    }
}

/// Identifies a page or an address range. A manager never uses an id twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PageId(pub(crate) u64);

impl PageId {
    /// The id as a number.
    pub fn get(self) -> u64 {
        self.0
    }
}

/// The fence of a synchronous device, whose work is done when its calls return.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AlwaysDone;

/// Why a storage call failed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StorageError {
    /// The device has no room. The manager frees what it can, and tries again.
    OutOfMemory,
    /// The device is gone, and runs no more work.
    DeviceLost(String),
    /// The storage lacks the ability that the text names.
    Unsupported(&'static str),
    /// Any other failure, in the driver's words.
    Failed(String),
}

impl fmt::Display for StorageError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OutOfMemory => f.write_str("the device is out of memory"),
            Self::DeviceLost(why) => write!(f, "the device was lost: {why}"),
            Self::Unsupported(what) => write!(f, "the storage does not support {what}"),
            Self::Failed(why) => write!(f, "the storage failed: {why}"),
        }
    }
}

impl core::error::Error for StorageError {}

/// One copy between two ranges that do not overlap. They may lie in one page.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CopyRange<R> {
    /// The page to read.
    pub from: R,
    /// Where to read.
    pub from_offset: u64,
    /// The page to write.
    pub to: R,
    /// Where to write.
    pub to_offset: u64,
    /// How many bytes. The manager rounds it up to the storage's alignment.
    pub size: u64,
}

impl<R> CopyRange<R> {
    /// A copy of `size` bytes, each end given as a resource and an offset.
    pub fn new(from: (R, u64), to: (R, u64), size: u64) -> Self {
        Self { from: from.0, from_offset: from.1, to: to.0, to_offset: to.1, size }
    }
}

const MAPPING: StorageError = StorageError::Unsupported("mapping pages");
pub(crate) const DEVICE_FENCE: StorageError =
    StorageError::Unsupported("a fence over the whole device");
pub(crate) const HOST_FRAMES: StorageError = StorageError::Unsupported("frames in host memory");
const PEERS: StorageError = StorageError::Unsupported("access from that device");
#[cfg(all(feature = "share", unix))]
const SHARING: StorageError = StorageError::Unsupported("sharing this memory between processes");
#[cfg(all(feature = "share", unix))]
const FOREIGN_TOKEN: StorageError = StorageError::Unsupported("memory of another type of storage");

/// The interface to a device: it creates and releases memory, and records fences. The manager
/// decides when to do so.
///
/// A backend needs to implement only the required methods. The others are optional abilities, which
/// the backend declares in its [`Limits`].
///
/// The manager calls [`progress`](Self::progress), [`wait_fence`](Self::wait_fence),
/// [`await_fence`](Self::await_fence), [`reset`](Self::reset), [`read`](Self::read),
/// [`write`](Self::write) and [`copy`](Self::copy) with no lock held, so these may run callbacks
/// that use the manager. The other methods must not call back into the manager.
///
/// ```
/// use std::{cell::RefCell, rc::Rc};
///
/// use pagewell::storage::{AlwaysDone, Limits, StorageError};
/// use pagewell::{ComputeStorage, MemoryKind, MemoryManagement, Preset};
///
/// /// A synchronous device whose pages are vectors.
/// struct Vectors;
///
/// impl ComputeStorage for Vectors {
///     type Page = Rc<RefCell<Vec<u8>>>;
///     type Resource = Self::Page;
///     type Stream = ();
///     type Fence = AlwaysDone;
///
///     fn limits(&self, _: MemoryKind) -> Result<Limits, StorageError> {
///         Ok(Limits::new(16, 1 << 30))
///     }
///     fn create(&self, _: MemoryKind, size: u64) -> Result<Self::Page, StorageError> {
///         Ok(Rc::new(RefCell::new(vec![0; size as usize])))
///     }
///     fn release(&self, _: Self::Page) {}
///     fn resolve(&self, page: &Self::Page) -> Self::Resource {
///         page.clone()
///     }
///     fn default_stream(&self) {}
///     fn record_fence(&self, _: &()) -> Result<AlwaysDone, StorageError> {
///         Ok(AlwaysDone)
///     }
///     fn poll_fence(&self, _: &AlwaysDone) -> Result<bool, StorageError> {
///         Ok(true)
///     }
///     fn wait_fence(&self, _: &AlwaysDone) -> Result<(), StorageError> {
///         Ok(())
///     }
/// }
///
/// let binding = MemoryManagement::new(Vectors, Preset::Auto)?.reserve(100)?.bind();
/// binding.resource().borrow_mut()[binding.offset() as usize..][..100].fill(7);
/// # Ok::<(), pagewell::Error>(())
/// ```
pub trait ComputeStorage: 'static {
    /// Owns a page, a frame or an address range. The manager normally passes it to
    /// [`release`](Self::release). It drops one without that call only when the manager is going
    /// away and device work may still touch the memory.
    type Page: 'static;
    /// What a kernel is given, along with an offset: a buffer, or a base address.
    type Resource: Clone + 'static;
    /// A queue whose work runs in order.
    type Stream: 'static;
    /// A point in a stream's work.
    type Fence: 'static;

    /// States the limits and abilities for a kind of memory, or says why there is no such kind.
    fn limits(&self, kind: MemoryKind) -> Result<Limits, StorageError>;

    /// Creates a page. `size` is a multiple of the alignment, and not zero.
    fn create(&self, kind: MemoryKind, size: u64) -> Result<Self::Page, StorageError>;

    /// Releases a page, a frame or an address range. The manager calls this when no work touches
    /// the memory any more, a frame is mapped nowhere, and a range has nothing mapped in it.
    fn release(&self, page: Self::Page);

    /// The resource of a page or an address range.
    fn resolve(&self, page: &Self::Page) -> Self::Resource;

    /// The stream behind [`StreamId::DEFAULT`](crate::StreamId::DEFAULT).
    fn default_stream(&self) -> Self::Stream;

    /// Returns a fence that passes once all work submitted to `stream` so far is done. Any thread
    /// may call it.
    fn record_fence(&self, stream: &Self::Stream) -> Result<Self::Fence, StorageError>;

    /// Says whether `fence` has passed, without waiting.
    fn poll_fence(&self, fence: &Self::Fence) -> Result<bool, StorageError>;

    /// Blocks until `fence` has passed. A storage that must not block returns
    /// [`StorageError::Unsupported`].
    fn wait_fence(&self, fence: &Self::Fence) -> Result<(), StorageError>;

    /// The bytes of `kind` that are free on the device, counting what all programs hold, or `None`
    /// if the storage cannot tell. The manager caches less as this figure falls, and asks for it
    /// only when a pool is about to grow.
    ///
    /// An estimate that is too low is harmless, because a request fails only if the storage also
    /// refuses to create the memory.
    fn free_memory(&self, kind: MemoryKind) -> Option<u64> {
        let _ = kind;
        None
    }

    /// The bytes that the storage holds for `reserved` bytes of pages, over and above those bytes,
    /// such as the gaps in blocks that it cuts them from. Under a limit, the manager asks after it
    /// has created a page of `kind`, and releases that page again if the answer is above `allowed`.
    ///
    /// So the answer needs to be exact only if it is above `allowed`.
    fn overhead(&self, kind: MemoryKind, reserved: u64, allowed: u64) -> u64 {
        let _ = (kind, reserved, allowed);
        0
    }

    /// Returns a fence that passes once all the work that the device has been given so far is done, on
    /// every stream, whether or not the manager knows that stream.
    ///
    /// A device that cannot tell this by polling may return a fence that passes only after a
    /// [`wait_fence`](Self::wait_fence). Memory that waits for such a fence then moves to another
    /// stream only when memory runs out.
    fn record_device_fence(&self) -> Result<Self::Fence, StorageError> {
        Err(DEVICE_FENCE)
    }

    /// Returns `Some(ThreadSafe::new())` if the storage can be used from any thread.
    ///
    /// This matters for a [`Scope`](crate::Scope) that outlives the manager. With a thread-safe
    /// storage, the scope releases its memory on whichever thread it ends. Otherwise the memory is
    /// released only if the scope ends on the thread that dropped the manager. Idle cleanup needs a
    /// thread-safe storage too.
    fn thread_safe() -> Option<ThreadSafe<Self>>
    where
        Self: Sized,
    {
        None
    }

    /// Runs one step of [idle cleanup](crate::MemoryConfiguration::cleanup_idle), which comes from the
    /// manager's own thread at a time that the program cannot foresee.
    ///
    /// During `step`, the storage may refuse to record a fence that could disturb the program. The
    /// step then relies on the fences that the program's own calls have recorded. A storage that must
    /// not be disturbed at all at present does not call `step`, and is asked again later.
    fn in_background(&self, step: &mut dyn FnMut()) {
        step();
    }

    /// A number that identifies the device which has the memory of `kind`, and is the same in every
    /// process. Before a request fails, the user's other managers with the same number are asked to
    /// give up their caches. That needs Linux, and the feature `share`.
    fn device_id(&self, kind: MemoryKind) -> Option<u128> {
        let _ = kind;
        None
    }

    /// Polls the device without blocking, for a device that notices finished work only when polled.
    fn progress(&self) {}

    /// The form of [`wait_fence`](Self::wait_fence) that the `async` calls use. If it returns
    /// `Poll::Pending`, it must arrange for the task to be woken when `fence` may have passed. The
    /// default wakes the task at once, so the task polls in a loop.
    fn await_fence(
        &self,
        fence: &Self::Fence,
        context: &mut Context<'_>,
    ) -> Poll<Result<(), StorageError>> {
        self.progress();
        if self.poll_fence(fence)? {
            return Poll::Ready(Ok(()));
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }

    /// Like [`create`](Self::create), for a page that only one allocation will ever use. `label` is
    /// the label of that allocation, which the storage can show in the device's messages and tools.
    fn create_labelled(
        &self,
        kind: MemoryKind,
        size: u64,
        label: &str,
    ) -> Result<Self::Page, StorageError> {
        let _ = label;
        self.create(kind, size)
    }

    /// Puts a page in the state that a new allocation expects, whatever the previous allocation did
    /// with it. If this fails, the page is released and the request fails.
    fn reset(&self, resource: &Self::Resource) -> Result<(), StorageError> {
        let _ = resource;
        Ok(())
    }

    /// Checks that new pages exist, on a device that reports a failed allocation only later, as
    /// WebGPU does. It must run `calls` before it returns. The future then resolves to an error if
    /// any page that `calls` created does not exist.
    fn confirm_pages(
        &self,
        calls: &mut dyn FnMut(),
    ) -> impl Future<Output = Result<(), StorageError>> + use<Self>
    where
        Self: Sized,
    {
        calls();
        core::future::ready(Ok(()))
    }

    /// Makes later work on `stream` wait for `fence`, without blocking the host.
    fn wait_on_device(
        &self,
        stream: &Self::Stream,
        fence: &Self::Fence,
    ) -> Result<(), StorageError> {
        let _ = (stream, fence);
        Err(StorageError::Unsupported("waits on the device"))
    }

    /// The address of a resource's first byte, which the manager uses to align allocations. A
    /// storage that has no addresses keeps the default of zero, so that offsets are aligned
    /// instead.
    fn address(&self, resource: &Self::Resource) -> u64 {
        let _ = resource;
        0
    }

    /// A resource for allocations of zero bytes, which the manager uses when there is no room even
    /// for the smallest page. It is never released.
    ///
    /// If this returns `None`, such an allocation refers to any existing page of its kind, provided
    /// that allocations may share pages freely.
    fn empty_resource(&self, kind: MemoryKind) -> Option<Self::Resource> {
        let _ = kind;
        None
    }

    /// Writes `data`, in order with the work on `stream`.
    ///
    /// # Safety
    ///
    /// A resource can outlive its page, so the caller must ensure that `to` belongs to this
    /// storage, that the bytes are not released or unmapped before the write is done, and that no
    /// Rust reference points into them. [`MemoryManagement::write`](crate::MemoryManagement::write)
    /// is the safe alternative.
    unsafe fn write(
        &self,
        stream: &Self::Stream,
        to: &Self::Resource,
        offset: u64,
        data: &[u8],
    ) -> Result<(), StorageError> {
        let _ = (stream, to, offset, data);
        Err(StorageError::Unsupported("writing bytes"))
    }

    /// Reads bytes into `data`, once the work that has been submitted to `stream` is done.
    ///
    /// # Safety
    ///
    /// As for [`write`](Self::write).
    unsafe fn read(
        &self,
        stream: &Self::Stream,
        from: &Self::Resource,
        offset: u64,
        data: &mut [u8],
    ) -> Result<(), StorageError> {
        let _ = (stream, from, offset, data);
        Err(StorageError::Unsupported("reading bytes"))
    }

    /// Submits copies, in order with the work on `stream`.
    ///
    /// # Safety
    ///
    /// As for [`write`](Self::write), at both ends of every copy.
    unsafe fn copy(
        &self,
        stream: &Self::Stream,
        copies: &[CopyRange<Self::Resource>],
    ) -> Result<(), StorageError> {
        let _ = (stream, copies);
        Err(StorageError::Unsupported("copying bytes"))
    }

    /// What the [check mode](crate::check) needs, if the storage has it.
    fn inspector(&self) -> Option<&dyn Inspector<Self::Resource, Self::Stream>> {
        None
    }

    /// Reserves an address range with no memory behind it. `size` is a multiple of the granularity.
    fn reserve_range(&self, kind: MemoryKind, size: u64) -> Result<Self::Page, StorageError> {
        let _ = (kind, size);
        Err(MAPPING)
    }

    /// Creates a frame: a physical page that has no address until it is mapped. `size` is a
    /// multiple of the granularity.
    fn create_frame(&self, kind: MemoryKind, size: u64) -> Result<Self::Page, StorageError> {
        let _ = (kind, size);
        Err(MAPPING)
    }

    /// Maps whole frames side by side into an unmapped part of `range`. On failure, none of them
    /// may stay mapped. One frame may be mapped in several places at once.
    fn map(
        &self,
        range: &Self::Page,
        offset: u64,
        frames: &[&Self::Page],
    ) -> Result<(), StorageError> {
        let _ = (range, offset, frames);
        Err(MAPPING)
    }

    /// Unmaps the one frame of `size` bytes at `offset`. No work touches it there any more.
    fn unmap(&self, range: &Self::Page, offset: u64, size: u64) -> Result<(), StorageError> {
        let _ = (range, offset, size);
        Err(MAPPING)
    }

    /// Creates a frame in host memory, which uses none of the device's capacity. Once it is mapped,
    /// the device's work reaches it like any other frame, however slowly.
    fn create_host_frame(&self, size: u64) -> Result<Self::Page, StorageError> {
        let _ = size;
        Err(HOST_FRAMES)
    }

    /// Creates a page in host memory that [`copy`](Self::copy) can reach at full speed, such as
    /// pinned memory. It uses none of the device's capacity. If the storage has no host frames, a
    /// sleep saves the contents of allocations there.
    fn create_on_host(&self, size: u64) -> Result<Self::Page, StorageError> {
        let _ = size;
        Err(StorageError::Unsupported("keeping bytes on the host"))
    }

    /// Lets the device numbered `peer` access every page, and every mapping that is made from now
    /// on. It is not an error to add a peer twice, or to add the storage's own device.
    fn add_peer(&self, peer: u32) -> Result<(), StorageError> {
        let _ = peer;
        Err(PEERS)
    }

    /// Lets `peer` access one mapping that was made before [`add_peer`](Self::add_peer): the frame
    /// of `size` bytes at `offset` in `range`.
    fn open_to_peer(
        &self,
        range: &Self::Page,
        offset: u64,
        size: u64,
        peer: u32,
    ) -> Result<(), StorageError> {
        let _ = (range, offset, size, peer);
        Err(PEERS)
    }

    /// Like [`create`](Self::create), for a page that will be exported. A process that opens the
    /// page must not see any other memory of this process, nor the page's earlier contents.
    #[cfg(all(feature = "share", unix))]
    fn create_shareable_page(
        &self,
        kind: MemoryKind,
        size: u64,
    ) -> Result<Self::Page, StorageError> {
        let _ = (kind, size);
        Err(SHARING)
    }

    /// Like [`create_shareable_page`](Self::create_shareable_page), for a frame.
    #[cfg(all(feature = "share", unix))]
    fn create_shareable_frame(
        &self,
        kind: MemoryKind,
        size: u64,
    ) -> Result<Self::Page, StorageError> {
        let _ = (kind, size);
        Err(SHARING)
    }

    /// Returns a token with which another process can open the page of `resource`.
    #[cfg(all(feature = "share", unix))]
    fn export_page(&self, resource: &Self::Resource) -> Result<PageToken, StorageError> {
        let _ = resource;
        Err(SHARING)
    }

    /// Returns a token with which another process can open a frame.
    #[cfg(all(feature = "share", unix))]
    fn export_frame(&self, frame: &Self::Page) -> Result<PageToken, StorageError> {
        let _ = frame;
        Err(SHARING)
    }

    /// Opens the first `size` bytes of a page of another process. Releasing the result only closes it.
    ///
    /// # Safety
    ///
    /// The page has at least `size` bytes, and the process that exported it keeps it until the
    /// result is released.
    #[cfg(all(feature = "share", unix))]
    unsafe fn import_page(&self, token: PageToken, size: u64) -> Result<Self::Page, StorageError> {
        let _ = (token, size);
        Err(SHARING)
    }

    /// Opens a frame of another process, which can then be mapped. Releasing the result only closes it.
    ///
    /// # Safety
    ///
    /// The frame has `size` bytes.
    #[cfg(all(feature = "share", unix))]
    unsafe fn import_frame(&self, token: PageToken, size: u64) -> Result<Self::Page, StorageError> {
        let _ = (token, size);
        Err(SHARING)
    }
}
