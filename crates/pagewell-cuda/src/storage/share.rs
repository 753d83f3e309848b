//! Memory that crosses between processes: a frame as a file descriptor, and a plain page as the driver's
//! IPC handle. The context is current in every function.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr;

use cudarc::driver::sys::{self, CUipcMem_flags, CUmemAllocationHandleType};
use pagewell::storage::{PageToken, StorageError};

use super::page::{CudaPage, CudaResource, Owned};
use crate::driver::call;

const DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
const FOREIGN: StorageError = StorageError::Unsupported("memory of another type of storage");

pub(super) fn export_page(page: &CudaResource) -> Result<PageToken, StorageError> {
    if page.pinned.is_some() {
        return Err(StorageError::Unsupported("sharing pinned memory between processes"));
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
    unsafe {
        call!(cuMemExportToShareableHandle((&raw mut descriptor).cast(), handle, DESCRIPTOR, 0))?;
        Ok(PageToken::new([], Some(OwnedFd::from_raw_fd(descriptor))))
    }
}

pub(super) fn import_frame(token: PageToken, size: u64) -> Result<CudaPage, StorageError> {
    let descriptor = token.descriptor.filter(|_| token.bytes.is_empty()).ok_or(FOREIGN)?;
    let (mut handle, number) = (0, ptr::without_provenance_mut(descriptor.as_raw_fd() as usize));
    // SAFETY: for this type the driver takes the descriptor's number in place of a pointer.
    unsafe { call!(cuMemImportFromShareableHandle(&mut handle, number, DESCRIPTOR)) }?;
    Ok(CudaPage(Owned::Frame { handle, size }))
}
