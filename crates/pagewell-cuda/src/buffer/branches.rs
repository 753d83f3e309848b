//! Orders the uses of a buffer on the streams of one capture, as cudarc's events do outside one.

use std::ptr;
use std::sync::{Arc, Weak};

use cudarc::driver::sys::CUstream;
use pagewell::storage::StorageError;

use super::Access;
use crate::captures::is_captured;
use crate::driver::{call, enter, lift};
use crate::graph::Launches;

/// The streams that have used a buffer in its latest capture: the last writer, and the streams that
/// have read the buffer since.
#[derive(Default)]
pub(super) struct Branches {
    capture: Weak<Launches>,
    uses: Vec<(usize, Access)>,
}

impl Branches {
    /// Makes `stream` wait for the streams whose use conflicts with this one.
    ///
    /// # Safety
    ///
    /// `stream` is in `capture`, and so is alive until that ends.
    pub(super) unsafe fn note(
        &mut self,
        capture: &Arc<Launches>,
        stream: CUstream,
        access: Access,
    ) {
        if self.capture.as_ptr() != Arc::as_ptr(capture) {
            *self = Self { capture: Arc::downgrade(capture), uses: Vec::new() };
        }
        for &(other, theirs) in &self.uses {
            if other != stream.addr() && [access, theirs].contains(&Access::Write) {
                // SAFETY: both streams are in the capture. A failure invalidates it, and is reported at its end.
                let _ = unsafe { join(capture, stream, ptr::with_exposed_provenance_mut(other)) };
            }
        }
        let this = (stream.expose_provenance(), access);
        self.uses.retain(|&earlier| access == Access::Read && earlier != this);
        self.uses.push(this);
    }
}

/// # Safety
///
/// Both streams are alive.
unsafe fn join(capture: &Launches, later: CUstream, earlier: CUstream) -> Result<(), StorageError> {
    let context = capture.stream().context();
    let (_entered, event) = (enter(context)?, lift("cuEventCreate", context.new_event(None))?);
    // SAFETY: the caller vouches for the streams, and the event is ours.
    unsafe {
        if is_captured(earlier) {
            call!(cuEventRecord(event.cu_event(), earlier))?;
            call!(cuStreamWaitEvent(later, event.cu_event(), 0))?;
        }
    }
    Ok(())
}
