//! From a miss to memory, cheapest step first.

mod other_pools;

use alloc::vec::Vec;

use crate::backing::{Means, Offer, Outcome, Refusal, Search};
use crate::error::Error;
use crate::manager::backlog::Deferred;
use crate::manager::reclaim::Reclaim;
use crate::manager::shared::Locked;
use crate::manager::wait::Wait;
use crate::policy::{Cost, Situation};
use crate::pool::Reach;
use crate::request::Request;
use crate::storage::{ComputeStorage, Costs};
use crate::stream::{Allocation, Ask};

/// A miss polls the fences of at most this many other lanes, which bounds its cost.
const POLLED_LANES: usize = 8;

/// What a miss may do in order to get memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    /// It takes only memory whose work is done, and otherwise grows.
    Calm,
    /// It may make a stream or the host wait, so as not to grow.
    Frugal,
    /// Memory has been refused, so any means will do.
    Refused,
}

/// What a step did.
pub(super) enum Step<R> {
    Served(Allocation<R>),
    /// It has changed what is free, so the list starts again.
    Changed,
    /// The list starts again after this.
    Waits(Wait),
    /// It could not help.
    Passed,
}

type Stepped<S> = Result<Step<<S as ComputeStorage>::Resource>, Refusal>;

/// How far a miss has got.
pub(super) enum Progress<R> {
    Served(Allocation<R>),
    Waits(Wait),
}

/// Ends the step, unless `$step` has passed.
macro_rules! unless_passed {
    ($step:expr) => {
        match $step? {
            Step::Passed => {}
            step => return Ok(step),
        }
    };
}

pub(super) struct Miss<'a> {
    ask: Ask<'a>,
    urgency: Urgency,
    /// The caller lets the host wait.
    may_wait: bool,
    /// Its stream can be made to wait for another. That is assumed until it has failed.
    can_order: bool,
    /// It has found free memory that work still touches.
    has_seen_busy: bool,
    has_grown: bool,
    /// How often the host has waited since the last refusal.
    waits: u32,
    pub(super) reclaim: Reclaim,
}

impl<'a> Miss<'a> {
    /// The first step that serves the request ends the miss.
    fn run_steps<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
    ) -> Result<Progress<S::Resource>, Refusal> {
        let steps = [
            Self::use_free_memory,
            Self::grow_within_target,
            Self::use_finished_memory,
            Self::use_busy_memory,
            Self::rearrange,
            Self::make_room,
            Self::grow,
        ];
        loop {
            for step in steps {
                match step(self, central)? {
                    Step::Served(allocation) => return Ok(Progress::Served(allocation)),
                    Step::Waits(wait) => {
                        self.waits += 1;
                        return Ok(Progress::Waits(wait));
                    }
                    Step::Changed => break,
                    Step::Passed => {}
                }
            }
        }
    }

    /// Finishes what no longer waits for the device, and uses what is known to need no wait.
    fn use_free_memory<S: ComputeStorage>(&mut self, central: &mut Locked<'_, S>) -> Stepped<S> {
        central.service();
        if central.awaits_device() {
            unless_passed!(self.place(central));
            central.progress();
        }
        self.reuse(central, false)
    }

    /// Spends the slack on new memory, which saves the calls and the fences of the steps below.
    fn grow_within_target<S: ComputeStorage>(&mut self, central: &mut Locked<'_, S>) -> Stepped<S> {
        if central.fences.take_stall() {
            self.pay(central, Cost::Stall);
        }
        let unbounded = Situation { most: u64::MAX, ..self.situation(central, 1) };
        if self.has_grown || self.is_refused() || !central.footprint.is_within_target(&unbounded) {
            return Ok(Step::Passed);
        }
        central.device.survey(self.ask.request.kind);
        let Some(offer) = self.offer(central, Means::GrowWhole, false) else {
            return Ok(Step::Passed);
        };
        let at = self.situation(central, offer.growth);
        if !central.footprint.is_within_target(&at) {
            return Ok(Step::Passed);
        }
        unless_passed!(self.try_mapping_again(central));
        match self.accept(central, Some(offer)) {
            // The device is fuller than the policy knew, but a later step may still do.
            Err(Refusal::Limit | Refusal::Storage) => Ok(Step::Passed),
            outcome => outcome,
        }
    }

    /// Polls the fences of the lanes that have free memory, and uses what they have finished with.
    fn use_finished_memory<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
    ) -> Stepped<S> {
        let mut polled = Vec::new();
        while polled.len() < POLLED_LANES {
            let (backing, device, fences) = central.backing(self.ask.pool);
            let Some(point) = backing.next_donor(device, &self.ask, &polled) else { break };
            polled.push(point.lane);
            self.has_seen_busy |= !fences.passed(point);
            if backing.settle(device, point, fences.last_done(point.lane)) {
                self.pay(central, Cost::Calls(self.costs(central).fence));
                unless_passed!(self.reuse(central, false));
            }
        }
        Ok(Step::Passed)
    }

    /// Makes the stream wait on the device: for those that use its own dropped blocks, then for those that have
    /// free memory, and then for those that use any dropped block.
    fn use_busy_memory<S: ComputeStorage>(&mut self, central: &mut Locked<'_, S>) -> Stepped<S> {
        if !self.takes_busy(central) {
            return Ok(Step::Passed);
        }
        while self.free_oldest_block(central, Some(self.ask.lane)) {
            unless_passed!(self.reuse(central, false));
        }
        loop {
            unless_passed!(self.reuse(central, true));
            if !self.free_oldest_block(central, None) {
                return Ok(Step::Passed);
            }
        }
    }

    /// Stitches free frames together, or borrows a hole in another lane's page.
    fn rearrange<S: ComputeStorage>(&mut self, central: &mut Locked<'_, S>) -> Stepped<S> {
        let offer = self.offer(central, Means::Rearrange, self.takes_busy(central));
        if let Some(Offer { maps: maps @ 1.., .. }) = offer {
            self.pay(central, Cost::Stitch(maps.saturating_mul(self.costs(central).map)));
        }
        match self.accept(central, offer) {
            // It is out of addresses for stitches until old ones are unmapped, which would take a wait.
            Err(Refusal::Storage) if self.urgency == Urgency::Calm => {
                self.grow_by(central, Means::GrowWhole)
            }
            outcome => outcome,
        }
    }

    /// Evicts old pages, and waits for them if it may, so that growing stays within the target.
    fn make_room<S: ComputeStorage>(&mut self, central: &mut Locked<'_, S>) -> Stepped<S> {
        let Ask { lane, pool, request, .. } = self.ask;
        // What was evicted is better used than left waiting, if this miss cannot wait for its release.
        if (self.urgency == Urgency::Calm || central.fences.in_capture()) && central.take_back(pool)
        {
            return Ok(Step::Changed);
        }
        central.device.survey(request.kind);
        let offer = self.offer(central, Means::GrowLeast, self.takes_busy(central));
        let Some(Offer { growth, is_regrowth, .. }) = offer.filter(|_| !self.is_refused()) else {
            return Ok(Step::Passed);
        };
        if growth > central.device.room()
            && let Some(refusal) = Reclaim::foresee(central, request)
        {
            return Err(refusal);
        }
        let at = self.situation(central, growth);
        // At the ceiling no slack can end the round of releasing a large page and creating a smaller one.
        if is_regrowth
            && central.footprint.would_pass_ceiling(&at)
            && central.lanes[lane].lock().instance_mut(pool).pool.open_oversized(self.ask.size)
        {
            unless_passed!(self.place(central));
        }
        if let Some(cost) = central.make_room(pool, &at) {
            let at = self.situation(central, growth);
            let waits = self.may_wait
                && self.urgency > Urgency::Calm
                && !central.footprint.is_within_target(&at)
                && central.footprint.is_worth_waiting(&at, self.waits)
                && central.awaits_device();
            if is_regrowth {
                self.pay(central, Cost::Calls(cost));
            }
            if waits {
                return Ok(Step::Waits(Wait::Room));
            }
        }
        // A large page that the request's own scope holds cannot be evicted, so pinning it is better than
        // growing past the target.
        let at = self.situation(central, growth);
        let pins = !central.footprint.is_within_target(&at);
        let placed = central.lanes[lane].place_miss(&self.ask, pins).map_err(Refusal::Fatal)?;
        Ok(placed.map_or(Step::Passed, Step::Served))
    }

    fn grow<S: ComputeStorage>(&mut self, central: &mut Locked<'_, S>) -> Stepped<S> {
        unless_passed!(self.try_mapping_again(central));
        let step = self.add_memory(central)?;
        // Memory that is in flight is as much the workload's need as memory that is live.
        if self.urgency == Urgency::Calm && (self.has_seen_busy || !central.backlog.is_empty()) {
            let total = central.device.budget.total();
            central.footprint.observe(total.reserved - total.leaving);
        }
        Ok(step)
    }
}

/// What the steps are made of.
impl Miss<'_> {
    fn is_refused(&self) -> bool {
        self.urgency == Urgency::Refused
    }

    fn takes_busy<S: ComputeStorage>(&self, central: &Locked<'_, S>) -> bool {
        self.urgency > Urgency::Calm && self.can_order && !central.fences.in_capture()
    }

    fn situation<S: ComputeStorage>(&self, central: &mut Locked<'_, S>, growth: u64) -> Situation {
        central.situation(self.ask.pool, self.ask.size, growth)
    }

    fn costs<S: ComputeStorage>(&self, central: &Locked<'_, S>) -> Costs {
        central.pools.specs()[self.ask.pool].limits.costs
    }

    /// Tells the policy of a cost that growing would have saved.
    fn pay<S: ComputeStorage>(&self, central: &mut Locked<'_, S>, cost: Cost) {
        let (at, central) = (self.situation(central, 0), &mut **central);
        central.footprint.pay(cost, |bytes| central.pools.specs()[self.ask.pool].price(bytes), &at);
    }

    /// Serves the request from what its lane has now.
    fn place<S: ComputeStorage>(&self, central: &mut Locked<'_, S>) -> Stepped<S> {
        let lane = &central.lanes[self.ask.lane];
        if self.is_refused() {
            lane.lock().instance_mut(self.ask.pool).pool.search_fully(self.ask.size);
        }
        let placed = lane.place_miss(&self.ask, self.is_refused()).map_err(Refusal::Fatal)?;
        Ok(placed.map_or(Step::Passed, Step::Served))
    }

    /// Serves the request from any free memory as it lies.
    fn reuse<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
        takes_busy: bool,
    ) -> Stepped<S> {
        unless_passed!(self.place(central));
        let at = self.situation(central, 0);
        let snug = !self.is_refused() && central.footprint.would_pass_ceiling(&at);
        let offer = self.offer(central, Means::Reuse { snug }, takes_busy);
        self.accept(central, offer)
    }

    fn add_memory<S: ComputeStorage>(&mut self, central: &mut Locked<'_, S>) -> Stepped<S> {
        match self.grow_by(central, Means::GrowLeast) {
            Err(Refusal::Limit | Refusal::Storage) if self.is_refused() => {
                self.grow_by(central, Means::GrowExact)
            }
            outcome => outcome,
        }
    }

    /// Once the pool has grown in vain, memory that would need a wait is not counted on.
    fn grow_by<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
        means: Means,
    ) -> Stepped<S> {
        let offer = self.offer(central, means, self.takes_busy(central) && !self.has_grown);
        self.accept(central, offer)
    }

    fn offer<S: ComputeStorage>(
        &self,
        central: &mut Locked<'_, S>,
        means: Means,
        takes_busy: bool,
    ) -> Option<Offer> {
        let (backing, device, fences) = central.backing(self.ask.pool);
        let reach = Reach { takes_busy, is_thorough: self.is_refused() };
        let is_ordered = &|point| fences.is_ordered(self.ask.lane, point);
        backing.offer(device, &self.ask, means, &Search { reach, is_ordered })
    }

    fn accept<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
        offer: Option<Offer>,
    ) -> Stepped<S> {
        let (Some(offer), Ask { lane, pool, .. }) = (offer, self.ask) else {
            return Ok(Step::Passed);
        };
        let (growth, takes_busy) = (offer.growth, self.takes_busy(central));
        let (backing, device, fences) = central.backing(pool);
        let mut order =
            |point| fences.is_ordered(lane, point) || takes_busy && fences.order(lane, point, true);
        let outcome = backing.accept(device, &self.ask, offer, &mut order);
        central.send_departures();
        if growth > 0 && outcome.is_ok() {
            central.sweeps.note_growth(pool, growth);
            self.has_grown = true;
        }
        Ok(match outcome? {
            Outcome::Served(allocation) => Step::Served(allocation),
            Outcome::Grew => Step::Changed,
            Outcome::Gone => Step::Passed,
            // Where one stream cannot wait for another, the host does, once memory has been refused. A donor
            // that goes on freeing would have a new point each time, so that is bounded.
            Outcome::Unordered(point)
                if self.is_refused() && self.may_wait && self.waits < central.lane_count() =>
            {
                Step::Waits(Wait::Donor(point))
            }
            Outcome::Unordered(_) => {
                self.can_order = false;
                Step::Changed
            }
        })
    }

    /// Frees the oldest block that a lane, or with `None` any lane, has in flight, by making that lane wait on the
    /// device for the streams that use the block. Returns false if there is none, or it cannot wait.
    fn free_oldest_block<S: ComputeStorage>(
        &self,
        central: &mut Locked<'_, S>,
        lane: Option<u32>,
    ) -> bool {
        let (parts, pool) = (&mut **central, self.ask.pool);
        let Some((oldest @ Deferred::Block { lane, life: (_, dropped), .. }, points)) =
            parts.backlog.blocks(pool, lane).next()
        else {
            return false;
        };
        // If a whole later use is in flight too, the other stream has work to go on with, and more
        // memory would only let this one run further ahead of it.
        let is_pipelined = matches!(parts.backlog.blocks(pool, Some(lane)).next_back(),
            Some((Deferred::Block { life: (born, _), .. }, _)) if born > dropped);
        let is_ordered = points.iter().all(|&point| parts.fences.order(lane, point, !is_pipelined));
        if is_ordered {
            central.backlog.remove(oldest);
            central.finish(oldest);
            central.service();
        }
        is_ordered
    }
}

/// The beginning of a miss, and what it does when memory is refused.
impl<'a> Miss<'a> {
    fn new(ask: Ask<'a>, urgency: Urgency, may_wait: bool, reclaim: Reclaim) -> Self {
        Self {
            ask,
            urgency,
            may_wait,
            can_order: true,
            has_seen_busy: false,
            has_grown: false,
            waits: 0,
            reclaim,
        }
    }

    /// Routes a request, or says that it can never fit.
    pub(super) fn begin<S: ComputeStorage>(
        central: &mut Locked<'_, S>,
        request: &'a Request<'a>,
        may_wait: bool,
    ) -> Result<Self, Error> {
        central.sleep.check_awake()?;
        let (route, limit) = (central.route(request)?, central.device.budget.limit());
        let specs = central.pools.specs();
        let ask = route.ask(request).filter(|ask| ask.size <= specs[ask.pool].largest(limit));
        let ask = ask.ok_or_else(|| Error::TooLarge {
            requested: request.size,
            largest: route.largest_like(request, specs, limit),
        })?;
        let urgency =
            if specs[ask.pool].waits_to_save_memory { Urgency::Frugal } else { Urgency::Calm };
        central.add_instance(ask.lane, ask.pool)?;
        central.ration_releases();
        // A lane that makes few reserves would be long in coming to see whether a pass is due.
        if central.lane_count() > 1 {
            central.run_passes(false);
        }
        Ok(Self::new(ask, urgency, may_wait, Reclaim::default()))
    }

    pub(super) fn has_grown(&self) -> bool {
        self.has_grown
    }

    /// Takes a miss as far as it can go without waiting.
    pub(super) fn advance<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
    ) -> Result<Progress<S::Resource>, Error> {
        // Another thread, or a callback, may have retired the stream or begun a sleep.
        central.check_stream(self.ask.request.stream)?;
        central.sleep.check_awake()?;
        let mut outcome = self.run_steps(central);
        if self.urgency == Urgency::Calm
            && matches!(outcome, Err(Refusal::Limit | Refusal::Storage))
        {
            self.urgency = Urgency::Frugal;
            outcome = self.run_steps(central);
        }
        let progress = outcome
            .or_else(|refusal| self.try_plain_pages(central, refusal).map(Progress::Served))
            .or_else(|refusal| self.try_other_pools(central, refusal).map(Progress::Served))
            .or_else(|refusal| self.refuse(central, refusal).map(Progress::Waits));
        central.note_miss(self.ask.lane);
        progress
    }

    /// Finds the next remedy for a refusal, and starts the miss afresh.
    pub(super) fn refuse<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
        refusal: Refusal,
    ) -> Result<Wait, Error> {
        let wait = self.reclaim.next_remedy(central, self.ask.request, refusal)?;
        *self = Self::new(
            self.ask,
            Urgency::Refused,
            self.may_wait,
            core::mem::take(&mut self.reclaim),
        );
        Ok(wait)
    }
}
