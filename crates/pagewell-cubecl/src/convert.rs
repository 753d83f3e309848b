//! pagewell's handles, graphs and errors, as cubecl's.

use std::any::Any;
use std::sync::Arc;

use cubecl_environment::backtrace::BackTrace;
use cubecl_server::memory_management::{
    ManagedMemoryDescriptor, ManagedMemoryHandle, MemoryLocation, PageGuard,
};
use cubecl_server::server::IoError;
use pagewell::Error;

/// The number of a pool that cubecl does not have. Its own count up from zero and down from 255.
const NO_POOL: u8 = 128;

/// Makes a handle that keeps `owner` until its last clone or binding is dropped.
pub(crate) fn handle_of(owner: impl Any + Send + Sync) -> ManagedMemoryHandle {
    let handle = ManagedMemoryHandle::new();
    assign(&handle, Arc::new(owner));
    handle
}

/// Gives the memory of `reserved` to `assigned`, the handle that the client has.
pub(crate) fn pass_on(reserved: &ManagedMemoryHandle, assigned: &ManagedMemoryHandle) {
    reserved.descriptor().owner().into_iter().for_each(|owner| assign(assigned, owner.clone()));
}

fn assign(handle: &ManagedMemoryHandle, owner: Arc<dyn Any + Send + Sync>) {
    handle.set_owner(owner);
    // Without a location, cubecl assumes that the reserve failed.
    handle.descriptor().update_location(MemoryLocation::new(NO_POOL, 0, 0));
}

/// What [`handle_of`] was given.
pub(crate) fn owner_of<T: Any>(descriptor: &ManagedMemoryDescriptor) -> Result<&T, IoError> {
    descriptor.owner().and_then(|owner| owner.downcast_ref()).ok_or_else(|| IoError::NotFound {
        reason: "no memory has been reserved for it".into(),
        backtrace: BackTrace::capture(),
    })
}

/// Makes a guard that keeps a graph's memory.
pub(crate) fn guard_of(graph_memory: impl Any + Send + Sync) -> PageGuard {
    PageGuard::allocation(handle_of(graph_memory).binding())
}

/// Converts an error. cubecl's `OutOfMemory` has no field for pagewell's report of where the bytes
/// are, so the report is logged.
pub(crate) fn for_cubecl(error: Error) -> IoError {
    let backtrace = BackTrace::capture();
    match error {
        Error::OutOfMemory(report) => {
            log::error!("pagewell: {report}");
            IoError::OutOfMemory { size: report.requested, backtrace }
        }
        Error::TooLarge { requested, .. } => IoError::BufferTooBig { size: requested, backtrace },
        other => IoError::Unknown { description: format!("pagewell: {other}"), backtrace },
    }
}
