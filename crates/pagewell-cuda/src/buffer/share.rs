//! Buffers that cross between processes.

use std::os::unix::net::UnixStream;

use cudarc::driver::{DeviceRepr, ValidAsZeroBits};
use pagewell::{Error, Request, Share};

use super::CudaBuffer;
use crate::{CudaStorage, PoolStream};

impl<T> CudaBuffer<T> {
    /// Makes a buffer from [`alloc_shareable`](PoolStream::alloc_shareable) ready for other
    /// processes. Unlike [`share`](pagewell::MemoryManagement::share), it also waits for the work
    /// queued so far on the buffer's stream.
    pub fn share(&self) -> Result<Share<CudaStorage>, Error> {
        let pooled =
            self.pooled().ok_or(Error::InvalidState("only a pooled buffer can be shared"))?;
        pooled.home.finish_work()?;
        pooled.home.pool().memory().share(&pooled.handle)
    }
}

impl PoolStream {
    /// Makes `len` zeroed elements in memory of their own, which can be [shared](CudaBuffer::share).
    pub fn alloc_shareable<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        len: usize,
    ) -> Result<CudaBuffer<T>, Error> {
        // SAFETY: shareable memory is new and zeroed, and the request keeps its size and alignment.
        unsafe { self.alloc_with(len, Request::shareable) }
    }

    /// Opens the buffer that another process sends on `socket`.
    ///
    /// # Safety
    ///
    /// As for [`open_shared`](pagewell::MemoryManagement::open_shared); and the buffer holds elements of `T`.
    ///
    /// # Errors
    ///
    /// Also [`Error::Misaligned`] if the buffer's size is not a multiple of the size of `T`.
    pub unsafe fn open_shared<T: DeviceRepr>(
        &self,
        socket: &UnixStream,
    ) -> Result<CudaBuffer<T>, Error> {
        // SAFETY: the caller's promise is the same.
        let handle =
            unsafe { self.pool().memory().open_shared(socket, Request::new(0).on(self.id())) }?;
        Error::check_aligned(handle.len(), size_of::<T>() as u64)?;
        let len = (handle.len() as usize).checked_div(size_of::<T>()).unwrap_or(0);
        CudaBuffer::of(self.clone(), handle, len)
    }
}
