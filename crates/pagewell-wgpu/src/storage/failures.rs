//! Turns wgpu's failures, which it reports to a handler or by a panic, into errors.

use std::task::Poll;

use pagewell::storage::StorageError;
use wgpu::ErrorFilter;

use super::device::{IN_BROWSER, WgpuStorage};
use crate::outcome::poll_once;
use crate::version;

impl WgpuStorage {
    /// Runs wgpu calls in error scopes, and returns the error that would otherwise cause a panic.
    pub(crate) fn catch<T>(&self, calls: impl FnOnce() -> T) -> Result<T, StorageError> {
        // A browser resolves an error scope only after this function has returned. A scope would
        // then do nothing but hide the error from the device's handler.
        if IN_BROWSER {
            return Ok(calls());
        }
        let [invalid, exhausted] = [ErrorFilter::Validation, ErrorFilter::OutOfMemory]
            .map(|filter| self.device().push_error_scope(filter));
        let value = calls();
        match (poll_once(exhausted.pop()), poll_once(invalid.pop())) {
            // Running out of memory anywhere but in `create_buffer` makes wgpu lose the device.
            (Poll::Ready(Some(_)), _) => self.check_alive().and(Err(StorageError::OutOfMemory)),
            (_, Poll::Ready(Some(error))) => Err(StorageError::Failed(error.to_string())),
            _ => Ok(value),
        }
    }

    /// Fails if the device is lost. This needs a check of its own, because a lost device reports no
    /// errors, and creates invalid buffers that look like valid ones.
    pub(crate) fn check_alive(&self) -> Result<(), StorageError> {
        if version::is_lost(self.device()) {
            let _ = self.shared.lost.set("it was destroyed, or its driver failed".into());
        }
        self.check_not_known_lost()
    }

    /// Fails if a loss has already been noticed. Unlike `check_alive`, it makes no call to wgpu.
    pub(crate) fn check_not_known_lost(&self) -> Result<(), StorageError> {
        self.shared.lost.get().map_or(Ok(()), |why| Err(StorageError::DeviceLost(why.clone())))
    }

    /// Turns a failure into an error: `DeviceLost` if the device is lost, and `Failed` otherwise.
    pub(crate) fn explain(&self, failure: impl std::fmt::Display) -> StorageError {
        self.check_alive().err().unwrap_or_else(|| StorageError::Failed(failure.to_string()))
    }
}
