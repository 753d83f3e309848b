//! What the C library needs of the driver. It is no public interface.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys::CUresult;
use pagewell::ComputeStorage;
use pagewell::storage::StorageError;

use crate::driver::{call, enter_raw};
pub use crate::driver::{check, symbol};
use crate::{CudaStorage, Stream};

/// Whether a fence over the storage's context covers `stream`: that is so for its own streams, and for
/// those of the green contexts on its device.
///
/// # Safety
///
/// `stream` is live.
pub unsafe fn is_within_context(
    storage: &CudaStorage,
    stream: *mut c_void,
) -> Result<bool, StorageError> {
    type GetGreen = unsafe extern "C" fn(*mut c_void, *mut *mut c_void) -> CUresult;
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

/// Where the fences of transient streams pass only when somebody waits, lets them pass.
pub fn settle_transient_streams(storage: &CudaStorage) {
    if let Some(fence) =
        storage.record_fence(&Stream::transient()).ok().filter(|it| it.needs_a_wait())
    {
        let _ = fence.wait();
    }
}
