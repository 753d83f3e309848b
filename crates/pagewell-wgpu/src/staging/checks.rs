//! Checks a transfer before any command is recorded. wgpu would otherwise panic at a later call.

use pagewell::Error;
use pagewell::storage::StorageError;
use wgpu::BufferUsages;

use crate::aliases::WgpuHandle;
use crate::storage::device::WgpuStorage;
use crate::storage::transfer::WORD;

fn has_usage(handle: &WgpuHandle, usage: BufferUsages) -> bool {
    handle.bind().resource().usage().contains(usage)
}

pub(crate) fn upload(target: &WgpuHandle, offset: u64, data: &[u8]) -> Result<(), Error> {
    let end = offset.saturating_add(data.len() as u64);
    Error::check_bounds(offset..end, target.len())?;
    Error::check_aligned(offset, WORD)?;
    if end != target.len() {
        Error::check_aligned(end, WORD)?;
    }
    if !has_usage(target, BufferUsages::COPY_DST) {
        return Err(Error::InvalidState("an upload needs a kind of memory with `COPY_DST`"));
    }
    Ok(())
}

pub(crate) fn download(source: &WgpuHandle, offset: u64, len: u64) -> Result<(), Error> {
    Error::check_bounds(offset..offset.saturating_add(len), source.len())?;
    if !has_usage(source, BufferUsages::COPY_SRC) {
        return Err(Error::InvalidState("a read-back needs a kind of memory with `COPY_SRC`"));
    }
    Ok(())
}

/// Fails if an unsubmitted encoder uses `handle`. If the caller submitted the encoder but did not
/// call `submitted`, its scope ends only once the work is done. So this first waits for the device.
pub(super) fn submitted(storage: &WgpuStorage, handle: &WgpuHandle) -> Result<(), Error> {
    if handle.is_in_open_scope()
        && let Err(lost @ StorageError::DeviceLost(_)) = storage.wait()
    {
        return Err(lost.into());
    }
    in_no_encoder(handle)
}

pub(super) async fn submitted_async(
    storage: &WgpuStorage,
    handle: &WgpuHandle,
) -> Result<(), Error> {
    if handle.is_in_open_scope() {
        storage.wait_async().await?;
    }
    in_no_encoder(handle)
}

fn in_no_encoder(handle: &WgpuHandle) -> Result<(), Error> {
    if handle.is_in_open_scope() {
        return Err(Error::InvalidState(
            "an encoder that uses this memory is not known to be submitted; record the transfer in that encoder, or call `submitted` on its scope",
        ));
    }
    Ok(())
}
