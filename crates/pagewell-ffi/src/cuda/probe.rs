//! Asks the driver about raw streams. cudarc has these calls, if at all, under another name in each
//! CUDA version, so they are looked up here.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use pagewell::storage::StorageError;
use pagewell_cuda::cudarc::driver::sys::{self, CUgraph, CUresult};
use pagewell_cuda::internal::{check, symbol};

/// A stream as C passes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Raw(pub usize);

impl Raw {
    pub(super) const PER_THREAD: Self = Self(2);

    pub(super) fn is_legacy(self) -> bool {
        self.0 <= 1
    }

    pub(super) fn pointer(self) -> *mut c_void {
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
pub(super) unsafe fn unique_id(stream: Raw) -> Option<u64> {
    let mut id = 0;
    // SAFETY: the caller vouches for the stream, and the pointer is to a local.
    (unsafe { functions().get_id?(stream.pointer(), &mut id) } == CUresult::CUDA_SUCCESS)
        .then_some(id)
}

/// A capture that a stream is in.
#[derive(Clone, Copy, Debug)]
pub(super) struct Capturing {
    /// Unique in the process.
    pub(super) id: u64,
    /// Null if the capture has been invalidated.
    graph: CUgraph,
}

/// # Safety
///
/// `stream` is live, and is not the legacy stream.
pub(super) unsafe fn capturing(stream: Raw) -> Result<Option<Capturing>, StorageError> {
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
    pub(super) unsafe fn watch(self) -> Result<Arc<AtomicBool>, StorageError> {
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
