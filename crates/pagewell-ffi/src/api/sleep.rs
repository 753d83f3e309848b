//! Sleep and wake.

use std::ffi::{CString, c_char, c_void};
use std::ptr;

use pagewell::Lifetime;

use super::arguments::with;
use crate::failure::Status;
use crate::manager::{Manager, with_memory};

/// Returns nonzero if the contents of an allocation with these options must be kept during a sleep.
/// `label` is null if the allocation has no label.
pub type Keep =
    Option<unsafe extern "C" fn(user: *mut c_void, persistent: u64, label: *const c_char) -> i32>;

/// Waits for the device, and releases the memory behind all mapped pages. Pointers and graphs can
/// be used again after `pagewell_wake`. Until then nothing may touch the memory, allocations can be
/// freed, and a request gives `PAGEWELL_ASLEEP`. The usage's `bytes_reserved` is what has stayed on
/// the device.
///
/// `keep` is called with `user` for each allocation, and chooses the allocations whose contents are
/// copied to pinned host memory. If `keep` is null, all allocations are copied. Allocations of up
/// to 1 MiB are always copied. The pinned memory is kept for the next sleep, until `pagewell_trim`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_sleep(
    manager: *mut Manager,
    keep: Keep,
    user: *mut c_void,
) -> Status {
    let keeps = |lifetime: Lifetime, label: Option<&str>| {
        let (persistent, label) =
            (lifetime == Lifetime::Persistent, label.and_then(|it| CString::new(it).ok()));
        let label = label.as_ref().map_or(ptr::null(), |label| label.as_ptr());
        // SAFETY: see the module; the label outlives the call.
        keep.is_none_or(|keep| unsafe { keep(user, persistent.into(), label) } != 0)
    };
    // SAFETY: see the module; the caller makes the promise.
    unsafe { with(manager, |manager| manager.sleep(keeps)) }
}

/// Maps memory at the addresses that `pagewell_sleep` released, and copies back what was kept. After a
/// failure, such as `PAGEWELL_OUT_OF_MEMORY`, the manager is still asleep and has lost nothing. It does
/// nothing if the manager is awake.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_wake(manager: *mut Manager) -> Status {
    // SAFETY: see the module.
    unsafe { with(manager, |manager| Ok(with_memory!(manager, memory => memory.wake())?)) }
}
