//! The driver's functions that this crate defines. The linker gives cudarc these in place of the driver's.
//!
//! Each function has the same contract as the driver's, so its caller makes the same promises.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

use pagewell_cuda::cudarc::driver::sys::{self, CUdeviceptr, CUresult, CUstream};
use pagewell_cuda::raw;

use crate::driver::{find, next};
use crate::pools;

static INSTALLED: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// Set while `install` tests whether cudarc's calls reach these hooks. The hook clears it when
    /// the test call arrives.
    static PROBING: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn install() -> Result<(), &'static str> {
    // Naming a hook keeps the linker from leaving this file out.
    std::hint::black_box(cuMemAllocAsync as *const ());
    find(c"cuMemAllocAsync").ok_or(
        "the program does not link the CUDA driver dynamically; turn on cudarc's feature `dynamic-linking`, as candle's `cuda` does",
    )?;
    PROBING.set(true);
    // SAFETY: the pointer is to a local, and a request for zero bytes allocates nothing.
    let _ = unsafe { sys::cuMemAllocAsync(&mut 0, 0, ptr::null_mut()) };
    if PROBING.replace(false) {
        return Err(
            "cudarc calls the driver directly, because it loads it at run time or links it statically; turn on its feature `dynamic-linking`",
        );
    }
    raw::intercept_captures();
    INSTALLED.store(true, Ordering::Release);
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemAllocAsync(
    out: *mut CUdeviceptr,
    size: usize,
    stream: CUstream,
) -> CUresult {
    if size == 0 && PROBING.replace(false) {
        return CUresult::CUDA_SUCCESS;
    }
    let ours = INSTALLED.load(Ordering::Acquire) && size > 0 && !out.is_null();
    // SAFETY: see the module.
    unsafe {
        match ours.then(|| pools::allocate(size as u64, stream)).flatten() {
            Some(Ok(address)) => {
                out.write(address);
                CUresult::CUDA_SUCCESS
            }
            Some(Err(error)) => error,
            None => next!(c"cuMemAllocAsync"(out: *mut CUdeviceptr, size: usize, stream: CUstream)),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemFreeAsync(address: CUdeviceptr, stream: CUstream) -> CUresult {
    // SAFETY: see the module.
    unsafe {
        pools::free(address, stream)
            .unwrap_or_else(|| next!(c"cuMemFreeAsync"(address: CUdeviceptr, stream: CUstream)))
    }
}

/// This is hooked because the driver lets `cuMemFree` free memory from `cuMemAllocAsync`, once all
/// work on that memory is done.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemFree_v2(address: CUdeviceptr) -> CUresult {
    // SAFETY: see the module.
    unsafe {
        pools::free(address, ptr::null_mut())
            .unwrap_or_else(|| next!(c"cuMemFree_v2"(address: CUdeviceptr)))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuStreamCreate(out: *mut CUstream, flags: u32) -> CUresult {
    // SAFETY: see the module.
    unsafe { created(out, next!(c"cuStreamCreate"(out: *mut CUstream, flags: u32))) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuStreamCreateWithPriority(
    out: *mut CUstream,
    flags: u32,
    priority: i32,
) -> CUresult {
    // SAFETY: see the module.
    unsafe {
        created(
            out,
            next!(c"cuStreamCreateWithPriority"(out: *mut CUstream, flags: u32, priority: i32)),
        )
    }
}

/// # Safety
///
/// If `result` is a success, `out` has a new stream.
unsafe fn created(out: *mut CUstream, result: CUresult) -> CUresult {
    if result == CUresult::CUDA_SUCCESS {
        // SAFETY: the caller's promise.
        pools::add_stream(unsafe { out.read() });
    }
    result
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuStreamDestroy_v2(stream: CUstream) -> CUresult {
    // SAFETY: see the module; each stream is given to this once.
    let destroy = |stream: CUstream| unsafe { next!(c"cuStreamDestroy_v2"(stream: CUstream)) };
    pools::remove_stream(stream, destroy)
}

/// Idle cleanup fences the per-thread stream through the legacy stream, which would invalidate a capture
/// that began at that very moment.
#[unsafe(no_mangle)]
unsafe extern "C" fn cuStreamBeginCapture_v2(stream: CUstream, mode: u32) -> CUresult {
    // SAFETY: see the module.
    raw::begin_capture(|| unsafe { next!(c"cuStreamBeginCapture_v2"(stream: CUstream, mode: u32)) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuStreamBeginCaptureToGraph(
    stream: CUstream,
    graph: *mut c_void,
    nodes: *const c_void,
    edges: *const c_void,
    count: usize,
    mode: u32,
) -> CUresult {
    // SAFETY: see the module.
    raw::begin_capture(|| unsafe {
        next!(c"cuStreamBeginCaptureToGraph"(
            stream: CUstream,
            graph: *mut c_void,
            nodes: *const c_void,
            edges: *const c_void,
            count: usize,
            mode: u32
        ))
    })
}
