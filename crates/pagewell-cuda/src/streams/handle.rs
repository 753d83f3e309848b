//! Asks the driver about raw streams. cudarc lacks these functions, or names them differently in
//! each CUDA version, so they are looked up in the driver's library.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUgraph, CUresult};
use pagewell::storage::StorageError;

use crate::driver::{call, check, enter_raw, symbol};
use crate::storage::CudaStorage;

/// A stream as C passes it: the address of a `CUstream`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawStream(pub usize);

impl RawStream {
    pub(crate) const PER_THREAD: Self = Self(2);

    pub(crate) fn is_legacy(self) -> bool {
        self.0 <= 1
    }

    /// Whether it is the legacy or the per-thread stream, which are never destroyed.
    pub(crate) fn is_built_in(self) -> bool {
        self.0 <= Self::PER_THREAD.0
    }

    pub(crate) fn pointer(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

type CaptureInfo = unsafe extern "C" fn(
    *mut c_void,
    *mut u32,
    *mut u64,
    *mut CUgraph,
    *mut c_void,
    *mut c_void,
) -> CUresult;

type GetId = unsafe extern "C" fn(*mut c_void, *mut u64) -> CUresult;

struct Functions {
    /// From CUDA 11.3 on.
    capture_info: Option<CaptureInfo>,
    /// From CUDA 12.0 on.
    get_id: Option<GetId>,
}

fn functions() -> &'static Functions {
    static FOUND: OnceLock<Functions> = OnceLock::new();
    // SAFETY: these are the functions' signatures.
    FOUND.get_or_init(|| unsafe {
        Functions {
            capture_info: symbol(c"cuStreamGetCaptureInfo_v2"),
            get_id: symbol(c"cuStreamGetId"),
        }
    })
}

/// A number that the driver never gives to another stream, although it reuses handles.
///
/// # Safety
///
/// `stream` is live, and is not being captured.
pub(crate) unsafe fn unique_id(stream: RawStream) -> Option<u64> {
    let mut id = 0;
    // SAFETY: the caller vouches for the stream, and the pointer is to a local.
    (unsafe { functions().get_id?(stream.pointer(), &mut id) } == CUresult::CUDA_SUCCESS)
        .then_some(id)
}

/// Whether a fence over the storage's context covers `stream`. It covers the context's own streams,
/// and the streams of green contexts on the same device.
///
/// # Safety
///
/// `stream` is live.
pub(super) unsafe fn is_within_context(
    storage: &CudaStorage,
    stream: RawStream,
) -> Result<bool, StorageError> {
    type GetGreen = unsafe extern "C" fn(*mut c_void, *mut *mut c_void) -> CUresult;
    let stream = stream.pointer();
    let (mut home, mut green, mut device) = (ptr::null_mut(), ptr::null_mut(), -1);
    // SAFETY: the caller vouches for the stream, the pointers are to locals, and that is the signature.
    storage.in_context(|| unsafe {
        call!(cuStreamGetCtx(stream.cast(), &mut home))?;
        if home == storage.context().cu_ctx() {
            return Ok(true);
        }
        symbol::<GetGreen>(c"cuStreamGetGreenCtx").map(|get| get(stream, &mut green));
        let _entered = enter_raw(home)?;
        call!(cuCtxGetDevice(&mut device))?;
        Ok(!green.is_null() && device == storage.context().cu_device())
    })?
}

/// A capture that a stream is in.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Capturing {
    /// Unique in the process.
    pub(crate) id: u64,
    /// Null if the capture has been invalidated.
    graph: CUgraph,
}

/// # Safety
///
/// `stream` is live, and is not the legacy stream.
pub(crate) unsafe fn capturing(stream: RawStream) -> Result<Option<Capturing>, StorageError> {
    let ask =
        functions().capture_info.ok_or(StorageError::Unsupported("drivers before CUDA 11.3"))?;
    let (mut status, mut id, mut graph) = (0, 0, ptr::null_mut());
    // SAFETY: the caller vouches for the stream, and the pointers are to locals or optional.
    let result = unsafe {
        ask(stream.pointer(), &mut status, &mut id, &mut graph, ptr::null_mut(), ptr::null_mut())
    };
    check("cuStreamGetCaptureInfo", result)
        .map(|()| (status != 0).then_some(Capturing { id, graph }))
}

impl Capturing {
    /// Returns a flag that the driver sets once the graph, and every executable made from it, has
    /// been destroyed and has finished running.
    ///
    /// # Safety
    ///
    /// The capture is still in progress.
    pub(crate) unsafe fn watch(self) -> Result<Arc<AtomicBool>, StorageError> {
        unsafe extern "C" fn destroyed(flag: *mut c_void) {
            // SAFETY: the pointer is from `Arc::into_raw` below, and the driver calls this once.
            unsafe { Arc::from_raw(flag.cast::<AtomicBool>()) }.store(true, Ordering::Release);
        }
        const NO_DESTRUCTOR_SYNC: u32 = 1;
        const MOVE: u32 = 1;
        const WATCHING: &str = "the graph being captured cannot be watched";
        let (flag, mut object) = (Arc::new(AtomicBool::new(false)), ptr::null_mut());
        if self.graph.is_null() {
            return Err(StorageError::Failed(
                "the stream's graph capture has been invalidated".into(),
            ));
        }
        // SAFETY: the graph lives while its capture does, and the object owns one count of the flag.
        unsafe {
            let owned = Arc::into_raw(flag.clone()).cast_mut().cast();
            check(
                WATCHING,
                sys::cuUserObjectCreate(&mut object, owned, Some(destroyed), 1, NO_DESTRUCTOR_SYNC),
            )?;
            check(WATCHING, sys::cuGraphRetainUserObject(self.graph, object, 1, MOVE))
                .inspect_err(|_| _ = sys::cuUserObjectRelease(object, 1))?;
        }
        Ok(flag)
    }
}
