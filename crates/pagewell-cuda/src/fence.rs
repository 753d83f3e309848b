//! Fences as recycled CUDA events.

use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUevent, CUresult, CUstream};
use pagewell::storage::StorageError;

use crate::captures::{self, Captures, Exposure, is_captured};
use crate::context::Context;
use crate::driver::{call, check, ctx_record_event, enter_raw};
use crate::stream::{Kind, LEGACY, Stream};
use crate::sync::lock;

/// How long an event takes to pass on an idle context. Unlike a stream, a context cannot be asked
/// whether it is idle, so a new context event is polled for this long. The polling costs less than
/// growing the pool would.
const IDLE_EVENT: Duration = Duration::from_micros(5);

const UNFORESEEN: StorageError = StorageError::Unsupported("this fence while a capture may begin");

/// One context, and its events that no fence is using.
#[derive(Debug)]
pub(crate) struct Events {
    pub(crate) context: Context,
    pub(crate) captures: Arc<Captures>,
    /// The unused events, as the addresses of their handles.
    spare: Mutex<Vec<usize>>,
    /// The number of the newest `Mark::Synchronise`. All marks up to `synchronised` have passed.
    numbered: AtomicU64,
    synchronised: AtomicU64,
    /// The address of a blocking stream that gets no work, or zero until it is needed.
    follower: Mutex<usize>,
}

/// The fence of [`CudaStorage`](crate::CudaStorage). It has no event if its stream was idle.
#[derive(Debug)]
pub struct CudaFence(Option<(Mark, Arc<Events>)>);

#[derive(Debug)]
enum Mark {
    /// The address of an event of the storage's context.
    Event(usize),
    /// The address of an event of another context, and a reference that keeps that context alive.
    Foreign(usize, #[expect(dead_code, reason = "held for its drop")] Option<Arc<CudaContext>>),
    /// Stands for all the work of the context, when no context event can be recorded.
    ///
    /// The manager records fences under its lock, so the context is not synchronised until somebody
    /// waits for the fence. For a transient stream, the second field receives the fence that is
    /// recorded when a caller next passes that stream in, and that fence then decides.
    Synchronise(u64, Option<Arc<OnceLock<CudaFence>>>),
}

/// Lets fences wait for the next *sighting* of a transient stream: the next call that is passed the
/// stream. The stream is certainly alive during that call, so it can be fenced directly.
#[derive(Debug, Default)]
pub(crate) struct Sightings {
    is_awaited: AtomicBool,
    next: Mutex<Arc<OnceLock<CudaFence>>>,
}

impl Sightings {
    fn await_next(&self) -> Arc<OnceLock<CudaFence>> {
        let next = lock(&self.next);
        self.is_awaited.store(true, Ordering::Release);
        next.clone()
    }

    /// Reports a sighting. If any fence is waiting for one, calls `record` to fence the stream.
    pub(crate) fn note(&self, record: impl FnOnce() -> Result<CudaFence, StorageError>) {
        if self.is_awaited.load(Ordering::Acquire)
            && let mut next = lock(&self.next)
            && let Ok(fence) = record()
        {
            self.is_awaited.store(false, Ordering::Release);
            let _ = std::mem::take(&mut *next).set(fence);
        }
    }
}

fn event(address: usize) -> CUevent {
    ptr::with_exposed_provenance_mut(address)
}

impl CudaFence {
    /// The fence that decides when this one passes, or `None` if it is known to have passed.
    fn decisive(&self) -> Option<&(Mark, Arc<Events>)> {
        match self.0.as_ref()? {
            (Mark::Synchronise(number, _), events)
                if *number <= events.synchronised.load(Ordering::SeqCst) =>
            {
                None
            }
            own @ (Mark::Synchronise(_, Some(next)), _) => {
                next.get().map_or(Some(own), Self::decisive)
            }
            own => Some(own),
        }
    }

    /// Whether the fence may never pass unless somebody waits for it, however often it is polled.
    pub(crate) fn needs_a_wait(&self) -> bool {
        matches!(self.decisive(), Some((Mark::Synchronise(..), _)))
    }

    pub(crate) fn poll(&self) -> Result<bool, StorageError> {
        match self.decisive() {
            None => Ok(true),
            Some((Mark::Synchronise(..), _)) => Ok(false),
            Some((Mark::Event(address) | Mark::Foreign(address, _), events)) => {
                let _entered = events.context.enter()?;
                // SAFETY: the fence owns the event.
                match unsafe { sys::cuEventQuery(event(*address)) } {
                    CUresult::CUDA_ERROR_NOT_READY => Ok(false),
                    result => check("cuEventQuery", result).map(|()| true),
                }
            }
        }
    }

    /// Polls a new fence for as long as it would take to pass if there were no work before it.
    fn passed_if_idle(self) -> Result<Self, StorageError> {
        let recorded = Instant::now();
        while !self.poll()? && recorded.elapsed() < IDLE_EVENT {}
        Ok(self)
    }

    pub(crate) fn wait(&self) -> Result<(), StorageError> {
        match self.decisive() {
            None => Ok(()),
            Some((Mark::Synchronise(..), events)) => events.synchronise(),
            Some((Mark::Event(address) | Mark::Foreign(address, _), events)) => {
                let _entered = events.context.enter()?;
                // SAFETY: the fence owns the event.
                unsafe { call!(cuEventSynchronize(event(*address))) }
            }
        }
    }

    pub(crate) fn wait_on(&self, stream: &Stream) -> Result<(), StorageError> {
        match (self.decisive(), stream.handle()) {
            (None, Some(_)) => Ok(()),
            (Some((Mark::Event(address) | Mark::Foreign(address, _), events)), Some(handle)) => {
                let _entered = events.context.enter_for(stream)?;
                // SAFETY: the fence owns the event, and a `Stream` keeps its handle valid.
                unsafe { call!(cuStreamWaitEvent(handle, event(*address), 0)) }
            }
            _ => Err(StorageError::Unsupported("waits on the device for this stream")),
        }
    }
}

impl Drop for CudaFence {
    fn drop(&mut self) {
        // A queued wait refers to the event's state at the time it was queued, so the event can be
        // reused at once.
        match &self.0 {
            Some((Mark::Event(address), events)) => lock(&events.spare).push(*address),
            Some((Mark::Foreign(address, _), events)) => events.destroy(*address),
            _ => {}
        }
    }
}

/// Makes an event in the current context, and returns its address.
fn create_event() -> Result<usize, StorageError> {
    let (mut event, flags) = (ptr::null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING);
    // SAFETY: the pointer is to a local.
    unsafe { call!(cuEventCreate(&mut event, flags as u32)) }.map(|()| event.expose_provenance())
}

impl Events {
    pub(crate) fn new(context: Context) -> Arc<Self> {
        let (spare, numbered, synchronised, follower) = Default::default();
        let captures = Captures::of(context.device);
        Arc::new(Self { context, captures, spare, numbered, synchronised, follower })
    }

    fn fence(self: &Arc<Self>, mark: Mark) -> CudaFence {
        CudaFence(Some((mark, self.clone())))
    }

    /// Returns a fence and its event, which has not been recorded yet. The context must be current.
    fn take(self: &Arc<Self>) -> Result<(CudaFence, CUevent), StorageError> {
        let spare = lock(&self.spare).pop();
        let address = spare.map_or_else(create_event, Ok)?;
        Ok((self.fence(Mark::Event(address)), event(address)))
    }

    fn destroy(&self, address: usize) {
        // SAFETY: no fence has the event any more.
        let _ =
            self.context.enter().map(|_entered| unsafe { sys::cuEventDestroy_v2(event(address)) });
    }

    pub(crate) fn record(self: &Arc<Self>, stream: &Stream) -> Result<CudaFence, StorageError> {
        // Until the context is opened there is no memory for work to touch.
        if matches!(stream.kind, Kind::Host) || !self.context.is_open() {
            return Ok(CudaFence(None));
        }
        let Some(handle) = stream.handle() else { return self.record_context(stream.sightings()) };
        if captures::exposure() != Exposure::None {
            return self.record_unforeseen(stream, handle);
        }
        let _entered = self.context.enter_for(stream)?;
        // SAFETY: a `Stream` keeps its handle and context valid, and the event is ours.
        unsafe {
            if is_captured(handle) {
                return Err(StorageError::Failed(
                    "the stream is in a graph capture that the manager was not told of".into(),
                ));
            }
            // An idle stream needs no event. One would take some microseconds to pass, and the
            // memory is wanted now. A per-thread stream is excluded, because it may be reached
            // through the legacy stream, which can be idle while the per-thread stream is busy.
            if !matches!(stream.kind, Kind::PerThread(..))
                && sys::cuStreamQuery(handle) == CUresult::CUDA_SUCCESS
            {
                return Ok(CudaFence(None));
            }
            let mut home = ptr::null_mut();
            call!(cuStreamGetCtx(handle, &mut home))?;
            if home == self.context.get()?.cu_ctx() {
                let (fence, event) = self.take()?;
                return call!(cuEventRecord(event, handle)).map(|()| fence);
            }
            // An event can be recorded only on a stream of its own context.
            let (_entered, address) = (enter_raw(home)?, create_event()?);
            let fence = self.fence(Mark::Foreign(address, stream.context().cloned()));
            call!(cuEventRecord(event(address), handle)).map(|()| fence)
        }
    }

    /// Fences a stream at a time when the program may begin a capture unannounced.
    ///
    /// If a capture of the stream begins just before the event is recorded, the event becomes a part of
    /// it, and a later query of the event can invalidate a capture. So there are three cases:
    ///
    /// - An ordinary stream is fenced only if its captures are intercepted or announced, since none can then begin.
    /// - A per-thread stream is fenced only if captures are intercepted, through the legacy stream, which waits for it.
    /// - The legacy stream cannot be captured, but any use of it invalidates the capture of every
    ///   blocking stream. So its event goes on the `follower`, a blocking stream that waits for it.
    fn record_unforeseen(
        self: &Arc<Self>,
        stream: &Stream,
        handle: CUstream,
    ) -> Result<CudaFence, StorageError> {
        let (own, _entered) = (self.context.get()?, self.context.enter()?);
        let is_intercepted = captures::exposure() == Exposure::Intercepted;
        let handle = match stream.kind {
            _ if stream.context().is_some_and(|it| it.cu_ctx() != own.cu_ctx()) => Err(UNFORESEEN),
            Kind::PerThread(..) if is_intercepted => Ok(LEGACY),
            Kind::PerThread(..) => Err(UNFORESEEN),
            _ if handle.is_null() || handle == LEGACY => self.follower(),
            _ if is_intercepted || stream.announces_captures => Ok(handle),
            _ => Err(UNFORESEEN),
        }?;
        let (fence, event) = self.take()?;
        // SAFETY: a `Stream` keeps its handle valid, the context is current, and the event is ours.
        unsafe {
            if is_captured(handle) {
                return Err(UNFORESEEN);
            }
            call!(cuEventRecord(event, handle))?;
        }
        fence.passed_if_idle()
    }

    /// The context must be current.
    fn follower(&self) -> Result<CUstream, StorageError> {
        let mut address = lock(&self.follower);
        if *address == 0 {
            let mut stream = ptr::null_mut();
            // SAFETY: the pointer is to a local.
            unsafe { call!(cuStreamCreate(&mut stream, 0)) }?;
            *address = stream.expose_provenance();
        }
        Ok(ptr::with_exposed_provenance_mut(*address))
    }

    /// A fence over all the work of the context.
    pub(crate) fn record_context(
        self: &Arc<Self>,
        sightings: Option<&Sightings>,
    ) -> Result<CudaFence, StorageError> {
        if !self.context.is_open() {
            return Ok(CudaFence(None));
        }
        if captures::exposure() != Exposure::None {
            return Err(UNFORESEEN);
        }
        let _entered = self.context.enter()?;
        let no_capture = self.captures.exclude();
        let Some(record) = ctx_record_event().filter(|_| captures::allow_context_events()) else {
            let number = self.numbered.fetch_add(1, Ordering::SeqCst) + 1;
            return Ok(self.fence(Mark::Synchronise(number, sightings.map(Sightings::await_next))));
        };
        let (_no_capture, (fence, event)) = (no_capture?, self.take()?);
        // SAFETY: the context is current and alive, and the event is ours.
        let result = unsafe { record(self.context.get()?.cu_ctx(), event) };
        if result == CUresult::CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED {
            captures::note_unannounced();
        }
        check("cuCtxRecordEvent", result)?;
        fence.passed_if_idle()
    }

    /// Waits for all the work of the context. It fails with `Unsupported` during a capture.
    pub(crate) fn synchronise(&self) -> Result<(), StorageError> {
        let (_entered, last) = (self.context.enter()?, self.numbered.load(Ordering::SeqCst));
        let _no_capture = self.captures.exclude()?;
        // SAFETY: the context is current.
        unsafe { call!(cuCtxSynchronize()) }?;
        self.synchronised.fetch_max(last, Ordering::SeqCst);
        Ok(())
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        lock(&self.spare).iter().for_each(|&address| self.destroy(address));
        let follower = ptr::with_exposed_provenance_mut(*lock(&self.follower));
        if !CUstream::is_null(follower) {
            // SAFETY: the stream is ours.
            let _ =
                self.context.enter().map(|_entered| unsafe { sys::cuStreamDestroy_v2(follower) });
        }
    }
}
