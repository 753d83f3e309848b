//! One stream's memory behind one short lock: the hit, and the plain free.

use alloc::vec::Vec;

use super::gates::Gates;
use super::gauge::{Gauge, Level};
use super::holds::{Holds, Outgoing};
use super::host::{AfterDrop, Host, HostRef};
use super::instance::{Instance, PageEntry};
use super::labels::Labels;
use super::slot::{Allocation, HAS_USERS, PINNED, Record, Slots, WHOLE};
use crate::error::Error;
use crate::pool::Block;
use crate::request::Request;
use crate::sync::{Arc, AtomicU32, AtomicUsize, Ordering, ShortGuard, ShortLock};

/// The lanes that have changed since the last census: a stack that is linked through them. A lane
/// joins it at its first change, without waiting, and touches nothing shared after that.
#[derive(Default)]
pub(super) struct ChangeList {
    /// The number of the last lane to join, plus one.
    head: AtomicU32,
    /// The latest tick that a census has seen. A lane that joins catches up with it, so that ages
    /// can be compared across lanes.
    tick: AtomicUsize,
}

impl ChangeList {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.head.load(Ordering::Acquire) == 0
    }

    pub(super) fn take(&self) -> Option<u32> {
        self.head.swap(0, Ordering::AcqRel).checked_sub(1)
    }
}

/// Apart from other lanes in the cache, so that their threads do not slow each other.
#[repr(align(128))]
pub(crate) struct Lane<R> {
    state: ShortLock<LaneState<R>>,
    index: u32,
    changes: Arc<ChangeList>,
}

/// A request that has been routed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ask<'a> {
    pub(crate) request: &'a Request<'a>,
    pub(crate) lane: u32,
    pub(crate) pool: usize,
    /// The bytes to ask the pool for: aligned, and with room to align further.
    pub(crate) size: u64,
}

pub(crate) struct LaneState<R> {
    pub(super) slots: Slots<R>,
    /// By pool. An instance is made at the stream's first request to its pool.
    pub(super) pools: Vec<Option<Instance<R>>>,
    pub(super) gauge: Gauge,
    /// The fewest live bytes since the last census.
    pub(super) low: u64,
    pub(super) labels: Labels,
    pub(super) holds: Holds<R>,
    /// The serial of the stream that has the lane; `None` once it is retired.
    pub(crate) serial: Option<u32>,
    /// Rises with every free. A fence recorded at tick `t` covers the frees up to `t`.
    tick: u64,
    /// A tick before which all work is known to be done. It keeps up with `tick` until the next free.
    settled_at: u64,
    pub(super) reserves: u64,
    first_id: u64,
    /// Allocations up to this id were made on an earlier stream that had the lane.
    inherited_up_to: u64,
    pub(super) gates: Gates,
    /// While the lane is in the change list: the link to the lane before it.
    changed: Option<u32>,
    pub(super) host: HostRef,
}

impl<R> Lane<R> {
    pub(super) fn new(index: u32, host: HostRef, changes: Arc<ChangeList>) -> Arc<Self> {
        let state = LaneState {
            slots: Slots::new(),
            pools: Vec::new(),
            gauge: Gauge::default(),
            low: 0,
            labels: Labels::default(),
            holds: Holds::default(),
            serial: None,
            tick: 0,
            settled_at: 0,
            reserves: 0,
            first_id: u64::from(index) << 52,
            inherited_up_to: 0,
            gates: Gates::default(),
            changed: None,
            host,
        };
        Arc::new(Self { state: ShortLock::new(state), index, changes })
    }

    pub(crate) fn index(&self) -> u32 {
        self.index
    }

    /// Locks the lane, and puts it in the change list.
    #[inline(always)]
    pub(crate) fn lock(&self) -> ShortGuard<'_, LaneState<R>> {
        let mut state = self.state.lock();
        if state.changed.is_none() {
            self.join_change_list(&mut state);
        }
        state
    }

    #[cold]
    fn join_change_list(&self, state: &mut LaneState<R>) {
        state.changed = Some(self.changes.head.swap(self.index + 1, Ordering::AcqRel));
        state.skip_to(state.tick.max(self.changes.tick.load(Ordering::Relaxed) as u64));
    }

    /// Locks the lane for something that changes no counter and no hole.
    #[inline]
    pub(crate) fn peek(&self) -> ShortGuard<'_, LaneState<R>> {
        self.state.lock()
    }

    /// The fast path of a reserve that has no label, scope or alignment of its own. `size` is `len`
    /// rounded up to the pool's alignment.
    #[inline(never)]
    pub(crate) fn hit(
        &self,
        serial: u32,
        pool: usize,
        size: u64,
        len: u64,
    ) -> Option<Allocation<R>> {
        self.lock().hit(serial, pool, size, len)
    }

    /// Locks the lane with room for one more allocation.
    pub(crate) fn lock_for(&self, ask: &Ask<'_>) -> ShortGuard<'_, LaneState<R>> {
        let mut state = self.lock();
        self.make_room_for(&mut state, ask);
        state
    }

    fn make_room_for(&self, state: &mut LaneState<R>, ask: &Ask<'_>) {
        // SAFETY: both callers pass this lane's state, and a lane is only ever made in an `Arc`.
        unsafe { state.slots.prepare(self) };
        state.instance_mut(ask.pool).pool.prepare();
    }

    /// Serves a request that has missed from what the lane has now, or gives the reason why its pool is
    /// out of service. If it serves nothing, the next census need not read the lane.
    ///
    /// If `oversized`, it may have any page that only its own scope holds, however large.
    pub(crate) fn place_miss(
        &self,
        ask: &Ask<'_>,
        oversized: bool,
    ) -> Result<Option<Allocation<R>>, Error> {
        let mut state = self.peek();
        self.make_room_for(&mut state, ask);
        let allocation = state.place(ask, true).or_else(|| {
            state.take_run(ask, oversized).map(|block| state.commit_entered(ask, block, true))
        });
        if allocation.is_some() && state.changed.is_none() {
            self.join_change_list(&mut state);
        }
        match state.instance_mut(ask.pool).pool.failure().filter(|_| allocation.is_none()) {
            Some(why) => Err(Error::PoolFailed { cause: why.into() }),
            None => Ok(allocation),
        }
    }

    /// Takes the lane out of the change list, and returns the next one in it.
    pub(super) fn visit_changed(&self, visit: impl FnOnce(&mut LaneState<R>)) -> Option<u32> {
        let mut state = self.state.lock();
        visit(&mut state);
        // Where this truncates, only the order of ages across lanes suffers.
        let tick = (state.tick as usize).max(self.changes.tick.load(Ordering::Relaxed));
        self.changes.tick.store(tick, Ordering::Relaxed);
        state.changed.take()?.checked_sub(1)
    }
}

impl<R> LaneState<R> {
    #[inline(always)]
    fn hit(&mut self, serial: u32, pool: usize, size: u64, len: u64) -> Option<Allocation<R>> {
        if self.reserves >= self.gates.slow_from || self.serial != Some(serial) {
            return None;
        }
        let (instance, record) = (self.pools.get_mut(pool)?.as_mut()?, self.slots.next_record()?);
        instance.pool.reserve_into(size, &mut record.block)?;
        (record.label, record.pool, record.flags, record.align_bits) = (0, pool as u16, 0, 0);
        let level = Level { count: 1, bytes: len, padding: record.block.size - len };
        instance.enter(record.block.page);
        instance.reserves += 1;
        instance.gauge.add(level);
        self.gauge.add(level);
        self.reserves += 1;
        Some(self.slots.take(self.latest_id(), len))
    }

    #[inline(always)]
    pub(super) fn latest_id(&self) -> u64 {
        self.first_id + self.reserves
    }

    /// Called when the last claim on an allocation has ended.
    #[inline(always)]
    pub(super) fn unclaimed(&mut self, id: u64, len: u64, record: &Record) -> Option<AfterDrop> {
        if record.flags & (HAS_USERS | WHOLE) != 0 || record.label != 0 || self.gates.watched {
            return self.unclaimed_slowly(id, len, record);
        }
        let (pool, block, tick) = (usize::from(record.pool), &record.block, self.next_tick());
        let level = Level { count: 1, bytes: len, padding: block.size - len };
        self.gauge.remove(level);
        self.low = self.low.min(self.gauge.now().bytes);
        let instance = self.instance_mut(pool);
        instance.gauge.remove(level);
        instance.pool.free(block, tick);
        if !instance.leave(block.page, tick) {
            return None;
        }
        self.expel(pool, block.page);
        self.after_drop(id)
    }

    #[inline(never)]
    fn unclaimed_slowly(&mut self, id: u64, len: u64, record: &Record) -> Option<AfterDrop> {
        self.count_out(len, record);
        self.free_when_unused(id, len, *record);
        self.after_drop(id)
    }

    #[inline(never)]
    fn after_drop(&mut self, id: u64) -> Option<AfterDrop> {
        let (record, service) = (self.gates.recording.then_some(id), self.needs_service());
        let host = (record.is_some() || service).then(|| self.host()).flatten();
        if self.gauge.now().count == 0 {
            self.host.strong = None;
        }
        host.map(|host| AfterDrop { host, record, service })
    }

    fn count_in(&mut self, len: u64, record: &Record) {
        let level = Level::one(len, record.block.size);
        self.instance_mut(record.pool.into()).gauge.add(level);
        self.gauge.add(level);
        if let Some(label) = self.labels.get_mut(record.label) {
            (label.count, label.bytes) = (label.count + 1, label.bytes + level.bytes);
        }
    }

    fn count_out(&mut self, len: u64, record: &Record) {
        let level = Level::one(len, record.block.size);
        self.instance_mut(record.pool.into()).gauge.remove(level);
        self.gauge.remove(level);
        self.low = self.low.min(self.gauge.now().bytes);
        if let Some(label) = self.labels.get_mut(record.label) {
            (label.count, label.bytes) = (label.count - 1, label.bytes - level.bytes);
        }
    }

    /// Gives a block back to its pool, for this stream to reuse at once or after its capture.
    pub(super) fn free_block(&mut self, pool: usize, block: Block) {
        if self.holds.capture.is_some() {
            return self.holds.withheld.blocks.push((pool, block));
        }
        let tick = self.next_tick();
        let instance = self.instance_mut(pool);
        instance.pool.free(&block, tick);
        if instance.leave(block.page, tick) {
            self.expel(pool, block.page);
        }
    }

    #[cold]
    pub(super) fn expel(&mut self, pool: usize, key: u32) {
        let page = self.instance_mut(pool).remove_page(key);
        self.holds.outbox.push(Outgoing::Page { pool, page });
    }

    /// Serves a routed request from what the lane has, by the slow path. Unless it has `missed`, no
    /// table grows.
    pub(crate) fn place(&mut self, ask: &Ask<'_>, missed: bool) -> Option<Allocation<R>> {
        self.instance(ask.pool)?;
        if !self.slots.has_spare() || !missed && self.labels.find(ask.request.label).is_none() {
            return None;
        }
        if let Some(block) = self.take_from_scope(ask) {
            return Some(self.commit_entered(ask, block, missed));
        }
        let (wanted, tick) = ((ask.request.size, ask.request.align), self.tick);
        let block = self.instance_mut(ask.pool).find_aligned(wanted, ask.size, tick)?;
        self.instance_mut(ask.pool).enter(block.page);
        Some(self.commit_entered(ask, block, missed))
    }

    /// Serves a request that missed with a block that the backing found.
    pub(crate) fn place_at(&mut self, ask: &Ask<'_>, block: Block) -> Allocation<R> {
        self.instance_mut(ask.pool).enter(block.page);
        self.commit_entered(ask, block, true)
    }

    /// Makes an allocation that is the whole of a page of no bytes, and that never moves.
    pub(crate) fn place_whole(&mut self, ask: &Ask<'_>, mut page: PageEntry<R>) -> Allocation<R> {
        (page.single_use, self.instance_mut(ask.pool).lockable) = (true, false);
        let key = self.instance_mut(ask.pool).add_page(page, 0);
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
        self.instance_mut(record.pool.into()).resize_page(record.block.page, size);
    }

    fn commit_entered(&mut self, ask: &Ask<'_>, block: Block, missed: bool) -> Allocation<R> {
        let request = ask.request;
        let (label, align_bits) = (self.labels.intern(request.label), request.align.ilog2() as u8);
        let record = Record { block, label, pool: ask.pool as u16, flags: 0, align_bits };
        let instance = self.instance_mut(ask.pool);
        instance.reserves += 1;
        instance.misses += u64::from(missed);
        self.reserves += 1;
        self.count_in(request.size, &record);
        *self.slots.next_record().expect("a slot is spare") = record;
        let allocation = self.slots.take(self.latest_id(), request.size);
        self.join_scope_at_birth(&allocation, request);
        allocation
    }

    pub(crate) fn instance(&self, pool: usize) -> Option<&Instance<R>> {
        self.pools.get(pool)?.as_ref()
    }

    #[inline(always)]
    pub(crate) fn instance_mut(&mut self, pool: usize) -> &mut Instance<R> {
        self.pools[pool].as_mut().expect("the lane has used the pool")
    }

    pub(crate) fn instances(&self) -> impl Iterator<Item = (usize, &Instance<R>)> {
        self.pools
            .iter()
            .enumerate()
            .filter_map(|(pool, instance)| Some((pool, instance.as_ref()?)))
    }

    pub(crate) fn add_instance(&mut self, pool: usize, instance: Instance<R>) {
        self.pools.resize_with(self.pools.len().max(pool + 1), || None);
        self.pools[pool] = Some(instance);
    }

    /// Takes back a block that was lent.
    pub(crate) fn end_loan(&mut self, pool: usize, block: Block) {
        self.instance_mut(pool).end_loan(block);
        self.free_block(pool, block);
    }

    /// Gives the lane to a stream.
    pub(crate) fn open(&mut self, serial: u32, is_recording: bool) {
        self.serial = Some(serial);
        self.inherited_up_to = self.latest_id();
        self.set_recording(is_recording);
    }

    /// Whether the stream that an allocation was made on is retired.
    pub(crate) fn has_outlived_stream(&self, id: u64) -> bool {
        self.serial.is_none() || id <= self.inherited_up_to
    }

    pub(crate) fn tick(&self) -> u64 {
        self.tick
    }

    /// A tick that no fence covers yet.
    #[inline(always)]
    pub(crate) fn next_tick(&mut self) -> u64 {
        self.tick += 1;
        self.tick
    }

    /// Raises the tick, although nothing is freed.
    pub(crate) fn skip_to(&mut self, tick: u64) {
        if self.is_settled() {
            self.settled_at = tick;
        }
        self.tick = tick;
    }

    /// Notes that all the work before `tick` is done.
    pub(crate) fn settle(&mut self, tick: u64) {
        self.settled_at = self.settled_at.max(tick);
    }

    /// Whether it is known that no work touches the lane's free memory.
    pub(super) fn is_settled(&self) -> bool {
        self.settled_at == self.tick
    }

    pub(crate) fn live(&self) -> Level {
        self.gauge.now()
    }

    pub(crate) fn host(&self) -> Option<Arc<dyn Host>> {
        self.host.weak.upgrade()
    }
}
