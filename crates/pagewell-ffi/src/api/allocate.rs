//! Memory, streams and graphs.

use std::ffi::c_void;
use std::ptr;

use pagewell::Error;
use pagewell::storage::HostStorage;
use pagewell_cuda::raw::{Addresses, RawError, RawPool};

use super::arguments::{raw, store, with};
use super::options::Options;
use crate::failure::Status;
use crate::manager::{Backend, Manager};
use crate::python::labels;

const NO_GRAPHS: Error = Error::InvalidState("host memory has no graphs");

/// Runs a call on a CUDA manager, and `on_host` on any other.
///
/// # Safety
///
/// `manager` is null or valid.
unsafe fn dispatch(
    manager: *mut Manager,
    on_host: impl FnOnce(&Addresses<HostStorage, ()>) -> Result<(), RawError>,
    on_cuda: impl FnOnce(&RawPool) -> Result<(), RawError>,
) -> Status {
    let call = |manager: &Manager| match &manager.backend {
        Backend::Host(host) => Ok(on_host(host)?),
        Backend::Cuda(cuda) => Ok(on_cuda(cuda)?),
    };
    // SAFETY: the caller's promise is the same.
    unsafe { with(manager, call) }
}

/// Runs `free` on the address of a pointer, unless that is null.
fn unless_null<T>(
    pointer: *mut c_void,
    free: impl FnOnce(u64) -> Result<T, RawError>,
) -> Result<(), RawError> {
    if pointer.is_null() { Ok(()) } else { free(pointer.addr() as u64).map(drop) }
}

/// Allocates `size` bytes for work on `stream`. The memory never moves, and is aligned to 512 bytes on
/// CUDA and 256 on the host. Even for a size of zero, the pointer is unique and not null.
///
/// During a graph capture the stream must be registered. The memory is then untouched until the graph
/// and its executables have been destroyed, even if it is freed before.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_alloc(
    manager: *mut Manager,
    size: usize,
    stream: *mut c_void,
    out: *mut *mut c_void,
) -> Status {
    // SAFETY: see the module.
    unsafe { pagewell_alloc_with(manager, size, stream, ptr::null(), 0, out) }
}

/// Like `pagewell_alloc`, with options or null. Pass `sizeof(pagewell_options)` as `options_size`. An
/// option that this library does not know is an error, unless it is zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_alloc_with(
    manager: *mut Manager,
    size: usize,
    stream: *mut c_void,
    options: *const Options,
    options_size: usize,
    out: *mut *mut c_void,
) -> Status {
    // SAFETY: see the module.
    unsafe {
        with(manager, |manager| {
            let request = Options::read(options, options_size)?.request(size)?;
            let label = options.is_null().then(labels::current).flatten();
            let request = label.as_ref().map_or(request, |label| request.label(label));
            let address = || match &manager.backend {
                Backend::Host(host) => host.alloc(request, ()),
                Backend::Cuda(cuda) => cuda.alloc(request, raw(stream)),
            };
            store(out, || Ok(ptr::with_exposed_provenance_mut(address()? as usize)))
        })
    }
}

/// Frees an allocation, after the work that its streams have been given so far. Null is ignored. Any
/// other pointer that is not live is an error, and changes nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_free(manager: *mut Manager, pointer: *mut c_void) -> Status {
    // SAFETY: see the module.
    unsafe {
        dispatch(
            manager,
            |host| unless_null(pointer, |at| host.remove(at)),
            |cuda| unless_null(pointer, |at| cuda.free(at)),
        )
    }
}

/// Frees an allocation after the work of `stream` too, as `cudaFreeAsync` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_free_on_stream(
    manager: *mut Manager,
    pointer: *mut c_void,
    stream: *mut c_void,
) -> Status {
    // SAFETY: see the module.
    unsafe {
        dispatch(
            manager,
            |host| unless_null(pointer, |at| host.remove(at)),
            |cuda| unless_null(pointer, |at| cuda.free_on(at, raw(stream))),
        )
    }
}

/// Returns 1 if `pointer` is the start of a live allocation of the manager, and otherwise 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_owns(manager: *mut Manager, pointer: *mut c_void) -> i32 {
    // SAFETY: see the module.
    let owns = unsafe { manager.as_ref() }.is_some_and(|manager| match &manager.backend {
        Backend::Host(host) => host.contains(pointer.addr() as u64),
        Backend::Cuda(cuda) => cuda.contains(pointer.addr() as u64),
    });
    owns.into()
}

/// Says that work on another stream uses an allocation, so that after its free it is not reused until
/// that work is done. It orders nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_use_on_stream(
    manager: *mut Manager,
    pointer: *mut c_void,
    stream: *mut c_void,
) -> Status {
    // SAFETY: see the module.
    unsafe {
        dispatch(
            manager,
            |host| host.with(pointer.addr() as u64, |_, ()| Ok(())),
            |cuda| cuda.use_on(pointer.addr() as u64, raw(stream)),
        )
    }
}

/// Says that from now on, work on any stream may use an allocation with no call to
/// `pagewell_use_on_stream`, as programs for PyTorch's and CuPy's allocators do. The stream that allocated
/// the memory still reuses it at once. It goes anywhere else only after all the work that the device had
/// at the free: see `pagewell_captures_are_announced`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_allow_undeclared_uses(manager: *mut Manager) -> Status {
    // SAFETY: see the module.
    unsafe { dispatch(manager, |_| Ok(()), RawPool::allow_undeclared_uses) }
}

/// Says, with other than zero, that every graph capture of this process lies within a capture group of its
/// device. A process with no captures can say so too.
///
/// Only then does pagewell record events over a whole context, since one invalidates any capture in
/// progress. Without them, memory that needs all the work of the device to be done is passed on only by a
/// trim, or when memory runs out. `PAGEWELL_CONTEXT_EVENTS=0` in the environment overrules this call.
#[unsafe(no_mangle)]
pub extern "C" fn pagewell_captures_are_announced(announced: i32) {
    pagewell_cuda::captures_are_announced(announced != 0);
}

/// Promises that `stream` will not be destroyed until it has been retired as often as it was
/// registered, or the manager has been destroyed.
///
/// This is optional outside graph captures. A stream that is not registered may be destroyed at any
/// time, but its memory reaches other streams later: after the next call that names it, or after all the
/// work of the device. The default streams need no registration, and cannot allocate during a capture. A
/// stream of another device must be registered, and null always stands for the manager's own device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_register_stream(
    manager: *mut Manager,
    stream: *mut c_void,
) -> Status {
    // SAFETY: see the module.
    unsafe { dispatch(manager, |_| Ok(()), |cuda| cuda.register(raw(stream))) }
}

/// Ends a registration. After the last, the stream may be destroyed, and must get no more work on the
/// allocations that it has used. It fails during a graph capture.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_retire_stream(
    manager: *mut Manager,
    stream: *mut c_void,
) -> Status {
    // SAFETY: see the module.
    unsafe { dispatch(manager, |_| Ok(()), |cuda| cuda.retire(raw(stream))) }
}

/// Has the capture that a registered stream is in share its temporaries with the other graphs that are
/// given the same number as `pool`. Call it once the capture has begun, before its first allocation.
/// Capture the graphs on one stream, largest first. Together they then need only as much memory as the
/// largest.
///
/// The caller promises that no two of them run at the same time. What one of them allocated, such as its
/// output, may be overwritten whenever another runs. The exception is a chain: graphs that run in the
/// order of their capture may pass results on, in allocations that have not been freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_capture_into_pool(
    manager: *mut Manager,
    stream: *mut c_void,
    pool: u64,
) -> Status {
    // SAFETY: see the module.
    unsafe {
        dispatch(
            manager,
            |_| Err(NO_GRAPHS.into()),
            |cuda| cuda.capture_into_pool(raw(stream), pool),
        )
    }
}

/// Announces graph captures, before they begin. Until `pagewell_end_capture_group`, the manager
/// touches no fence and releases nothing; the memory of the captures that begin meanwhile is kept at
/// least until `pagewell_release_capture_group`. It is needed where one graph reads what another freed,
/// and after `pagewell_captures_are_announced`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_begin_capture_group(
    manager: *mut Manager,
    out: *mut u64,
) -> Status {
    // SAFETY: see the module.
    unsafe {
        with(manager, |manager| {
            store(out, || Ok(manager.as_cuda().ok_or(NO_GRAPHS)?.begin_group()?))
        })
    }
}

/// Says that the captures of a group have ended.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_end_capture_group(manager: *mut Manager, group: u64) -> Status {
    // SAFETY: see the module.
    unsafe { dispatch(manager, |_| Err(NO_GRAPHS.into()), |cuda| cuda.end_group(group, false)) }
}

/// Ends a group, and lets each of its graphs' memory go once that graph has been destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_release_capture_group(
    manager: *mut Manager,
    group: u64,
) -> Status {
    // SAFETY: see the module.
    unsafe { dispatch(manager, |_| Err(NO_GRAPHS.into()), |cuda| cuda.end_group(group, true)) }
}
