//! A CUDA stream, and how it can be reached from any thread at any later time.

use std::ptr;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaContext, CudaStream};

use crate::fence::Sightings;

pub(crate) const LEGACY: CUstream = ptr::without_provenance_mut(1);
pub(crate) const PER_THREAD: CUstream = ptr::without_provenance_mut(2);

/// A stream of [`CudaStorage`](crate::CudaStorage), for
/// [`register_stream`](pagewell::MemoryManagement::register_stream). Make one from an
/// `Arc<CudaStream>`, which it keeps alive, or from a raw handle.
///
/// The per-thread handle means the stream of the thread that makes the `Stream`. A stream may
/// belong to another device, whose work reaches this device's memory as a
/// [peer](pagewell::MemoryManagement::grant_peer_access).
#[derive(Clone, Debug)]
pub struct Stream {
    pub(crate) kind: Kind,
    /// The manager is told of each capture of this stream before it begins.
    pub(crate) announces_captures: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum Kind {
    /// The address of a handle that stays valid, and the cudarc stream that keeps it valid, if any.
    Handle(usize, Option<Arc<CudaStream>>),
    PerThread(ThreadId, Option<Arc<CudaStream>>),
    /// A stream that may have been destroyed, so that only its whole context can be fenced.
    Transient(Arc<Sightings>),
    /// The host itself, whose accesses are done when they return.
    Host,
}

impl Stream {
    /// A stream by its raw handle, as a runtime on another cudarc version has it.
    ///
    /// # Safety
    ///
    /// `stream` is a `CUstream`. The built-in handles mean the streams of the storage's context.
    /// The stream must not be destroyed while the result or a clone of it is in use. A manager uses
    /// the stream until it is retired, or until the manager and all its handles have been dropped.
    /// The stream's context must outlive the manager and its handles.
    pub unsafe fn from_raw(stream: *mut std::ffi::c_void) -> Self {
        Self::of(stream.cast(), None)
    }

    /// Stands for one stream of the storage's context that may be destroyed at any time. Other
    /// streams can reuse its memory only after all the work of the context has finished. So it
    /// needs no `unsafe`, but its memory is shared less readily. See
    /// [`captures_are_announced`](crate::captures_are_announced).
    pub fn transient() -> Self {
        Self::new(Kind::Transient(Arc::default()))
    }

    /// The host, as a stream. Reserve [`PINNED`](crate::PINNED) memory on it and call
    /// [`use_on`](pagewell::Handle::use_on) for each stream that copies to or from it: then the host
    /// may touch a new allocation at once.
    pub fn host() -> Self {
        Self::new(Kind::Host)
    }

    /// Promises that this stream is captured into a graph only while a
    /// [`Capture`](pagewell::Capture) of its manager is open. Idle cleanup can then release the
    /// stream's memory, without the wider promise of
    /// [`captures_are_announced`](crate::captures_are_announced).
    #[must_use]
    pub fn announcing_captures(self) -> Self {
        Self { announces_captures: true, ..self }
    }

    fn new(kind: Kind) -> Self {
        Self { kind, announces_captures: false }
    }

    pub(crate) fn of(handle: CUstream, owner: Option<Arc<CudaStream>>) -> Self {
        Self::new(if handle == PER_THREAD {
            Kind::PerThread(thread::current().id(), owner)
        } else {
            Kind::Handle(handle.expose_provenance(), owner)
        })
    }

    /// The stream's context, if the stream came from cudarc. A built-in handle refers to this
    /// stream only while that context is current.
    pub(crate) fn context(&self) -> Option<&Arc<CudaContext>> {
        match &self.kind {
            Kind::Handle(_, owner) | Kind::PerThread(_, owner) => {
                owner.as_ref().map(|it| it.context())
            }
            Kind::Transient(_) | Kind::Host => None,
        }
    }

    pub(crate) fn sightings(&self) -> Option<&Sightings> {
        if let Kind::Transient(sightings) = &self.kind { Some(sightings) } else { None }
    }

    /// A handle through which this thread can order work with the stream's. Another thread's
    /// per-thread stream is reached through the legacy stream, with which it synchronises.
    pub(crate) fn handle(&self) -> Option<CUstream> {
        match self.kind {
            Kind::Handle(address, _) => Some(ptr::with_exposed_provenance_mut(address)),
            Kind::PerThread(owner, _) => {
                Some(if owner == thread::current().id() { PER_THREAD } else { LEGACY })
            }
            Kind::Transient(_) | Kind::Host => None,
        }
    }
}

impl From<Arc<CudaStream>> for Stream {
    fn from(stream: Arc<CudaStream>) -> Self {
        Self::of(stream.cu_stream(), Some(stream))
    }
}
