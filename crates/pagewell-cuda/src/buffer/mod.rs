//! Typed device memory that goes wherever cudarc takes a slice.

mod alloc;
#[cfg(unix)]
mod share;
mod view;

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::{Arc, Mutex, OnceLock};

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaSlice, CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg,
    SyncOnDrop,
};
use pagewell::{Error, Handle};

pub use self::view::{BufferView, BufferViewMut};
use crate::driver::lift;
use crate::pool::lock;
use crate::{CudaStorage, PoolStream};

/// Device memory for `len` elements of `T`. Its drop returns the memory to the pool.
///
/// On its own stream it costs no event. Copies and library calls say which stream they run on, so
/// they may use any. A kernel launch does not say: before launching on another stream, call
/// [`use_on`](Self::use_on). From the first use on another stream, or the first call of
/// [`inner`](Self::inner), cudarc orders the buffer's reads and writes with events, as it does for a
/// `CudaSlice`; such a buffer cannot then be used in a graph capture while that tracking is on.
pub struct CudaBuffer<T> {
    address: CUdeviceptr,
    len: usize,
    /// Always there if the buffer is unpooled. Over pooled memory it is never lent mutably, since it
    /// could be swapped out, and it is never dropped, since it would free the memory.
    slice: OnceLock<CudaSlice<T>>,
    pooled: Option<Pooled>,
    element: PhantomData<fn() -> T>,
}

struct Pooled {
    /// First, so that it is dropped while its streams are still registered.
    handle: Handle<CudaStorage>,
    home: PoolStream,
    others: Mutex<Vec<PoolStream>>,
}

impl<T> CudaBuffer<T> {
    fn pooled(home: PoolStream, handle: Handle<CudaStorage>, len: usize) -> Self {
        let (resource, offset) = handle.export();
        let pooled = Some(Pooled { handle, home, others: Mutex::default() });
        Self {
            address: resource.address() + offset,
            len,
            slice: OnceLock::new(),
            pooled,
            element: PhantomData,
        }
    }

    /// The elements that were asked for.
    pub fn len(&self) -> usize {
        self.len
    }

    /// The elements that its block has room for. Copies and views cover only `len`.
    pub fn alloc_len(&self) -> usize {
        let room = self
            .pooled
            .as_ref()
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
    pub fn is_pooled(&self) -> bool {
        self.pooled.is_some()
    }

    /// The stream that it was made on.
    pub fn stream(&self) -> &Arc<CudaStream> {
        self.pooled.as_ref().map_or_else(|| self.inner().stream(), |pooled| pooled.home.stream())
    }

    /// Lends the buffer to a function that is written for cudarc's own type.
    ///
    /// # Panics
    ///
    /// The first call panics where making a `CudaSlice` would: if the context has a deferred error, or
    /// is lost.
    pub fn inner(&self) -> &CudaSlice<T> {
        self.touch();
        self.slice.get_or_init(|| {
            let stream = self.stream();
            // SAFETY: the memory is valid for `len` elements until the drop, which leaks the slice.
            let mut slice = unsafe { stream.upgrade_device_ptr(self.address, self.len) };
            // All work so far counts as a write, that of the memory's last owner included.
            drop(slice.device_ptr_mut(stream));
            slice
        })
    }

    /// Says that kernels on another stream will use the buffer. After the drop, the memory is not
    /// reused until that stream is done with it.
    ///
    /// Unlike [`Handle::use_on`], it also makes that stream follow the work so far on the buffer's own.
    /// Later uses are ordered by cudarc's events. Those miss graph launches, and can be turned off: in
    /// either case, call this before each use. Where only one of the two streams will be captured, the
    /// first call must come before the capture. An unpooled buffer is left to cudarc.
    pub fn use_on(&self, other: &PoolStream) -> Result<(), Error> {
        let Some(pooled) = self.pooled.as_ref().filter(|pooled| pooled.home.id() != other.id())
        else {
            return Ok(());
        };
        if !other.pool().memory().owns(&pooled.handle) {
            return Err(Error::UnknownStream);
        }
        pooled.handle.use_on(other.id())?;
        let mut others = lock(&pooled.others);
        let new = !others.iter().any(|known| known.id() == other.id());
        let tracked = !pooled.home.has_graphs() && self.stream().context().is_event_tracking();
        // No wait can reach into a capture, or out of one.
        if new || !tracked && pooled.home.is_capturing() == other.is_capturing() {
            self.track()?;
            self.join_home(other.stream())?;
        }
        others.extend(new.then(|| other.clone()));
        Ok(())
    }

    /// Like `inner`, with an error in place of its panic.
    fn track(&self) -> Result<&CudaSlice<T>, Error> {
        if self.slice.get().is_none() {
            lift("tracking a buffer", self.stream().context().bind_to_thread())?;
        }
        Ok(self.inner())
    }

    /// Makes `stream` wait for the buffer's own.
    fn join_home(&self, stream: &CudaStream) -> Result<(), Error> {
        // Another thread's per-thread stream is reached through the legacy stream.
        let legacy = self.stream().context().default_stream();
        let home = self
            .pooled
            .as_ref()
            .filter(|pooled| pooled.home.is(self.stream()))
            .map_or(&legacy, |_| self.stream());
        Ok(lift("ordering two streams", stream.join(home))?)
    }

    /// Notes a use on the buffer's own stream, which may be capturing a graph.
    fn touch(&self) {
        if let Some(pooled) = &self.pooled {
            // The stream is registered for as long as `home` lives.
            let _ = pooled.handle.use_on(pooled.home.id());
        }
    }

    /// Notes a use on `stream`. Returns false if the pool cannot fence that stream, and then the
    /// caller must wait for it.
    fn announce(&self, stream: &CudaStream) -> bool {
        let Some(pooled) = self.pooled.as_ref().filter(|pooled| !pooled.home.is(stream)) else {
            self.touch();
            return true;
        };
        let fenced =
            pooled.home.pool().registered(stream).is_some_and(|other| self.use_on(&other).is_ok());
        if !fenced {
            let tracked = self.track().map(|slice| drop(slice.device_ptr(stream)));
            if tracked.and_then(|()| self.join_home(stream)).is_err() {
                stream.context().record_err(self.stream().context().synchronize());
            }
        }
        fenced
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
        Self { address, len: slice.len(), slice: slice.into(), pooled: None, element: PhantomData }
    }
}

impl<T> Drop for CudaBuffer<T> {
    fn drop(&mut self) {
        // `leak` also makes the buffer's own stream wait for the uses that cudarc tracked.
        if self.pooled.is_some() {
            self.slice.take().map(CudaSlice::leak);
        }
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
        match (self.announce(stream), self.slice.get()) {
            (false, _) => (self.address, SyncOnDrop::sync_stream(stream)),
            (true, Some(slice)) => slice.device_ptr(stream),
            (true, None) => (self.address, SyncOnDrop::Sync(None)),
        }
    }
}

impl<T> DevicePtrMut<T> for CudaBuffer<T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        let fenced = self.announce(stream);
        let tracked = self
            .slice
            .get_mut()
            .map_or(SyncOnDrop::Sync(None), |slice| slice.device_ptr_mut(stream).1);
        (self.address, if fenced { tracked } else { SyncOnDrop::sync_stream(stream) })
    }
}

// SAFETY: the argument is a pointer to the buffer's address, which outlives the launch.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b CudaBuffer<T>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b CudaBuffer<T>) -> &mut Self {
        buffer.touch();
        match buffer.slice.get() {
            Some(slice) => self.arg(slice),
            None => self.arg(&buffer.address),
        }
    }
}

// SAFETY: as above.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut CudaBuffer<T>> for LaunchArgs<'a> {
    fn arg(&mut self, buffer: &'b mut CudaBuffer<T>) -> &mut Self {
        buffer.touch();
        match buffer.slice.get_mut() {
            Some(slice) => self.arg(slice),
            None => self.arg(&buffer.address),
        }
    }
}
