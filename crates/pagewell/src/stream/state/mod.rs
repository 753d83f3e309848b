//! The state behind a lane's lock, and the operations that involve several of its parts: a reserve
//! and a free.

#[cfg(feature = "std")]
mod checks;
mod uses;
mod views;

use core::time::Duration;

pub(crate) use self::views::Contents;
#[cfg(feature = "std")]
pub(crate) use self::views::Entry;
use super::ask::Ask;
use super::gates::{Gates, Visit};
use super::gauge::Level;
use super::holds::Holds;
use super::hooks::{AfterDrop, Freed, ManagerHooks, ManagerRef};
use super::instance::{Instance, PageEntry};
use super::ledger::Ledger;
use super::slot::{
    AT_START, Allocation, CHECKED, HAS_USERS, MARGINS, PINNED, Record, Slots, WHOLE,
};
use super::stock::Stock;
use crate::pool::Block;
use crate::request::Checking;
use crate::storage::PageId;
use crate::sync::Arc;

pub(crate) struct LaneState<R> {
    pub(super) slots: Slots<R>,
    pub(crate) stock: Stock<R>,
    pub(crate) ledger: Ledger,
    pub(crate) holds: Holds,
    pub(crate) gates: Gates,
    /// While the lane is in the change list: the link to the lane before it.
    pub(super) changed: Option<u32>,
    pub(super) manager: ManagerRef,
}

/// A reserve.
impl<R> LaneState<R> {
    pub(super) fn new(index: u32, manager: ManagerRef) -> Self {
        Self {
            slots: Slots::new(),
            stock: Stock::new(),
            ledger: Ledger::new(index),
            holds: Holds::default(),
            gates: Gates::default(),
            changed: None,
            manager,
        }
    }

    #[inline(always)]
    pub(super) fn hit(
        &mut self,
        serial: u32,
        pool: usize,
        size: u64,
        len: u64,
    ) -> Option<Allocation<R>> {
        if !self.gates.admits(self.ledger.reserves()) || self.ledger.serial() != Some(serial) {
            return None;
        }
        let (instance, record) = (self.stock.find_instance(pool)?, self.slots.next_record()?);
        instance.pool.reserve_into(size, &mut record.block)?;
        record.label = 0;
        record.pool = pool as u16;
        record.flags = 0;
        record.align_bits = 0;
        let level = Level { count: 1, bytes: len, padding: record.block.size - len };
        instance.enter(record.block.page);
        instance.reserves += 1;
        instance.gauge.add(level);
        self.ledger.add(level, 0);
        Some(self.slots.take(self.ledger.next_id(), len))
    }

    /// The slow path of a hit: serves a routed request from the memory that the lane has. Tables
    /// may grow only if `missed` is set, so that a hit never allocates on the heap.
    pub(crate) fn place(&mut self, ask: &Ask<'_>, missed: bool) -> Option<Allocation<R>> {
        let (wanted, tick) = ((ask.request.size, ask.request.align), self.stock.tick());
        self.place_with(ask, missed, |instance| instance.find_aligned(wanted, ask.size, tick))
    }

    /// Like `place` for a hit, but the only page of the stream's pool that it uses is `page`.
    pub(crate) fn place_in_page(&mut self, ask: &Ask<'_>, page: PageId) -> Option<Allocation<R>> {
        let is_plain = self.holds.capture().is_none();
        self.place_with(ask, false, |instance| {
            let may_take = is_plain && ask.request.align <= instance.alignment;
            may_take.then(|| instance.take_page(page, ask.size))?
        })
    }

    fn place_with(
        &mut self,
        ask: &Ask<'_>,
        missed: bool,
        find: impl FnOnce(&mut Instance<R>) -> Option<Block>,
    ) -> Option<Allocation<R>> {
        self.stock.instance(ask.pool)?;
        if !self.slots.has_spare()
            || !missed && self.ledger.labels.find(ask.request.label).is_none()
        {
            return None;
        }
        if let Some(block) = self.holds.take_from_scope(&mut self.stock, ask) {
            return Some(self.commit_reused(ask, block, missed));
        }
        let block = find(self.stock.instance_mut(ask.pool))?;
        self.stock.instance_mut(ask.pool).enter(block.page);
        Some(self.commit_entered(ask, block, missed))
    }

    /// Serves a request that missed from its scope's blocks and the holes between them.
    pub(super) fn place_in_run(&mut self, ask: &Ask<'_>, oversized: bool) -> Option<Allocation<R>> {
        let block = self.holds.take_run(&mut self.stock, ask, oversized)?;
        Some(self.commit_reused(ask, block, true))
    }

    /// Serves a request that missed with a block that the backing found.
    pub(crate) fn place_at(&mut self, ask: &Ask<'_>, block: Block) -> Allocation<R> {
        self.stock.instance_mut(ask.pool).enter(block.page);
        self.commit_entered(ask, block, true)
    }

    /// Adds `page` to a pool, and makes an allocation that covers it and never moves. The page
    /// starts with a size of zero in the accounts.
    pub(crate) fn place_whole(&mut self, ask: &Ask<'_>, mut page: PageEntry<R>) -> Allocation<R> {
        page.single_use = true;
        self.stock.instance_mut(ask.pool).lockable = false;
        let key = self.stock.instance_mut(ask.pool).add_page(page, 0);
        let allocation = self.place_at(ask, Block::new(key, 0, 0));
        self.slots.record(&allocation).flags |= PINNED | WHOLE;
        allocation
    }

    /// Gives an allocation from `place_whole` a new length, and its page a new size.
    pub(crate) fn resize_whole(&mut self, allocation: &mut Allocation<R>, len: u64, size: u64) {
        let mut record = *self.slots.record(allocation);
        self.count_out(allocation.len(), &record);
        record.block.size = size;
        *self.slots.record(allocation) = record;
        self.slots.set_len(allocation, len);
        self.count_in(len, &record);
        self.stock.instance_mut(record.pool.into()).resize_page(record.block.page, size);
    }

    fn commit_entered(&mut self, ask: &Ask<'_>, block: Block, missed: bool) -> Allocation<R> {
        let request = ask.request;
        let (label, align_bits) =
            (self.ledger.labels.intern(request.label), request.align.ilog2() as u8);
        let mut record = Record { block, label, pool: ask.pool as u16, flags: 0, align_bits };
        let mut len = request.size;
        if let Checking::WithMargins { keeps_page_starts } = request.checking {
            record.flags = MARGINS | CHECKED | PINNED;
            len -= self.stock.margins_of(&record).total();
            if keeps_page_starts && self.stock.instance_mut(ask.pool).pool.gives_whole_pages() {
                record.flags |= AT_START;
            }
        }
        let instance = self.stock.instance_mut(ask.pool);
        instance.reserves += 1;
        instance.misses += u64::from(missed);
        self.count_in(len, &record);
        *self.slots.next_record().expect("a slot is spare") = record;
        let allocation = self.slots.take(self.ledger.next_id(), len);
        self.holds.join_scope_at_birth(allocation.id(), self.slots.record(&allocation), request);
        allocation
    }

    /// Commits a block that earlier commands of the request's scope use. They will overwrite any
    /// poison, so the check mode cannot watch it.
    fn commit_reused(&mut self, ask: &Ask<'_>, block: Block, missed: bool) -> Allocation<R> {
        let allocation = self.commit_entered(ask, block, missed);
        self.slots.record(&allocation).flags &= !CHECKED;
        allocation
    }

    fn count_in(&mut self, len: u64, record: &Record) {
        let level = Level::one(len, record.block.size);
        self.stock.instance_mut(record.pool.into()).gauge.add(level);
        self.ledger.add(level, record.label);
    }
}

/// A free.
impl<R> LaneState<R> {
    /// Called when the last claim on an allocation has ended.
    #[inline(always)]
    pub(super) fn unclaimed(&mut self, id: u64, len: u64, record: &Record) -> Option<AfterDrop> {
        if record.flags & (HAS_USERS | WHOLE) != 0
            || record.label != 0
            || self.gates.watches_frees()
        {
            return self.unclaimed_slowly(id, len, record);
        }
        let level = Level { count: 1, bytes: len, padding: record.block.size - len };
        self.ledger.remove(level, 0);
        if !self.stock.free_live(record.pool.into(), &record.block, level) {
            return None;
        }
        self.after_drop(Freed::Unchecked, id)
    }

    #[inline(never)]
    fn unclaimed_slowly(&mut self, id: u64, len: u64, record: &Record) -> Option<AfterDrop> {
        self.count_out(len, record);
        let latest = self.ledger.latest_id();
        let freed = self.holds.free_when_unused(&mut self.stock, (id, len), *record, latest);
        self.after_drop(freed, id)
    }

    #[inline(never)]
    fn after_drop(&mut self, freed: Freed, id: u64) -> Option<AfterDrop> {
        let (record, service) = (self.gates.is_recording(), self.needs_service());
        let check = self.gates.is_checking().then_some(freed);
        let manager = (record || service || check.is_some()).then(|| self.manager()).flatten();
        if self.ledger.live().count == 0 {
            self.manager.strong = None;
        }
        manager.map(|manager| AfterDrop { manager, id, record, check, service })
    }

    fn count_out(&mut self, len: u64, record: &Record) {
        let level = Level::one(len, record.block.size);
        self.stock.instance_mut(record.pool.into()).gauge.remove(level);
        self.ledger.remove(level, record.label);
    }

    /// The id and the size of a pending block, if the check mode watches it.
    pub(crate) fn checked_pending(&self, key: u32) -> Option<(u64, u64)> {
        let pending = &self.holds.pending()[key];
        (pending.record.flags & CHECKED != 0).then_some((pending.id, pending.record.block.size))
    }

    /// Frees a pending block that waits for nothing more.
    pub(crate) fn free_pending(&mut self, key: u32) {
        self.holds.free_pending(&mut self.stock, key);
    }

    /// Takes the blocks of the scopes that have ended, and frees each or queues it for its next
    /// hold.
    pub(crate) fn reap_scopes(&mut self) {
        self.holds.reap_scopes(&mut self.stock, self.ledger.latest_id());
    }
}

/// When the lane turns to the manager.
impl<R> LaneState<R> {
    /// Asks the lane to see whether a cleanup pass is due, after some more reserves or at a time.
    pub(crate) fn schedule_visit(&mut self, reserves: u64, deadline: Option<Duration>) {
        self.gates.visit_at(self.ledger.reserves().saturating_add(reserves), deadline);
    }

    pub(crate) fn put_visit_off(&mut self) {
        self.gates.put_visit_off(self.ledger.reserves());
    }

    pub(crate) fn next_visit(&mut self) -> Visit {
        self.gates.next_visit(self.ledger.reserves())
    }

    /// Sets the allowances under the caps. `own` is the lane's share of `max_cached`.
    ///
    /// `of_pool` is called for each instance, with the pool's number, the bytes that count against
    /// its allowance, and whether all lanes share those bytes, as in a virtual pool. It returns the
    /// instance's allowance, and the size of the largest page that the instance may cache.
    pub(crate) fn set_allowances(
        &mut self,
        own: u64,
        of_pool: impl Fn(usize, u64, bool) -> (u64, u64),
    ) {
        for (pool, instance) in self.stock.instances_mut() {
            (instance.allowance, instance.largest_cached) =
                of_pool(pool, instance.cached_bound(), instance.pool.range().is_some());
        }
        self.gates.set_allowance(own);
        self.gates.follow(&self.stock);
    }

    pub(crate) fn is_over_allowance(&self) -> bool {
        self.gates.is_over_allowance(&self.stock)
    }

    /// Whether the manager has work to do for this lane after a free.
    pub(crate) fn needs_service(&self) -> bool {
        self.stock.has_outgoing() || self.gates.is_closed() || self.is_over_allowance()
    }

    pub(crate) fn manager(&self) -> Option<Arc<dyn ManagerHooks>> {
        self.manager.weak.upgrade()
    }

    /// The manager's shared state, if the user has dropped the manager and this lane keeps it
    /// alive.
    pub(crate) fn closed_manager(&self) -> Option<Arc<dyn ManagerHooks>> {
        self.manager.strong.clone()
    }

    /// Notes that the user has dropped the manager. Until its last claim ends, the lane holds a
    /// strong reference to the shared state, which in turn owns the lane.
    pub(crate) fn close(&mut self) {
        self.manager.strong = self.manager().filter(|_| self.ledger.live().count > 0);
        self.gates.close();
    }
}
