//! Turns the arguments of the exported functions into Rust's types.

use std::ffi::{CStr, c_char, c_void};

use pagewell_cuda::raw::RawStream;

use crate::failure::{Failure, Result, Status, barrier};
use crate::manager::Manager;

/// Runs the body of a function whose first argument is a manager.
///
/// # Safety
///
/// `manager` is null or valid.
pub(super) unsafe fn with(
    manager: *const Manager,
    body: impl FnOnce(&Manager) -> Result<()>,
) -> Status {
    // SAFETY: the caller's promise is the same.
    let manager = unsafe { manager.as_ref() };
    barrier(|| body(manager.ok_or_else(|| Failure::argument("the manager is null"))?))
}

/// Calls `make`, and stores its result in `out`. If `out` is null, it fails without calling `make`.
///
/// # Safety
///
/// `out` is null or valid for a write.
pub(super) unsafe fn store<T>(out: *mut T, make: impl FnOnce() -> Result<T>) -> Result<()> {
    if out.is_null() {
        return Err(Failure::argument("the pointer for the result is null"));
    }
    // SAFETY: it is not null, so the caller vouches for it.
    make().map(|value| unsafe { out.write(value) })
}

/// # Safety
///
/// `text` is null, or a C string that outlives `'a`.
pub(super) unsafe fn text<'a>(text: *const c_char) -> Result<Option<&'a str>> {
    // SAFETY: the caller's promise is the same.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_str());
    text.transpose().map_err(|_| Failure::argument("the text is not UTF-8"))
}

pub(super) fn raw(stream: *mut c_void) -> RawStream {
    RawStream(stream.expose_provenance())
}
