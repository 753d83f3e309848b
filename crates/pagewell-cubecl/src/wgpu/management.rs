//! The replacement for cubecl's `MemoryManagement`. Each cubecl stream has one for its main memory,
//! and others for its staging and uniform buffers.

use std::ops::{DerefMut, Range};
use std::sync::{Arc, Mutex};

use cubecl_ir::MemoryDeviceProperties;
use cubecl_server::logging::ServerLogger;
use cubecl_server::memory_management::relocation::{CopyQueue, RelocationNeed, RelocationReason};
use cubecl_server::memory_management::{
    Cleanup, EXCLUSIVE_MEMORY_ONLY, ErrorGraph, FailureId, ManagedMemoryBinding,
    ManagedMemoryHandle, MemoryAllocationMode, MemoryConfiguration, MemoryManagementOptions,
    MemoryPoolKind, MemoryPoolsReport, PageGuard, PageUpdate,
};
use cubecl_server::server::{IoError, ServerError};
use cubecl_server::storage::{
    ComputeStorage as CubeStorage, ManagedResource, StorageHandle, StorageUtilization,
};
use pagewell::storage::{Limits, Sharing};
use pagewell::{
    Capture, Handle, Lifetime, MemoryConfiguration as Configuration, Preset, Request, StreamId,
};

use super::device::{DeviceMemory, Manager, Reservation};
use super::pages::{Pages, lock};
use crate::convert::{for_cubecl, guard_of, owner_of, pass_on};
use crate::report::{of_pages, report};
use crate::taints::Taints;
use crate::warm_up::Largest;

/// Stands in for cubecl-server's type of the same name. The methods keep their names and meanings.
///
/// A new value has a private manager, which is all that a stream's staging and uniform buffers
/// need. A stream's main memory then calls [`join`](Self::join), to use the device's shared manager
/// instead.
pub struct MemoryManagement<S: CubeStorage + 'static> {
    manager: Manager<S>,
    stream: StreamId,
    limits: Limits,
    /// For the allocations that cubecl keeps out of every pool.
    dedicated: Manager<S>,
    /// The modes that are in force, innermost last.
    modes: Vec<MemoryAllocationMode>,
    taints: Taints,
    largest: Largest,
    capture: Option<Capture<Pages<S>>>,
}

fn private_manager<S: CubeStorage + 'static>(
    storage: &Arc<Mutex<S>>,
    limits: Limits,
    preset: Preset,
) -> Manager<S> {
    Manager::new(
        Pages::new(storage.clone(), limits, None),
        Configuration::from(preset).check(false),
    )
    .expect("these presets suit any device that cubecl runs on")
}

/// Construction and reserving.
impl<S: CubeStorage + 'static> MemoryManagement<S> {
    /// Makes a memory with a private manager. `config` decides only whether allocations may share a
    /// buffer.
    pub fn from_configuration(
        storage: S,
        properties: &MemoryDeviceProperties,
        config: MemoryConfiguration,
        _: Arc<ServerLogger>,
        _: MemoryManagementOptions,
    ) -> Self {
        let sharing = match config {
            _ if EXCLUSIVE_MEMORY_ONLY => Sharing::Never,
            MemoryConfiguration::ExclusivePages => Sharing::Restricted,
            #[allow(unreachable_patterns, reason = "some builds of cubecl have no other")]
            _ => Sharing::Free,
        };
        let mut limits =
            Limits::new(properties.alignment, properties.max_page_size).with_sharing(sharing);
        limits.capacity = properties.max_memory();
        let storage = Arc::new(Mutex::new(storage));
        Self {
            manager: private_manager(&storage, limits, Preset::Exclusive),
            stream: StreamId::DEFAULT,
            limits,
            dedicated: private_manager(&storage, limits, Preset::Direct),
            modes: Vec::new(),
            taints: Taints::default(),
            largest: Largest::default(),
            capture: None,
        }
    }

    /// Makes this memory a stream of the device's shared manager. Call it before the first reserve.
    pub fn join(&mut self, device: &mut DeviceMemory<S>) -> Result<(), ServerError> {
        let joined = device.add_stream(&self.manager.storage().storage, self.limits);
        let (manager, stream) = joined.map_err(for_cubecl)?;
        self.manager = manager;
        self.stream = stream;
        self.dedicated =
            private_manager(&self.manager.storage().storage, self.limits, Preset::Direct);
        Ok(())
    }

    /// `Auto` ends the innermost mode, and any other begins one.
    pub fn mode(&mut self, mode: MemoryAllocationMode) {
        match mode {
            MemoryAllocationMode::Auto => _ = self.modes.pop(),
            other => self.modes.push(other),
        }
    }

    /// Prepares a request.
    pub fn reservation(
        &mut self,
        size: u64,
        update: PageUpdate,
        failures: &mut ErrorGraph,
    ) -> Reservation<S> {
        self.taints.forget_dropped(failures);
        let request = Request::new(size);
        let (manager, request) = match self.modes.last() {
            Some(MemoryAllocationMode::Dedicated) => (&self.dedicated, request),
            Some(_) => (&self.manager, request.on(self.stream).lifetime(Lifetime::Persistent)),
            None => (&self.manager, request.on(self.stream)),
        };
        let request = self.largest.check(size, update).map(|()| request);
        Reservation { manager: manager.clone(), request }
    }

    /// Reserves from a memory that has not joined a device. Its manager has one stream, so no work
    /// needs to be submitted first.
    pub fn reserve(
        &mut self,
        size: u64,
        update: PageUpdate,
        failures: &mut ErrorGraph,
    ) -> Result<ManagedMemoryHandle, IoError> {
        self.reservation(size, update, failures).serve(|| ()).inspect(|_| self.largest.note(size))
    }

    /// Gives the memory of `reserved` to `assigned`, the handle that the client has.
    pub fn bind(
        &mut self,
        reserved: ManagedMemoryHandle,
        assigned: ManagedMemoryHandle,
        _cursor: u64,
        _: &mut ErrorGraph,
    ) -> Result<(), IoError> {
        self.largest.note(owner_of::<Handle<Pages<S>>>(reserved.descriptor())?.len());
        pass_on(&reserved, &assigned);
        Ok(())
    }

    /// An explicit cleanup trims the whole device. The caller must first have every stream submit
    /// its work. A periodic cleanup does nothing, because pagewell schedules its own.
    pub fn cleanup(&mut self, cleanup: Cleanup, _: &mut ErrorGraph) {
        if cleanup == Cleanup::Explicit
            && let Err(error) = self.manager.storage().run(self.manager.trim_async(), || ())
        {
            log::warn!("pagewell: {error}");
        }
    }

    /// Marks a step in the trace that is being recorded, if one is.
    pub fn record_step(&self) {
        self.manager.record_step();
    }

    /// Begins a graph capture. The memory that the stream uses from now on is held for the graph.
    pub fn begin_capture(&mut self) -> Result<(), ServerError> {
        let capture = self.manager.begin_capture(&[self.stream]);
        self.capture = Some(capture.map_err(for_cubecl)?);
        Ok(())
    }

    /// Ends the capture, if there is one. The guard keeps the graph's memory from other use.
    pub fn end_capture(&mut self) -> Option<PageGuard> {
        Some(guard_of(self.capture.take()?.finish()))
    }
}

/// Where an allocation lies.
impl<S: CubeStorage + 'static> MemoryManagement<S> {
    /// cubecl's storage, which has the buffers.
    pub fn storage(&self) -> impl DerefMut<Target = S> {
        lock(&self.manager.storage().storage)
    }

    /// The buffer that the allocation lies in, and its range there.
    pub fn get_storage(&self, binding: ManagedMemoryBinding) -> Result<StorageHandle, IoError> {
        let place = owner_of::<Handle<Pages<S>>>(binding.descriptor())?.bind();
        let utilization = StorageUtilization { offset: place.offset(), size: place.size() };
        Ok(StorageHandle::new(*place.resource(), utilization))
    }

    /// The allocation, less `front` bytes at its start and `back` at its end.
    pub fn get_resource(
        &self,
        binding: ManagedMemoryBinding,
        front: Option<u64>,
        back: Option<u64>,
    ) -> Result<S::Resource, IoError> {
        let whole = self.get_storage(binding)?;
        self.storage().get(&whole.offset_start(front.unwrap_or(0)).offset_end(back.unwrap_or(0)))
    }

    /// Like [`get_resource`](Self::get_resource), and the result keeps the allocation alive.
    pub fn managed_resource(
        &self,
        binding: ManagedMemoryBinding,
        front: Option<u64>,
        back: Option<u64>,
    ) -> Result<ManagedResource<S::Resource>, IoError> {
        let resource = self.get_resource(binding.clone(), front, back);
        resource.map(|resource| ManagedResource::new(binding, resource))
    }
}

/// Taints, which mark the bytes that a failed launch should have written.
impl<S: CubeStorage + 'static> MemoryManagement<S> {
    /// The failure that taints any byte of `range`, if there is one.
    pub fn failure(&self, binding: &ManagedMemoryBinding, range: Range<u64>) -> Option<FailureId> {
        self.taints.failure(binding, range)
    }

    /// Marks the bytes of `range` as tainted by `failure`.
    pub fn taint(
        &mut self,
        binding: &ManagedMemoryBinding,
        range: Range<u64>,
        failure: FailureId,
        failures: &mut ErrorGraph,
    ) {
        self.taints.taint(binding, range, failure, failures);
    }

    /// Clears the taint from the bytes of `range`, which have now been written.
    pub fn written(
        &mut self,
        binding: &ManagedMemoryBinding,
        range: Range<u64>,
        failures: &mut ErrorGraph,
    ) {
        self.taints.written(binding, range, failures);
    }
}

/// Usage. pagewell has no outdated pages, so cubecl never has anything to relocate.
impl<S: CubeStorage + 'static> MemoryManagement<S> {
    /// The stream's pools. It takes time in proportion to the allocations.
    pub fn memory_report(&self) -> MemoryPoolsReport {
        let (dedicated, largest) = (self.dedicated.snapshot(), self.largest.bytes());
        let dedicated = of_pages(MemoryPoolKind::Direct, dedicated.pages.iter(), largest);
        report(&self.manager.snapshot(), &[self.stream], dedicated, largest)
    }

    /// The bytes of the stream's pages.
    pub fn bytes_allocated(&self) -> u64 {
        self.memory_report().usage().bytes_reserved
    }

    /// Always false.
    pub fn has_outdated(&self) -> bool {
        false
    }

    /// Always `Nothing`.
    pub fn relocation_need(&self) -> RelocationNeed {
        RelocationNeed::Nothing
    }

    /// Moves nothing.
    pub fn relocate(&mut self, _: &mut dyn CopyQueue<S>, _: RelocationReason, _: &mut ErrorGraph) {}
}

impl<S: CubeStorage + 'static> std::fmt::Debug for MemoryManagement<S> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("MemoryManagement").field("stream", &self.stream).finish_non_exhaustive()
    }
}
