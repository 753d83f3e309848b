//! The driver's own versions of the functions that this crate defines.

use std::ffi::{CStr, c_void};

/// The next definition of a function after ours, which is the driver's if it is linked dynamically.
pub(crate) fn find(name: &CStr) -> Option<*mut c_void> {
    // SAFETY: the name ends in a zero.
    Some(unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }).filter(|found| !found.is_null())
}

/// Calls the driver's function of this name, whose signature the arguments give. It goes inside an
/// `unsafe` block.
macro_rules! next {
    ($name:literal($($argument:ident: $type:ty),*)) => {{
        type Function = unsafe extern "C" fn($($type),*) -> CUresult;
        static FOUND: std::sync::OnceLock<Option<Function>> = std::sync::OnceLock::new();
        let find = || $crate::driver::find($name).map(|found| std::mem::transmute::<*mut std::ffi::c_void, Function>(found));
        FOUND.get_or_init(find).map_or(CUresult::CUDA_ERROR_NOT_FOUND, |function| function($($argument),*))
    }};
}
pub(crate) use next;
