//! The pool of a device, and its view from one stream.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, ThreadId};

use cudarc::driver::{CudaContext, CudaStream, DeviceRepr, ValidAsZeroBits};
use pagewell::{Error, MemoryConfiguration, MemoryManagement, Request, StreamId};

use crate::driver::lift;
use crate::stream::{LEGACY, PER_THREAD};
use crate::{CudaBuffer, CudaStorage, PINNED, PinnedBuffer, Stream};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

enum Slot {
    Configured(MemoryConfiguration),
    Made(CudaPool),
}

/// The shared pools, by device ordinal.
static SHARED: Mutex<BTreeMap<usize, Slot>> = Mutex::new(BTreeMap::new());

/// The memory of one CUDA context, for typed buffers. Clones share it.
#[derive(Clone, Debug)]
pub struct CudaPool(Arc<Pool>);

/// A stream's handle and, for the per-thread stream, whose it is. A registered stream is kept alive,
/// so its handle cannot come back as another's.
type Key = (usize, Option<ThreadId>);

fn key(stream: &CudaStream) -> Key {
    let handle = if stream.cu_stream().is_null() { LEGACY } else { stream.cu_stream() };
    (handle.addr(), (handle == PER_THREAD).then(|| thread::current().id()))
}

#[derive(Debug)]
struct Pool {
    memory: MemoryManagement<CudaStorage>,
    streams: Mutex<Vec<(Key, Weak<Registered>)>>,
    host: Mutex<Option<StreamId>>,
}

impl CudaPool {
    /// Makes a pool of one's own.
    pub fn new(
        context: &Arc<CudaContext>,
        config: impl Into<MemoryConfiguration>,
    ) -> Result<Self, Error> {
        let memory = MemoryManagement::new(CudaStorage::new(context)?, config)?;
        Ok(Self(Arc::new(Pool { memory, streams: Mutex::default(), host: Mutex::default() })))
    }

    /// The pool that the whole process shares for the device of `context`, made on first use.
    pub fn shared(context: &Arc<CudaContext>) -> Result<Self, Error> {
        let mut shared = lock(&SHARED);
        let pool = match shared.get(&context.ordinal()) {
            Some(Slot::Made(pool)) if pool.context() == context => return Ok(pool.clone()),
            Some(Slot::Made(_)) => {
                return Err(Error::InvalidState(
                    "the device's shared pool belongs to another context; make a pool with `CudaPool::new`",
                ));
            }
            Some(Slot::Configured(config)) => Self::new(context, config.clone())?,
            None => Self::new(context, MemoryConfiguration::default())?,
        };
        shared.insert(context.ordinal(), Slot::Made(pool.clone()));
        Ok(pool)
    }

    /// Sets the configuration of a device's shared pool, which must not have been used yet.
    pub fn configure_shared(
        ordinal: usize,
        config: impl Into<MemoryConfiguration>,
    ) -> Result<(), Error> {
        let mut shared = lock(&SHARED);
        if let Some(Slot::Made(_)) = shared.get(&ordinal) {
            return Err(Error::InvalidState(
                "the device's shared pool is already in use; configure it before its first use",
            ));
        }
        shared.insert(ordinal, Slot::Configured(config.into()));
        Ok(())
    }

    /// The manager, for usage, trimming, limits and untyped memory.
    pub fn memory(&self) -> &MemoryManagement<CudaStorage> {
        &self.0.memory
    }

    /// The context.
    pub fn context(&self) -> &Arc<CudaContext> {
        self.memory().storage().context()
    }

    /// The pool as one stream uses it. Keep the result: the stream stays registered, and alive,
    /// until that and all its buffers have been dropped.
    pub fn on(&self, stream: &Arc<CudaStream>) -> Result<PoolStream, Error> {
        if stream.context() != self.context() {
            return Err(Error::UnknownStream);
        }
        let (key, mut streams) = (key(stream), lock(&self.0.streams));
        if let Some(known) = find(&streams, key) {
            return Ok(known);
        }
        let id = if key.0 == LEGACY.addr() {
            StreamId::DEFAULT
        } else {
            self.memory().register_stream(stream.clone().into())?
        };
        let registered =
            Arc::new(Registered { pool: self.clone(), stream: stream.clone(), id, key });
        streams.retain(|(_, known)| known.strong_count() > 0);
        streams.push((key, Arc::downgrade(&registered)));
        Ok(PoolStream(registered))
    }

    pub(crate) fn registered(&self, stream: &CudaStream) -> Option<PoolStream> {
        find(&lock(&self.0.streams), key(stream)).filter(|_| stream.context() == self.context())
    }

    /// Makes `len` zeroed elements of pinned host memory.
    pub fn pinned_zeros<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        len: usize,
    ) -> Result<PinnedBuffer<T>, Error> {
        // SAFETY: every element is written, and zero is valid for `T`.
        unsafe { self.pinned(len, |elements: *mut T| elements.write_bytes(0, len)) }
    }

    /// Makes a copy of `data` in pinned host memory.
    pub fn pinned_from<T: DeviceRepr + Copy>(&self, data: &[T]) -> Result<PinnedBuffer<T>, Error> {
        // SAFETY: every element is written, from memory that the new allocation cannot overlap.
        unsafe {
            self.pinned(data.len(), |elements: *mut T| {
                elements.copy_from_nonoverlapping(data.as_ptr(), data.len())
            })
        }
    }

    /// # Safety
    ///
    /// `fill` initialises all `len` elements.
    unsafe fn pinned<T>(
        &self,
        len: usize,
        fill: impl FnOnce(*mut T),
    ) -> Result<PinnedBuffer<T>, Error> {
        let mut host = lock(&self.0.host);
        let stream = host.map_or_else(|| self.memory().register_stream(Stream::host()), Ok)?;
        *host = Some(stream);
        drop(host);
        let handle = self.memory().reserve_with(request_for::<T>(len).kind(PINNED).on(stream))?;
        // SAFETY: the allocation is pinned, aligned and long enough, and the caller initialises it.
        Ok(unsafe { PinnedBuffer::new(self.clone(), handle, len, fill) })
    }
}

fn find(streams: &[(Key, Weak<Registered>)], key: Key) -> Option<PoolStream> {
    streams
        .iter()
        .filter(|(known, _)| *known == key)
        .find_map(|(_, registered)| registered.upgrade())
        .map(PoolStream)
}

/// A size that overflows saturates, and is then refused as too large.
fn request_for<T>(len: usize) -> Request<'static> {
    Request::new((len as u64).saturating_mul(size_of::<T>() as u64)).align(align_of::<T>() as u64)
}

#[derive(Debug)]
struct Registered {
    pool: CudaPool,
    stream: Arc<CudaStream>,
    id: StreamId,
    key: Key,
}

impl Drop for Registered {
    fn drop(&mut self) {
        // If it cannot be retired now, the manager keeps the stream alive, which is just as safe.
        let _ = self.pool.memory().retire_stream(self.id);
    }
}

/// A [`CudaPool`] as one stream uses it: where buffers come from. Clones are cheap.
#[derive(Clone, Debug)]
pub struct PoolStream(Arc<Registered>);

impl PoolStream {
    /// The pool.
    pub fn pool(&self) -> &CudaPool {
        &self.0.pool
    }

    /// The stream.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.0.stream
    }

    /// The stream, as the pool's manager knows it.
    pub fn id(&self) -> StreamId {
        self.0.id
    }

    pub(crate) fn is(&self, stream: &CudaStream) -> bool {
        self.0.key == key(stream)
    }

    /// Makes `len` uninitialised elements.
    ///
    /// # Safety
    ///
    /// The memory holds whatever was there before. Write it before reading it as `T`.
    pub unsafe fn alloc<T: DeviceRepr>(&self, len: usize) -> Result<CudaBuffer<T>, Error> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.alloc_with(len, |request| request) }
    }

    /// Like [`alloc`](Self::alloc), and lets `refine` add a label, a lifetime or an alignment.
    ///
    /// # Safety
    ///
    /// As for `alloc`; and `refine` keeps the request's size, and does not lower its alignment.
    pub unsafe fn alloc_with<'a, T: DeviceRepr>(
        &self,
        len: usize,
        refine: impl FnOnce(Request<'a>) -> Request<'a>,
    ) -> Result<CudaBuffer<T>, Error> {
        // Another thread would queue the work on its own per-thread stream.
        if !self.is(self.stream()) {
            return Err(Error::InvalidState("this is another thread's per-thread stream"));
        }
        let handle =
            self.pool().memory().reserve_with(refine(request_for::<T>(len)).on(self.id()))?;
        Ok(CudaBuffer::pooled(self.clone(), handle, len))
    }

    /// Makes `len` zeroed elements.
    pub fn alloc_zeros<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        len: usize,
    ) -> Result<CudaBuffer<T>, Error> {
        // SAFETY: it is written next.
        let mut buffer = unsafe { self.alloc(len) }?;
        lift("zeroing a buffer", self.stream().memset_zeros(&mut buffer))?;
        Ok(buffer)
    }

    /// Makes a copy of host data.
    pub fn alloc_from<T: DeviceRepr>(&self, data: &[T]) -> Result<CudaBuffer<T>, Error> {
        // SAFETY: it is written next.
        let mut buffer = unsafe { self.alloc(data.len()) }?;
        lift("copying to a buffer", self.stream().memcpy_htod(data, &mut buffer))?;
        Ok(buffer)
    }
}
