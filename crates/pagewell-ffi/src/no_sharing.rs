//! What stands for `sharing` where there are no Unix sockets.

use pagewell::Request;
use pagewell::storage::StorageError;

use crate::failure::Result;
use crate::manager::Manager;
use pagewell_cuda::raw::RawStream;

const UNSUPPORTED: StorageError =
    StorageError::Unsupported("sharing between processes on this system");

pub(crate) fn send(_: &Manager, _: u64, _: i32, _: bool) -> Result<u64> {
    Err(UNSUPPORTED.into())
}

pub(crate) fn end(_: &Manager, _: u64) -> Result<()> {
    Err(UNSUPPORTED.into())
}

pub(crate) fn open(_: &Manager, _: i32, _: RawStream) -> Result<(u64, u64)> {
    Err(UNSUPPORTED.into())
}

pub(crate) fn shareable(_: Request<'_>) -> Result<Request<'_>> {
    Err(UNSUPPORTED.into())
}
