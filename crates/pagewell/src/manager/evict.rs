//! Eviction. All memory that the manager takes from a pool goes through [`Central::evict`]. Its
//! callers are here too: a miss that makes room, the cleanup pass, the caps and a trim.

use alloc::vec::Vec;

use super::backlog::Deferred;
use super::central::Central;
use crate::backing::{GROWABLE, Idle, keep_oldest};
use crate::budget::{Cap, UNCAPPED};
use crate::fences::Point;
use crate::policy::{RELEASE_RATION, REPORT_EVERY, Situation};
use crate::storage::ComputeStorage;

impl<S: ComputeStorage> Central<S> {
    /// The oldest idle pages of `pools` for which `admit` is true, enough to add up to `wanted`
    /// bytes.
    pub(super) fn oldest_idle(
        &mut self,
        pools: impl IntoIterator<Item = usize>,
        wanted: u64,
        admit: impl Fn(&Idle) -> bool,
    ) -> Vec<Idle> {
        let of_pool = |pool| self.backing(pool).0.oldest_idle(wanted, &admit);
        let mut pages = pools.into_iter().flat_map(of_pool).collect();
        keep_oldest(&mut pages, wanted);
        pages
    }

    /// Takes pages from their lanes, and releases each once the device is done with it. One that has
    /// been used since it was listed is skipped. Returns the number evicted.
    pub(super) fn evict(&mut self, mut pages: Vec<Idle>) -> u64 {
        pages.sort_by_key(|idle| idle.pool);
        let evict = |pages: &[Idle]| {
            let (backing, device, _) = self.backing(pages[0].pool);
            backing.evict(device, pages)
        };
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
        if self.closed {
            self.evict_host_frames();
        }
        for pool in self.all_pools() {
            let (backing, device, _) = self.backing(pool);
            backing.evict_mappings(device);
        }
        self.send_departures();
    }

    /// Evicts the host frames that no allocation lies in, and returns true if there were any. They
    /// take none of the device's memory, and are slow to create, so only the caller's trim does this.
    pub(super) fn evict_host_frames(&mut self) -> bool {
        let pools = self.all_pools();
        let evict = |pool| {
            let (backing, device, _) = self.backing(pool);
            backing.evict_host_frames(device)
        };
        let count = pools.map(evict).filter(|&any| any).count();
        self.send_departures();
        count > 0
    }

    /// Whether allocations lie in host memory that requests have spilled to.
    pub(super) fn has_live_spills(&self) -> bool {
        let unused = self.all_pools().map(|pool| self.pools.backing(pool).unused_host_bytes());
        self.device.spill.used > unused.sum()
    }

    /// Limits the current request to `RELEASE_RATION` release and unmap calls. The limit ends when
    /// the `Locked` guard is dropped, or when the request has to wait.
    pub(super) fn ration_releases(&mut self) {
        self.ration = Some(self.device.removals() + RELEASE_RATION);
    }

    /// Called after a miss. It asks for a new allowance if the lane has passed its own. If releases
    /// were put off, it schedules a visit so that the lane's next reserves go on with them.
    pub(super) fn note_miss(&mut self, lane: u32) {
        if self.is_capped() && self.lanes[lane].lock_untracked().is_over_allowance() {
            self.allowances().0.ask(lane);
        }
        if self.has_spent_ration() {
            self.schedule_visit(lane);
        }
    }

    /// Returns to a pool the memory that was evicted from it and is not yet released. Returns true
    /// if there was any. During a capture it takes back only memory that no work touches, because
    /// the graph might get it.
    pub(super) fn take_back(&mut self, pool: usize) -> bool {
        self.take_back_since(pool, 0) > 0
    }

    /// Like `take_back`, for the departures from the sequence number `first` on. Returns how many
    /// came back.
    pub(super) fn take_back_since(&mut self, pool: usize, first: u64) -> u64 {
        let is_safe = |points: &[Point]| {
            !self.fences.in_capture() || points.iter().all(|&point| self.fences.is_done(point))
        };
        let queued = self.backlog.releases(pool..pool + 1);
        let mut items: Vec<_> =
            queued.filter(|(_, points)| is_safe(points)).map(|(item, _)| item).collect();
        let (backing, device, _) = self.backing(pool);
        items.retain(|item| {
            matches!(*item, Deferred::Release { ticket, sequence, .. }
                if sequence >= first && backing.take_back(device, ticket))
        });
        items.iter().for_each(|&item| self.backlog.remove(item));
        items.len() as u64
    }

    /// Evicts the oldest idle pages so that `pool` can grow within the target, if the policy finds
    /// that worthwhile. Returns the nanoseconds that creating those pages again would cost, or
    /// `None` if it was not worthwhile.
    pub(super) fn make_room(&mut self, pool: usize, at: &Situation) -> Option<u64> {
        let (excess, leaving) = (self.footprint.excess(at), self.device.budget.total().leaving);
        if excess == 0 || self.fences.in_capture() {
            return None;
        }
        let gives_way = |&other: &usize| {
            // A pool that was given more headroom than this one keeps its pages up to its own target.
            let set = self.pools.specs()[other].plan.and_then(|plan| self.plans[plan].headroom);
            let set = set.unwrap_or(0.0);
            let own =
                Situation { headroom: at.headroom.max(set), ceiling: at.ceiling.max(set), ..*at };
            (other != pool || !self.pools.backing(pool).uses_all_idle())
                && self.footprint.excess(&own) > leaving
        };
        let pools: Vec<usize> = self.all_pools().filter(gives_way).collect();
        let pages = self.oldest_idle(pools, excess.saturating_sub(leaving), Idle::is_dispensable);
        let gain =
            pages.iter().map(|idle| idle.size).sum::<u64>() + leaving + self.tally(None).pending;
        if !self.footprint.is_worth_evicting(at, gain) {
            return None;
        }
        let price = |idle: &Idle| self.pools.specs()[idle.pool].price(idle.size);
        let (cost, lent) =
            (pages.iter().map(price).fold(0, u64::saturating_add), self.tally(None).lent);
        self.evict(pages);
        if self.tally(None).lent < lent {
            // Returning a loan releases nothing, but the lender's page may now be idle, so look
            // again.
            let at = self.situation(pool, at.size, at.growth);
            return Some(cost.saturating_add(self.make_room(pool, &at).unwrap_or(0)));
        }
        Some(cost)
    }
}

/// Mark and sweep: a pass marks the idle pages, use clears a mark, and the next pass evicts what is
/// still marked.
impl<S: ComputeStorage> Central<S> {
    /// Runs a pass over the pools whose period has come round or, if `all`, over every pool.
    pub(super) fn run_passes(&mut self, all: bool) {
        let reserves = self.tally(None).reserves;
        let due = if all { self.all_pools().collect() } else { self.sweeps.due_pools(reserves) };
        if due.is_empty() {
            return;
        }
        self.service();
        let mut swept = 0;
        for pool in due {
            let marked =
                self.oldest_idle([pool], u64::MAX, |idle| idle.marked && idle.is_dispensable());
            let held = self.device.budget.account(pool).staying();
            self.sweeps.note_pass(pool, reserves, held, marked.iter().map(|idle| idle.size).sum());
            swept += self.evict(marked);
            // Record the fences for the marked pages now. They will most likely have passed by the
            // next pass, which can then release the pages at once.
            let (backing, _, fences) = self.backing(pool);
            backing.mark().into_iter().for_each(|point| _ = fences.passed(point));
        }
        self.note_sweep(swept);
    }

    /// Tells the timetable of the passes that a pool has taken more memory.
    pub(super) fn note_growth(&mut self, pool: usize) {
        self.sweeps.note_growth(pool, self.device.budget.account(pool).staying());
    }

    /// Counts a cleanup pass that has evicted `swept` pages, and tells the policy.
    pub(super) fn note_sweep(&mut self, swept: u64) {
        event!(self.device, "cleanup: swept {swept} pages");
        self.device.activity.cleanup_passes += 1;
        self.device.activity.pages_swept += swept;
        self.footprint.relax(self.device.budget.total().staying(), swept > 0);
    }

    /// Schedules a lane's next visit, at which it checks for a due cleanup pass and goes on with
    /// any releases that were put off.
    pub(super) fn schedule_visit(&mut self, lane: u32) {
        let most = if self.lane_count() > 1 { REPORT_EVERY } else { u64::MAX };
        let reserves = self.tally(None).reserves;
        let left = self.sweeps.next_count().map(|due| due.saturating_sub(reserves).min(most));
        let left = if self.has_spent_ration() { 1 } else { left.unwrap_or(u64::MAX) };
        self.lanes[lane].lock_untracked().schedule_visit(left, self.sweeps.next_time());
    }
}

/// `max_cached` and `max_parked`.
impl<S: ComputeStorage> Central<S> {
    pub(super) fn set_max_cached(&mut self, cap: Option<u64>) {
        let (allowances, holdings) = self.allowances();
        allowances.set_overall(cap, &holdings);
        // A growable buffer's frames become cached when a fence passes, and not during a free, so
        // no lane's allowance would catch them. Under `max_cached` they are therefore never cached.
        self.pools.growable.caches = cap.is_none() && self.plans[0].strategy.caches();
        if !self.pools.growable.caches {
            let spares = self.oldest_idle([GROWABLE], u64::MAX, |_| true);
            self.evict(spares);
        }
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
        } else if self.is_capped() && self.allowances().0.have_askers() {
            self.enforce_caps();
        }
    }

    fn enforce_caps(&mut self) {
        for Cap { bytes, accounts } in self.allowances().0.caps() {
            while let excess @ 1.. =
                self.cached(&accounts).saturating_sub(bytes.unwrap_or(UNCAPPED))
                && let pages =
                    self.oldest_idle(accounts.iter().copied(), excess, |idle| !idle.preallocated)
                && self.evict(pages) > 0
            {}
        }
        let (allowances, holdings) = self.allowances();
        allowances.share_out(&holdings);
    }

    fn cached(&mut self, pools: &[usize]) -> u64 {
        let cached = |&pool: &usize| {
            let tally = *self.tally(Some(pool));
            self.pools.backing(pool).cached(&tally).bytes
        };
        pools.iter().map(cached).sum()
    }
}
