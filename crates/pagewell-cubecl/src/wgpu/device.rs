//! The manager that the streams of a device share, and reserving memory from it.

use std::sync::{Arc, Mutex};

use cubecl_server::memory_management::ManagedMemoryHandle;
use cubecl_server::server::IoError;
use cubecl_server::storage::ComputeStorage as CubeStorage;
use pagewell::storage::Limits;
use pagewell::{ComputeStorage, Error, MemoryConfiguration, MemoryKind, Request, StreamId};
use pagewell_wgpu::{WgpuStorage, wgpu};

use super::pages::Pages;
use crate::convert::{for_cubecl, handle_of};

pub(crate) type Manager<S> = pagewell::MemoryManagement<Pages<S>>;

/// The manager that the streams of one device share. The first stream to
/// [join](super::MemoryManagement::join) creates the manager, which is configured by
/// `PAGEWELL_PRESET`, `PAGEWELL_CONFIG` and `PAGEWELL_RECORD`.
pub struct DeviceMemory<S: CubeStorage + 'static> {
    queue: WgpuStorage,
    buffer_of: fn(S::Resource) -> wgpu::Buffer,
    manager: Option<Manager<S>>,
}

impl<S: CubeStorage + 'static> DeviceMemory<S> {
    /// Makes the shared state of a device that has no stream yet. `buffer_of` gives the buffer
    /// that a resource of the storage lies in.
    pub fn new(
        device: &wgpu::Device,
        queue: &wgpu::Queue,
        buffer_of: fn(S::Resource) -> wgpu::Buffer,
    ) -> Self {
        Self { queue: WgpuStorage::new(device, queue), buffer_of, manager: None }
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
        let pages =
            Pages::new(storage.clone(), limits, Some(self.queue.clone())).inspected(self.buffer_of);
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
    pub(crate) request: Result<Request<'static>, IoError>,
}

impl<S: CubeStorage + 'static> Reservation<S> {
    /// Reserves the memory. It calls `submit` before any memory is released or moves to another
    /// stream. `submit` must make every stream of the device submit its queued work.
    pub fn serve(self, submit: impl FnMut()) -> Result<ManagedMemoryHandle, IoError> {
        let manager = &self.manager;
        let served = manager.storage().run(manager.reserve_async(self.request?), submit);
        served.map(handle_of).map_err(for_cubecl)
    }
}
