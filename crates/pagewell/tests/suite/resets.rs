//! A storage whose pages have a state, which it resets for each allocation.

use std::cell::{Cell, RefCell};

use pagewell::storage::{AlwaysDone, Limits, StorageError};
use pagewell::{ComputeStorage, Error, MemoryKind, MemoryManagement, Preset};

use crate::support::*;

const STATEFUL: MemoryKind = MemoryKind::new(1);

/// Its pages are numbered from one.
#[derive(Default)]
struct Resetting {
    pages: Cell<u32>,
    resets: RefCell<Vec<u32>>,
    broken: Cell<u32>,
}

impl ComputeStorage for Resetting {
    type Page = u32;
    type Resource = u32;
    type Stream = ();
    type Fence = AlwaysDone;

    fn limits(&self, kind: MemoryKind) -> Result<Limits, StorageError> {
        let limits = Limits::new(256, GIB);
        Ok(if kind == STATEFUL { limits.with_reset() } else { limits })
    }
    fn create(&self, _: MemoryKind, _: u64) -> Result<u32, StorageError> {
        Ok(self.pages.replace(self.pages.get() + 1) + 1)
    }
    fn reset(&self, page: &u32) -> Result<(), StorageError> {
        self.resets.borrow_mut().push(*page);
        if self.broken.get() == *page { Err(StorageError::Failed("stuck".into())) } else { Ok(()) }
    }
    fn release(&self, _: u32) {}
    fn resolve(&self, page: &u32) -> u32 {
        *page
    }
    fn default_stream(&self) {}
    fn record_fence(&self, (): &()) -> Result<AlwaysDone, StorageError> {
        Ok(AlwaysDone)
    }
    fn poll_fence(&self, _: &AlwaysDone) -> Result<bool, StorageError> {
        Ok(true)
    }
    fn wait_fence(&self, _: &AlwaysDone) -> Result<(), StorageError> {
        Ok(())
    }
}

#[test]
fn a_page_is_reset_for_each_allocation_and_leaves_its_pool_if_that_fails() {
    let memory = MemoryManagement::new(Resetting::default(), Preset::Exclusive).unwrap();
    let reserve = |kind| memory.reserve_with(pagewell::Request::new(KIB).kind(kind)).map(drop);
    for kind in [MemoryKind::DEFAULT, STATEFUL, MemoryKind::DEFAULT, STATEFUL] {
        reserve(kind).unwrap();
    }
    memory.storage().broken.set(2);
    assert!(matches!(reserve(STATEFUL), Err(Error::Storage(StorageError::Failed(_)))));
    reserve(STATEFUL).unwrap();
    assert_eq!(*memory.storage().resets.borrow(), [2, 2, 2, 3]);
    assert_eq!(memory.totals().bytes_reserved, 2 * KIB);
}
