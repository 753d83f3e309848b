//! The parts that all streams of a device share, behind the one lock that may be held across a
//! storage call; and the work that waits for the device.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;
use core::time::Duration;

use super::clock::Readings;
use super::roster::Roster;
use super::router::Route;
use crate::backing::{Device, Pools, Spec};
use crate::budget::Caps;
use crate::config::{Period, Plan, PoolPlan, Strategy};
use crate::counters::Activity;
use crate::error::Error;
use crate::fences::{Fences, Point, WaitQueue};
use crate::policy::{Footprint, Schedule};
use crate::report::View;
use crate::request::{Placement, Request, StreamId};
use crate::storage::{ComputeStorage, Limits, MemoryKind, Sharing, StorageError};
use crate::stream::{Census, Lanes, Life, Outgoing};
use crate::sync::Arc;

const MAX_POOLS: usize = 1024;

/// What waits for the device. Items sort by where they belong, and then by age.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Deferred {
    /// A pending block, which other streams used.
    Block { pool: usize, lane: u32, sequence: u64, key: u32, life: Life },
    /// A departure, for its backing to release.
    Release { pool: usize, sequence: u64, ticket: u32 },
}

impl Deferred {
    /// Sorts before every block of a pool and lane.
    pub(super) fn first_block(pool: usize, lane: u32) -> Self {
        Self::Block { pool, lane, sequence: 0, key: 0, life: (0, 0) }
    }
}

/// Lanes that have something for the manager to do, as of the last census.
#[derive(Default)]
pub(super) struct Inbox {
    /// Those with something in their outbox, and those past an allowance.
    outgoing: Vec<u32>,
    pub(super) over_allowance: BTreeSet<u32>,
}

#[derive(Default)]
pub(super) struct SleepState {
    /// From the start of a sleep to the end of the wake.
    pub(super) asleep: bool,
    /// A thread is within one of the two.
    pub(super) changing: bool,
    /// It has listed frames, so none may be released.
    pub(super) has_listed: bool,
    /// The point after its last copy, unless that is known to have passed.
    pub(super) last_copy: Option<Point>,
}

pub(super) struct Central<S: ComputeStorage> {
    pub(super) device: Device<S>,
    pub(super) pools: Pools<S>,
    pub(super) fences: Fences<S>,
    pub(super) lanes: Arc<Lanes<S::Resource>>,
    pub(super) census: Census,
    pub(super) caps: Caps,
    pub(super) footprint: Footprint,
    /// By pool.
    pub(super) schedules: Vec<Schedule>,
    pub(super) roster: Roster,
    pub(super) queue: WaitQueue<Deferred>,
    pub(super) inbox: Inbox,
    /// The lanes that have a share of the room under the caps. The others may cache nothing.
    pub(super) shareholders: BTreeSet<u32>,
    pub(super) plans: Vec<PoolPlan>,
    clock: Arc<Readings>,
    last_sequence: u64,
    /// What last kept a departure from being released.
    failure: Option<StorageError>,
    /// The manager is gone, so nothing is cached any more.
    pub(super) closed: bool,
    pub(super) sleep: SleepState,
    /// Why a pool of `auto` has stopped mapping, if one has.
    pub(super) mapping_refusal: Option<StorageError>,
}

pub(super) fn limits_of<S: ComputeStorage>(storage: &S, kind: MemoryKind) -> Result<Limits, Error> {
    let invalid = || {
        StorageError::Failed("it states an alignment or granularity that is not a power of two, or no room for a page".into())
    };
    Ok(Some(storage.limits(kind)?).filter(Limits::is_valid).ok_or_else(invalid)?)
}

impl<S: ComputeStorage> Central<S> {
    pub(super) fn new(storage: &Arc<S>, limits: Limits, plan: Plan, clock: Arc<Readings>) -> Self {
        let lanes = Arc::new(Lanes::new());
        let mut central = Self {
            device: Device::new(storage.clone(), plan.limit),
            pools: Pools::new(lanes.clone(), limits),
            fences: Fences::new(storage.clone()),
            lanes,
            census: Census::default(),
            caps: Caps::new(plan.max_cached, plan.pools.iter().map(|pool| pool.max_parked)),
            footprint: Footprint::default(),
            schedules: Vec::new(),
            roster: Roster::default(),
            queue: WaitQueue::default(),
            inbox: Inbox::default(),
            shareholders: BTreeSet::new(),
            plans: plan.pools,
            clock,
            last_sequence: 0,
            failure: None,
            closed: false,
            sleep: SleepState::default(),
            mapping_refusal: None,
        };
        (0..central.pools.specs().len()).for_each(|_| central.open_accounts(Period::Never));
        central
    }

    fn open_accounts(&mut self, period: Period) {
        self.device.budget.open_account();
        self.census.add_pool();
        self.schedules.push(Schedule::new(period, self.census.tally(None).reserves, self.now()));
    }

    pub(super) fn now(&self) -> Duration {
        self.clock.latest()
    }

    /// Makes the pools for the kind, lifetime and placement of a request.
    pub(super) fn add_route(
        &mut self,
        request: &Request<'_>,
        mut limits: Limits,
    ) -> Result<Route, Error> {
        let Request { kind, lifetime, placement, .. } = *request;
        let first = self.pools.specs().len();
        if first > MAX_POOLS {
            return Err(Error::InvalidState("too many kinds of memory are in use"));
        }
        let is_unpooled = placement != Placement::Pooled;
        if is_unpooled {
            limits.sharing = Sharing::Never;
        }
        self.take_census();
        // Unpooled requests of all sizes go to one pool, which stands in for the last.
        let mut above = is_unpooled.then_some(u64::MAX - 1);
        for at in 0..self.plans.len() {
            let (plan, number) = (&self.plans[at], self.pools.specs().len());
            if plan.serves(kind, lifetime) && above < Some(plan.up_to) {
                let strategy =
                    if is_unpooled { Strategy::Direct } else { plan.strategy.adapt(&limits) };
                above = Some(plan.up_to);
                self.add_pool(Spec {
                    plan: Some(at),
                    kind,
                    lifetime,
                    placement,
                    up_to: plan.up_to,
                    may_fall_back: plan.is_auto && matches!(strategy, Strategy::Virtual { .. }),
                    waits_to_save_memory: plan.waits_to_save_memory,
                    maps_pages: plan.maps_pages || placement == Placement::Shareable,
                    ..Spec::new(number, strategy, limits)
                });
            }
        }
        Ok(Route::new(&self.pools.specs()[first..]))
    }

    /// Adds a pool that has a configuration, and the next number.
    pub(super) fn add_pool(&mut self, spec: Spec) {
        let at = spec.plan.expect("it has a configuration");
        self.caps.add_account(spec.number, at);
        self.pools.add(spec);
        self.open_accounts(self.plans[at].period);
    }

    pub(super) fn check_awake(&self) -> Result<(), Error> {
        if self.sleep.asleep { Err(Error::Asleep) } else { Ok(()) }
    }

    /// Whether a sleep or a wake may be working on any frame.
    pub(super) fn moves_frames(&mut self) -> bool {
        self.sleep.last_copy.take_if(|point| self.fences.passed(*point));
        self.sleep.has_listed || self.sleep.last_copy.is_some()
    }

    pub(super) fn check_stream(&self, stream: StreamId) -> Result<u32, Error> {
        let known =
            self.lanes.get(stream.lane).filter(|lane| lane.peek().serial == Some(stream.serial));
        known.map(|_| stream.lane).ok_or(Error::UnknownStream)
    }

    /// The lanes and pools that can be compacted.
    pub(super) fn compactable(&self) -> Vec<(u32, usize)> {
        let mut found = Vec::new();
        // Undeclared work could still be using an allocation at its old place.
        let can_move =
            |lane| self.fences.stream(lane).is_some() && !self.fences.allows_undeclared_uses(lane);
        for lane in self.lanes.iter().filter(|lane| can_move(lane.index())) {
            for (pool, instance) in lane.peek().instances() {
                if instance.pool.can_compact() && self.pools.specs()[pool].limits.can_copy {
                    found.push((lane.index(), pool));
                }
            }
        }
        found
    }

    pub(super) fn largest_new_page(&self, pool: usize) -> u64 {
        self.pools.specs()[pool].largest(None).min(self.device.budget.room())
    }

    /// Tells every part what has changed on the lanes. It comes before memory moves or grows, so
    /// that the lanes' peaks between two calls add up to no more than was reserved.
    #[inline]
    pub(super) fn take_census(&mut self) {
        if self.lanes.have_changed() {
            self.read_changed_lanes();
        }
    }

    fn read_changed_lanes(&mut self) {
        let capped = self.caps.active().next().is_some();
        let live = self.census.take(&self.lanes, |lane, state| {
            self.fences.observe(Point { lane, tick: state.tick() });
            state.instances().for_each(|(pool, _)| self.pools.backing_mut(pool).note_change(lane));
            if state.has_outgoing() {
                self.inbox.outgoing.push(lane);
            }
            if capped && state.is_over_allowance() {
                self.inbox.over_allowance.insert(lane);
            }
            if state.serial.is_none() && state.live().count == 0 {
                self.roster.note_emptied(lane);
            }
        });
        self.footprint.observe(live);
    }

    pub(super) fn view(&mut self) -> View<'_, S> {
        self.take_census();
        (0..self.pools.specs().len()).for_each(|pool| self.pools.backing_mut(pool).refresh());
        let (device_waits, host_waits) = self.fences.wait_counts();
        View {
            storage: &self.device.storage,
            pools: &self.pools,
            lanes: &self.lanes,
            census: &self.census,
            budget: &self.device.budget,
            activity: Activity { device_waits, host_waits, ..self.device.activity },
            bytes_on_host: self.device.bytes_on_host(),
            mapping_refusal: self.mapping_refusal.as_ref(),
        }
    }

    /// Finishes `item` once every point has passed, which may be now.
    fn defer(&mut self, item: impl FnOnce(u64) -> Deferred, mut points: Vec<Point>) {
        self.last_sequence += 1;
        let item = item(self.last_sequence);
        points.retain(|&point| !self.fences.passed(point));
        if points.is_empty() { self.finish(item) } else { self.queue.add(item, points) }
    }

    /// Does what `item` waited for or, if that cannot be done just now, queues it again.
    pub(super) fn finish(&mut self, item: Deferred) {
        match item {
            Deferred::Block { lane, key, .. } => self.lanes[lane].lock().free_pending(key),
            Deferred::Release { .. } if self.fences.in_capture() || self.moves_frames() => {
                self.queue.add(item, Vec::new())
            }
            Deferred::Release { pool, ticket, .. } => {
                if let Err(error) = self.pools.backing_mut(pool).release(&mut self.device, ticket) {
                    self.failure = Some(error);
                    self.queue.add(item, Vec::new());
                }
            }
        }
    }

    /// Releases, or queues, what the backings have taken out of use.
    pub(super) fn send_departures(&mut self) {
        while let Some(departure) = self.device.next_departure() {
            let (pool, ticket) = (departure.pool, departure.ticket);
            self.defer(|sequence| Deferred::Release { pool, sequence, ticket }, departure.points);
        }
    }

    /// Collects what the lanes have handed over, and finishes all that no longer waits.
    pub(super) fn service(&mut self) {
        self.collect();
        if !self.queue.is_empty() {
            let ready = self.queue.take_ready(|point| self.fences.passed(point));
            ready.into_iter().for_each(|item| self.finish(item));
            // Freed blocks may have emptied pages that cannot be cached.
            self.collect();
        }
    }

    /// Moves on what waited for scopes that have ended, and empties the lanes' outboxes.
    pub(super) fn collect(&mut self) {
        self.take_census();
        for lane in self.census.lanes_with_scopes().map(|lane| &self.lanes[lane]) {
            if lane.peek().has_ended_scopes() {
                lane.lock().reap_scopes();
            }
        }
        loop {
            self.take_census();
            let Some(lane) = self.inbox.outgoing.pop() else { return };
            let outbox = self.lanes[lane].peek().take_outbox();
            for outgoing in outbox {
                match outgoing {
                    Outgoing::Block { pool, key, lanes, life } => {
                        let declared = lanes.is_some();
                        let mut points = self.lanes.present_points(lanes);
                        if declared {
                            points
                                .iter_mut()
                                .for_each(|point| *point = self.fences.on_stream(*point));
                        }
                        self.defer(
                            |sequence| Deferred::Block { lane, pool, sequence, key, life },
                            points,
                        );
                    }
                    Outgoing::Page { pool, page } => {
                        self.pools.backing_mut(pool).depart(&mut self.device, lane, page);
                        self.send_departures();
                    }
                }
            }
        }
    }

    /// The lanes on which memory waits for an encoder, whose end polling the device may reveal.
    pub(super) fn lanes_with_encoders(&self) -> impl Iterator<Item = u32> {
        self.census.lanes_with_scopes().filter(|&lane| self.lanes[lane].peek().awaits_encoders())
    }

    /// Whether polling or waiting for the device could free anything.
    pub(super) fn awaits_device(&mut self) -> bool {
        self.take_census();
        !self.fences.in_capture()
            && (!self.queue.is_empty()
                || self.sleep.last_copy.is_some()
                || self.lanes_with_encoders().next().is_some())
    }

    /// The failure that last kept something from being released, if there was one since the last
    /// call.
    pub(super) fn take_failure(&mut self) -> Option<StorageError> {
        self.failure.take()
    }
}
