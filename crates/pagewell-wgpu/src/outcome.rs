//! Gets the outcome of a wgpu call that reports it through a future or by a panic.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::task::{Context, Poll, Waker};

/// On native, an error scope has its answer at once.
pub(crate) fn poll_once<T>(future: impl Future<Output = T>) -> Poll<T> {
    pin!(future).poll(&mut Context::from_waker(Waker::noop()))
}

/// Runs a wgpu call that panics where it fails, and returns the message.
pub(crate) fn contain<T>(call: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(call))
        .map_err(|panic| panic.downcast().map_or_else(|_| "wgpu panicked".into(), |text| *text))
}
