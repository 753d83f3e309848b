//! Pooled page-locked host memory.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::{fmt, ptr, slice};

use cudarc::driver::{CudaStream, DeviceRepr, HostSlice, SyncOnDrop, ValidAsZeroBits};
use pagewell::{ComputeStorage, Error, Handle};

use crate::captures::ContextHandle;
use crate::pool::request_for;
use crate::sync::lock;
use crate::{CudaPool, CudaStorage, PINNED, PoolStream, Stream};

/// Pinned host memory for `len` elements of `T`, for copies that overlap with the host's work.
///
/// The buffer may be dropped while a copy is in flight. A copy on a stream that the pool does not
/// know blocks until it is done. Pass the buffer itself to a copy: a slice of it is treated as
/// pageable memory, so the copy would not overlap with the host's work.
///
/// ```no_run
/// # let context = pagewell_cuda::context(0)?;
/// # let pool = pagewell_cuda::CudaPool::shared(&context)?;
/// let on = pool.on(&context.new_stream()?)?;
/// let mut result = pool.pinned_zeros::<f32>(3)?;
/// on.stream().memcpy_dtoh(&on.alloc_from(&[1.0, 2.0, 3.0])?, &mut result)?; // returns at once
/// assert_eq!(result.as_slice()?, [1.0, 2.0, 3.0]); // waits for the copy
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct PinnedBuffer<T> {
    handle: Handle<CudaStorage>,
    pool: CudaPool,
    address: usize,
    len: usize,
    /// Whether the pinned address has been given out, so that work unknown to the buffer may use
    /// it.
    is_exposed: AtomicBool,
    /// The streams with copies that have not been waited for.
    busy: Mutex<Vec<Arc<(PoolStream, Stream)>>>,
    element: PhantomData<T>,
}

impl CudaPool {
    /// Makes `len` zeroed elements of pinned host memory.
    pub fn pinned_zeros<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        len: usize,
    ) -> Result<PinnedBuffer<T>, Error> {
        // SAFETY: every element is written, and zero is valid for `T`.
        unsafe { PinnedBuffer::new(self, len, |elements: *mut T| elements.write_bytes(0, len)) }
    }

    /// Makes a copy of `data` in pinned host memory.
    pub fn pinned_from<T: DeviceRepr + Copy>(&self, data: &[T]) -> Result<PinnedBuffer<T>, Error> {
        // SAFETY: every element is written, from memory that the new allocation cannot overlap.
        unsafe {
            PinnedBuffer::new(self, data.len(), |elements: *mut T| {
                elements.copy_from_nonoverlapping(data.as_ptr(), data.len())
            })
        }
    }
}

impl<T> PinnedBuffer<T> {
    /// # Safety
    ///
    /// `fill` initialises all `len` elements.
    unsafe fn new(pool: &CudaPool, len: usize, fill: impl FnOnce(*mut T)) -> Result<Self, Error> {
        // Reserving on the host's stream gives memory that no device work is still using.
        let request = request_for::<T>(len).kind(PINNED).on(pool.streams().host()?);
        let handle = pool.memory().reserve_with(request)?;
        let (resource, offset) = handle.export();
        let buffer = Self {
            handle,
            pool: pool.clone(),
            address: (resource.address() + offset) as usize,
            len,
            is_exposed: AtomicBool::new(false),
            busy: Mutex::default(),
            element: PhantomData,
        };
        fill(buffer.elements());
        Ok(buffer)
    }

    fn elements(&self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.address)
    }

    /// The address that slices are lent at: a second mapping, which the driver treats as pageable.
    /// The driver is done with pageable memory when a copy call returns, so a copy from a lent
    /// slice cannot outlast the borrow. Without a second mapping, the pinned address is exposed.
    fn lent_elements(&self) -> *mut T {
        let (resource, offset) = self.handle.export();
        match resource.pageable_address() {
            Some(base) => ptr::with_exposed_provenance_mut((base + offset) as usize),
            None => self.as_ptr().cast_mut(),
        }
    }

    /// The address that kernels can use. The buffer's drop then waits for all the work of the context, as
    /// freeing pinned memory does.
    pub fn as_ptr(&self) -> *const T {
        self.is_exposed.store(true, Ordering::Relaxed);
        self.elements()
    }

    /// Like [`as_ptr`](Self::as_ptr), for kernels that write.
    pub fn as_mut_ptr(&mut self) -> *mut T {
        self.as_ptr().cast_mut()
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Waits for the streams that copy to or from it, and lends the elements.
    pub fn as_slice(&self) -> Result<&[T], Error> {
        self.wait_for(|_| true)?;
        // SAFETY: the elements are initialised, and a copy that writes them needs `&mut self`.
        Ok(unsafe { slice::from_raw_parts(self.lent_elements(), self.len) })
    }

    /// Waits for the streams that copy to or from it, and lends the elements mutably.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T], Error> {
        self.wait_for(|_| true)?;
        // SAFETY: as above, and nothing else can borrow them.
        Ok(unsafe { slice::from_raw_parts_mut(self.lent_elements(), self.len) })
    }

    fn wait_for(&self, chosen: impl Fn(&PoolStream) -> bool) -> Result<(), Error> {
        let (storage, busy) = (self.pool.memory().storage(), lock(&self.busy));
        // A graph repeats its copy at each launch, so its stream stays in `busy` while the graph
        // lives.
        let in_graph = self.handle.is_in_open_scope();
        // Skip a stream that is being captured: it has finished its earlier work, and runs no more.
        let chosen = |stream: &PoolStream| chosen(stream) && stream.capture_origin().is_none();
        let due: Vec<_> = busy.iter().filter(|copy| chosen(&copy.0)).cloned().collect();
        drop(busy);
        for copy in &due {
            storage.wait_fence(&storage.record_fence(&copy.1)?)?;
        }
        // Remove only the entries that were waited for. A copy announced meanwhile has a new entry.
        lock(&self.busy).retain(|copy| in_graph || !due.iter().any(|done| Arc::ptr_eq(done, copy)));
        Ok(())
    }

    /// Records a copy on `stream`, after waiting for the buffer's copies on other streams.
    fn announce<'a>(&self, stream: &'a CudaStream) -> SyncOnDrop<'a> {
        let known = self.pool.registered(stream);
        // A captured copy runs on the stream that its graph is launched on.
        let origin = known.as_ref().and_then(PoolStream::capture_origin);
        let runs_on = origin.as_ref().map_or(stream, |origin| origin.stream());
        if self.wait_for(|other| !other.is(runs_on)).is_err() {
            stream.context().record_err(self.pool.context().synchronize());
        }
        let Some(known) = known.filter(|known| self.handle.use_on(known.id()).is_ok()) else {
            return SyncOnDrop::sync_stream(stream);
        };
        let (runs_on, mut busy) = (origin.unwrap_or(known), lock(&self.busy));
        busy.retain(|copy| copy.0.id() != runs_on.id());
        let reachable = runs_on.stream().clone().into();
        busy.push(Arc::new((runs_on, reachable)));
        SyncOnDrop::Sync(None)
    }
}

impl<T> Drop for PinnedBuffer<T> {
    fn drop(&mut self) {
        if *self.is_exposed.get_mut() {
            let context = ContextHandle::of(self.pool.context().cu_ctx());
            self.pool.drop_after_all_work([(context, self.handle.clone())]);
        }
    }
}

impl<T> HostSlice<T> for PinnedBuffer<T> {
    fn len(&self) -> usize {
        self.len
    }

    unsafe fn stream_synced_slice<'a>(
        &'a self,
        stream: &'a CudaStream,
    ) -> (&'a [T], SyncOnDrop<'a>) {
        let guard = self.announce(stream);
        // SAFETY: the caller uses the elements only in work on `stream`.
        (unsafe { slice::from_raw_parts(self.elements(), self.len) }, guard)
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        let guard = self.announce(stream);
        // SAFETY: as above.
        (unsafe { slice::from_raw_parts_mut(self.elements(), self.len) }, guard)
    }
}

impl<T> fmt::Debug for PinnedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PinnedBuffer")
            .field("element", &std::any::type_name::<T>())
            .field("len", &self.len)
            .finish()
    }
}
