//! Turns wgpu's failures, which it reports to a handler or by a panic, into errors.

use std::task::Poll;

use pagewell::storage::StorageError;
use wgpu::ErrorFilter;

use super::device::{IN_BROWSER, WgpuStorage};
use crate::outcome::poll_once;
use crate::version;

impl WgpuStorage {
    /// Runs wgpu calls, and returns their error where it would have been a panic.
    pub(crate) fn catch<T>(&self, calls: impl FnOnce() -> T) -> Result<T, StorageError> {
        // A browser answers later, and by then a scope would only hide the error.
        if IN_BROWSER {
            return Ok(calls());
        }
        let [invalid, exhausted] = [ErrorFilter::Validation, ErrorFilter::OutOfMemory]
            .map(|filter| self.device().push_error_scope(filter));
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
        if version::is_lost(self.device()) {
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
