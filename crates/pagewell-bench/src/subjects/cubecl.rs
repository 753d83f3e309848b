//! cubecl's memory manager as its CUDA runtime drives it: one for each stream, pages of up to a
//! quarter of an 80 GiB device, and relocation when it asks for that. The storage only counts, and
//! its copies and waits cost nothing.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use cubecl_ir::MemoryDeviceProperties;
use cubecl_server::memory_management::relocation::{CopyQueue, StorageCopy};
use cubecl_server::memory_management::{
    ErrorGraph, ManagedMemoryHandle, MemoryConfiguration, MemoryManagement,
    MemoryManagementOptions, PageUpdate,
};
use cubecl_server::server::{IoError, ServerError};
use cubecl_server::storage::{ComputeStorage, StorageHandle, StorageId, StorageUtilization};
use pagewell_trace::Trace;

use crate::harness::Subject;

const CAPACITY: u64 = 80 << 30;

#[derive(Default)]
struct Accounts {
    pages: HashMap<StorageId, u64>,
    bytes: u64,
    peak: u64,
    calls: u64,
}

#[derive(Clone, Default)]
struct Counting(Arc<Mutex<Accounts>>);

impl Counting {
    fn accounts(&self) -> std::sync::MutexGuard<'_, Accounts> {
        self.0.lock().expect("nothing panics under the lock")
    }
}

impl ComputeStorage for Counting {
    type Resource = ();

    fn alignment(&self) -> usize {
        256
    }

    fn get(&mut self, _: &StorageHandle) -> Result<(), IoError> {
        Ok(())
    }

    fn alloc(&mut self, size: u64) -> Result<StorageHandle, IoError> {
        let (id, accounts) = (StorageId::new(), &mut *self.accounts());
        accounts.pages.insert(id, size);
        accounts.bytes += size;
        (accounts.peak, accounts.calls) = (accounts.peak.max(accounts.bytes), accounts.calls + 1);
        Ok(StorageHandle::new(id, StorageUtilization { offset: 0, size }))
    }

    fn dealloc(&mut self, id: StorageId) {
        let accounts = &mut *self.accounts();
        accounts.bytes -= accounts.pages.remove(&id).unwrap_or(0);
        accounts.calls += 1;
    }

    fn flush(&mut self) {}

    fn bytes_allocated(&self) -> u64 {
        self.accounts().bytes
    }
}

struct FreeCopies;

impl CopyQueue<Counting> for FreeCopies {
    fn wait_device(&mut self) -> Result<(), ServerError> {
        Ok(())
    }

    fn copy(&mut self, _: &mut Counting, _: &StorageCopy) -> Result<(), IoError> {
        Ok(())
    }

    fn wait_copies(&mut self) -> Result<(), ServerError> {
        Ok(())
    }
}

pub struct Cubecl {
    managers: Vec<MemoryManagement<Counting>>,
    storage: Counting,
    failures: ErrorGraph,
}

impl Cubecl {
    pub fn new(trace: &Trace, exclusive: bool) -> Self {
        let (storage, properties) = (
            Counting::default(),
            MemoryDeviceProperties::new(CAPACITY / 4, 256).with_max_memory(CAPACITY),
        );
        let manager = |_| {
            let config = if exclusive {
                MemoryConfiguration::ExclusivePages
            } else {
                MemoryConfiguration::default()
            };
            MemoryManagement::from_configuration(
                storage.clone(),
                &properties,
                config,
                Arc::default(),
                MemoryManagementOptions::new("bench"),
            )
        };
        Self {
            managers: (0..trace.streams()).map(manager).collect(),
            storage,
            failures: ErrorGraph::default(),
        }
    }
}

impl Subject for Cubecl {
    type Allocation = ManagedMemoryHandle;

    fn alloc(&mut self, bytes: u64, stream: u16) -> ManagedMemoryHandle {
        let manager = &mut self.managers[usize::from(stream)];
        if let Some(reason) = manager.relocation_need().reason(|| self.storage.bytes_allocated()) {
            manager.relocate(&mut FreeCopies, reason, &mut self.failures);
        }
        manager
            .reserve(bytes, PageUpdate::Allow, &mut self.failures)
            .expect("cubecl serves the trace")
    }

    fn accounts(&mut self) -> (Option<u64>, Option<u64>) {
        let accounts = self.storage.accounts();
        (Some(accounts.peak), Some(accounts.calls))
    }
}
