//! Calls the driver without panicking, and restores the thread's context and capture mode
//! afterwards.

use std::ffi::CStr;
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

/// A function of the driver's that cudarc lacks, or names differently in each CUDA version.
///
/// # Safety
///
/// `F` is the type of the function.
pub(crate) unsafe fn symbol<F: Copy>(name: &CStr) -> Option<F> {
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    unsafe { library()?.get(name.to_bytes_with_nul()) }.ok().map(|found| *found)
}

/// Starts the driver and finds a device. It opens no context.
pub(crate) fn device(ordinal: usize) -> Result<sys::CUdevice, StorageError> {
    library().ok_or_else(|| {
        StorageError::Failed("no CUDA driver is installed: libcuda could not be loaded".into())
    })?;
    let count = lift("no CUDA driver could be started", CudaContext::device_count())?;
    if ordinal >= count as usize {
        let why = format!("there is no CUDA device {ordinal}: the machine has {count}");
        return Err(StorageError::Failed(why));
    }
    let mut device = 0;
    // SAFETY: the pointer is to a local.
    check("cuDeviceGet", unsafe { sys::cuDeviceGet(&mut device, ordinal as i32) }).map(|()| device)
}

/// The UUID of a device or, on a card that is split by MIG, of its part.
pub(crate) fn device_uuid(device: sys::CUdevice) -> Option<u128> {
    type GetUuid = unsafe extern "C" fn(*mut [u8; 16], sys::CUdevice) -> CUresult;
    let mut uuid = [0; 16];
    // SAFETY: that is its signature, and the pointer is to a local.
    let result = unsafe { symbol::<GetUuid>(c"cuDeviceGetUuid_v2")?(&mut uuid, device) };
    (result == CUresult::CUDA_SUCCESS).then(|| u128::from_be_bytes(uuid))
}

/// The primary context of a device. Unlike `CudaContext::new`, it gives an error and not a panic on
/// a machine with no driver.
pub fn context(ordinal: usize) -> Result<Arc<CudaContext>, pagewell::Error> {
    Ok(open(ordinal)?)
}

pub(crate) fn open(ordinal: usize) -> Result<Arc<CudaContext>, StorageError> {
    device(ordinal)?;
    let mut previous = ptr::null_mut();
    // SAFETY: the pointer is to a local.
    check("cuCtxGetCurrent", unsafe { sys::cuCtxGetCurrent(&mut previous) })?;
    let what = format!("CUDA device {ordinal} cannot be opened");
    let context = lift(&what, CudaContext::new(ordinal)).map_err(|error| match error {
        StorageError::OutOfMemory => {
            StorageError::Failed(format!("{what}: it has no room for a context"))
        }
        error => error,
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
    // SAFETY: that is its signature.
    *FUNCTION.get_or_init(|| unsafe { symbol(c"cuCtxRecordEvent") })
}

/// The errors after which the context can run no more work. They are listed by number, because
/// cudarc has names only for the errors of the CUDA version that it is built for.
const FATAL: [u32; 16] = [
    4,   // the driver is shutting down
    214, // an uncorrectable ECC error
    226, // a contained exception
    700, // an illegal address
    702, // a launch timed out
    709, // the context is destroyed
    710, // an assertion on the device
    714, // a stack error
    715, // an illegal instruction
    716, // a misaligned address
    717, // an invalid address space
    718, // an invalid program counter
    719, // a launch failed
    721, // tensor memory was leaked
    810, // the MPS server ended this client
    911, // an external device failed
];

/// Turns the result of a driver call into ours.
pub(crate) fn check(call: &str, result: CUresult) -> Result<(), StorageError> {
    if result == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(failure(call, result as u32)) }
}

fn failure(call: &str, code: u32) -> StorageError {
    type GetName = unsafe extern "C" fn(u32, *mut *const std::ffi::c_char) -> u32;
    if code == CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32 {
        return StorageError::OutOfMemory;
    }
    let mut name = ptr::null();
    // SAFETY: that is its signature, and it leaves null or a string that lasts for good.
    let why = unsafe {
        symbol::<GetName>(c"cuGetErrorName").map(|get| get(code, &mut name));
        match name.is_null() {
            true => format!("{call}: error {code}"),
            false => format!("{call}: {}", CStr::from_ptr(name).to_string_lossy()),
        }
    };
    if FATAL.contains(&code) { StorageError::DeviceLost(why) } else { StorageError::Failed(why) }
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

/// A guard that keeps a context current. It also relaxes the thread's capture mode, so the thread
/// may make calls that a graph capture on any thread would otherwise forbid.
///
/// Unlike cudarc's `bind_to_thread`, it restores the previous context, and does not consume
/// cudarc's deferred errors.
pub(crate) struct Entered {
    pushed: bool,
    mode: sys::CUstreamCaptureMode,
}

pub(crate) fn enter(context: &CudaContext) -> Result<Entered, StorageError> {
    // SAFETY: `context` keeps its handle alive.
    unsafe { enter_raw(context.cu_ctx()) }
}

/// # Safety
///
/// `context` is alive.
pub(crate) unsafe fn enter_raw(context: sys::CUcontext) -> Result<Entered, StorageError> {
    let mut current = ptr::null_mut();
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the pointers are to locals, and the caller vouches for the context.
    unsafe {
        call!(cuCtxGetCurrent(&mut current))?;
        call!(cuThreadExchangeStreamCaptureMode(&mut mode))?;
        let mut entered = Entered { pushed: false, mode };
        if current != context {
            call!(cuCtxPushCurrent_v2(context))?;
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
