//! pagewell under cubecl's CUDA backend. Every stream takes its memory from the device's
//! [shared pool](pagewell_cuda::CudaPool::shared).
//!
//! cubecl keeps an allocation alive by itself until another stream's work on it is done, so those
//! uses need not be declared. Its pinned memory, its dedicated allocations and the allocations of a
//! dry run stay in its own pools.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use cubecl_server::memory_management::{
    Allocator, ErrorGraph, FailureId, ManagedMemoryBinding, ManagedMemoryHandle,
    MemoryAllocationMode, MemoryPoolsReport, PageGuard, PageUpdate,
};
use cubecl_server::server::{IoError, ServerError};
use cubecl_server::storage::{StorageHandle, StorageId, StorageUtilization};
use pagewell::{
    Capture, ComputeStorage, Error, Handle, Lifetime, MemoryManagement, Request, StreamId,
};
use pagewell_cuda::cudarc::driver::sys::CUstream;
use pagewell_cuda::raw::RawPool;
use pagewell_cuda::{CudaStorage, KnownCapture, Stream};

use crate::convert::{for_cubecl, guard_of, handle_of, owner_of, pass_on};
use crate::report::report;
use crate::taints::Taints;
use crate::warm_up::Largest;

/// The streams of one device.
#[derive(Debug)]
pub struct DeviceMemory {
    ordinal: usize,
    streams: Mutex<Streams>,
}

#[derive(Debug, Default)]
struct Streams {
    ids: Vec<StreamId>,
    has_collectives: bool,
}

impl DeviceMemory {
    /// Makes the state of the device with this ordinal, which has no stream yet.
    pub fn new(ordinal: usize) -> Self {
        Self { ordinal, streams: Mutex::default() }
    }

    fn streams(&self) -> MutexGuard<'_, Streams> {
        self.streams.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes the allocator of a new stream. `origin` is a page of the stream's storage whose
    /// address is zero, so that an offset into it can stand for any address.
    ///
    /// # Safety
    ///
    /// `stream` belongs to the device's primary context, and is never destroyed.
    pub unsafe fn add_stream(
        &self,
        stream: CUstream,
        origin: StorageId,
    ) -> Result<Box<dyn Allocator>, IoError> {
        let memory = RawPool::shared(self.ordinal).map_err(for_cubecl)?.memory().clone();
        // SAFETY: the caller's promise is the same.
        let stream = unsafe { Stream::from_raw(stream.cast()) }.announcing_captures();
        let id = memory.register_stream(stream.clone()).map_err(for_cubecl)?;
        let mut streams = self.streams();
        let reported = if streams.ids.is_empty() { vec![id, StreamId::DEFAULT] } else { vec![id] };
        streams.ids.push(id);
        if streams.has_collectives {
            memory.allow_undeclared_uses(id).map_err(for_cubecl)?;
        }
        Ok(Box::new(StreamMemory {
            memory,
            stream,
            id,
            reported,
            origin,
            taints: Taints::default(),
            largest: Largest::default(),
            capture: None,
        }))
    }

    /// Prepares for collectives. They use the memory on a stream that cubecl does not track, and
    /// from other devices.
    pub fn expect_collectives(&self) -> Result<(), IoError> {
        let (pool, mut streams) =
            (RawPool::shared(self.ordinal).map_err(for_cubecl)?, self.streams());
        streams.has_collectives = true;
        let allow = |&id| pool.memory().allow_undeclared_uses(id);
        streams.ids.iter().try_for_each(allow).map_err(for_cubecl)?;
        pool.open_mappings_to_all_peers().map_err(|error| IoError::Unknown {
            description: format!("pagewell: {error}"),
            backtrace: cubecl_environment::backtrace::BackTrace::capture(),
        })
    }

    /// Marks a step in the trace that is being recorded, if one is.
    pub fn record_step(&self) {
        RawPool::shared(self.ordinal).iter().for_each(|pool| pool.memory().record_step());
    }
}

/// What each of cubecl's handles owns.
struct Allocation {
    handle: Handle<CudaStorage>,
    address: u64,
    /// How far its stream had got when the allocation was made. cubecl decides by it whether
    /// another stream has to wait.
    cursor: AtomicU64,
}

struct StreamMemory {
    memory: MemoryManagement<CudaStorage>,
    stream: Stream,
    id: StreamId,
    /// The streams whose memory this one reports. A snapshot lists memory that no stream has under
    /// the default stream, so the device's first stream reports that too.
    reported: Vec<StreamId>,
    origin: StorageId,
    taints: Taints,
    largest: Largest,
    capture: Option<(Capture<CudaStorage>, KnownCapture)>,
}

impl StreamMemory {
    /// A capture reuses only memory whose work is done, so this first waits for the warm-up.
    fn start_capture(&self) -> Result<(Capture<CudaStorage>, KnownCapture), Error> {
        let storage = self.memory.storage();
        storage.wait_fence(&storage.record_fence(&self.stream)?)?;
        Ok((self.memory.begin_capture(&[self.id])?, storage.note_capture()))
    }
}

impl Allocator for StreamMemory {
    fn reserve(
        &mut self,
        size: u64,
        mode: MemoryAllocationMode,
        update: PageUpdate,
        failures: &mut ErrorGraph,
    ) -> Result<ManagedMemoryHandle, IoError> {
        self.taints.forget_dropped(failures);
        self.largest.check(size, update)?;
        let lifetime = match mode {
            MemoryAllocationMode::Persistent => Lifetime::Persistent,
            _ => Lifetime::Transient,
        };
        let request = Request::new(size).on(self.id).lifetime(lifetime);
        let handle = self.memory.reserve_with(request).map_err(for_cubecl)?;
        self.largest.note(size);
        let (resource, offset) = handle.export();
        let address = self.memory.storage().address(&resource) + offset;
        Ok(handle_of(Allocation { handle, address, cursor: AtomicU64::new(u64::MAX) }))
    }

    fn bind(
        &mut self,
        reserved: ManagedMemoryHandle,
        assigned: ManagedMemoryHandle,
        cursor: u64,
    ) -> Result<(), IoError> {
        owner_of::<Allocation>(reserved.descriptor())?.cursor.store(cursor, Ordering::Relaxed);
        pass_on(&reserved, &assigned);
        Ok(())
    }

    fn cursor(&self, binding: &ManagedMemoryBinding) -> Result<u64, IoError> {
        Ok(owner_of::<Allocation>(binding.descriptor())?.cursor.load(Ordering::Relaxed))
    }

    fn storage(&self, binding: &ManagedMemoryBinding) -> Result<StorageHandle, IoError> {
        let Allocation { handle, address, .. } = owner_of(binding.descriptor())?;
        let utilization = StorageUtilization { offset: *address, size: handle.len() };
        Ok(StorageHandle::new(self.origin, utilization))
    }

    fn touch(&mut self, binding: &ManagedMemoryBinding) -> Result<(), IoError> {
        match owner_of::<Allocation>(binding.descriptor()) {
            Ok(used) if self.capture.is_some() => used.handle.use_on(self.id).map_err(for_cubecl),
            _ => Ok(()),
        }
    }

    fn begin_capture(&mut self) -> Result<(), ServerError> {
        self.capture = Some(self.start_capture().map_err(for_cubecl)?);
        Ok(())
    }

    fn end_capture(&mut self) -> Option<PageGuard> {
        let (capture, known) = self.capture.take()?;
        drop(known);
        Some(guard_of(capture.finish()))
    }

    fn failure(&self, binding: &ManagedMemoryBinding, range: Range<u64>) -> Option<FailureId> {
        self.taints.failure(binding, range)
    }

    fn taint(
        &mut self,
        binding: &ManagedMemoryBinding,
        range: Range<u64>,
        failure: FailureId,
        failures: &mut ErrorGraph,
    ) {
        self.taints.taint(binding, range, failure, failures);
    }

    fn written(
        &mut self,
        binding: &ManagedMemoryBinding,
        range: Range<u64>,
        failures: &mut ErrorGraph,
    ) {
        self.taints.written(binding, range, failures);
    }

    fn cleanup(&mut self, failures: &mut ErrorGraph) {
        self.taints.forget_dropped(failures);
        if let Err(error) = self.memory.trim() {
            log::warn!("pagewell: {error}");
        }
    }

    fn report(&self, own: MemoryPoolsReport) -> MemoryPoolsReport {
        let snapshot = self.memory.snapshot();
        let mut all = report(&snapshot, &self.reported, own.dedicated, self.largest.bytes());
        // cubecl's own pools have pages only after a dry run.
        all.dynamic
            .extend(own.dynamic.into_iter().chain([own.persistent]).filter(|it| it.pages > 0));
        all
    }
}
