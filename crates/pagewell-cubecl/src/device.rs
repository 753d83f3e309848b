//! The manager that the streams of a device share, and reserving memory from it.

use std::sync::{Arc, Mutex};

use cubecl_environment::backtrace::BackTrace;
use cubecl_server::memory_management::{ManagedMemoryHandle, MemoryLocation};
use cubecl_server::server::IoError;
use cubecl_server::storage::ComputeStorage as CubeStorage;
use pagewell::storage::Limits;
use pagewell::{ComputeStorage, Error, Handle, MemoryConfiguration, MemoryKind, Request, StreamId};
use pagewell_wgpu::{WgpuStorage, wgpu};

use crate::pages::Pages;

pub(crate) type Manager<S> = pagewell::MemoryManagement<Pages<S>>;

/// The manager that the streams of one device share. The first stream to
/// [join](crate::MemoryManagement::join) creates the manager, which is configured by
/// `PAGEWELL_PRESET`, `PAGEWELL_CONFIG` and `PAGEWELL_RECORD`.
pub struct DeviceMemory<S: CubeStorage + 'static> {
    queue: WgpuStorage,
    manager: Option<Manager<S>>,
}

impl<S: CubeStorage + 'static> DeviceMemory<S> {
    /// Makes the shared state of a device that has no stream yet.
    pub fn new(device: &wgpu::Device, queue: &wgpu::Queue) -> Self {
        Self { queue: WgpuStorage::new(device, queue), manager: None }
    }

    /// Adds a stream, and returns the manager and the stream's id. `storage` and `limits` are used
    /// only for the first stream, whose call creates the manager.
    pub(crate) fn add_stream(
        &mut self,
        storage: &Arc<Mutex<S>>,
        mut limits: Limits,
    ) -> Result<(Manager<S>, StreamId), Error> {
        if let Some(manager) = &self.manager {
            return Ok((manager.clone(), manager.register_stream(())?));
        }
        limits.block_size = self.queue.limits(MemoryKind::DEFAULT)?.block_size;
        let pages = Pages::new(storage.clone(), limits, Some(self.queue.clone()));
        let manager = Manager::new(pages, MemoryConfiguration::from_env()?)?;
        Ok((self.manager.insert(manager).clone(), StreamId::DEFAULT))
    }
}

impl<S: CubeStorage + 'static> std::fmt::Debug for DeviceMemory<S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("DeviceMemory").field("manager", &self.manager).finish_non_exhaustive()
    }
}

/// A request that is ready to be served. It does not borrow the stream that made it, because
/// serving it may need mutable access to every stream, to submit their work.
#[must_use]
pub struct Reservation<S: CubeStorage + 'static> {
    pub(crate) manager: Manager<S>,
    pub(crate) request: Request<'static>,
    pub(crate) size: u64,
    pub(crate) may_grow: bool,
}

impl<S: CubeStorage + 'static> Reservation<S> {
    /// Reserves the memory. It calls `submit` before any memory is released or moves to another
    /// stream. `submit` must make every stream of the device submit its queued work.
    pub fn serve(self, submit: impl FnMut()) -> Result<ManagedMemoryHandle, IoError> {
        let (manager, size) = (&self.manager, self.size);
        let pages = || (!self.may_grow).then(|| manager.usage().activity.pages_created);
        let before = pages();
        let served = manager.storage().run(manager.reserve_async(self.request), submit);
        let allocation: Handle<Pages<S>> = served.map_err(|error| for_cubecl(&error))?;
        if pages() != before {
            return Err(IoError::PageUpdateForbidden { size, backtrace: BackTrace::capture() });
        }
        let handle = ManagedMemoryHandle::new();
        assign(&handle, Arc::new(allocation));
        Ok(handle)
    }
}

/// Attaches `owner` to `handle`. The owner is dropped with the handle's last clone or binding.
pub(crate) fn assign(handle: &ManagedMemoryHandle, owner: Arc<dyn std::any::Any + Send + Sync>) {
    handle.set_owner(owner);
    // Give the handle a dummy location. Without one, cubecl assumes that the reserve failed.
    handle.descriptor().update_location(MemoryLocation::new(0, 0, 0));
}

/// Converts an error to cubecl's type. cubecl's `OutOfMemory` has no field for pagewell's report of
/// where the bytes are, so the report is logged.
pub(crate) fn for_cubecl(error: &Error) -> IoError {
    let backtrace = BackTrace::capture();
    match error {
        Error::OutOfMemory(report) => {
            log::error!("pagewell: {report}");
            IoError::OutOfMemory { size: report.requested, backtrace }
        }
        &Error::TooLarge { requested, .. } => IoError::BufferTooBig { size: requested, backtrace },
        other => IoError::Unknown { description: format!("pagewell: {other}"), backtrace },
    }
}
