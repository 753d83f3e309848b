//! The device, as the manager sees it: pages, streams and fences, with no policy.

mod host;
mod limits;
mod sim;
mod thread_safe;
#[cfg(all(feature = "share", unix))]
mod token;

use alloc::string::String;
use core::fmt;
use core::task::{Context, Poll};

use serde::{Deserialize, Serialize};

pub use host::{HostPage, HostResource, HostStorage};
pub use limits::{Costs, Limits, Sharing};
pub use sim::{SimFence, SimPage, SimResource, SimStats, SimStorage, SimStream};
pub use thread_safe::ThreadSafe;
#[cfg(all(feature = "share", unix))]
pub use token::PageToken;

/// A kind of memory, whose meaning is the storage's: usage flags on wgpu, device or pinned memory
/// on CUDA. Different kinds share no page.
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

/// Names a page, or an address range, for good: a manager never uses an id twice.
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
const PEERS: StorageError = StorageError::Unsupported("access from that device");
#[cfg(all(feature = "share", unix))]
const SHARING: StorageError = StorageError::Unsupported("sharing this memory between processes");
#[cfg(all(feature = "share", unix))]
const FOREIGN_TOKEN: StorageError = StorageError::Unsupported("memory of another type of storage");

/// Owns device memory, and knows no policy.
///
/// The methods without a body are all that a backend needs. The rest are abilities, which it
/// declares in its [`Limits`].
///
/// The manager calls [`progress`](Self::progress), [`wait_fence`](Self::wait_fence),
/// [`await_fence`](Self::await_fence), [`reset`](Self::reset), [`read`](Self::read),
/// [`write`](Self::write) and [`copy`](Self::copy) with no lock held, so they may run callbacks that
/// use the manager. The other methods must not.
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
    /// Owns a page, a frame or an address range. The manager drops one without releasing it only
    /// if, at the manager's end, work may still touch it.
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

    /// Releases a page, a frame that is mapped nowhere, or an address range that maps nothing. No
    /// work touches it any more.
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

    /// The bytes that the device has free for a kind of memory, after what this and every other program hold,
    /// if it can tell. The manager keeps less to spare as this falls. It asks only when it is about to grow.
    ///
    /// The figure may be too low: a request fails only if the storage also refuses to create the memory.
    fn free_memory(&self, kind: MemoryKind) -> Option<u64> {
        let _ = kind;
        None
    }

    /// Returns a fence that passes once all the work that the device has been given so far is done, on
    /// every stream, whether or not the manager knows that stream.
    ///
    /// A device that cannot tell this by polling may return a fence that passes only after a
    /// [`wait_fence`](Self::wait_fence). Memory then changes streams only when it runs out.
    fn record_device_fence(&self) -> Result<Self::Fence, StorageError> {
        Err(DEVICE_FENCE)
    }

    /// Returns `Some(ThreadSafe::new())` if the storage can be used from any thread. A
    /// [`Scope`](crate::Scope) that outlives the manager can then release its memory wherever it ends.
    /// Otherwise it does so only on the thread that dropped the manager.
    fn thread_safe() -> Option<ThreadSafe<Self>>
    where
        Self: Sized,
    {
        None
    }

    /// Lets a device that learns of finished work only by being polled do so. It does not block.
    fn progress(&self) {}

    /// What the `async` calls use in place of [`wait_fence`](Self::wait_fence). Unless it is ready,
    /// it has the task woken when `fence` may have passed. By default that is at once.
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
    /// that allocation's, for the device's own messages and tools.
    fn create_labelled(
        &self,
        kind: MemoryKind,
        size: u64,
        label: &str,
    ) -> Result<Self::Page, StorageError> {
        let _ = label;
        self.create(kind, size)
    }

    /// Puts a page in the state that a new allocation expects, whatever its last one did with it.
    /// After a failure the page is released, and the request fails.
    fn reset(&self, resource: &Self::Resource) -> Result<(), StorageError> {
        let _ = resource;
        Ok(())
    }

    /// For a device that tells only later that it had no room for a page. It runs `calls` before it
    /// returns, and the future says whether the pages that they created exist.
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

    /// The address of a resource's first byte, where alignment is a matter of addresses rather than
    /// of offsets.
    fn address(&self, resource: &Self::Resource) -> u64 {
        let _ = resource;
        0
    }

    /// A resource for an allocation of no bytes, when there is no room for the smallest page. It is
    /// never released. Without one, the allocation names any page of its kind, if allocations may
    /// share pages freely.
    fn empty_resource(&self, kind: MemoryKind) -> Option<Self::Resource> {
        let _ = kind;
        None
    }

    /// Writes `data`, in order with the work on `stream`.
    ///
    /// # Safety
    ///
    /// A resource can outlive its page, so the caller vouches for it: it is this storage's, the bytes
    /// are not released or unmapped before the work is done, and no Rust reference points into them.
    /// [`MemoryManagement::write`](crate::MemoryManagement::write) is the safe way.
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

    /// Fills `data`, after the work on `stream` so far.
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

    /// Maps whole frames side by side into an unmapped part of `range`: all of them, or on failure
    /// none. A frame may be mapped in several places.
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

    /// Creates a page in the host's memory, which [`copy`](Self::copy) can reach at full speed. It
    /// takes none of the device's capacity. A sleep keeps bytes there.
    fn create_on_host(&self, size: u64) -> Result<Self::Page, StorageError> {
        let _ = size;
        Err(StorageError::Unsupported("keeping bytes on the host"))
    }

    /// Lets the device with the number `peer` reach every page, and the mappings that are made from now
    /// on. Adding it again, or adding the storage's own device, is no error.
    fn add_peer(&self, peer: u32) -> Result<(), StorageError> {
        let _ = peer;
        Err(PEERS)
    }

    /// Lets a peer reach the frame of `size` bytes that was mapped at `offset` before it was added.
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

    /// Like [`create`](Self::create), for a page that will be exported. Whoever opens it must see nothing
    /// else of this process's memory, not even bytes that were there before.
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

    /// What another process can open the page of `resource` with.
    #[cfg(all(feature = "share", unix))]
    fn export_page(&self, resource: &Self::Resource) -> Result<PageToken, StorageError> {
        let _ = resource;
        Err(SHARING)
    }

    /// What another process can open a frame with.
    #[cfg(all(feature = "share", unix))]
    fn export_frame(&self, frame: &Self::Page) -> Result<PageToken, StorageError> {
        let _ = frame;
        Err(SHARING)
    }

    /// Opens the first `size` bytes of a page of another process. Releasing the result only closes it.
    ///
    /// # Safety
    ///
    /// The page has that many bytes, and its process keeps it until the result is released.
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
