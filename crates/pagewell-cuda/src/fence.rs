//! Fences as recycled CUDA events.

use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{self, CUevent, CUresult};
use pagewell::storage::StorageError;

use crate::driver::{call, check, ctx_record_event, enter};
use crate::stream::{Kind, LEGACY, Stream};

/// The events of one context that no fence is using.
#[derive(Debug)]
pub(crate) struct Events {
    pub(crate) context: Arc<CudaContext>,
    /// The addresses of their handles.
    spare: Mutex<Vec<usize>>,
    /// It has a clone for each [`KnownCapture`].
    pub(crate) captures: Arc<()>,
}

/// While it lives, the storage knows that a graph is being captured in its context.
#[derive(Debug)]
#[must_use]
pub struct KnownCapture(#[expect(dead_code, reason = "it is counted")] pub(crate) Arc<()>);

/// The fence of [`CudaStorage`](crate::CudaStorage). It has no event if its stream was idle.
#[derive(Debug)]
pub struct CudaFence(Option<(usize, Arc<Events>)>);

impl CudaFence {
    fn event(&self) -> Option<(CUevent, &CudaContext)> {
        self.0
            .as_ref()
            .map(|(address, events)| (ptr::with_exposed_provenance_mut(*address), &*events.context))
    }

    /// Makes a call on the event, unless there is none.
    fn with(&self, call: impl FnOnce(CUevent) -> CUresult) -> Result<CUresult, StorageError> {
        self.event().map_or(Ok(CUresult::CUDA_SUCCESS), |(event, context)| {
            enter(context).map(|_entered| call(event))
        })
    }

    pub(crate) fn poll(&self) -> Result<bool, StorageError> {
        // SAFETY: the fence owns the event.
        match self.with(|event| unsafe { sys::cuEventQuery(event) })? {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check("cuEventQuery", result).map(|()| true),
        }
    }

    pub(crate) fn wait(&self) -> Result<(), StorageError> {
        // SAFETY: the fence owns the event.
        check("cuEventSynchronize", self.with(|event| unsafe { sys::cuEventSynchronize(event) })?)
    }

    pub(crate) fn wait_on(&self, stream: &Stream) -> Result<(), StorageError> {
        let handle = stream
            .handle()
            .ok_or(StorageError::Unsupported("waits on the device for this stream"))?;
        // SAFETY: the fence owns the event, and a `Stream` keeps its handle valid.
        check(
            "cuStreamWaitEvent",
            self.with(|event| unsafe { sys::cuStreamWaitEvent(handle, event, 0) })?,
        )
    }
}

impl Drop for CudaFence {
    fn drop(&mut self) {
        // A wait that was queued keeps what the event held then, so it can be recorded again at once.
        if let Some((address, events)) = self.0.take() {
            events.spare.lock().unwrap_or_else(PoisonError::into_inner).push(address);
        }
    }
}

impl Events {
    pub(crate) fn new(context: Arc<CudaContext>) -> Arc<Self> {
        Arc::new(Self { context, spare: Mutex::default(), captures: Arc::default() })
    }

    /// A fence with an event, not yet recorded. The context is current.
    fn take(self: &Arc<Self>) -> Result<(CudaFence, CUevent), StorageError> {
        let spare = self.spare.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let mut event = ptr::with_exposed_provenance_mut(spare.unwrap_or(0));
        if spare.is_none() {
            // SAFETY: the pointer is to a local.
            unsafe {
                call!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))
            }?;
        }
        Ok((CudaFence(Some((event.expose_provenance(), self.clone()))), event))
    }

    pub(crate) fn record(self: &Arc<Self>, stream: &Stream) -> Result<CudaFence, StorageError> {
        if matches!(stream.0, Kind::Host) {
            return Ok(CudaFence(None));
        }
        let _entered = enter(&self.context)?;
        let Some(handle) = stream.handle() else { return self.record_context() };
        check_not_capturing(handle)?;
        // SAFETY: a `Stream` keeps its handle valid, and the event is ours.
        unsafe {
            // A new event on an idle stream takes some microseconds to pass, and its memory is
            // wanted now. The legacy stream may be idle while a stream that it stands for is not.
            if !matches!(stream.0, Kind::PerThread(_))
                && sys::cuStreamQuery(handle) == CUresult::CUDA_SUCCESS
            {
                return Ok(CudaFence(None));
            }
            let (fence, event) = self.take()?;
            call!(cuEventRecord(event, handle)).map(|()| fence)
        }
    }

    /// A fence over the whole context would invalidate every capture in it. The legacy stream tells of
    /// those on blocking streams, and only a [`KnownCapture`] of the others.
    fn record_context(self: &Arc<Self>) -> Result<CudaFence, StorageError> {
        if Arc::strong_count(&self.captures) > 1 {
            return Err(StorageError::Unsupported(
                "a fence over the whole context during a capture",
            ));
        }
        check_not_capturing(LEGACY)?;
        // SAFETY: the context is current and alive, and the event is ours.
        unsafe {
            let Some(record) = ctx_record_event() else {
                return call!(cuCtxSynchronize()).map(|()| CudaFence(None));
            };
            let (fence, event) = self.take()?;
            check("cuCtxRecordEvent", record(self.context.cu_ctx(), event)).map(|()| fence)
        }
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
        let Ok(_entered) = enter(&self.context) else { return };
        for address in self.spare.get_mut().unwrap_or_else(PoisonError::into_inner).drain(..) {
            // SAFETY: no fence has the event, or it would keep `self` alive.
            let _ = unsafe { sys::cuEventDestroy_v2(ptr::with_exposed_provenance_mut(address)) };
        }
    }
}
