//! Says where an allocation lies, and keeps it there: bindings, exported addresses and page locks.

use super::instance::PageEntry;
use super::lane::LaneState;
use super::slot::{Hold, PINNED, Record, Slot};
use crate::storage::PageId;

/// Where an allocation's bytes start.
pub(crate) struct Place<R> {
    pub(crate) resource: R,
    pub(crate) page: PageId,
    pub(crate) offset: u64,
}

impl<R: Clone> LaneState<R> {
    /// Where a block's bytes start: the block's start, aligned as was asked.
    pub(super) fn place_of(&mut self, record: &Record) -> Place<R> {
        let page = &self.instance_mut(record.pool.into()).pages()[record.block.page];
        let address = u64::from(page.address);
        let start = address + page.start + record.block.offset;
        let offset = start.next_multiple_of(1 << record.align_bits) - address;
        Place { resource: page.resource.clone(), page: page.id, offset }
    }

    /// Holds an allocation, for a use on its own stream.
    pub(crate) fn bind(&mut self, slot: &Slot<R>) -> (Place<R>, Hold<R>) {
        self.touch(slot);
        let record = *self.slots.record(slot);
        (self.place_of(&record), self.slots.hold(slot))
    }

    /// Keeps an allocation in place for life.
    pub(crate) fn pin(&mut self, slot: &Slot<R>) -> Place<R> {
        self.touch(slot);
        let record = self.slots.record(slot);
        record.flags |= PINNED;
        let record = *record;
        self.place_of(&record)
    }
}

impl<R> LaneState<R> {
    /// The bytes of an allocation's block, and the alignment of its pool.
    pub(crate) fn block_size_and_alignment(&mut self, slot: &Slot<R>) -> (u64, u64) {
        let record = *self.slots.record(slot);
        (record.block.size, self.instance_mut(record.pool.into()).alignment)
    }

    #[cfg(all(feature = "share", unix))]
    pub(crate) fn pool_of(&mut self, slot: &Slot<R>) -> usize {
        self.slots.record(slot).pool.into()
    }

    pub(crate) fn is_held(&mut self, slot: &Slot<R>) -> bool {
        self.slots.is_held(slot)
    }

    /// The pool and key of an allocation's page, and the page, unless locking it would do no more
    /// than a hold.
    pub(crate) fn lockable_page(&mut self, slot: &Slot<R>) -> Option<(usize, u32, &PageEntry<R>)> {
        self.touch(slot);
        let record = *self.slots.record(slot);
        let (pool, key) = (usize::from(record.pool), record.block.page);
        let instance = self.instance(pool).filter(|instance| instance.lockable)?;
        Some((pool, key, &instance.pages()[key]))
    }

    pub(crate) fn lock_page(&mut self, pool: usize, key: u32) {
        self.instance_mut(pool).lock_page(key);
        self.refresh();
    }

    pub(crate) fn unlock_page(&mut self, pool: usize, key: u32) {
        let tick = self.next_tick();
        self.instance_mut(pool).unlock_page(key);
        if self.instance_mut(pool).leave(key, tick) {
            self.expel(pool, key);
        }
        self.refresh();
    }
}
