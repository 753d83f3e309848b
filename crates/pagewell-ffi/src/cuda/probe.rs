//! Asks the driver about graph captures. cudarc names these calls differently in each CUDA version.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use pagewell::storage::StorageError;
use pagewell_cuda::cudarc::driver::sys::{self, CUgraph, CUresult};

use super::Raw;

type CaptureInfo = unsafe extern "C" fn(
    *mut c_void,
    *mut u32,
    *mut u64,
    *mut CUgraph,
    *mut c_void,
    *mut c_void,
) -> CUresult;

fn capture_info() -> Option<CaptureInfo> {
    static FOUND: OnceLock<Option<(libloading::Library, CaptureInfo)>> = OnceLock::new();
    // SAFETY: the driver is already loaded, and the function has had this signature since CUDA 11.3.
    let find = |name| unsafe {
        let library = libloading::Library::new(name).ok()?;
        let function = *library.get::<CaptureInfo>(b"cuStreamGetCaptureInfo_v2\0").ok()?;
        Some((library, function))
    };
    FOUND
        .get_or_init(|| ["libcuda.so.1", "libcuda.so", "nvcuda.dll"].into_iter().find_map(find))
        .as_ref()
        .map(|found| found.1)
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
    let ask = capture_info().ok_or(StorageError::Unsupported("drivers before CUDA 11.3"))?;
    let (mut status, mut id, mut graph) = (0, 0, ptr::null_mut());
    // SAFETY: the caller vouches for the stream, and the pointers are to locals or optional.
    match unsafe {
        ask(stream.pointer(), &mut status, &mut id, &mut graph, ptr::null_mut(), ptr::null_mut())
    } {
        CUresult::CUDA_SUCCESS => Ok((status != 0).then_some(Capturing { id, graph })),
        result => Err(StorageError::Failed(format!("cuStreamGetCaptureInfo: {result:?}"))),
    }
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
        let failed = |result| {
            StorageError::Failed(format!("the graph being captured cannot be watched: {result:?}"))
        };
        let (flag, mut object) = (Arc::new(AtomicBool::new(false)), ptr::null_mut());
        if self.graph.is_null() {
            return Err(StorageError::Failed(
                "the stream's graph capture has been invalidated".into(),
            ));
        }
        // SAFETY: the graph lives while its capture does, and the object owns one count of the flag.
        unsafe {
            let owned = Arc::into_raw(flag.clone()).cast_mut().cast();
            sys::cuUserObjectCreate(&mut object, owned, Some(destroyed), 1, NO_DESTRUCTOR_SYNC)
                .result()
                .map_err(|error| failed(error.0))?;
            sys::cuGraphRetainUserObject(self.graph, object, 1, MOVE).result().map_err(
                |error| {
                    let _ = sys::cuUserObjectRelease(object, 1);
                    failed(error.0)
                },
            )?;
        }
        Ok(flag)
    }
}
