//! Shares memory between processes: a frame as a file descriptor, and a plain page as the driver's
//! IPC handle. The functions here that are not methods need the context to be current.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr;

use cudarc::driver::sys::{self, CUipcMem_flags, CUmemAllocationHandleType};
use pagewell::storage::{PageToken, StorageError};
use pagewell::{ComputeStorage, MemoryKind};

use super::page::{CudaPage, CudaResource, Owned};
use super::{CudaStorage, last_export};
use crate::driver::call;

const DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
const FOREIGN: StorageError = StorageError::Unsupported("memory of another type of storage");

pub(super) const PINNED_MEMORY: StorageError =
    StorageError::Unsupported("sharing pinned memory between processes");

/// The driver cuts smaller pages out of blocks of this size, and an IPC handle opens the whole block.
pub(super) const IPC_UNIT: u64 = 2 << 20;

/// Zeroes new memory, which may still hold earlier data of this process. It uses a temporary
/// stream, so it waits for no other work.
pub(super) fn clear(address: u64, size: u64) -> Result<(), StorageError> {
    let mut stream = ptr::null_mut();
    // SAFETY: the memory is new and has that size, and the stream is ours until it is destroyed.
    unsafe {
        call!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        let cleared = call!(cuMemsetD8Async(address, 0, size as usize, stream))
            .and_then(|()| call!(cuStreamSynchronize(stream)));
        cleared.and(call!(cuStreamDestroy_v2(stream)))
    }
}

impl CudaStorage {
    /// Zeroes a new frame, by mapping it into a temporary address range.
    pub(super) fn clear_frame(&self, frame: &CudaPage, size: u64) -> Result<(), StorageError> {
        let range = self.reserve_range(MemoryKind::DEFAULT, size)?;
        let cleared = self.map(&range, 0, &[frame]).and_then(|()| {
            let cleared = self.in_context(|| clear(self.resolve(&range).address, size));
            cleared.and_then(|it| it).and(self.unmap(&range, 0, size))
        });
        self.release(range);
        cleared
    }

    /// Returns a new page if `outcome` is `Ok`. Otherwise releases the page, and returns the error.
    pub(super) fn unless_failed(
        &self,
        page: CudaPage,
        outcome: Result<(), StorageError>,
    ) -> Result<CudaPage, StorageError> {
        match outcome {
            Ok(()) => Ok(page),
            Err(error) => {
                self.release(page);
                Err(error)
            }
        }
    }
}

pub(super) fn export_page(page: &CudaResource) -> Result<PageToken, StorageError> {
    if page.pinned.is_some() {
        return Err(PINNED_MEMORY);
    }
    let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
    // SAFETY: the pointer is to a local, and the driver refuses an address that is not its own.
    unsafe { call!(cuIpcGetMemHandle(&mut handle, page.address)) }?;
    Ok(PageToken::new(handle.reserved.map(|byte| byte.to_ne_bytes()[0]), None))
}

pub(super) fn import_page(token: PageToken, size: u64) -> Result<CudaPage, StorageError> {
    let bytes: [u8; 64] = token.bytes.try_into().map_err(|_| FOREIGN)?;
    let handle =
        sys::CUipcMemHandle { reserved: bytes.map(|byte| std::ffi::c_char::from_ne_bytes([byte])) };
    let (mut address, flags) = (0, CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32);
    // SAFETY: the pointer is to a local.
    unsafe { call!(cuIpcOpenMemHandle_v2(&mut address, handle, flags)) }?;
    Ok(CudaPage(Owned::Imported(CudaResource { address, size, pinned: None })))
}

pub(super) fn export_frame(frame: &CudaPage) -> Result<PageToken, StorageError> {
    let Owned::Frame { handle, .. } = frame.0 else {
        return Err(StorageError::Failed("not a frame".into()));
    };
    let mut descriptor = -1;
    // SAFETY: for this type the driver stores an `int`, which is a new descriptor.
    let descriptor = unsafe {
        call!(cuMemExportToShareableHandle((&raw mut descriptor).cast(), handle, DESCRIPTOR, 0))?;
        OwnedFd::from_raw_fd(descriptor)
    };
    last_export::keep(handle, &descriptor);
    Ok(PageToken::new([], Some(descriptor)))
}

pub(super) fn import_frame(token: PageToken, size: u64) -> Result<CudaPage, StorageError> {
    let descriptor = token.descriptor.filter(|_| token.bytes.is_empty()).ok_or(FOREIGN)?;
    let (mut handle, number) = (0, ptr::without_provenance_mut(descriptor.as_raw_fd() as usize));
    // SAFETY: for this type the driver takes the descriptor's number in place of a pointer.
    unsafe { call!(cuMemImportFromShareableHandle(&mut handle, number, DESCRIPTOR)) }?;
    Ok(CudaPage(Owned::Frame { handle, size }))
}
