//! Sleep and wake, offload and restore.

use std::ffi::{CString, c_char, c_void};
use std::ptr;

use pagewell::Lifetime;

use super::arguments::{store, with};
use crate::failure::Status;
use crate::manager::{Manager, with_memory};

/// Returns nonzero to choose an allocation with these options, which a sleep then keeps, or an offload
/// moves. `label` is null if the allocation has no label.
pub type Keep =
    Option<unsafe extern "C" fn(user: *mut c_void, persistent: u64, label: *const c_char) -> i32>;

/// Wraps a `Keep`. A null one chooses everything.
///
/// # Safety
///
/// See the module.
unsafe fn chooser(keep: Keep, user: *mut c_void) -> impl Fn(Lifetime, Option<&str>) -> bool {
    move |lifetime, label| {
        let (persistent, label) =
            (lifetime == Lifetime::Persistent, label.and_then(|it| CString::new(it).ok()));
        let label = label.as_ref().map_or(ptr::null(), |label| label.as_ptr());
        // SAFETY: the caller's promise is the same; the label outlives the call.
        keep.is_none_or(|keep| unsafe { keep(user, persistent.into(), label) } != 0)
    }
}

/// Waits for the device, and releases the memory behind all mapped pages. Until `pagewell_wake`,
/// allocations can be freed, and a request gives `PAGEWELL_ASLEEP`. The usage's `bytes_reserved` is
/// what has stayed on the device.
///
/// `keep` is called with `user` for each allocation, and chooses the allocations whose contents are
/// copied to pinned host memory. If `keep` is null, all allocations are copied. Allocations of up
/// to 1 MiB are always copied. The pinned memory is kept for the next sleep, until `pagewell_trim`.
///
/// Nothing may touch the memory while this call or the wake runs. Between them, what is kept can be
/// used slowly, and the rest can be touched without harm. That needs a driver that can map host
/// memory, from CUDA 12.2 on; on any other, nothing may touch the memory until the wake has succeeded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_sleep(
    manager: *mut Manager,
    keep: Keep,
    user: *mut c_void,
) -> Status {
    // SAFETY: see the module; the caller makes the promise.
    unsafe { with(manager, |manager| manager.sleep(chooser(keep, user))) }
}

/// Maps memory at the addresses that `pagewell_sleep` released, and copies back what was kept. After a
/// failure, such as `PAGEWELL_OUT_OF_MEMORY`, the manager is still asleep and has lost nothing. It does
/// nothing if the manager is awake.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_wake(manager: *mut Manager) -> Status {
    let wake = |manager: &Manager| {
        if with_memory!(manager, memory => memory.is_asleep()) {
            with_memory!(manager.at_rest(), memory => memory.wake())?;
        }
        Ok(())
    };
    // SAFETY: see the module.
    unsafe { with(manager, wake) }
}

/// Waits for the device, and moves the allocations that `choose` picks to host memory. They keep their
/// addresses and contents, and stay usable there, slowly. It stores the bytes that moved: whole frames,
/// in which nothing else lies. Nothing may touch the manager's memory during the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_offload(
    manager: *mut Manager,
    choose: Keep,
    user: *mut c_void,
    moved: *mut u64,
) -> Status {
    // SAFETY: see the module; the caller makes the promise.
    unsafe { with(manager, |manager| store(moved, || manager.offload(chooser(choose, user)))) }
}

/// Waits for the device, and moves as much of what has spilled or been offloaded back to it as fits. It
/// stores the bytes that moved. Nothing may touch the manager's memory during the call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_restore(manager: *mut Manager, moved: *mut u64) -> Status {
    // SAFETY: see the module; the caller makes the promise.
    unsafe {
        with(manager, |manager| {
            store(moved, || Ok(with_memory!(manager.at_rest(), memory => memory.restore())?))
        })
    }
}
