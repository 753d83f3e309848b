//! What the C library needs of the driver. It is no public interface.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{CUpointer_attribute, CUresult};
use pagewell::storage::StorageError;
use pagewell::{ComputeStorage, Error, MemoryManagement};

pub use crate::captures::WatchedStream;
use crate::driver::{call, enter_raw, lift};
pub use crate::driver::{check, symbol};
use crate::{CudaStorage, Stream};

/// Whether a fence over the storage's context covers `stream`: that is so for its own streams, and for
/// those of the green contexts on its device.
///
/// # Safety
///
/// `stream` is live.
pub unsafe fn is_within_context(
    storage: &CudaStorage,
    stream: *mut c_void,
) -> Result<bool, StorageError> {
    type GetGreen = unsafe extern "C" fn(*mut c_void, *mut *mut c_void) -> CUresult;
    let (mut home, mut green, mut device) = (ptr::null_mut(), ptr::null_mut(), -1);
    // SAFETY: the caller vouches for the stream, the pointers are to locals, and that is the signature.
    storage.in_context(|| unsafe {
        call!(cuStreamGetCtx(stream.cast(), &mut home))?;
        if home == storage.context().cu_ctx() {
            return Ok(true);
        }
        symbol::<GetGreen>(c"cuStreamGetGreenCtx").map(|get| get(stream, &mut green));
        let _entered = enter_raw(home)?;
        call!(cuCtxGetDevice(&mut device))?;
        Ok(!green.is_null() && device == storage.context().cu_device())
    })?
}

/// Waits for all the work of the storage's context, unless a graph is being captured.
pub fn finish_all_work(storage: &CudaStorage) {
    if storage.events().context.is_open() {
        let _ = storage.events().synchronise();
    }
}

/// Lets the fences of a transient stream pass with no event over the context, and no wait for it.
///
/// # Safety
///
/// `handle` is the stream that `transient` stands for, and is live.
pub unsafe fn note_sighting(storage: &CudaStorage, transient: &Stream, handle: *mut c_void) {
    if let Some(sightings) = transient.sightings() {
        // SAFETY: the caller vouches for the handle, which is used only here.
        sightings.note(|| storage.record_fence(&unsafe { Stream::from_raw(handle) }));
    }
}

/// Has a stream asked whether it is being captured, before each fence over the context.
///
/// # Safety
///
/// `stream` outlives the result.
pub unsafe fn watch(storage: &CudaStorage, stream: *mut c_void) -> WatchedStream {
    // SAFETY: the caller's promise is the same.
    unsafe { storage.events().captures.watch(stream.cast()) }
}

/// The start and size of the plain page that `address` lies in. It is `None` for mapped memory.
pub fn plain_page(storage: &CudaStorage, address: u64) -> Option<(u64, usize)> {
    let (mut is_plain, mut base, mut size) = (0u32, 0, 0);
    let attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE;
    // SAFETY: the pointers are to locals, and the address is only looked up.
    let asked = storage.in_context(|| unsafe {
        call!(cuPointerGetAttribute((&raw mut is_plain).cast(), attribute, address))?;
        call!(cuMemGetAddressRange_v2(&mut base, &mut size, address))
    });
    (asked == Ok(Ok(())) && is_plain != 0).then_some((base, size))
}

/// Opens mapped memory to every device that can reach it, and opens no context there. It is for a caller
/// that enables peer access by itself, unseen, with a call that reaches only plain pages.
pub fn open_mappings_to_all_peers(memory: &MemoryManagement<CudaStorage>) -> Result<(), Error> {
    let count = lift("cuDeviceGetCount", CudaContext::device_count())?;
    let grant = |peer| match memory.grant_peer_access(peer) {
        Err(Error::Storage(StorageError::Unsupported(_))) => Ok(()),
        outcome => outcome,
    };
    memory.storage().with_only_mappings(|| (0..count as u32).try_for_each(grant))
}
