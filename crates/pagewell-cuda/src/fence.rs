//! Fences as recycled CUDA events.

use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUevent, CUresult};
use pagewell::storage::StorageError;

use crate::context::Context;
use crate::driver::{call, check, ctx_record_event, enter_raw};
use crate::pool::lock;
use crate::stream::{Kind, LEGACY, Stream};

/// One context, and its events that no fence is using.
#[derive(Debug)]
pub(crate) struct Events {
    pub(crate) context: Context,
    /// The addresses of their handles.
    spare: Mutex<Vec<usize>>,
    /// It has a clone for each [`KnownCapture`].
    pub(crate) captures: Arc<()>,
    /// The last number of a `Mark::Synchronise`, and the last that has passed.
    numbered: AtomicU64,
    synchronised: AtomicU64,
}

/// While it lives, the storage knows that a graph is being captured in its context.
#[derive(Debug)]
#[must_use]
pub struct KnownCapture(#[expect(dead_code, reason = "it is counted")] pub(crate) Arc<()>);

/// The fence of [`CudaStorage`](crate::CudaStorage). It has no event if its stream was idle.
#[derive(Debug)]
pub struct CudaFence(Option<(Mark, Arc<Events>)>);

#[derive(Debug)]
enum Mark {
    /// The address of an event of the storage's context.
    Event(usize),
    /// The same of another context, with what keeps that alive.
    Foreign(usize, #[expect(dead_code, reason = "held for its drop")] Option<Arc<CudaContext>>),
    /// All the work of the context, on a driver that has no event for that. The manager records fences
    /// under its lock, so the context is synchronised only when somebody waits.
    Synchronise(u64),
}

fn event(address: usize) -> CUevent {
    ptr::with_exposed_provenance_mut(address)
}

impl CudaFence {
    /// Whether polling alone will never see it pass.
    pub(crate) fn needs_a_wait(&self) -> bool {
        matches!(self.0, Some((Mark::Synchronise(_), _))) && self.poll() == Ok(false)
    }

    pub(crate) fn poll(&self) -> Result<bool, StorageError> {
        match &self.0 {
            None => Ok(true),
            Some((Mark::Synchronise(number), events)) => {
                Ok(*number <= events.synchronised.load(Ordering::SeqCst))
            }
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

    pub(crate) fn wait(&self) -> Result<(), StorageError> {
        match &self.0 {
            Some((Mark::Synchronise(_), events)) if self.needs_a_wait() => events.synchronise(),
            Some((Mark::Event(address) | Mark::Foreign(address, _), events)) => {
                let _entered = events.context.enter()?;
                // SAFETY: the fence owns the event.
                unsafe { call!(cuEventSynchronize(event(*address))) }
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn wait_on(&self, stream: &Stream) -> Result<(), StorageError> {
        let handle = stream.handle().filter(|_| !self.needs_a_wait());
        let handle =
            handle.ok_or(StorageError::Unsupported("waits on the device for this stream"))?;
        let Some((Mark::Event(address) | Mark::Foreign(address, _), events)) = &self.0 else {
            return Ok(());
        };
        let _entered = events.context.enter_for(stream)?;
        // SAFETY: the fence owns the event, and a `Stream` keeps its handle valid.
        unsafe { call!(cuStreamWaitEvent(handle, event(*address), 0)) }
    }
}

impl Drop for CudaFence {
    fn drop(&mut self) {
        // A wait that was queued keeps what the event held then, so it can be recorded again at once.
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
        let (spare, captures, numbered, synchronised) = Default::default();
        Arc::new(Self { context, spare, captures, numbered, synchronised })
    }

    fn fence(self: &Arc<Self>, mark: Mark) -> CudaFence {
        CudaFence(Some((mark, self.clone())))
    }

    /// A fence with an event, not yet recorded. The context is current.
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
        if matches!(stream.0, Kind::Host) || !self.context.is_open() {
            return Ok(CudaFence(None));
        }
        let _entered = self.context.enter_for(stream)?;
        let Some(handle) = stream.handle() else { return self.record_context() };
        check_not_capturing(handle)?;
        // SAFETY: a `Stream` keeps its handle and context valid, and the event is ours.
        unsafe {
            // A new event on an idle stream takes some microseconds to pass, and its memory is
            // wanted now. The legacy stream may be idle while a stream that it stands for is not.
            if !matches!(stream.0, Kind::PerThread(..))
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

    /// A fence over the whole context would invalidate every capture in it. The legacy stream tells of
    /// those on blocking streams, and only a [`KnownCapture`] of the others.
    fn check_no_capture(&self) -> Result<(), StorageError> {
        if Arc::strong_count(&self.captures) > 1 {
            return Err(StorageError::Unsupported(
                "a fence over the whole context during a capture",
            ));
        }
        check_not_capturing(LEGACY)
    }

    fn record_context(self: &Arc<Self>) -> Result<CudaFence, StorageError> {
        self.check_no_capture()?;
        let Some(record) = ctx_record_event() else {
            return Ok(
                self.fence(Mark::Synchronise(self.numbered.fetch_add(1, Ordering::SeqCst) + 1))
            );
        };
        let (fence, event) = self.take()?;
        // SAFETY: the context is current and alive, and the event is ours.
        check("cuCtxRecordEvent", unsafe { record(self.context.get()?.cu_ctx(), event) })
            .map(|()| fence)
    }

    fn synchronise(&self) -> Result<(), StorageError> {
        let (_entered, last) = (self.context.enter()?, self.numbered.load(Ordering::SeqCst));
        self.check_no_capture()?;
        // SAFETY: the context is current.
        unsafe { call!(cuCtxSynchronize()) }?;
        self.synchronised.fetch_max(last, Ordering::SeqCst);
        Ok(())
    }
}

/// `stream` is the handle of a `Stream`, and its context is current.
fn check_not_capturing(stream: sys::CUstream) -> Result<(), StorageError> {
    let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: a `Stream` keeps its handle valid, and the pointer is to a local.
    unsafe { call!(cuStreamIsCapturing(stream, &mut status)) }?;
    if status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
        return Err(StorageError::Failed(
            "the stream is in a graph capture that the manager was not told of".into(),
        ));
    }
    Ok(())
}

impl Drop for Events {
    fn drop(&mut self) {
        lock(&self.spare).iter().for_each(|&address| self.destroy(address));
    }
}
