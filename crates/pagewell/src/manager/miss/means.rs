//! The helpers that the steps of a miss use to consult the lane, the backing and the policy.

use super::{Miss, Step, Stepped, Urgency};
use crate::backing::{Means, Offer, Outcome, Refusal, Search};
use crate::manager::backlog::Deferred;
use crate::manager::shared::Locked;
use crate::manager::wait::Wait;
use crate::policy::{Cost, Situation};
use crate::pool::Reach;
use crate::storage::{ComputeStorage, Costs};
use crate::stream::Ask;

impl Miss<'_> {
    pub(super) fn is_refused(&self) -> bool {
        self.urgency == Urgency::Refused
    }

    pub(super) fn takes_busy<S: ComputeStorage>(&self, central: &Locked<'_, S>) -> bool {
        self.urgency > Urgency::Calm && self.can_order && !central.fences.in_capture()
    }

    pub(super) fn situation<S: ComputeStorage>(
        &self,
        central: &mut Locked<'_, S>,
        growth: u64,
    ) -> Situation {
        central.situation(self.ask.pool, self.ask.size, growth)
    }

    pub(super) fn costs<S: ComputeStorage>(&self, central: &Locked<'_, S>) -> Costs {
        central.pools.specs()[self.ask.pool].limits.costs
    }

    /// Tells the policy of a cost that growing would have saved.
    pub(super) fn pay<S: ComputeStorage>(&self, central: &mut Locked<'_, S>, cost: Cost) {
        let (at, central) = (self.situation(central, 0), &mut **central);
        central.footprint.pay(cost, |bytes| central.pools.specs()[self.ask.pool].price(bytes), &at);
    }

    /// Serves the request from what its lane has now.
    pub(super) fn place<S: ComputeStorage>(&self, central: &mut Locked<'_, S>) -> Stepped<S> {
        let lane = &central.lanes[self.ask.lane];
        if self.is_refused() {
            lane.lock().stock.instance_mut(self.ask.pool).pool.search_fully(self.ask.size);
        }
        let placed = lane.place_miss(&self.ask, self.is_refused()).map_err(Refusal::Fatal)?;
        Ok(placed.map_or(Step::Passed, Step::Served))
    }

    /// Serves the request from free memory of any lane, with no storage call. If `takes_busy` is
    /// set, that includes memory for which the stream must wait on the device.
    pub(super) fn reuse<S: ComputeStorage>(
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

    pub(super) fn add_memory<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
    ) -> Stepped<S> {
        match self.grow_by(central, Means::GrowLeast) {
            Err(Refusal::Limit | Refusal::Storage) if self.is_refused() => {
                self.grow_by(central, Means::GrowExact)
            }
            outcome => outcome,
        }
    }

    /// Grows the pool by `means`. If this miss has grown the pool once already without being
    /// served, the offer no longer counts on memory that would need a wait.
    pub(super) fn grow_by<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
        means: Means,
    ) -> Stepped<S> {
        let offer = self.offer(central, means, self.takes_busy(central) && !self.has_grown);
        self.accept(central, offer)
    }

    pub(super) fn offer<S: ComputeStorage>(
        &self,
        central: &mut Locked<'_, S>,
        means: Means,
        takes_busy: bool,
    ) -> Option<Offer> {
        let (backing, device, fences) = central.backing(self.ask.pool);
        let is_ordered = &|point| fences.is_ordered(self.ask.lane, point);
        backing.offer(
            device,
            &self.ask,
            means,
            &Search { reach: self.reach(takes_busy), is_ordered },
        )
    }

    pub(super) fn reach(&self, takes_busy: bool) -> Reach {
        let takes_claimed = self.urgency > Urgency::Calm;
        Reach { takes_busy, is_thorough: self.is_refused(), takes_claimed }
    }

    /// An offer of new memory for the whole request, if the target allows it. If `most` is given,
    /// it replaces the estimate of how much the device can hold.
    pub(super) fn offer_within_target<S: ComputeStorage>(
        &self,
        central: &mut Locked<'_, S>,
        most: Option<u64>,
    ) -> Option<Offer> {
        let at = self.situation(central, 1);
        let at = Situation { most: most.unwrap_or(at.most), ..at };
        if !central.footprint.is_within_target(&at) {
            return None;
        }
        let offer = self.offer(central, Means::GrowWhole, false)?;
        central
            .footprint
            .is_within_target(&Situation { growth: offer.growth, ..at })
            .then_some(offer)
    }

    pub(super) fn accept<S: ComputeStorage>(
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
            central.note_growth(pool);
            self.has_grown = true;
        }
        Ok(match outcome? {
            Outcome::Served(allocation) => Step::Served(allocation),
            Outcome::Grew => Step::Changed,
            Outcome::Gone => Step::Passed,
            // The stream cannot wait for the donor on the device. Once memory has been refused, the
            // host waits instead. The number of waits is bounded, because a donor that keeps
            // freeing has a new point each time.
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

    /// Frees the oldest pending block of `lane`, or with `None` of any lane, without waiting on the
    /// host. The block's own stream is made to wait on the device for the other streams that use
    /// the block. Returns false if there is no such block, or the stream cannot wait.
    pub(super) fn free_oldest_block<S: ComputeStorage>(
        &self,
        central: &mut Locked<'_, S>,
        lane: Option<u32>,
    ) -> bool {
        let (parts, pool) = (&mut **central, self.ask.pool);
        // The check mode poisons new memory from outside the stream, so it needs finished memory.
        if parts.unexamined.is_some() {
            return false;
        }
        let Some((oldest @ Deferred::Block { lane, life: (_, dropped), .. }, points)) =
            parts.backlog.blocks(pool, lane).next()
        else {
            return false;
        };
        // If another pending block was reserved after this one was dropped, the streams form a
        // pipeline, and the consumer is the bottleneck. More memory would only let the producer run
        // further ahead, so this wait is not watched for a stall.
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
