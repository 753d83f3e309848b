//! The one path by which memory leaves a pool, [`Central::evict`], and all that takes it but a miss:
//! the sweep, the caps and a trim.

use alloc::vec::Vec;

use super::central::{Central, Deferred};
use crate::backing::{Idle, keep_oldest};
use crate::budget::{Cap, UNCAPPED};
use crate::fences::Point;
use crate::policy::Schedule;
use crate::storage::ComputeStorage;
use crate::stream::Instance;

/// With several streams, each reports its reserves at least this often.
const REPORT_EVERY: u64 = 1 << 12;
/// The room under the caps is split among at most this many lanes, which bounds the cost of that.
const MAX_SHAREHOLDERS: usize = 64;

impl<S: ComputeStorage> Central<S> {
    pub(super) fn all_pools(&self) -> core::ops::Range<usize> {
        0..self.pools.specs().len()
    }

    /// The oldest idle pages of `pools` that `admit` lets through, as many as make up `wanted` bytes.
    pub(super) fn oldest_idle(
        &mut self,
        pools: impl IntoIterator<Item = usize>,
        wanted: u64,
        admit: impl Fn(&Idle) -> bool,
    ) -> Vec<Idle> {
        self.take_census();
        let of_pool = |pool| self.pools.backing_mut(pool).oldest_idle(wanted, &admit);
        let mut pages = pools.into_iter().flat_map(of_pool).collect();
        keep_oldest(&mut pages, wanted);
        pages
    }

    /// Takes pages from their lanes, and releases each once the device is done with it. One that has
    /// been used since it was listed is skipped. Returns the number evicted.
    pub(super) fn evict(&mut self, mut pages: Vec<Idle>) -> u64 {
        pages.sort_by_key(|idle| idle.pool);
        let evict =
            |pages: &[Idle]| self.pools.backing_mut(pages[0].pool).evict(&mut self.device, pages);
        let count = pages.chunk_by(|a, b| a.pool == b.pool).map(evict).sum();
        self.send_departures();
        if count > 0 {
            // A loan that has gone back may have emptied a page that cannot be cached.
            self.collect();
        }
        count
    }

    /// Evicts every idle page, and every mapping that nothing uses.
    pub(super) fn evict_all(&mut self) {
        // A loan that goes back may leave its page idle.
        while let pages = self.oldest_idle(self.all_pools(), u64::MAX, |_| true)
            && self.evict(pages) > 0
        {}
        self.all_pools()
            .for_each(|pool| self.pools.backing_mut(pool).evict_mappings(&mut self.device));
        self.send_departures();
    }

    /// The bytes that are on loan between lanes. When they fall, more pages may be idle.
    pub(super) fn lent(&mut self) -> u64 {
        self.take_census();
        self.census.tally(None).lent
    }

    /// Puts back what was evicted from a pool and is not yet released. Returns true if there was any.
    /// During a capture that is only what no work touches any more, since a graph might get it.
    pub(super) fn take_back(&mut self, pool: usize) -> bool {
        let first = |pool| Deferred::Release { pool, sequence: 0, ticket: 0 };
        let is_safe = |points: &[Point]| {
            !self.fences.in_capture() || points.iter().all(|&point| self.fences.is_done(point))
        };
        let queued = self.queue.range(first(pool)..first(pool + 1));
        let mut items: Vec<_> =
            queued.filter(|(_, points)| is_safe(points)).map(|(item, _)| item).collect();
        items.retain(|item| {
            matches!(*item, Deferred::Release { ticket, .. }
                if self.pools.backing_mut(pool).take_back(&mut self.device, ticket))
        });
        items.iter().for_each(|&item| self.queue.remove(item));
        !items.is_empty()
    }
}

/// Mark and sweep: a pass marks the idle pages, use clears a mark, and the next pass evicts what is
/// still marked.
impl<S: ComputeStorage> Central<S> {
    /// Runs a pass over the pools whose period has come round or, if `all`, over every pool.
    pub(super) fn run_passes(&mut self, all: bool) {
        self.take_census();
        let (reserves, now) = (self.census.tally(None).reserves, self.now());
        let due: Vec<usize> = self
            .all_pools()
            .filter(|&pool| all || self.schedules[pool].is_due(reserves, now))
            .collect();
        if due.is_empty() {
            return;
        }
        self.service();
        let mut swept = 0;
        for pool in due {
            let marked =
                self.oldest_idle([pool], u64::MAX, |idle| idle.marked && idle.is_dispensable());
            let count = self.evict(marked);
            self.take_census();
            // By the next pass these fences have most likely passed, so that sweep releases at once.
            let points = self.pools.backing_mut(pool).mark();
            points.into_iter().for_each(|point| _ = self.fences.passed(point));
            self.schedules[pool].note_pass(reserves, now, count > 0);
            swept += count;
        }
        event!(self.device, "cleanup: swept {swept} pages");
        self.device.activity.cleanup_passes += 1;
        self.device.activity.pages_swept += swept;
        if swept > 0 {
            let total = self.device.budget.total();
            self.footprint.relax(total.reserved - total.leaving);
        }
    }

    /// Tells a lane when to come and see whether a pass is due.
    pub(super) fn schedule_visit(&mut self, lane: u32) {
        self.take_census();
        let most = if self.roster.lanes() > 1 { REPORT_EVERY } else { u64::MAX };
        let due = self.schedules.iter().filter_map(Schedule::due_reserves).min();
        let left = due.map(|due| due.saturating_sub(self.census.tally(None).reserves).min(most));
        let deadline = self.schedules.iter().filter_map(Schedule::due_time).min();
        self.lanes[lane].peek().schedule_visit(left.unwrap_or(u64::MAX), deadline);
    }
}

/// `max_cached` and `max_parked`.
impl<S: ComputeStorage> Central<S> {
    /// Gives a lane its instance of a pool, which it does not have yet.
    pub(super) fn insert_instance(
        &mut self,
        lane: u32,
        pool: usize,
        instance: Instance<S::Resource>,
    ) {
        self.lanes[lane].lock().add_instance(pool, instance);
        self.set_allowances(lane, None);
        // The lane gets its share when the caps are next restored.
        self.inbox.over_allowance.extend(self.caps.active().next().map(|_| lane));
    }

    pub(super) fn set_max_cached(&mut self, cap: Option<u64>) {
        self.caps.set_overall(cap);
        self.shareholders.clear();
        (0..self.roster.lanes()).for_each(|lane| self.set_allowances(lane, None));
        self.enforce_caps();
    }

    /// Finishes what no longer waits, and restores the caps.
    pub(super) fn service_within_caps(&mut self) {
        self.service();
        self.restore_caps();
    }

    pub(super) fn restore_caps(&mut self) {
        if self.closed {
            self.evict_all();
        } else if self.caps.active().next().is_some() {
            self.take_census();
            if !self.inbox.over_allowance.is_empty() {
                self.enforce_caps();
            }
        }
    }

    fn enforce_caps(&mut self) {
        for Cap { bytes, accounts } in self.caps.active().cloned().collect::<Vec<_>>() {
            while let excess @ 1.. =
                self.cached(&accounts).saturating_sub(bytes.unwrap_or(UNCAPPED))
                && let pages =
                    self.oldest_idle(accounts.iter().copied(), excess, |idle| !idle.preallocated)
                && self.evict(pages) > 0
            {}
        }
        self.take_census();
        let askers = core::mem::take(&mut self.inbox.over_allowance);
        if self.shareholders.len() + askers.len() > MAX_SHAREHOLDERS {
            core::mem::take(&mut self.shareholders)
                .iter()
                .for_each(|&lane| self.set_allowances(lane, None));
        }
        self.shareholders.extend(askers);
        let shares = self.shareholders.len() as u64;
        self.shareholders.iter().for_each(|&lane| self.set_allowances(lane, Some(shares)));
    }

    fn cached(&mut self, pools: &[usize]) -> u64 {
        self.take_census();
        let cached = |&pool: &usize| {
            let backing = self.pools.backing_mut(pool);
            backing.refresh();
            backing.cached(self.census.tally(Some(pool))).bytes
        };
        pools.iter().map(cached).sum()
    }

    /// Lets a lane cache what it has now and one of `shares` of the room left or, with `None`, nothing.
    fn set_allowances(&self, lane: u32, shares: Option<u64>) {
        let allowance = |cap: &Cap, own: u64, instances: usize| {
            let bounds =
                cap.accounts.iter().map(|&pool| self.census.tally(Some(pool)).cached_bound);
            match shares {
                Some(shares) => cap.allowance(bounds.sum(), own, shares * instances as u64),
                None => cap.bytes.map_or(UNCAPPED, |_| 0),
            }
        };
        let of_pool = |pool: usize, own: u64| {
            self.pools.specs()[pool].plan.map_or((UNCAPPED, UNCAPPED), |plan| {
                let cap = self.caps.group(plan);
                (allowance(cap, own, cap.accounts.len()), self.caps.largest_cached(plan))
            })
        };
        let mut state = self.lanes[lane].peek();
        let own = allowance(self.caps.overall(), state.cached_bound(), 1);
        state.set_allowances(own, of_pool);
    }
}
