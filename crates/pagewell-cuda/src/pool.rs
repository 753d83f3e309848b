//! The pool of a device, and its view from one stream.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, ThreadId};

use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaContext, CudaStream};
use pagewell::{Error, Handle, MemoryConfiguration, MemoryManagement, Request, StreamId};

use crate::captures::{ContextHandle, is_captured};
use crate::driver::enter;
use crate::graph::Launches;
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

fn key(stream: CUstream) -> Key {
    let handle = if stream.is_null() { LEGACY } else { stream };
    (handle.addr(), (handle == PER_THREAD).then(|| thread::current().id()))
}

#[derive(Debug)]
struct Pool {
    memory: MemoryManagement<CudaStorage>,
    streams: Mutex<Vec<(Key, Weak<Registered>)>>,
    host: Mutex<Option<StreamId>>,
    /// Streams that were dropped during a capture, when none can be retired.
    unretired: Mutex<Vec<StreamId>>,
    /// Memory that waits for a capture to end, since the context cannot be waited for until then.
    unfreed: Mutex<Vec<(ContextHandle, Handle<CudaStorage>)>>,
    /// The captures in progress, and whether there are any.
    captures: Mutex<Vec<Arc<Launches>>>,
    has_captures: AtomicBool,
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
            unfreed: Mutex::default(),
            captures: Mutex::default(),
            has_captures: AtomicBool::new(false),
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
        let (key, mut streams) = (key(stream.cu_stream()), lock(&self.0.streams));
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

    /// Frees memory once these contexts have done all their work. While one of them has a capture, which
    /// that wait would invalidate, the memory is kept for a later call.
    pub(crate) fn drop_after_all_work(
        &self,
        memory: impl IntoIterator<Item = (ContextHandle, Handle<CudaStorage>)>,
    ) {
        let mut due = std::mem::take(&mut *lock(&self.0.unfreed));
        due.extend(memory);
        due.retain(|(context, _)| !context.finish_work());
        lock(&self.0.unfreed).extend(due);
    }

    pub(crate) fn registered(&self, stream: &CudaStream) -> Option<PoolStream> {
        self.registered_as(stream.cu_stream()).filter(|_| stream.context() == self.context())
    }

    /// The stream with this handle, which is one of the pool's context.
    pub(crate) fn registered_as(&self, stream: CUstream) -> Option<PoolStream> {
        find(&lock(&self.0.streams), key(stream))
    }

    /// Changes the list of the captures in progress.
    pub(crate) fn change_captures(&self, change: impl FnOnce(&mut Vec<Arc<Launches>>)) {
        let mut captures = lock(&self.0.captures);
        change(&mut captures);
        self.0.has_captures.store(!captures.is_empty(), Ordering::Release);
    }

    pub(crate) fn has_captures(&self) -> bool {
        self.0.has_captures.load(Ordering::Acquire)
    }

    /// The capture that work on `stream` goes into. A stream that has joined one without being included
    /// could be in any, so it gives them all.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of the pool's context.
    pub(crate) unsafe fn captures_of(&self, stream: CUstream) -> Vec<Arc<Launches>> {
        // SAFETY: the caller's promise is the same, and the context is current.
        let ask = |_entered| unsafe { is_captured(stream) };
        // The legacy stream cannot be captured, and would tell of other streams' captures.
        if !self.has_captures()
            || stream.addr() <= LEGACY.addr()
            || !enter(self.context()).is_ok_and(ask)
        {
            return Vec::new();
        }
        let origin = self.registered_as(stream).and_then(|known| known.capture_origin());
        let mut captures = lock(&self.0.captures).clone();
        captures.retain(|capture| {
            origin.as_ref().is_none_or(|origin| origin.id() == capture.stream().id())
        });
        captures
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

    /// Whether work that this thread gives to `stream` goes to this stream.
    pub(crate) fn is(&self, stream: &CudaStream) -> bool {
        self.has_handle(stream.cu_stream()) && stream.context() == self.pool().context()
    }

    /// The same for a handle of the pool's context.
    pub(crate) fn has_handle(&self, stream: CUstream) -> bool {
        self.0.key == key(stream)
    }

    /// The stream, as this thread can reach it: another thread's per-thread stream is reached through the
    /// legacy stream.
    pub(crate) fn reachable(&self) -> Arc<CudaStream> {
        if self.is(self.stream()) {
            self.stream().clone()
        } else {
            self.pool().context().default_stream()
        }
    }

    /// Whether the driver says that the stream is in a capture, or refuses to say because of one.
    pub(crate) fn is_capturing(&self) -> bool {
        // SAFETY: the stream is alive, and its context is current.
        enter(self.pool().context())
            .is_ok_and(|_entered| unsafe { is_captured(self.stream().cu_stream()) })
    }

    /// While the stream is in a capture: the stream that began it, where the graph will be launched.
    pub(crate) fn capture_origin(&self) -> Option<Self> {
        lock(&self.0.capture_origin).upgrade().map(Self)
    }

    pub(crate) fn set_capture_origin(&self, origin: Option<&Self>) {
        *lock(&self.0.capture_origin) =
            origin.map_or_else(Weak::new, |origin| Arc::downgrade(&origin.0));
    }
}
