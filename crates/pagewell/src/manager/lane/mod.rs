//! One stream's memory: its pools, pages and allocations, behind one short lock.

mod gauge;
mod holds;
mod instance;
mod labels;
pub(super) mod slot;

use alloc::vec::Vec;
use core::time::Duration;

pub(super) use self::gauge::{Gauge, Level};
pub(super) use self::holds::{Holds, Outgoing};
pub(super) use self::instance::{Backing, Instance, PageEntry};
use self::labels::Labels;
use self::slot::{SlotData, SlotRef, Slots, TAKEN, TIED};
use super::shared::Shared;
use crate::pool::Block;
use crate::request::{Lifetime, Request};
use crate::storage::{ComputeStorage, MemoryKind};
use crate::sync::{Arc, ShortGuard, ShortLock, Weak};

/// Apart from other lanes in the cache, so that their threads do not slow each other.
#[repr(align(128))]
pub(crate) struct Lane<S: ComputeStorage> {
    pub(crate) index: u32,
    pub(crate) shared: Weak<Shared<S>>,
    state: ShortLock<LaneState<S>>,
}

/// The pools of one kind and lifetime: consecutive instances, in order of size.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub(crate) kind: MemoryKind,
    pub(crate) lifetime: Lifetime,
    pub(crate) first: usize,
    /// The first pool's `up_to`.
    pub(crate) split: u64,
    pub(crate) alignment: u64,
    /// A larger request cannot fit in any page.
    pub(crate) largest: u64,
}

/// A request that has been routed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ask<'a> {
    pub(crate) request: &'a Request<'a>,
    pub(crate) lane: usize,
    pub(crate) pool: usize,
    /// The bytes to ask the pool for: aligned, and with room to align further.
    pub(crate) size: u64,
}

pub(crate) struct LaneState<S: ComputeStorage> {
    pub(crate) slots: Slots<S>,
    pub(crate) routes: Vec<Route>,
    pub(crate) pools: Vec<Instance<S>>,
    pub(crate) gauge: Gauge,
    pub(crate) labels: Labels,
    pub(crate) holds: Holds<S>,
    /// The serial of the stream that has the lane; `None` once it is retired.
    pub(crate) serial: Option<u32>,
    /// Rises with every free. A fence recorded at tick `t` covers the frees up to `t`.
    pub(crate) tick: u64,
    pub(crate) reserves: u64,
    first_id: u64,
    /// From this many reserves on, the fast path is closed. Zero while every reserve needs care.
    careful_at: u64,
    /// Every free needs care.
    watched: bool,
    /// A cleanup pass may be due at this many reserves, or at this time.
    pub(crate) visit_at: u64,
    pub(crate) deadline: Option<Duration>,
    /// The clock is next read at this many reserves.
    clock_at: u64,
    /// This lane's share of `max_cached`.
    pub(crate) allowance: u64,
    pub(crate) recording: bool,
    /// Threads that are serving a miss on this lane.
    pub(crate) missing: u32,
    /// The manager is gone, so this keeps the shared state for the handles that are left.
    pub(crate) keep_alive: Option<Arc<Shared<S>>>,
    pub(crate) closed: bool,
}

/// With timed cleanup, the clock is read once in this many reserves.
const CLOCK_STRIDE: u64 = 16;

impl<S: ComputeStorage> Lane<S> {
    pub(crate) fn new(index: u32, shared: Weak<Shared<S>>) -> Self {
        let state = LaneState {
            slots: Slots::new(),
            routes: Vec::new(),
            pools: Vec::new(),
            gauge: Gauge::default(),
            labels: Labels::default(),
            holds: Holds::default(),
            serial: None,
            tick: 0,
            reserves: 0,
            first_id: u64::from(index) << 52,
            careful_at: 0,
            watched: false,
            visit_at: 0,
            deadline: None,
            clock_at: 0,
            allowance: u64::MAX,
            recording: false,
            missing: 0,
            keep_alive: None,
            closed: false,
        };
        Self { index, shared, state: ShortLock::new(state) }
    }

    #[inline]
    pub(crate) fn lock(&self) -> ShortGuard<'_, LaneState<S>> {
        self.state.lock()
    }
}

impl<S: ComputeStorage> LaneState<S> {
    /// The fast path of a reserve that has no label or scope.
    #[inline(always)]
    pub(crate) fn hit(&mut self, request: &Request<'_>) -> Option<SlotRef<S>> {
        let route = self.route(request)?;
        let plain = request.size <= route.largest
            && request.align <= route.alignment
            && request.align.is_power_of_two();
        if !plain
            || self.reserves >= self.careful_at
            || self.serial != Some(request.stream.serial)
            || !self.slots.has_spare()
        {
            return None;
        }
        let (pool, size) = (
            self.pool_for(route, request.size),
            (request.size.saturating_sub(1) | (route.alignment - 1)) + 1,
        );
        let block = self.pools[pool].pool.reserve(size)?;
        Some(self.commit(pool, block, request.size, 0, 0))
    }

    /// The fast path of a last drop. Returns false if the slot needs more care. Afterwards there
    /// may be a page in the outbox.
    #[inline(always)]
    pub(crate) fn free_plain(&mut self, slot: SlotRef<S>) -> bool {
        let data = *self.slots.data(slot);
        if data.holds != 0 || data.flags & TIED != 0 || self.watched {
            return false;
        }
        self.count_out(slot, &data);
        self.slots.give_back(slot);
        self.free_block(data.pool.into(), data.block);
        true
    }

    #[inline(always)]
    pub(crate) fn route(&self, request: &Request<'_>) -> Option<&Route> {
        self.routes
            .iter()
            .find(|route| route.kind == request.kind && route.lifetime == request.lifetime)
    }

    #[inline(always)]
    pub(crate) fn pool_for(&self, route: &Route, size: u64) -> usize {
        // The first step is arithmetic, because a branch on the size is often mispredicted.
        let mut pool = route.first + usize::from(size > route.split);
        while size > self.pools[pool].up_to {
            pool += 1;
        }
        pool
    }

    /// Routes a request whose alignment is a power of two, unless it is too large for any page or
    /// its route is not yet known.
    pub(crate) fn ask<'a>(&self, request: &'a Request<'a>) -> Option<Ask<'a>> {
        let route = self.route(request)?;
        let padded =
            request.size.max(1).checked_add(request.align.saturating_sub(route.alignment))?;
        let size =
            Some(padded).filter(|&size| size <= route.largest)?.next_multiple_of(route.alignment);
        Some(Ask {
            request,
            lane: request.stream.lane as usize,
            pool: self.pool_for(route, padded),
            size,
        })
    }

    /// Turns a block into an allocation. A slot must be spare.
    #[inline(always)]
    pub(crate) fn commit(
        &mut self,
        pool: usize,
        block: Block,
        len: u64,
        label: u16,
        align_bits: u8,
    ) -> SlotRef<S> {
        let instance = &mut self.pools[pool];
        instance.enter(block.page);
        instance.reserves += 1;
        self.reserves += 1;
        let data = SlotData { block, holds: 0, label, pool: pool as u16, flags: TAKEN, align_bits };
        let slot = self.slots.take(self.first_id + self.reserves, len, data);
        self.count_in(slot, &data);
        slot
    }

    #[inline(always)]
    pub(crate) fn count_in(&mut self, slot: SlotRef<S>, data: &SlotData) {
        let level = Level::one(slot.len(), data.block.size);
        self.pools[usize::from(data.pool)].gauge.add(level);
        self.gauge.add(level);
        if let Some(label) = self.labels.get_mut(data.label) {
            (label.count, label.bytes) = (label.count + 1, label.bytes + level.bytes);
        }
    }

    #[inline(always)]
    pub(crate) fn count_out(&mut self, slot: SlotRef<S>, data: &SlotData) {
        let level = Level::one(slot.len(), data.block.size);
        self.pools[usize::from(data.pool)].gauge.remove(level);
        self.gauge.remove(level);
        if let Some(label) = self.labels.get_mut(data.label) {
            (label.count, label.bytes) = (label.count - 1, label.bytes - level.bytes);
        }
    }

    /// Gives a block back to its pool, for this stream to reuse at once.
    #[inline(always)]
    pub(crate) fn free_block(&mut self, pool: usize, block: Block) {
        self.tick += 1;
        self.pools[pool].pool.free(block, self.tick);
        self.leave_page(pool, block.page);
    }

    #[inline(always)]
    pub(crate) fn leave_page(&mut self, pool: usize, key: u32) {
        let instance = &mut self.pools[pool];
        if instance.leave(key, self.tick) && instance.expels(key) {
            self.expel(pool, key);
        }
    }

    #[cold]
    fn expel(&mut self, pool: usize, key: u32) {
        let page = self.pools[pool].remove_page(key);
        self.holds.outbox.push(Outgoing::Page { pool, page });
    }

    /// Serves a routed request from what the lane has, with every care. For a miss, `grow` gives
    /// the lane, so that tables can grow.
    pub(crate) fn place(&mut self, ask: &Ask<'_>, grow: Option<&Lane<S>>) -> Option<SlotRef<S>> {
        if let Some(lane) = grow {
            self.prepare(ask, lane);
        }
        if !self.slots.has_spare()
            || (grow.is_none() && self.labels.find(ask.request.label).is_none())
        {
            return None;
        }
        if let Some(block) = self.take_parked(ask) {
            let slot = self.finish(ask, block, grow.is_some());
            self.pools[ask.pool].leave(block.page, 0);
            return Some(slot);
        }
        let block = self.pools[ask.pool].find_unlocked(ask.size)?;
        Some(self.finish(ask, block, grow.is_some()))
    }

    pub(crate) fn prepare(&mut self, ask: &Ask<'_>, lane: &Lane<S>) {
        self.slots.prepare(lane);
        self.pools[ask.pool].pool.get_mut().prepare();
    }

    /// Commits a block to a routed request, and ties it to the scope that it is made in.
    pub(crate) fn finish(&mut self, ask: &Ask<'_>, block: Block, missed: bool) -> SlotRef<S> {
        let request = ask.request;
        let label = self.labels.intern(request.label);
        let slot = self.commit(ask.pool, block, request.size, label, request.align.ilog2() as u8);
        self.pools[ask.pool].misses += u64::from(missed);
        self.tie_at_birth(slot, request);
        slot
    }

    /// Where a slot's bytes start in their page: the block's start, aligned as was asked.
    pub(crate) fn offset_of(&self, data: &SlotData) -> u64 {
        let address = u64::from(self.pools[usize::from(data.pool)].pages[data.block.page].address);
        (address + data.block.offset).next_multiple_of(1 << data.align_bits) - address
    }

    /// Whether a cleanup pass may be due. `now` is called only if passes are timed.
    pub(crate) fn visit_is_due(&mut self, now: impl FnOnce() -> Duration) -> bool {
        if self.reserves < self.careful_at {
            return false;
        }
        self.clock_at = self.reserves + CLOCK_STRIDE;
        self.refresh();
        self.reserves >= self.visit_at || self.deadline.is_some_and(|deadline| now() >= deadline)
    }

    /// Whether the central state has work to do for this lane after a free.
    pub(crate) fn needs_tending(&self) -> bool {
        let over = |instance: &Instance<S>| instance.cached_bound() > instance.allowance;
        let over_caps = || {
            self.pools.iter().any(over)
                || self.pools.iter().map(Instance::cached_bound).sum::<u64>() > self.allowance
        };
        !self.holds.outbox.is_empty() || self.closed || (self.watched && over_caps())
    }

    /// Opens or closes the fast paths, after a change to what they skip.
    pub(crate) fn refresh(&mut self) {
        let always = self.recording || self.holds.capture.is_some();
        let locked = self.pools.iter().any(|instance| !instance.locks.is_empty());
        let clock = self.deadline.map_or(u64::MAX, |_| self.clock_at);
        self.careful_at = if always || locked { 0 } else { self.visit_at.min(clock) };
        let capped = self.allowance != u64::MAX
            || self.pools.iter().any(|instance| instance.allowance != u64::MAX);
        self.watched = always || capped || self.closed;
    }
}
