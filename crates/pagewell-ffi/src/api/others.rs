//! Other devices, and other processes.

use std::ffi::c_void;
use std::ptr;

use super::arguments::{raw, store, with};
use crate::failure::Status;
use crate::manager::{Manager, ordinal, with_memory};
use crate::sharing;

/// Lets work on another device reach the manager's memory, both what exists and what comes later.
/// `cudaDeviceEnablePeerAccess` does not reach mapped memory, so call this in its place.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_grant_peer_access(manager: *mut Manager, device: i32) -> Status {
    // SAFETY: see the module.
    unsafe {
        with(manager, |manager| {
            Ok(with_memory!(manager, memory => memory.grant_peer_access(ordinal(device)?))?)
        })
    }
}

/// Sends an allocation to the process that calls `pagewell_open_shared` on the other end of
/// `socket`, a connected Unix stream socket that blocks. The allocation must have been made with
/// the option `shareable`, so that the other process can reach nothing else.
///
/// This call waits for no stream, so have the other process wait for the allocation's stream before
/// it touches the memory. Even if the allocation is freed, its memory stays alive, in place and
/// awake until `pagewell_end_share` is given the number that is stored in `out`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_share(
    manager: *mut Manager,
    pointer: *mut c_void,
    socket: i32,
    out: *mut u64,
) -> Status {
    // SAFETY: see the module.
    unsafe {
        with(manager, |manager| {
            store(out, || sharing::send(manager, pointer.addr() as u64, socket, false))
        })
    }
}

/// Ends a share. Call it once the other process has finished its work on the memory, and freed it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_end_share(manager: *mut Manager, share: u64) -> Status {
    // SAFETY: see the module.
    unsafe { with(manager, |manager| sharing::end(manager, share)) }
}

/// Opens, for work on `stream`, the allocation that another process sends on `socket`. Close it with
/// `pagewell_free`. Its bytes are outside the limit and the counters. `size` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_open_shared(
    manager: *mut Manager,
    socket: i32,
    stream: *mut c_void,
    out: *mut *mut c_void,
    size: *mut usize,
) -> Status {
    // SAFETY: see the module.
    unsafe {
        with(manager, |manager| {
            store(out, || {
                let (address, len) = sharing::open(manager, socket, raw(stream))?;
                size.as_mut().into_iter().for_each(|size| *size = len as usize);
                Ok(ptr::with_exposed_provenance_mut(address as usize))
            })
        })
    }
}
