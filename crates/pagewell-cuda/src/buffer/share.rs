//! Buffers that cross between processes.

use std::os::unix::net::UnixStream;

use cudarc::driver::DeviceRepr;
use pagewell::{Error, Request, Share};

use super::CudaBuffer;
use crate::{CudaStorage, PoolStream};

impl<T> CudaBuffer<T> {
    /// Makes the buffer ready for other processes. Unlike [`share`](pagewell::MemoryManagement::share), it
    /// also waits for the work that the buffer's stream has so far.
    pub fn share(&self) -> Result<Share<CudaStorage>, Error> {
        let pooled = self
            .pooled
            .as_ref()
            .ok_or(Error::InvalidState("only a pooled buffer can be shared"))?;
        pooled.home.finish_work()?;
        pooled.home.pool().memory().share(&pooled.handle)
    }
}

impl PoolStream {
    /// Opens the buffer that another process sends on `socket`.
    ///
    /// # Safety
    ///
    /// As for [`open_shared`](pagewell::MemoryManagement::open_shared); and the buffer holds elements of `T`.
    ///
    /// # Errors
    ///
    /// Also [`Error::Misaligned`] if its bytes are no whole number of elements.
    pub unsafe fn open_shared<T: DeviceRepr>(
        &self,
        socket: &UnixStream,
    ) -> Result<CudaBuffer<T>, Error> {
        // SAFETY: the caller's promise is the same.
        let handle =
            unsafe { self.pool().memory().open_shared(socket, Request::new(0).on(self.id())) }?;
        Error::check_aligned(handle.len(), size_of::<T>() as u64)?;
        let len = (handle.len() as usize).checked_div(size_of::<T>()).unwrap_or(0);
        Ok(CudaBuffer::pooled(self.clone(), handle, len))
    }
}
