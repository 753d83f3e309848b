//! The pool of a device, and its view from one stream.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, ThreadId};

use cudarc::driver::{CudaContext, CudaStream, sys};
use pagewell::{Error, MemoryConfiguration, MemoryManagement, Request, StreamId};

use crate::driver::enter;
use crate::stream::{LEGACY, PER_THREAD};
use crate::{CudaStorage, Stream};

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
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
    /// Streams that were dropped during a capture, when none can be retired.
    unretired: Mutex<Vec<StreamId>>,
}

impl CudaPool {
    /// Makes a pool of one's own.
    pub fn new(
        context: &Arc<CudaContext>,
        config: impl Into<MemoryConfiguration>,
    ) -> Result<Self, Error> {
        let memory = MemoryManagement::new(CudaStorage::new(context)?, config)?;
        Ok(Self(Arc::new(Pool {
            memory,
            streams: Mutex::default(),
            host: Mutex::default(),
            unretired: Mutex::default(),
        })))
    }

    /// The pool that the whole process shares for the device of `context`, made on first use. It
    /// is apart from the one that the C library and the Python package share.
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
    ///
    /// # Errors
    ///
    /// [`Error::UnknownStream`] if the stream belongs to another context.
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
        let registered = Arc::new(Registered {
            pool: self.clone(),
            stream: stream.clone(),
            id,
            key,
            capture_origin: Mutex::default(),
            has_graphs: AtomicBool::new(false),
        });
        streams.retain(|(_, known)| known.strong_count() > 0);
        streams.push((key, Arc::downgrade(&registered)));
        Ok(PoolStream(registered))
    }

    /// Retires `stream`, and those that could not be retired before. Meanwhile the manager keeps them
    /// alive, which is just as safe.
    pub(crate) fn retire(&self, stream: Option<StreamId>) {
        let mut due = std::mem::take(&mut *lock(&self.0.unretired));
        due.extend(stream);
        due.retain(|&id| matches!(self.memory().retire_stream(id), Err(Error::InvalidState(_))));
        lock(&self.0.unretired).extend(due);
    }

    pub(crate) fn registered(&self, stream: &CudaStream) -> Option<PoolStream> {
        find(&lock(&self.0.streams), key(stream)).filter(|_| stream.context() == self.context())
    }

    /// The host's own stream, which pinned memory is reserved on.
    pub(crate) fn host_stream(&self) -> Result<StreamId, Error> {
        let mut host = lock(&self.0.host);
        let stream = host.map_or_else(|| self.memory().register_stream(Stream::host()), Ok)?;
        Ok(*host.insert(stream))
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
pub(crate) fn request_for<T>(len: usize) -> Request<'static> {
    Request::new((len as u64).saturating_mul(size_of::<T>() as u64)).align(align_of::<T>() as u64)
}

#[derive(Debug)]
struct Registered {
    pool: CudaPool,
    stream: Arc<CudaStream>,
    id: StreamId,
    key: Key,
    capture_origin: Mutex<Weak<Registered>>,
    has_graphs: AtomicBool,
}

impl Drop for Registered {
    fn drop(&mut self) {
        if self.id != StreamId::DEFAULT {
            self.pool.retire(Some(self.id));
        }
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

    /// Whether the driver says that the stream is in a capture, or refuses to say because of one.
    pub(crate) fn is_capturing(&self) -> bool {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        // SAFETY: the stream is alive, and the pointer is to a local.
        let asked = enter(self.pool().context()).map(|_entered| unsafe {
            sys::cuStreamIsCapturing(self.stream().cu_stream(), &mut status)
        });
        status != none || asked == Ok(sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
    }

    /// While the stream is in a capture: the stream that began it, where the graph will be launched.
    pub(crate) fn capture_origin(&self) -> Option<Self> {
        lock(&self.0.capture_origin).upgrade().map(Self)
    }

    pub(crate) fn set_capture_origin(&self, origin: Option<&Self>) {
        *lock(&self.0.capture_origin) =
            origin.map_or_else(Weak::new, |origin| Arc::downgrade(&origin.0));
        self.0.has_graphs.store(true, Ordering::Relaxed);
    }

    /// Whether graphs may run on the stream. cudarc's events know nothing of their work.
    pub(crate) fn has_graphs(&self) -> bool {
        self.0.has_graphs.load(Ordering::Relaxed)
    }
}
