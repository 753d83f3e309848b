//! The pool of a device, and its view from one stream.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaContext, CudaStream};
use pagewell::{Error, Handle, MemoryConfiguration, MemoryManagement, Request, StreamId};

use crate::captures::{ContextHandle, is_captured};
use crate::driver::enter;
use crate::graph::Launches;
use crate::storage::CudaStorage;
use crate::stream::LEGACY;
use crate::streams::{NoticedCaptures, Streams, TypedKey};
use crate::sync::lock;

/// The memory of one CUDA context, for typed buffers. Clones share it.
#[derive(Clone, Debug)]
pub struct CudaPool(Arc<Pool>);

#[derive(Debug)]
struct Pool {
    /// The captures on raw streams. This field is dropped first, so that the captures end while
    /// their streams are still registered.
    noticed: NoticedCaptures,
    streams: Streams<View>,
    /// Memory that can be freed only after its context has been synchronised, which has to wait
    /// until a capture ends.
    unfreed: Mutex<Vec<(ContextHandle, Handle<CudaStorage>)>>,
    /// The captures that [`PoolStream::begin_capture`] has begun, and whether there are any.
    captures: Mutex<Vec<Arc<Launches>>>,
    has_captures: AtomicBool,
}

impl CudaPool {
    /// Makes a private pool, separate from the device's shared one.
    pub fn new(
        context: &Arc<CudaContext>,
        config: impl Into<MemoryConfiguration>,
    ) -> Result<Self, Error> {
        Self::on_storage(CudaStorage::new(context)?, config.into())
    }

    pub(crate) fn on_storage(
        storage: CudaStorage,
        config: MemoryConfiguration,
    ) -> Result<Self, Error> {
        Ok(Self(Arc::new(Pool {
            noticed: NoticedCaptures::default(),
            streams: Streams::new(MemoryManagement::new(storage, config)?),
            unfreed: Mutex::default(),
            captures: Mutex::default(),
            has_captures: AtomicBool::new(false),
        })))
    }

    /// The manager, for usage, trimming, limits and untyped memory.
    pub fn memory(&self) -> &MemoryManagement<CudaStorage> {
        self.0.noticed.try_update(&self.0.streams);
        &self.0.streams.memory
    }

    /// Retires the streams that have no [`PoolStream`] any more.
    pub(crate) fn retire_unviewed(&self) {
        self.0.noticed.try_update(&self.0.streams);
        self.0.streams.retire_unviewed();
    }

    pub(crate) fn streams(&self) -> &Streams<View> {
        &self.0.streams
    }

    pub(crate) fn noticed_captures(&self) -> &NoticedCaptures {
        &self.0.noticed
    }

    /// The context.
    pub fn context(&self) -> &Arc<CudaContext> {
        self.0.streams.memory.storage().context()
    }

    /// Returns the pool as one stream uses it. Keep the result: the stream stays registered, and
    /// alive, until the result and all the buffers made from it have been dropped.
    ///
    /// # Errors
    ///
    /// [`Error::UnknownStream`] if the stream belongs to another context.
    pub fn on(&self, stream: &Arc<CudaStream>) -> Result<PoolStream, Error> {
        if stream.context() != self.context() {
            return Err(Error::UnknownStream);
        }
        let view = |id| View {
            pool: self.clone(),
            stream: stream.clone(),
            id,
            key: TypedKey::of(stream.cu_stream()),
            capture_origin: Mutex::default(),
        };
        self.0.streams.view_or_add(stream, view).map(PoolStream)
    }

    /// Waits for all the work of each context, and then drops the handle that is paired with it.
    /// The wait would invalidate a capture, so the handle of a context that has one in progress is
    /// kept for a later call.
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

    /// Finds the registered stream with this handle. The handle must belong to the pool's context.
    pub(crate) fn registered_as(&self, stream: CUstream) -> Option<PoolStream> {
        self.0.streams.view(TypedKey::of(stream)).map(PoolStream)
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

    /// The capture that work on `stream` is recorded into, if any. A stream that joined a capture
    /// without a call to `include` could be in any of them, so all captures are returned for it.
    ///
    /// # Safety
    ///
    /// `stream` is a live stream of the pool's context.
    pub(crate) unsafe fn captures_of(&self, stream: CUstream) -> Vec<Arc<Launches>> {
        // SAFETY: the caller's promise is the same, and the context is current.
        let ask = |_entered| unsafe { is_captured(stream) };
        // The legacy stream cannot be captured, and querying it would report other streams'
        // captures.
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
}

/// The request for `len` elements of `T`. A size that overflows saturates, so the manager refuses
/// it as too large.
pub(crate) fn request_for<T>(len: usize) -> Request<'static> {
    Request::new((len as u64).saturating_mul(size_of::<T>() as u64)).align(align_of::<T>() as u64)
}

/// What the clones of a [`PoolStream`] share.
#[derive(Debug)]
pub(crate) struct View {
    pool: CudaPool,
    stream: Arc<CudaStream>,
    id: StreamId,
    key: TypedKey,
    capture_origin: Mutex<Weak<View>>,
}

impl Drop for View {
    fn drop(&mut self) {
        self.pool.retire_unviewed();
    }
}

/// A [`CudaPool`] as one stream uses it: where buffers come from. Clones are cheap.
#[derive(Clone, Debug)]
pub struct PoolStream(Arc<View>);

impl PoolStream {
    /// The pool.
    pub fn pool(&self) -> &CudaPool {
        &self.0.pool
    }

    /// The stream.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.0.stream
    }

    /// The stream's context. Several `CudaContext`s can wrap one driver context, and each has its
    /// own setting for event tracking, so this context's setting may differ from the pool's.
    pub(crate) fn context(&self) -> &Arc<CudaContext> {
        self.0.stream.context()
    }

    /// The stream's id in the pool's manager.
    pub fn id(&self) -> StreamId {
        self.0.id
    }

    /// Whether `stream`, when used from the current thread, is this stream. The answer depends on
    /// the thread because of the per-thread handle.
    pub(crate) fn is(&self, stream: &CudaStream) -> bool {
        self.has_handle(stream.cu_stream()) && stream.context() == self.context()
    }

    /// Like `is`, for a raw handle that belongs to the pool's context.
    pub(crate) fn has_handle(&self, stream: CUstream) -> bool {
        self.0.key == TypedKey::of(stream)
    }

    /// The stream, as this thread can reach it: another thread's per-thread stream is reached through the
    /// legacy stream.
    pub(crate) fn reachable(&self) -> Arc<CudaStream> {
        if self.is(self.stream()) { self.stream().clone() } else { self.context().default_stream() }
    }

    /// Whether the driver says that the stream is in a capture, or refuses to say because of one.
    pub(crate) fn is_capturing(&self) -> bool {
        // SAFETY: the stream is alive, and its context is current.
        enter(self.context())
            .is_ok_and(|_entered| unsafe { is_captured(self.stream().cu_stream()) })
    }

    /// The stream that began the capture that this stream is in, if any. The graph will be launched
    /// on that stream.
    pub(crate) fn capture_origin(&self) -> Option<Self> {
        lock(&self.0.capture_origin).upgrade().map(Self)
    }

    pub(crate) fn set_capture_origin(&self, origin: Option<&Self>) {
        *lock(&self.0.capture_origin) =
            origin.map_or_else(Weak::new, |origin| Arc::downgrade(&origin.0));
    }
}
