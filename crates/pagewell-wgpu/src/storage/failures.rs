//! Turns wgpu's failures, which it reports to a handler or by a panic, into errors.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use pagewell::storage::StorageError;
use wgpu::ErrorFilter;

use super::{IN_BROWSER, WgpuStorage};
use crate::version;

/// On native, an error scope has its answer at once.
pub(crate) fn poll_once<T>(future: impl Future<Output = T>) -> Poll<T> {
    pin!(future).poll(&mut Context::from_waker(Waker::noop()))
}

/// Runs a wgpu call that panics where it fails, and returns the message.
pub(crate) fn contain<T>(call: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(call))
        .map_err(|panic| panic.downcast().map_or_else(|_| "wgpu panicked".into(), |text| *text))
}

impl WgpuStorage {
    /// Runs wgpu calls, and returns their error where it would have been a panic.
    pub(crate) fn catch<T>(&self, calls: impl FnOnce() -> T) -> Result<T, StorageError> {
        // A browser answers later, and by then a scope would only hide the error.
        if IN_BROWSER {
            return Ok(calls());
        }
        let [invalid, exhausted] = [ErrorFilter::Validation, ErrorFilter::OutOfMemory]
            .map(|filter| self.device.push_error_scope(filter));
        let value = calls();
        match (poll_once(exhausted.pop()), poll_once(invalid.pop())) {
            // Outside `create_buffer`, wgpu gives up the device when it runs out.
            (Poll::Ready(Some(_)), _) => self.check_alive().and(Err(StorageError::OutOfMemory)),
            (_, Poll::Ready(Some(error))) => Err(StorageError::Failed(error.to_string())),
            _ => Ok(value),
        }
    }

    /// A lost device reports no errors, and makes invalid buffers that look like any others.
    pub(crate) fn check_alive(&self) -> Result<(), StorageError> {
        if version::is_lost(&self.device) {
            let _ = self.lost.set("it was destroyed, or its driver failed".into());
        }
        self.check_not_known_lost()
    }

    /// Like `check_alive`, and asks wgpu nothing.
    pub(super) fn check_not_known_lost(&self) -> Result<(), StorageError> {
        self.lost.get().map_or(Ok(()), |why| Err(StorageError::DeviceLost(why.clone())))
    }

    /// Blames a failure on the loss of the device, if it is lost.
    pub(crate) fn explain(&self, failure: impl std::fmt::Display) -> StorageError {
        self.check_alive().err().unwrap_or_else(|| StorageError::Failed(failure.to_string()))
    }
}
