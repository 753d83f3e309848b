//! The state that all streams of a device share. Its lock is the only one that may be held while
//! the storage creates or releases memory.
//!
//! Lanes change without this lock, and a census brings their changes here. The methods that give
//! out the counters or a backing take a census first, so their callers never see stale figures.

use alloc::vec::Vec;
use core::ops::Range;

use super::allowances::{Allowances, Holdings};
use super::backlog::{Backlog, Deferred, Finished, Unexamined};
use super::clock::Readings;
use super::roster::Roster;
use super::router::Route;
use super::sleep_state::SleepState;
use super::sweep::Sweeps;
use crate::backing::{Backing, Device, Pools, Spec, Spill};
use crate::budget::Caps;
use crate::config::{Period, Plan, PoolPlan};
use crate::counters::Activity;
use crate::error::Error;
use crate::fences::{Fences, Point};
use crate::policy::{Footprint, Situation, Traffic};
use crate::report::View;
use crate::request::{Placement, Request, StreamId};
use crate::storage::{ComputeStorage, Limits, MemoryKind, StorageError};
use crate::stream::{Census, Lanes, Outgoing, Tally};
use crate::sync::Arc;

const MAX_POOLS: usize = 1024;

pub(super) struct Central<S: ComputeStorage> {
    pub(super) device: Device<S>,
    pub(super) pools: Pools<S>,
    pub(super) fences: Fences<S>,
    pub(super) lanes: Arc<Lanes<S::Resource>>,
    pub(super) footprint: Footprint,
    pub(super) sweeps: Sweeps,
    pub(super) backlog: Backlog,
    pub(super) sleep: SleepState,
    /// It is `Some` in the check mode.
    pub(super) unexamined: Option<Unexamined>,
    pub(super) plans: Vec<PoolPlan>,
    census: Census,
    allowances: Allowances,
    roster: Roster,
    /// The lanes that have something in their outbox, as of the last census.
    outgoing: Vec<u32>,
    /// While this is set, further releases are put off once `Device::removals` reaches it. See
    /// `ration_releases`.
    pub(super) ration: Option<u64>,
    /// While this is false, a release that waits for the device's work is made only if there is none.
    pub(super) may_block: bool,
    /// The manager is gone, so nothing is cached any more.
    pub(super) closed: bool,
    /// Why a pool of `auto` has stopped mapping, if one has.
    pub(super) mapping_refusal: Option<StorageError>,
}

pub(super) fn limits_of<S: ComputeStorage>(storage: &S, kind: MemoryKind) -> Result<Limits, Error> {
    let invalid = || {
        StorageError::Failed("it states an alignment or granularity that is not a power of two, or no room for a page".into())
    };
    Ok(Some(storage.limits(kind)?).filter(Limits::is_valid).ok_or_else(invalid)?)
}

/// Pools and streams.
impl<S: ComputeStorage> Central<S> {
    pub(super) fn new(storage: &Arc<S>, limits: Limits, plan: Plan, clock: Arc<Readings>) -> Self {
        let lanes = Arc::new(Lanes::new());
        let caps = Caps::new(plan.max_cached, plan.pools.iter().map(|pool| pool.max_parked));
        let mut central = Self {
            device: Device::new(storage.clone(), plan.limit),
            pools: Pools::new(lanes.clone(), limits),
            fences: Fences::new(storage.clone()),
            lanes,
            footprint: Footprint::default(),
            sweeps: Sweeps::new(clock),
            backlog: Backlog::default(),
            sleep: SleepState::default(),
            unexamined: None,
            plans: plan.pools,
            census: Census::default(),
            allowances: Allowances::new(caps),
            roster: Roster::default(),
            outgoing: Vec::new(),
            ration: None,
            may_block: true,
            closed: false,
            mapping_refusal: None,
        };
        central.device.spill = Spill::new(plan.spill, &limits);
        central.open_accounts(Period::Never);
        // This is the `GROWABLE` pool. It has no configuration, and uses the first pool's period.
        central.open_accounts(central.plans[0].period);
        central.set_max_cached(plan.max_cached);
        central
    }

    fn open_accounts(&mut self, period: Period) {
        self.device.budget.open_account();
        let reserves = self.tally(None).reserves;
        self.census.add_pool();
        self.sweeps.add_pool(period, reserves);
    }

    pub(super) fn all_pools(&self) -> Range<usize> {
        0..self.pools.specs().len()
    }

    /// Makes the pools for the kind, lifetime and placement of a request.
    pub(super) fn add_route(
        &mut self,
        request: &Request<'_>,
        limits: Limits,
    ) -> Result<Route, Error> {
        let first = self.pools.specs().len();
        if first > MAX_POOLS {
            return Err(Error::InvalidState("too many kinds of memory are in use"));
        }
        let kind = limits.kind_names.simplest(request.kind);
        // Unpooled requests of every size go to a single pool. Starting `above` this high skips all
        // configurations but the last, which has no `up_to`.
        let mut above = (request.placement != Placement::Pooled).then_some(u64::MAX - 1);
        for at in 0..self.plans.len() {
            let (plan, number) = (&self.plans[at], self.pools.specs().len());
            if plan.serves(kind, request.lifetime) && above < Some(plan.up_to) {
                above = Some(plan.up_to);
                let spill = self.device.spill.cap;
                self.add_pool(Spec::planned(number, (at, plan), request, limits, spill));
            }
        }
        Ok(Route::new(&self.pools.specs()[first..]))
    }

    /// Adds a pool that has a configuration, and the next number.
    pub(super) fn add_pool(&mut self, spec: Spec) {
        let at = spec.plan.expect("it has a configuration");
        self.allowances.add_pool(spec.number, at);
        if spec.spill > 0 {
            self.device.spill.admit(spec.number);
        }
        self.pools.add(spec);
        self.open_accounts(self.plans[at].period);
    }

    /// The roster of lanes, up to date, and the fences that tell whether a lane is finished.
    pub(super) fn roster(&mut self) -> (&mut Roster, &mut Fences<S>) {
        self.take_census();
        (&mut self.roster, &mut self.fences)
    }

    pub(super) fn lane_count(&self) -> u32 {
        self.roster.lanes()
    }

    /// The lanes and pools that can be compacted.
    pub(super) fn compactable(&self) -> Vec<(u32, usize)> {
        let mut found = Vec::new();
        // Undeclared work could still be using an allocation at its old place.
        let can_move =
            |lane| self.fences.stream(lane).is_some() && !self.fences.allows_undeclared_uses(lane);
        for lane in self.lanes.iter().filter(|lane| can_move(lane.index())) {
            for (pool, instance) in lane.lock_untracked().stock.instances() {
                if instance.pool.can_compact() && self.pools.specs()[pool].limits.can_copy {
                    found.push((lane.index(), pool));
                }
            }
        }
        found
    }

    pub(super) fn largest_new_page(&self, pool: usize) -> u64 {
        self.pools.specs()[pool].largest_page(None).min(self.device.budget.room())
    }

    pub(super) fn check_stream(&self, stream: StreamId) -> Result<u32, Error> {
        let known = self
            .lanes
            .get(stream.lane)
            .filter(|lane| lane.lock_untracked().ledger.serial() == Some(stream.serial));
        known.map(|_| stream.lane).ok_or(Error::UnknownStream)
    }
}

/// What the lanes have done.
impl<S: ComputeStorage> Central<S> {
    /// Reads the lanes that have changed, and passes their changes to the other parts.
    ///
    /// It must run before memory is added, or moves between lanes. Each lane's memory is then fixed
    /// between two censuses, so the sum of the lanes' peaks cannot exceed what was reserved.
    #[inline]
    fn take_census(&mut self) {
        if self.lanes.have_changed() {
            self.read_changed_lanes();
        }
    }

    fn read_changed_lanes(&mut self) {
        let live = self.census.take(&self.lanes, |lane, state| {
            self.fences.observe(Point { lane, tick: state.stock.tick() });
            self.footprint.observe_lane(lane, state.ledger.peak_bytes(), state.ledger.live().bytes);
            state
                .stock
                .instances()
                .for_each(|(pool, _)| self.pools.backing_mut(pool).note_change(lane));
            if state.stock.has_outgoing() {
                self.outgoing.push(lane);
            }
            if state.is_over_allowance() {
                self.allowances.ask(lane);
            }
            if state.ledger.serial().is_none() {
                self.roster.note_retired(lane, state.ledger.live().count == 0);
            }
        });
        self.footprint.observe(live);
        self.footprint.count_allocations(self.census.tally(None).reserves);
    }

    /// The counters of a pool or, with `None`, of all.
    pub(super) fn tally(&mut self, pool: Option<usize>) -> &Tally {
        self.take_census();
        self.census.tally(pool)
    }

    pub(super) fn traffic(&mut self) -> Traffic {
        let tally = self.tally(None);
        (tally.reserves, tally.live.count)
    }

    /// A pool's backing, with what its calls need.
    pub(super) fn backing(
        &mut self,
        pool: usize,
    ) -> (&mut dyn Backing<S>, &mut Device<S>, &mut Fences<S>) {
        self.take_census();
        (self.pools.backing_mut(pool), &mut self.device, &mut self.fences)
    }

    /// The allowances under the caps, with what they are worked out from.
    pub(super) fn allowances(&mut self) -> (&mut Allowances, Holdings<'_, S>) {
        self.take_census();
        (
            &mut self.allowances,
            Holdings { pools: &self.pools, lanes: &self.lanes, census: &self.census },
        )
    }

    pub(super) fn is_capped(&self) -> bool {
        self.allowances.are_capped()
    }

    pub(super) fn reset_peaks(&mut self) {
        self.take_census();
        self.census.reset_peaks();
        self.device.budget.reset_peaks();
    }

    /// Has the policy forget the peaks so far.
    pub(super) fn forget_demand(&mut self) {
        self.take_census();
        self.footprint.forget();
    }

    /// The figures that the policy needs for a request of `size`, for which `pool` would grow by
    /// `growth`. The device's free memory is as of the last survey.
    pub(super) fn situation(&mut self, pool: usize, size: u64, growth: u64) -> Situation {
        let Tally { live, pending, .. } = *self.tally(None);
        let (spec, budget) = (&self.pools.specs()[pool], &self.device.budget);
        // Growable buffers have no configuration, and use that of the first pool.
        let plan = &self.plans[spec.plan.unwrap_or(0)];
        Situation {
            size,
            growth,
            live: live.bytes,
            pending,
            reserved: budget.total().reserved,
            most: self.device.most(),
            headroom: spec.plan.and(plan.headroom).unwrap_or_else(|| spec.strategy.headroom()),
            ceiling: plan.ceiling,
            ceiling_is_per_stream: plan.ceiling_is_per_stream,
            waits_to_save_memory: plan.waits_to_save_memory,
        }
    }

    pub(super) fn view(&mut self) -> View<'_, S> {
        self.take_census();
        self.all_pools().for_each(|pool| self.pools.backing_mut(pool).refresh());
        let (device_waits, host_waits) = self.fences.wait_counts();
        View {
            device: &self.device,
            pools: &self.pools,
            lanes: &self.lanes,
            census: &self.census,
            activity: Activity { device_waits, host_waits, ..self.device.activity },
            mapping_refusal: self.mapping_refusal.as_ref(),
        }
    }

    /// The lanes on which memory waits for an encoder. Polling the device may show that it has
    /// ended.
    pub(super) fn lanes_with_encoders(&mut self) -> impl Iterator<Item = u32> {
        self.take_census();
        self.census
            .lanes_with_scopes()
            .filter(|&lane| self.lanes[lane].lock_untracked().holds.awaits_encoders())
    }
}

/// What waits for the device.
impl<S: ComputeStorage> Central<S> {
    /// Finishes `item` once every point has passed, which may be now.
    fn defer(&mut self, item: impl FnOnce(u64) -> Deferred, mut points: Vec<Point>) {
        let item = item(self.backlog.next_sequence());
        points.retain(|&point| !self.fences.passed(point));
        if points.is_empty() { self.finish(item) } else { self.backlog.add(item, points) }
    }

    pub(super) fn has_spent_ration(&self) -> bool {
        self.ration.is_some_and(|most| self.device.removals() >= most)
    }

    fn may_release(&self) -> bool {
        !self.fences.in_capture() && !self.has_spent_ration()
    }

    /// Frees the block or releases the departure of an item whose points have passed. A checked
    /// block goes to the check mode instead. A release is queued again during a capture, while a
    /// sleep copies frames, once the ration is spent, or if it may block and must not.
    pub(super) fn finish(&mut self, item: Deferred) {
        match item {
            Deferred::Block { lane, key, .. } => {
                let mut state = self.lanes[lane].lock();
                match self.unexamined.as_mut().zip(state.checked_pending(key)) {
                    Some((unexamined, (id, size))) => {
                        unexamined.finished.push(Finished { lane, key, id, size })
                    }
                    None => state.free_pending(key),
                }
            }
            Deferred::Release { pool, ticket, .. } => {
                if !self.may_release()
                    || !self.may_block
                        && self.pools.backing(pool).release_may_block(ticket)
                        && !self.fences.device_is_idle()
                    || self.sleep.moves_frames(&mut self.fences)
                {
                    return self.backlog.add(item, Vec::new());
                }
                if let Err(error) = self.pools.backing_mut(pool).release(&mut self.device, ticket) {
                    self.backlog.add_failed(item, error);
                }
            }
        }
    }

    /// Takes the departures that the backings have announced. Each is released now if its points
    /// have passed, and is queued otherwise.
    pub(super) fn send_departures(&mut self) {
        while let Some(departure) = self.device.next_departure() {
            let (pool, ticket) = (departure.pool, departure.ticket);
            self.defer(|sequence| Deferred::Release { pool, sequence, ticket }, departure.points);
        }
    }

    /// Collects what the lanes have handed over, and finishes all that no longer waits.
    pub(super) fn service(&mut self) {
        self.service_lanes(usize::MAX);
    }

    /// Like `service`, but polls at most `lanes` lanes for the items that were already queued.
    pub(super) fn service_lanes(&mut self, lanes: usize) {
        self.collect();
        if !self.backlog.is_empty() {
            let ready = self.backlog.take_ready(lanes, |point| self.fences.passed(point));
            self.retry_releases();
            ready.into_iter().for_each(|item| self.finish(item));
            // Freed blocks may have emptied pages that cannot be cached.
            self.collect();
        }
    }

    /// Tries each release that was put off once more. It stops when no release can be made, so the
    /// time of a request with a ration does not grow with their number.
    fn retry_releases(&mut self) {
        let last_turn = self.backlog.last_turn();
        while self.may_release() {
            let Some(item) = self.backlog.take_put_off(last_turn) else { return };
            self.finish(item);
        }
    }

    /// Passes on the blocks of scopes that have ended, and empties the lanes' outboxes.
    pub(super) fn collect(&mut self) {
        self.take_census();
        for lane in self.census.lanes_with_scopes().map(|lane| &self.lanes[lane]) {
            if lane.lock_untracked().holds.has_ended_scopes() {
                lane.lock().reap_scopes();
            }
        }
        loop {
            self.take_census();
            let Some(lane) = self.outgoing.pop() else { return };
            let outbox = self.lanes[lane].lock_untracked().stock.take_outbox();
            outbox.into_iter().for_each(|outgoing| self.receive(lane, outgoing));
        }
    }

    fn receive(&mut self, lane: u32, outgoing: Outgoing<S::Resource>) {
        match outgoing {
            Outgoing::Block { pool, key, lanes, life } => {
                let is_declared = lanes.is_some();
                let mut points = self.lanes.present_points(lanes);
                if is_declared {
                    points.iter_mut().for_each(|point| *point = self.fences.on_stream(*point));
                }
                if let Some(unexamined) = &mut self.unexamined {
                    points.extend(self.lanes.present_points(Some(alloc::vec![lane])));
                    let checked = self.lanes[lane].lock_untracked().checked_pending(key);
                    unexamined.bytes += checked.map_or(0, |(_, size)| size);
                }
                self.defer(|sequence| Deferred::Block { lane, pool, sequence, key, life }, points);
            }
            Outgoing::Page { pool, page } => {
                self.pools.backing_mut(pool).depart(&mut self.device, lane, page);
                self.send_departures();
            }
        }
    }

    /// Whether polling or waiting for the device could free anything.
    pub(super) fn awaits_device(&mut self) -> bool {
        !self.fences.in_capture()
            && (!self.backlog.is_empty()
                || self.sleep.last_copy().is_some()
                || self.lanes_with_encoders().next().is_some())
    }
}
