//! The methods that allocate typed buffers.

use cudarc::driver::sys::CUpointer_attribute;
use cudarc::driver::{DeviceRepr, ValidAsZeroBits};
use pagewell::{Error, Request, StreamId};

use super::CudaBuffer;
use crate::PoolStream;
use crate::driver::{call, lift};
use crate::pool::request_for;

impl PoolStream {
    /// Makes `len` uninitialised elements.
    ///
    /// # Safety
    ///
    /// The memory holds whatever was there before. Write it before reading it as `T`.
    pub unsafe fn alloc<T: DeviceRepr>(&self, len: usize) -> Result<CudaBuffer<T>, Error> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.alloc_with(len, |request| request) }
    }

    /// Like [`alloc`](Self::alloc), and lets `refine` add a label, a lifetime or an alignment.
    ///
    /// # Safety
    ///
    /// As for `alloc`; and `refine` keeps the request's size, and does not lower its alignment.
    pub unsafe fn alloc_with<'a, T: DeviceRepr>(
        &self,
        len: usize,
        refine: impl FnOnce(Request<'a>) -> Request<'a>,
    ) -> Result<CudaBuffer<T>, Error> {
        // On any other thread, the per-thread handle would queue work on that thread's own stream.
        if !self.is(self.stream()) {
            return Err(Error::InvalidState("this is another thread's per-thread stream"));
        }
        if self.id() != StreamId::DEFAULT && self.capture_origin().is_none() && self.is_capturing()
        {
            return Err(Error::InvalidState(
                "the stream is in a capture that the pool does not know; begin it with `PoolStream::begin_capture`, and `include` each stream that joins it",
            ));
        }
        let handle =
            self.pool().memory().reserve_with(refine(request_for::<T>(len)).on(self.id()))?;
        CudaBuffer::of(self.clone(), handle, len)
    }

    /// Makes `len` zeroed elements.
    pub fn alloc_zeros<T: DeviceRepr + ValidAsZeroBits>(
        &self,
        len: usize,
    ) -> Result<CudaBuffer<T>, Error> {
        // SAFETY: it is written next.
        let mut buffer = unsafe { self.alloc(len) }?;
        lift("zeroing a buffer", self.stream().memset_zeros(&mut buffer))?;
        Ok(buffer)
    }

    /// Makes a copy of host data, which may be changed or dropped on return. For a copy that overlaps
    /// with the host's work, pass a [`PinnedBuffer`](crate::PinnedBuffer) to `memcpy_htod`.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidState`] during a capture, since the graph would read `data` at every launch.
    pub fn alloc_from<T: DeviceRepr>(&self, data: &[T]) -> Result<CudaBuffer<T>, Error> {
        if self.is_capturing() {
            return Err(Error::InvalidState(
                "a graph cannot copy from borrowed data; fill the buffer before the capture, or copy from a `PinnedBuffer`",
            ));
        }
        // SAFETY: it is written next.
        let mut buffer = unsafe { self.alloc(data.len()) }?;
        lift("copying to a buffer", self.stream().memcpy_htod(data, &mut buffer))?;
        if !is_pageable(data) {
            lift("copying to a buffer", self.stream().synchronize())?;
        }
        Ok(buffer)
    }
}

/// Whether `data` is pageable, that is, unknown to the driver. The driver finishes reading pageable
/// memory before a copy call returns.
fn is_pageable<T>(data: &[T]) -> bool {
    let mut attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    let mut memory_type = 0u32;
    let mut answer = (&raw mut memory_type).cast();
    // SAFETY: the pointers are to locals, and the address is only looked up.
    let asked = unsafe {
        call!(cuPointerGetAttributes(1, &mut attribute, &mut answer, data.as_ptr().addr() as u64))
    };
    asked.is_ok() && memory_type == 0
}
