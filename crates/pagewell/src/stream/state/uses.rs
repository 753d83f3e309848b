//! What a live allocation is used by, and what keeps it where it is: bindings, locks, streams, scopes and captures.

use super::LaneState;
use crate::error::Error;
use crate::scope::ScopeState;
use crate::stream::instance::PageEntry;
use crate::stream::slot::{Hold, PINNED, Slot};
use crate::stream::stock::Place;
use crate::sync::Arc;

impl<R: Clone> LaneState<R> {
    /// Holds an allocation, for a use on its own stream.
    pub(crate) fn bind(&mut self, slot: &Slot<R>) -> (Place<R>, Hold<R>) {
        self.touch(slot);
        let record = *self.slots.record(slot);
        (self.stock.place_of(&record), self.slots.hold(slot))
    }

    /// Keeps an allocation in place for life.
    pub(crate) fn pin(&mut self, slot: &Slot<R>) -> Place<R> {
        self.touch(slot);
        let record = self.slots.record(slot);
        record.flags |= PINNED;
        let record = *record;
        self.stock.place_of(&record)
    }
}

impl<R> LaneState<R> {
    /// The bytes of an allocation's block, and the alignment of its pool.
    pub(crate) fn block_size_and_alignment(&mut self, slot: &Slot<R>) -> (u64, u64) {
        let record = *self.slots.record(slot);
        (record.block.size, self.stock.instance_mut(record.pool.into()).alignment)
    }

    #[cfg(all(feature = "share", unix))]
    pub(crate) fn pool_of(&mut self, slot: &Slot<R>) -> usize {
        self.slots.record(slot).pool.into()
    }

    pub(crate) fn is_held(&mut self, slot: &Slot<R>) -> bool {
        self.slots.is_held(slot)
    }

    /// The pool, key and entry of an allocation's page. Returns `None` if the pool's pages cannot
    /// be locked, in which case a hold gives the same protection.
    pub(crate) fn lockable_page(&mut self, slot: &Slot<R>) -> Option<(usize, u32, &PageEntry<R>)> {
        self.touch(slot);
        let record = *self.slots.record(slot);
        let (pool, key) = (usize::from(record.pool), record.block.page);
        let instance = self.stock.instance(pool).filter(|instance| instance.lockable)?;
        Some((pool, key, &instance.pages()[key]))
    }

    pub(crate) fn lock_page(&mut self, pool: usize, key: u32) {
        self.stock.instance_mut(pool).lock_page(key);
        self.gates.follow(&self.stock);
    }

    pub(crate) fn unlock_page(&mut self, pool: usize, key: u32) {
        self.stock.unlock_page(pool, key);
        self.gates.follow(&self.stock);
    }

    /// Notes a use on another lane. Returns true if it is the first there.
    pub(crate) fn use_on(&mut self, slot: &Slot<R>, lane: u32) -> bool {
        self.holds.use_on(slot.id(), self.slots.record(slot), lane)
    }

    pub(crate) fn use_in(&mut self, slot: &Slot<R>, scope: &Arc<ScopeState>) -> Result<(), Error> {
        self.holds.use_in(slot.id(), self.slots.record(slot), scope)
    }

    /// Notes a use on the allocation's own stream. That cancels a move by compaction and, if the
    /// stream is capturing, makes the graph hold the allocation.
    pub(crate) fn touch(&mut self, slot: &Slot<R>) {
        self.holds.touch(slot.id(), self.slots.record(slot));
    }

    /// Marks the page of a new, unused allocation as unusable. The page leaves its pool as soon as
    /// it is idle.
    pub(crate) fn condemn_page(&mut self, slot: &Slot<R>) {
        self.holds.forget_users(slot.id());
        let record = *self.slots.record(slot);
        self.stock.instance_mut(record.pool.into()).make_single_use(record.block.page);
    }

    /// Has the stream join a capture, unless it is in one.
    pub(crate) fn join_capture(&mut self, graph: &Arc<ScopeState>) {
        self.holds.join_capture(&mut self.stock, graph);
        self.gates.follow(&self.stock);
    }

    pub(crate) fn leave_capture(&mut self) {
        self.holds.leave_capture(&mut self.stock);
        self.gates.follow(&self.stock);
    }
}
