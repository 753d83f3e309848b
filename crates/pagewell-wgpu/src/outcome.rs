//! Gets the outcome of a wgpu call that reports it through a future or by a panic.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::task::{Context, Poll, Waker};

/// Polls a future once. That is enough for an error scope on native, which has its answer at once.
pub(crate) fn poll_once<T>(future: impl Future<Output = T>) -> Poll<T> {
    pin!(future).poll(&mut Context::from_waker(Waker::noop()))
}

/// Runs a wgpu call that panics on failure, and returns the panic's message as an error.
pub(crate) fn contain<T>(call: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(call))
        .map_err(|panic| panic.downcast().map_or_else(|_| "wgpu panicked".into(), |text| *text))
}
