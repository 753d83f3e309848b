//! Typed device memory that goes wherever cudarc takes a slice.

mod alloc;
mod branches;
#[cfg(unix)]
mod share;
mod tracked;
mod uses;
mod view;

use std::fmt;
use std::ops::RangeBounds;
use std::sync::Arc;

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaSlice, CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg,
    SyncOnDrop,
};
use pagewell::{Error, Handle};

pub(crate) use self::tracked::Tracked;
use self::uses::{Access, Order, Pooled};
pub use self::view::{BufferView, BufferViewMut};
use crate::{CudaStorage, PoolStream};

/// Device memory for `len` elements of `T`. Its drop returns the memory to the pool.
///
/// Kernels, copies and library calls may use it on any stream. Once the context has several streams, cudarc
/// orders those uses with events, as it does for a `CudaSlice`. Unlike a `CudaSlice`, the buffer can be used
/// in a [capture](PoolStream::begin_capture) all the same.
///
/// With cudarc's event tracking turned off, the buffer records no events. In that case, call
/// [`use_on`](Self::use_on) before each kernel that uses the buffer on another stream, or order the
/// streams yourself.
pub struct CudaBuffer<T> {
    address: CUdeviceptr,
    len: usize,
    memory: Memory<T>,
}

enum Memory<T> {
    Pooled(Pooled),
    Unpooled(CudaSlice<T>),
}

impl<T> CudaBuffer<T> {
    fn of(home: PoolStream, handle: Handle<CudaStorage>, len: usize) -> Result<Self, Error> {
        let (resource, offset) = handle.export();
        let address = resource.address() + offset;
        let pooled = Pooled::new::<T>(home, handle, address, len);
        // Record the write event now. If the buffer's first use is on another stream, that stream
        // then waits only for the work queued so far, which covers the memory's previous owner.
        if pooled.has_events() && pooled.home.capture_origin().is_none() {
            pooled.try_track()?;
        }
        pooled.note_turnover();
        Ok(Self { address, len, memory: Memory::Pooled(pooled) })
    }

    fn pooled(&self) -> Option<&Pooled> {
        if let Memory::Pooled(pooled) = &self.memory { Some(pooled) } else { None }
    }

    fn as_slice(&self) -> &CudaSlice<T> {
        match &self.memory {
            // SAFETY: the slice is this buffer's, and is borrowed with it.
            Memory::Pooled(pooled) => unsafe { pooled.tracked().slice().as_ref() },
            Memory::Unpooled(slice) => slice,
        }
    }

    /// The mutable slice is never lent to the caller, who could swap it out and drop it, which
    /// would free the pool's memory.
    fn as_slice_mut(&mut self) -> &mut CudaSlice<T> {
        match &mut self.memory {
            // SAFETY: the slice is this buffer's, and is borrowed with it.
            Memory::Pooled(pooled) => unsafe { pooled.tracked().slice().as_mut() },
            Memory::Unpooled(slice) => slice,
        }
    }

    /// Records that a kernel takes the buffer as an argument. Returns true if the argument must be
    /// passed as cudarc's slice, so that cudarc's events order the launch.
    fn is_tracked_in(&self, launch: &LaunchArgs<'_>, access: Access) -> bool {
        self.pooled().is_none_or(|pooled| pooled.note_argument(launch, access) == Order::Events)
    }

    fn note_call(&self, stream: &CudaStream, access: Access) -> Order {
        self.pooled().map_or(Order::Events, |pooled| pooled.note_call(stream, access))
    }

    /// The number of elements that were requested.
    pub fn len(&self) -> usize {
        self.len
    }

    /// The number of elements that the buffer's block has room for. Copies and views cover only
    /// `len` elements.
    pub fn alloc_len(&self) -> usize {
        let room = self
            .pooled()
            .and_then(|pooled| (pooled.handle.alloc_len() as usize).checked_div(size_of::<T>()));
        room.unwrap_or(self.len)
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device that it is on.
    pub fn device_ordinal(&self) -> usize {
        self.stream().context().ordinal()
    }

    /// Whether it came from a pool, rather than from a `CudaSlice`.
    fn is_pooled(&self) -> bool {
        self.pooled().is_some()
    }

    /// The stream that it was made on.
    pub fn stream(&self) -> &Arc<CudaStream> {
        self.pooled().map_or_else(|| self.as_slice().stream(), |pooled| pooled.home.stream())
    }

    /// Lends the buffer to a function that is written for cudarc's own type. Like any `CudaSlice`, the
    /// result cannot be used in a capture while cudarc tracks events.
    ///
    /// # Panics
    ///
    /// The first call panics where making a `CudaSlice` would: if the context has a deferred error, or
    /// is lost.
    pub fn inner(&self) -> &CudaSlice<T> {
        self.pooled().inspect(|pooled| pooled.note_loan());
        self.as_slice()
    }

    /// Makes `other` wait for the work queued so far on the buffer's own stream. After the buffer
    /// is dropped, its memory is not reused until `other` is done with it.
    ///
    /// This call is needed only for a use that cudarc's events do not see: a kernel launched while
    /// event tracking is off, or a kernel that is given the bare address. It does nothing for an
    /// unpooled buffer, which cudarc manages.
    pub fn use_on(&self, other: &PoolStream) -> Result<(), Error> {
        let Some(pooled) = self.pooled().filter(|pooled| pooled.home.id() != other.id()) else {
            return Ok(());
        };
        if !other.pool().memory().owns(&pooled.handle) {
            return Err(Error::UnknownStream);
        }
        pooled.hold_for(other)?;
        pooled.join_home(other.stream())
    }

    /// A view of some elements.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<BufferView<'_, T>, Error> {
        BufferView::new(self, 0, self.len, range)
    }

    /// A mutable view of some elements.
    pub fn slice_mut(
        &mut self,
        range: impl RangeBounds<usize>,
    ) -> Result<BufferViewMut<'_, T>, Error> {
        BufferViewMut::new(self, range)
    }
}

impl<T> From<CudaSlice<T>> for CudaBuffer<T> {
    /// An unpooled buffer, which frees its memory as the slice would.
    fn from(slice: CudaSlice<T>) -> Self {
        let address = slice.device_ptr(slice.stream()).0;
        Self { address, len: slice.len(), memory: Memory::Unpooled(slice) }
    }
}

impl<T> fmt::Debug for CudaBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CudaBuffer")
            .field("element", &std::any::type_name::<T>())
            .field("len", &self.len)
            .field("alloc_len", &self.alloc_len())
            .field("device", &self.device_ordinal())
            .field("pooled", &self.is_pooled())
            .finish()
    }
}

impl<T> DeviceSlice<T> for CudaBuffer<T> {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.stream()
    }
}

impl<T> DevicePtr<T> for CudaBuffer<T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        match self.note_call(stream, Access::Read) {
            Order::Events => self.as_slice().device_ptr(stream),
            order => (self.address, SyncOnDrop::Sync((order == Order::HostWait).then_some(stream))),
        }
    }
}

impl<T> DevicePtrMut<T> for CudaBuffer<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        match self.note_call(stream, Access::Write) {
            Order::Events => self.as_slice_mut().device_ptr_mut(stream),
            order => (self.address, SyncOnDrop::Sync((order == Order::HostWait).then_some(stream))),
        }
    }
}

// SAFETY: the argument is a pointer to the buffer's address, which outlives the launch.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b CudaBuffer<T>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b CudaBuffer<T>) -> &mut Self {
        match buffer.is_tracked_in(self, Access::Read) {
            true => self.arg(buffer.as_slice()),
            false => self.arg(&buffer.address),
        }
    }
}

// SAFETY: as above.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut CudaBuffer<T>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b mut CudaBuffer<T>) -> &mut Self {
        match buffer.is_tracked_in(self, Access::Write) {
            true => self.arg(buffer.as_slice_mut()),
            false => self.arg(&buffer.address),
        }
    }
}
