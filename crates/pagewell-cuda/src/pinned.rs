//! Pooled page-locked host memory.

use std::marker::PhantomData;
use std::sync::{Mutex, PoisonError};
use std::{fmt, ptr, slice};

use cudarc::driver::{CudaStream, HostSlice, SyncOnDrop};
use pagewell::{ComputeStorage, Error, Handle};

use crate::{CudaPool, CudaStorage, PoolStream, Stream};

/// Pinned host memory for `len` elements of `T`, for copies that overlap with the host's work.
///
/// It may be dropped while a copy is in flight. A copy on a stream that the pool does not know is
/// waited for at once.
pub struct PinnedBuffer<T> {
    handle: Handle<CudaStorage>,
    pool: CudaPool,
    address: usize,
    len: usize,
    /// The streams with copies that have not been waited for.
    busy: Mutex<Vec<(PoolStream, Stream)>>,
    element: PhantomData<T>,
}

impl<T> PinnedBuffer<T> {
    /// # Safety
    ///
    /// `handle` is pinned memory that no work uses, aligned and long enough for `len` elements, and
    /// `fill` initialises them.
    pub(crate) unsafe fn new(
        pool: CudaPool,
        handle: Handle<CudaStorage>,
        len: usize,
        fill: impl FnOnce(*mut T),
    ) -> Self {
        let (resource, offset) = handle.export();
        let buffer = Self {
            handle,
            pool,
            address: (resource.address() + offset) as usize,
            len,
            busy: Mutex::default(),
            element: PhantomData,
        };
        fill(buffer.elements());
        buffer
    }

    fn elements(&self) -> *mut T {
        ptr::with_exposed_provenance_mut(self.address)
    }

    /// Its elements.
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
        Ok(unsafe { slice::from_raw_parts(self.elements(), self.len) })
    }

    /// Waits for the streams that copy to or from it, and lends the elements mutably.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T], Error> {
        self.wait_for(|_| true)?;
        // SAFETY: as above, and nothing else can borrow them.
        Ok(unsafe { slice::from_raw_parts_mut(self.elements(), self.len) })
    }

    fn wait_for(&self, chosen: impl Fn(&PoolStream) -> bool) -> Result<(), Error> {
        let (storage, mut busy) = (
            self.pool.memory().storage(),
            self.busy.lock().unwrap_or_else(PoisonError::into_inner),
        );
        while let Some(at) = busy.iter().position(|(stream, _)| chosen(stream)) {
            storage.wait_fence(&storage.record_fence(&busy[at].1)?)?;
            busy.remove(at);
        }
        Ok(())
    }

    /// Notes a copy on `stream`, after those on other streams.
    fn announce<'a>(&self, stream: &'a CudaStream) -> SyncOnDrop<'a> {
        if self.wait_for(|other| !other.is(stream)).is_err() {
            stream.context().record_err(self.pool.context().synchronize());
        }
        let Some(known) =
            self.pool.registered(stream).filter(|known| self.handle.use_on(known.id()).is_ok())
        else {
            return SyncOnDrop::sync_stream(stream);
        };
        let mut busy = self.busy.lock().unwrap_or_else(PoisonError::into_inner);
        if !busy.iter().any(|(other, _)| other.id() == known.id()) {
            let reachable = known.stream().clone().into();
            busy.push((known, reachable));
        }
        SyncOnDrop::Sync(None)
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
