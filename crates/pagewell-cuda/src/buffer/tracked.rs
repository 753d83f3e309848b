//! cudarc's events for a pooled buffer.

use std::ptr::NonNull;

use cudarc::driver::sys::{CUdeviceptr, CUevent, CUstream};
use cudarc::driver::{CudaSlice, DevicePtr, DevicePtrMut, SyncOnDrop};
use pagewell::storage::StorageError;

use crate::PoolStream;
use crate::driver::{call, enter};

/// A `CudaSlice` over pooled memory, which gives a buffer cudarc's read and write events.
///
/// The element type is erased, so that a graph can keep the events of any buffer. As with a
/// `CudaSlice`, the drop makes the buffer's own stream wait for the events, but it frees no device
/// memory.
#[derive(Debug)]
pub(crate) struct Tracked {
    /// `None` once it has been moved to another `Tracked`.
    slice: Option<NonNull<()>>,
    leak: unsafe fn(NonNull<()>),
    /// The events of the latest read and the latest write, if cudarc created any.
    events: Option<[CUevent; 2]>,
    home: PoolStream,
}

// SAFETY: a `CudaSlice` of any type is `Send` and `Sync`, and the driver's events are thread-safe.
unsafe impl Send for Tracked {}
// SAFETY: as above.
unsafe impl Sync for Tracked {}

/// Returns the event that `guard` would record when dropped, and stops the guard from recording it.
fn disarm(mut guard: SyncOnDrop<'_>) -> Option<CUevent> {
    let SyncOnDrop::Record(target) = &mut guard else { return None };
    target.take().map(|(event, _)| event.cu_event())
}

impl Tracked {
    /// # Safety
    ///
    /// The memory is valid for `len` elements while the slice is used.
    ///
    /// # Panics
    ///
    /// Where making a `CudaSlice` would: if the context has a deferred error, or is lost.
    pub(super) unsafe fn new<T>(home: &PoolStream, address: CUdeviceptr, len: usize) -> Self {
        unsafe fn leak<T>(slice: NonNull<()>) {
            // SAFETY: it is the box that was made below, for this `T`.
            unsafe { Box::from_raw(slice.cast::<CudaSlice<T>>().as_ptr()) }.leak();
        }
        // SAFETY: the caller's promise is the same.
        let mut slice = Box::new(unsafe { home.stream().upgrade_device_ptr::<T>(address, len) });
        // If the buffer's stream is being captured, these waits and records must stay out of its
        // graph, so they use the default stream. The captured stream has finished its earlier work.
        let is_captured = home.capture_origin().is_some();
        let stream = if is_captured { home.context().default_stream() } else { home.reachable() };
        let read = disarm(slice.device_ptr(&stream).1);
        let guard = slice.device_ptr_mut(&stream).1;
        let write = if let SyncOnDrop::Record(Some((event, _))) = &guard {
            Some(event.cu_event())
        } else {
            None
        };
        // Dropping the guard records the write event, so all the stream's work so far counts as a
        // write. That includes the work of the memory's previous owner.
        if is_captured {
            _ = disarm(guard)
        } else {
            drop(guard)
        }
        Self {
            slice: Some(NonNull::from(Box::leak(slice)).cast()),
            leak: leak::<T>,
            events: read.zip(write).map(Into::into),
            home: home.clone(),
        }
    }

    /// The slice. Only the buffer that owns it may dereference the pointer, with the same kind of
    /// borrow as it has of itself, and with the `T` that the slice was created for.
    pub(super) fn slice<T>(&self) -> NonNull<CudaSlice<T>> {
        self.slice.expect("it is moved only by the drop").cast()
    }

    /// Makes `stream` wait for the latest read and write.
    ///
    /// # Safety
    ///
    /// `stream` is live and, if it is a built-in handle, its context is current.
    pub(crate) unsafe fn precede(&self, stream: CUstream) -> Result<(), StorageError> {
        // SAFETY: the caller vouches for the stream, and the slice owns the events.
        self.events
            .iter()
            .flatten()
            .try_for_each(|&event| unsafe { call!(cuStreamWaitEvent(stream, event, 0)) })
    }

    /// Records the write event again, so that it covers both the previous write and all the work
    /// queued so far on `stream`.
    ///
    /// # Safety
    ///
    /// `stream` is live, and its context is the buffer's and is current.
    pub(super) unsafe fn record_write(&self, stream: CUstream) -> Result<(), StorageError> {
        let Some([_, write]) = self.events else { return Ok(()) };
        // SAFETY: the caller vouches for the stream, and the slice owns the event.
        unsafe {
            call!(cuStreamWaitEvent(stream, write, 0))
                .and_then(|()| call!(cuEventRecord(write, stream)))
        }
    }
}

impl Drop for Tracked {
    fn drop(&mut self) {
        let Some(slice) = self.slice.take() else { return };
        // SAFETY: the stream is alive, and is one of its pool's context.
        let Some(capture) =
            unsafe { self.home.pool().captures_of(self.home.stream().cu_stream()) }.pop()
        else {
            // SAFETY: this is the slice's last use.
            return unsafe { (self.leak)(slice) };
        };
        // The buffer's stream is being captured, and cannot wait for events recorded outside the
        // capture. So the host waits for them instead, and the slice is kept until the capture
        // ends.
        let _entered = enter(self.home.context());
        for &event in self.events.iter().flatten() {
            // SAFETY: the slice owns the event.
            let _ = unsafe { call!(cuEventSynchronize(event)) };
        }
        capture.park(Self {
            slice: Some(slice),
            leak: self.leak,
            events: self.events,
            home: self.home.clone(),
        });
    }
}
