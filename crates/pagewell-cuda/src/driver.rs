//! Reaching the driver with no panic, and without disturbing the caller's thread.

use std::ptr;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, DriverError};
use pagewell::storage::StorageError;

/// The driver's library, if the machine has it. cudarc panics where it does not.
fn library() -> Option<&'static libloading::Library> {
    static LIBRARY: OnceLock<Option<libloading::Library>> = OnceLock::new();
    // SAFETY: the driver's initialisers are sound to run, and it is never unloaded.
    let open = |name| unsafe { libloading::Library::new(name) }.ok();
    LIBRARY
        .get_or_init(|| ["libcuda.so.1", "libcuda.so", "nvcuda.dll"].into_iter().find_map(open))
        .as_ref()
}

/// The primary context of a device. Unlike `CudaContext::new`, it gives an error and not a panic on
/// a machine with no driver.
pub fn context(ordinal: usize) -> Result<Arc<CudaContext>, pagewell::Error> {
    library().ok_or_else(|| {
        StorageError::Failed("no CUDA driver is installed: libcuda could not be loaded".into())
    })?;
    let count = CudaContext::device_count().map_err(|error| {
        StorageError::Failed(format!("no CUDA driver could be started: {:?}", error.0))
    })?;
    if ordinal >= count as usize {
        return Err(StorageError::Failed(format!(
            "there is no CUDA device {ordinal}: the machine has {count}"
        ))
        .into());
    }
    let mut previous = ptr::null_mut();
    // SAFETY: the pointer is to a local.
    check("cuCtxGetCurrent", unsafe { sys::cuCtxGetCurrent(&mut previous) })?;
    let context = CudaContext::new(ordinal).map_err(|error| {
        StorageError::Failed(format!("CUDA device {ordinal} cannot be opened: {:?}", error.0))
    })?;
    if !previous.is_null() {
        // SAFETY: it was current a moment ago.
        check("cuCtxSetCurrent", unsafe { sys::cuCtxSetCurrent(previous) })?;
    }
    Ok(context)
}

type RecordEvent = unsafe extern "C" fn(sys::CUcontext, sys::CUevent) -> CUresult;

/// `cuCtxRecordEvent`, which drivers and builds of cudarc have only from CUDA 12.5 on.
pub(crate) fn ctx_record_event() -> Option<RecordEvent> {
    static FUNCTION: OnceLock<Option<RecordEvent>> = OnceLock::new();
    // SAFETY: that is its signature, and the library is never unloaded.
    *FUNCTION.get_or_init(|| Some(*unsafe { library()?.get(b"cuCtxRecordEvent\0") }.ok()?))
}

pub(crate) fn check(call: &str, result: CUresult) -> Result<(), StorageError> {
    use CUresult::*;
    match result {
        CUDA_SUCCESS => Ok(()),
        CUDA_ERROR_OUT_OF_MEMORY => Err(StorageError::OutOfMemory),
        // After any of these the context runs nothing more.
        CUDA_ERROR_DEINITIALIZED
        | CUDA_ERROR_CONTEXT_IS_DESTROYED
        | CUDA_ERROR_ILLEGAL_ADDRESS
        | CUDA_ERROR_ILLEGAL_INSTRUCTION
        | CUDA_ERROR_MISALIGNED_ADDRESS
        | CUDA_ERROR_ASSERT
        | CUDA_ERROR_ECC_UNCORRECTABLE
        | CUDA_ERROR_LAUNCH_TIMEOUT
        | CUDA_ERROR_LAUNCH_FAILED => Err(StorageError::DeviceLost(format!("{call}: {result:?}"))),
        _ => Err(StorageError::Failed(format!("{call}: {result:?}"))),
    }
}

/// Turns the error of a cudarc call into ours.
pub(crate) fn lift<T>(call: &str, result: Result<T, DriverError>) -> Result<T, StorageError> {
    result.map_err(|error| {
        check(call, error.0).err().unwrap_or_else(|| StorageError::Failed(call.into()))
    })
}

/// Makes a driver call, and names it in the error. It goes inside an `unsafe` block.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
pub(crate) use call;

/// While it lives, the context is current, and the thread may make the calls that a graph capture
/// on any thread would forbid. Unlike `bind_to_thread`, it restores what was current, and leaves
/// cudarc's deferred errors to their owner.
pub(crate) struct Entered {
    pushed: bool,
    mode: sys::CUstreamCaptureMode,
}

pub(crate) fn enter(context: &CudaContext) -> Result<Entered, StorageError> {
    let mut current = ptr::null_mut();
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the pointers are to locals, and `context` keeps its handle alive.
    unsafe {
        call!(cuCtxGetCurrent(&mut current))?;
        call!(cuThreadExchangeStreamCaptureMode(&mut mode))?;
        let mut entered = Entered { pushed: false, mode };
        if current != context.cu_ctx() {
            call!(cuCtxPushCurrent_v2(context.cu_ctx()))?;
            entered.pushed = true;
        }
        Ok(entered)
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: this undoes `enter`, on the same thread.
        unsafe {
            if self.pushed {
                let _ = sys::cuCtxPopCurrent_v2(&mut ptr::null_mut());
            }
            let _ = sys::cuThreadExchangeStreamCaptureMode(&mut self.mode);
        }
    }
}
