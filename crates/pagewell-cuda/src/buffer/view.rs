//! Views of part of a buffer.

use std::fmt;
use std::ops::{Bound, Range, RangeBounds};
use std::ptr;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs,
    PushKernelArg, SyncOnDrop,
};
use pagewell::Error;

use super::{Access, CudaBuffer};

/// Converts `range`, which is relative to a view of `len` elements at `start`, to a range of the
/// whole buffer. It fails if `range` is out of bounds.
fn resolve(
    start: usize,
    len: usize,
    range: impl RangeBounds<usize>,
) -> Result<Range<usize>, Error> {
    let wide = |bound: Bound<&usize>| bound.map(|&at| at as u64);
    let within =
        Error::check_bounds((wide(range.start_bound()), wide(range.end_bound())), len as u64)?;
    Ok(start + within.start as usize..start + within.end as usize)
}

fn address_of<T>(buffer: &CudaBuffer<T>, range: &Range<usize>) -> CUdeviceptr {
    buffer.address + (range.start * size_of::<T>()) as u64
}

/// Some elements of a [`CudaBuffer`], for reading.
pub struct BufferView<'a, T> {
    buffer: &'a CudaBuffer<T>,
    range: Range<usize>,
    address: CUdeviceptr,
    /// cudarc's view of the same elements, which is passed to a launch if cudarc tracks the buffer.
    tracked: OnceLock<CudaView<'a, T>>,
}

impl<'a, T> BufferView<'a, T> {
    pub(super) fn new(
        buffer: &'a CudaBuffer<T>,
        start: usize,
        len: usize,
        range: impl RangeBounds<usize>,
    ) -> Result<Self, Error> {
        let range = resolve(start, len, range)?;
        Ok(Self { buffer, address: address_of(buffer, &range), range, tracked: OnceLock::new() })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }

    /// A view of some of these elements.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self, Error> {
        Self::new(self.buffer, self.range.start, self.len(), range)
    }
}

/// Some elements of a [`CudaBuffer`], for writing.
pub struct BufferViewMut<'a, T> {
    buffer: &'a mut CudaBuffer<T>,
    /// cudarc's view of the same elements, which is passed to a launch. It borrows the buffer's
    /// slice, so it must not be used after the next use of the buffer.
    tracked: Option<CudaViewMut<'a, T>>,
    range: Range<usize>,
    address: CUdeviceptr,
}

impl<'a, T> BufferViewMut<'a, T> {
    pub(super) fn new(
        buffer: &'a mut CudaBuffer<T>,
        range: impl RangeBounds<usize>,
    ) -> Result<Self, Error> {
        let range = resolve(0, buffer.len, range)?;
        Ok(Self { address: address_of(buffer, &range), buffer, tracked: None, range })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.range.is_empty()
    }
}

impl<T> fmt::Debug for BufferView<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BufferView").field("range", &self.range).finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for BufferViewMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BufferViewMut").field("range", &self.range).finish_non_exhaustive()
    }
}

impl<T> DeviceSlice<T> for BufferView<'_, T> {
    fn len(&self) -> usize {
        self.range.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.buffer.stream()
    }
}

impl<T> DeviceSlice<T> for BufferViewMut<'_, T> {
    fn len(&self) -> usize {
        self.range.len()
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.buffer.stream()
    }
}

impl<T> DevicePtr<T> for BufferView<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        (self.address, self.buffer.device_ptr(stream).1)
    }
}

impl<T> DevicePtr<T> for BufferViewMut<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        (self.address, self.buffer.device_ptr(stream).1)
    }
}

impl<T> DevicePtrMut<T> for BufferViewMut<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        (self.address, self.buffer.device_ptr_mut(stream).1)
    }
}

// SAFETY: the argument is a pointer to the view's address, which outlives the launch.
unsafe impl<'a, 'b: 'a, 'c: 'b, T> PushKernelArg<&'b BufferView<'c, T>> for LaunchArgs<'a> {
    fn arg(&mut self, view: &'b BufferView<'c, T>) -> &mut Self {
        if !view.buffer.is_tracked_in(self, Access::Read) {
            return self.arg(&view.address);
        }
        self.arg(view.tracked.get_or_init(|| view.buffer.as_slice().slice(view.range.clone())))
    }
}

// SAFETY: as above.
unsafe impl<'a, 'b: 'a, 'c: 'b, T> PushKernelArg<&'b mut BufferViewMut<'c, T>> for LaunchArgs<'a> {
    fn arg(&mut self, view: &'b mut BufferViewMut<'c, T>) -> &mut Self {
        if !view.buffer.is_tracked_in(self, Access::Write) {
            return self.arg(&view.address);
        }
        // SAFETY: the view borrows the buffer for `'c`, and the launch borrows the view, so nothing else
        // reaches the slice while cudarc's view of it is used.
        let slice: &'c mut _ = unsafe { &mut *ptr::from_mut(view.buffer.as_slice_mut()) };
        self.arg(view.tracked.insert(slice.slice_mut(view.range.clone())))
    }
}
