//! The functions that CuPy calls, through its `CFunctionAllocator`. It holds the GIL when it does.
//!
//! CuPy cannot hear of a failure in such a function. So the common case is served here, and for
//! anything else a null pointer comes back, after which the package allocates by itself, and raises.

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};

use pagewell_cuda::raw::RawStream;

use super::allocate::pagewell_alloc;
use super::arguments::with;
use crate::manager::Manager;
use crate::python::INTERPRETER;

/// Counts CuPy's use of one device's manager.
#[repr(C)]
struct Account {
    manager: *mut Manager,
    live_bytes: AtomicU64,
    /// CuPy's own limit, or zero.
    limit: u64,
}

/// The `param` of the functions below. The package never frees it, nor any account.
#[repr(C)]
struct Accounts {
    /// CuPy's `get_current_stream_ptr`, if it exports that.
    current_stream: Option<unsafe extern "C" fn() -> usize>,
    /// An account or null for each device.
    by_device: *const *const Account,
    devices: usize,
}

impl Accounts {
    fn of(&self, device: i32) -> Option<&Account> {
        let at = usize::try_from(device).ok().filter(|&at| at < self.devices)?;
        // SAFETY: the package vouches for the array, and changes it only under the GIL.
        unsafe { self.by_device.add(at).read().as_ref() }
    }
}

/// Releases the GIL during `work`, which may wait for a device that waits for a Python callback.
///
/// # Safety
///
/// This thread holds the GIL.
unsafe fn unlocked(work: impl FnOnce()) {
    // SAFETY: the caller's promise is the same.
    INTERPRETER.get().inspect(|python| unsafe { python.unlocked(work) });
}

/// Allocates on CuPy's current stream, if the device, the stream and CuPy's limit need nothing more.
#[unsafe(no_mangle)]
unsafe extern "C" fn pagewell_internal_cupy_alloc(
    accounts: &Accounts,
    size: usize,
    device: i32,
) -> *mut c_void {
    let mut pointer = ptr::null_mut();
    let Some((account, current_stream)) = accounts.of(device).zip(accounts.current_stream) else {
        return pointer;
    };
    // SAFETY: see the module, and the accounts. The package keeps each registered stream alive.
    unsafe {
        let stream = current_stream();
        let is_known = (*account.manager).as_cuda().is_some_and(|it| it.knows(RawStream(stream)));
        let needed = account.live_bytes.load(Ordering::Relaxed).saturating_add(size as u64);
        if is_known && size > 0 && (account.limit == 0 || needed <= account.limit) {
            let stream = ptr::with_exposed_provenance_mut(stream);
            unlocked(|| _ = pagewell_alloc(account.manager, size, stream, &mut pointer));
        }
    }
    if !pointer.is_null() {
        account.live_bytes.fetch_add(size as u64, Ordering::Relaxed);
    }
    pointer
}

/// Only counts the bytes, and returns null. The package has allocated the memory itself, and sets the
/// pointer afterwards.
#[unsafe(no_mangle)]
extern "C" fn pagewell_internal_cupy_count(
    accounts: &Accounts,
    size: usize,
    device: i32,
) -> *mut c_void {
    accounts.of(device).inspect(|it| _ = it.live_bytes.fetch_add(size as u64, Ordering::Relaxed));
    ptr::null_mut()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pagewell_internal_cupy_free(
    accounts: &Accounts,
    pointer: *mut c_void,
    device: i32,
) {
    let Some(account) = accounts.of(device) else { return };
    let free = |manager: &Manager| {
        let size = manager.as_cuda().map_or(Ok(0), |cuda| cuda.free(pointer.addr() as u64))?;
        account.live_bytes.fetch_sub(size, Ordering::Relaxed);
        Ok(())
    };
    // SAFETY: see the module, and the accounts.
    unsafe { unlocked(|| _ = with(account.manager, free)) }
}
