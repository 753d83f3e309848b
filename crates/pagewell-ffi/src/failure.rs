//! Status codes, the last error, and the barrier that no panic crosses.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use pagewell::Error;
use pagewell_cuda::raw::RawError;

/// What a call returns: `PAGEWELL_OK`, or why it failed. Later releases may add codes.
pub type Status = i32;

/// Success.
pub const PAGEWELL_OK: Status = 0;
/// There is no room now.
pub const PAGEWELL_OUT_OF_MEMORY: Status = 1;
/// The request can never fit.
pub const PAGEWELL_TOO_LARGE: Status = 2;
/// An argument is null or wrong.
pub const PAGEWELL_INVALID_ARGUMENT: Status = 3;
/// The pointer is not the start of a live allocation of this manager.
pub const PAGEWELL_UNKNOWN_POINTER: Status = 4;
/// The configuration is wrong.
pub const PAGEWELL_INVALID_CONFIG: Status = 5;
/// The driver or the device is missing, or has failed.
pub const PAGEWELL_DEVICE_ERROR: Status = 6;
/// The call is not allowed in the present state.
pub const PAGEWELL_INVALID_STATE: Status = 7;
/// A file could not be written.
pub const PAGEWELL_IO_ERROR: Status = 8;
/// A bug in pagewell.
pub const PAGEWELL_INTERNAL_ERROR: Status = 9;
/// The manager is asleep.
pub const PAGEWELL_ASLEEP: Status = 10;

/// A status, and its message.
#[derive(Debug)]
pub(crate) struct Failure(pub(crate) Status, pub(crate) String);

pub(crate) type Result<T> = std::result::Result<T, Failure>;

impl Failure {
    pub(crate) fn argument(why: impl Into<String>) -> Self {
        Self(PAGEWELL_INVALID_ARGUMENT, why.into())
    }
}

impl<E: Into<RawError>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = error.into();
        let status = match error {
            RawError::Manager(Error::OutOfMemory(_)) => PAGEWELL_OUT_OF_MEMORY,
            RawError::Manager(Error::TooLarge { .. }) => PAGEWELL_TOO_LARGE,
            RawError::Manager(Error::Config(_)) => PAGEWELL_INVALID_CONFIG,
            RawError::Manager(Error::Storage(_)) => PAGEWELL_DEVICE_ERROR,
            RawError::Manager(Error::InvalidState(_)) => PAGEWELL_INVALID_STATE,
            RawError::Manager(Error::Asleep) => PAGEWELL_ASLEEP,
            RawError::Manager(_) | RawError::Argument(_) => PAGEWELL_INVALID_ARGUMENT,
            RawError::UnknownAddress(_) => PAGEWELL_UNKNOWN_POINTER,
        };
        Self(status, error.to_string())
    }
}

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

pub(crate) fn last_error() -> *const c_char {
    LAST_ERROR.try_with(|error| error.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Runs the body of an exported function.
pub(crate) fn barrier(body: impl FnOnce() -> Result<()>) -> Status {
    let Failure(status, message) = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return PAGEWELL_OK,
        Ok(Err(failure)) => failure,
        Err(panic) => {
            let text = panic
                .downcast_ref::<&str>()
                .copied()
                .or(panic.downcast_ref::<String>().map(String::as_str));
            Failure(
                PAGEWELL_INTERNAL_ERROR,
                format!("a bug in pagewell: {}", text.unwrap_or("a panic")),
            )
        }
    };
    // A thread that is exiting may have lost its thread-locals already. The message is then
    // dropped.
    let _ = LAST_ERROR.try_with(|error| {
        error.replace(CString::new(message.replace('\0', "\\0")).unwrap_or_default())
    });
    status
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        assert_eq!(barrier(|| panic!("broken\0")), PAGEWELL_INTERNAL_ERROR);
        assert_eq!(LAST_ERROR.take().to_str(), Ok("a bug in pagewell: broken\\0"));
    }
}
