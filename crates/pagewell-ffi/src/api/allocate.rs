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

/// Runs `on_cuda` if the manager is on CUDA, and otherwise `on_host`.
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
/// During a graph capture the stream must be registered. The memory is then not reused until the
/// graph and its executables have been destroyed, even if it is freed earlier.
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

/// Declares that work on another stream uses an allocation. After the allocation is freed, its
/// memory is not reused until that work is done. This call does not make any stream wait for
/// another.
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

/// Declares that from now on, work on any stream may use an allocation with no call to
/// `pagewell_use_on_stream`, as programs written for PyTorch's and CuPy's allocators do. The stream
/// that allocated the memory still reuses it at once. The memory leaves that stream only after the
/// device has finished all the work that was queued at the time of the free: see
/// `pagewell_captures_are_announced`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_allow_undeclared_uses(manager: *mut Manager) -> Status {
    // SAFETY: see the module.
    unsafe { dispatch(manager, |_| Ok(()), RawPool::allow_undeclared_uses) }
}

/// With a nonzero argument, promises that every graph capture of this process lies within a capture
/// group of its device. A process with no captures can promise that too.
///
/// An event on a whole context invalidates any capture in progress, so pagewell records such events
/// only after this promise. Without them, memory that must wait for all the work of the device
/// leaves its stream only in a trim, or when memory runs out. `PAGEWELL_CONTEXT_EVENTS=0` in the
/// environment overrules this call.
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

/// Ends one registration of a stream. After the last one has ended, the stream may be destroyed,
/// and must be given no more work on the allocations that it has used. It fails during a graph
/// capture.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_retire_stream(
    manager: *mut Manager,
    stream: *mut c_void,
) -> Status {
    // SAFETY: see the module.
    unsafe { dispatch(manager, |_| Ok(()), |cuda| cuda.retire(raw(stream))) }
}

/// Makes the capture in progress on a registered stream share its temporaries with the other graphs
/// that are given the same `pool` number. Call it once the capture has begun, before its first
/// allocation. Capture the graphs on one stream, largest first. Together they then need only as
/// much memory as the largest.
///
/// The caller promises that no two graphs of a pool run at the same time. Memory that one graph
/// allocated, such as its output, may be overwritten whenever another runs. The exception is a
/// chain: graphs that run in the order of their capture may pass results on, in allocations that
/// have not been freed.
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
/// touches no fence and releases nothing. The memory of the captures that begin meanwhile is kept
/// at least until `pagewell_release_capture_group`. A group is needed where one graph reads memory
/// that another freed, and around every capture after `pagewell_captures_are_announced`.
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

/// Ends a group if it is still open, and releases it. The memory of each of its graphs is freed
/// once that graph has been destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pagewell_release_capture_group(
    manager: *mut Manager,
    group: u64,
) -> Status {
    // SAFETY: see the module.
    unsafe { dispatch(manager, |_| Err(NO_GRAPHS.into()), |cuda| cuda.end_group(group, true)) }
}
