//! Tracks the graph captures that are in progress in this process.
//!
//! Recording an event on a whole context, or synchronising the context, invalidates every capture
//! in that context. The driver has no call that asks whether a context has a capture, so captures
//! have to be announced.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::Write;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, RwLock, RwLockReadGuard, Weak};

use cudarc::driver::sys::{self, CUdevice, CUstream, CUstreamCaptureStatus};
use pagewell::storage::StorageError;

use crate::driver::{call, enter_raw};
use crate::stream::LEGACY;
use crate::sync::{lock, write};

static DEVICES: Mutex<BTreeMap<CUdevice, Arc<Captures>>> = Mutex::new(BTreeMap::new());
static ANNOUNCED: AtomicBool = AtomicBool::new(false);
/// Whether the driver's calls that begin a capture go through [`begin_capture`]. It is locked for
/// writing during such a call, and for reading by each [`Unforeseen`].
static INTERCEPTED: RwLock<bool> = RwLock::new(false);

thread_local! {
    static EXPOSURE: Cell<Exposure> = const { Cell::new(Exposure::None) };
}

/// Which captures may begin while this thread records a fence, with nobody knowing of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exposure {
    /// None: the fence is for a call of the program's, or all captures are announced.
    None,
    /// None can begin just now, but one that has begun may not be known.
    Intercepted,
    Any,
}

/// While it lives, the thread works at a time that the program cannot foresee.
pub(crate) struct Unforeseen(
    #[expect(dead_code, reason = "held for its drop")] RwLockReadGuard<'static, bool>,
);

impl Unforeseen {
    /// Returns `None` while a capture is being begun.
    pub(crate) fn begin() -> Option<Self> {
        let intercepted = INTERCEPTED.try_read().ok()?;
        EXPOSURE.set(match (allow_context_events(), *intercepted) {
            (true, _) => Exposure::None,
            (false, true) => Exposure::Intercepted,
            (false, false) => Exposure::Any,
        });
        Some(Self(intercepted))
    }
}

impl Drop for Unforeseen {
    fn drop(&mut self) {
        EXPOSURE.set(Exposure::None);
    }
}

pub(crate) fn exposure() -> Exposure {
    EXPOSURE.get()
}

/// Says that the program begins every capture within [`begin_capture`].
pub fn intercept_captures() {
    *write(&INTERCEPTED) = true;
}

/// Runs a driver call that begins a capture, while idle cleanup is kept away.
pub fn begin_capture<T>(call: impl FnOnce() -> T) -> T {
    let _alone = write(&INTERCEPTED);
    call()
}

/// Says whether every graph capture of this process is announced before it begins, by
/// [`PoolStream::begin_capture`](crate::PoolStream::begin_capture) or
/// [`CudaStorage::note_capture`](crate::CudaStorage::note_capture). A process with no captures can say so too.
///
/// An event on a whole context invalidates any capture in progress, so pagewell records such events
/// only after this promise. Without them, the memory of a stream that is
/// [transient](crate::Stream::transient), or that [allows undeclared
/// uses](pagewell::MemoryManagement::allow_undeclared_uses), leaves that stream only in a trim or
/// when memory runs out. Nor can [idle cleanup](pagewell::MemoryConfiguration::cleanup_idle) then
/// count on releasing the memory of any stream but the default one, and those that are
/// [`announcing_captures`](crate::Stream::announcing_captures).
///
/// `PAGEWELL_CONTEXT_EVENTS=0` in the environment overrules this call.
pub fn captures_are_announced(announced: bool) {
    ANNOUNCED.store(announced, Ordering::SeqCst);
    let devices: Vec<_> = lock(&DEVICES).values().cloned().collect();
    devices.iter().for_each(|device| device.outwait_calls());
}

/// Whether an event may be recorded over a context in which no capture is known.
pub(crate) fn allow_context_events() -> bool {
    static REFUSED: OnceLock<bool> = OnceLock::new();
    let refused = || std::env::var_os("PAGEWELL_CONTEXT_EVENTS").is_some_and(|value| value == "0");
    ANNOUNCED.load(Ordering::SeqCst) && !*REFUSED.get_or_init(refused)
}

/// Turns context events off and warns, after such an event has invalidated a capture that nobody
/// announced.
pub(crate) fn note_unannounced() {
    ANNOUNCED.store(false, Ordering::SeqCst);
    let _ = writeln!(
        std::io::stderr(),
        "pagewell: warning: a graph capture that was not announced has been invalidated; later ones will \
         not be. To keep the first one too, set PAGEWELL_CONTEXT_EVENTS=0"
    );
}

/// The captures of one device, which all its storages share.
#[derive(Debug, Default)]
pub(crate) struct Captures {
    /// Each [`KnownCapture`] holds a clone, so the reference count tells whether any is alive.
    open: Arc<()>,
    /// Each call that would invalidate a capture holds this lock for reading. An announcement takes
    /// it for writing, to wait until those calls have returned.
    calls: RwLock<()>,
    /// The stream tables of the device's pools.
    watched: Mutex<Vec<Weak<dyn WatchedStreams>>>,
}

/// While it lives, every storage of the device knows that a graph is being captured.
#[derive(Debug)]
#[must_use]
pub struct KnownCapture(#[expect(dead_code, reason = "it is counted")] Arc<()>);

/// A pool's registered streams, any of which may be captured with no announcement.
pub(crate) trait WatchedStreams: Send + Sync {
    fn any_is_captured(&self) -> bool;
}

impl Captures {
    pub(crate) fn of(device: CUdevice) -> Arc<Self> {
        lock(&DEVICES).entry(device).or_default().clone()
    }

    pub(crate) fn note(&self) -> KnownCapture {
        let known = KnownCapture(self.open.clone());
        self.outwait_calls();
        known
    }

    fn outwait_calls(&self) {
        drop(write(&self.calls));
    }

    pub(crate) fn watch(&self, streams: Weak<dyn WatchedStreams>) {
        let mut watched = lock(&self.watched);
        watched.retain(|streams| streams.strong_count() > 0);
        watched.push(streams);
    }

    /// Fails if a capture is known to be in progress. Otherwise it returns a guard, and no
    /// announced capture can begin until the guard is dropped. The context must be current.
    pub(crate) fn exclude(&self) -> Result<RwLockReadGuard<'_, ()>, StorageError> {
        let guard = self.calls.try_read().ok().filter(|_| Arc::strong_count(&self.open) == 1);
        // Querying the legacy stream reveals a capture on any blocking stream.
        let any_captured = || {
            // SAFETY: the context is current.
            let legacy = unsafe { is_captured(LEGACY) };
            legacy
                || lock(&self.watched)
                    .iter()
                    .filter_map(Weak::upgrade)
                    .any(|it| it.any_is_captured())
        };
        guard
            .filter(|_| !any_captured())
            .ok_or(StorageError::Unsupported("a fence over the whole context during a capture"))
    }
}

/// The handle of a context, which may have been destroyed since the handle was taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ContextHandle(usize);

impl ContextHandle {
    pub(crate) fn of(context: sys::CUcontext) -> Self {
        Self(context.expose_provenance())
    }

    /// Waits for all the work of the context. Returns false, without waiting, if a capture is in
    /// progress.
    pub(crate) fn finish_work(self) -> bool {
        let mut device = 0;
        // SAFETY: the driver refuses a context that has been destroyed. Such a context has no work
        // left, so the refusal counts as success.
        let outcome = unsafe {
            enter_raw(ptr::with_exposed_provenance_mut(self.0)).and_then(|_entered| {
                call!(cuCtxGetDevice(&mut device))?;
                Captures::of(device).exclude().and_then(|_no_capture| call!(cuCtxSynchronize()))
            })
        };
        !matches!(outcome, Err(StorageError::Unsupported(_)))
    }
}

/// Whether the driver reports that a stream is in a capture, or refuses the query because another
/// stream's capture is in progress.
///
/// # Safety
///
/// `stream` is live and, if it is a built-in handle, its context is current.
pub(crate) unsafe fn is_captured(stream: CUstream) -> bool {
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the caller vouches for the stream, and the pointer is to a local.
    let result = unsafe { sys::cuStreamIsCapturing(stream, &mut status) };
    status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE
        || result == sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
}
