//! Making, sharing and destroying managers.

use std::ffi::c_char;

use pagewell_cuda::raw::RawPool;

use super::arguments::{store, text};
use crate::failure::{self, Failure, Status, barrier};
use crate::manager::{Manager, configuration};

/// The version of the library, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn pagewell_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Explains this thread's last failed call. The text is valid until its next failure.
#[unsafe(no_mangle)]
pub extern "C" fn pagewell_last_error() -> *const c_char {
    failure::last_error()
}

/// Makes a manager of host memory. `config` is TOML; with null, `PAGEWELL_CONFIG`,
/// `PAGEWELL_PRESET` and `PAGEWELL_RECORD` apply. A forked child has its own copy of the memory, as
/// with `malloc`, except for `shareable` allocations. The child must not call the manager.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_create_host(
    config: *const c_char,
    out: *mut *mut Manager,
) -> Status {
    // SAFETY: see the module.
    barrier(|| unsafe {
        store(out, || Ok(Box::into_raw(Box::new(Manager::host(configuration(text(config)?)?)?))))
    })
}

/// Makes a manager in the primary context of a CUDA device. `config` is as for `pagewell_create_host`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_create_cuda(
    device: i32,
    config: *const c_char,
    out: *mut *mut Manager,
) -> Status {
    // SAFETY: see the module.
    barrier(|| unsafe {
        store(out, || {
            Ok(Box::into_raw(Box::new(Manager::cuda(device, configuration(text(config)?)?)?)))
        })
    })
}

/// Frees a manager and all its allocations, waiting for their streams. Null is ignored. No other call
/// on it may be running or follow. A shared manager is refused.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_destroy(manager: *mut Manager) -> Status {
    // SAFETY: see the module. A manager that is not shared came from `Box::into_raw`.
    barrier(|| unsafe {
        match manager.as_ref().map(Manager::is_shared) {
            Some(true) => return Err(Failure::argument("a shared manager cannot be destroyed")),
            Some(false) => drop(Box::from_raw(manager)),
            None => {}
        }
        Ok(())
    })
}

/// Sets the configuration of the shared managers, none of which may have been made yet. `config` is as
/// for `pagewell_create_host`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_configure_shared(config: *const c_char) -> Status {
    // SAFETY: see the module.
    barrier(|| Ok(RawPool::configure_all_shared(configuration(unsafe { text(config) }?)?)?))
}

/// Gets the manager that the whole process shares for a CUDA device, made on first use. It opens
/// the device's context only once it needs memory. The Python package uses it too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_shared(device: i32, out: *mut *mut Manager) -> Status {
    // SAFETY: see the module. Nothing is ever written through the pointer that is stored.
    barrier(|| unsafe {
        store(out, || Ok(std::ptr::from_ref(Manager::shared(device)?).cast_mut()))
    })
}

/// Returns the lowest device ordinal, at or above `from`, whose shared manager has been made, or
/// -1.
#[unsafe(no_mangle)]
pub extern "C" fn pagewell_next_shared_device(from: i32) -> i32 {
    Manager::shared_devices().into_iter().find(|&device| device >= from).unwrap_or(-1)
}
