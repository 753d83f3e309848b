//! The steps of a miss, in the order in which they are tried.

use alloc::vec::Vec;

use super::{Miss, Step, Stepped, Urgency};
use crate::backing::{Means, Offer, Refusal};
use crate::manager::shared::Locked;
use crate::manager::wait::Wait;
use crate::policy::Cost;
use crate::storage::ComputeStorage;
use crate::stream::Ask;

/// A miss polls the fences of at most this many other lanes, which bounds its cost.
const POLLED_LANES: usize = 8;

impl Miss<'_> {
    /// Step 1: frees the blocks whose fences have passed, and uses memory that is known to need no
    /// wait.
    pub(super) fn use_free_memory<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
    ) -> Stepped<S> {
        central.service();
        if central.awaits_device() {
            unless_passed!(self.place(central));
            central.progress();
        }
        self.reuse(central, false)
    }

    /// Step 2: grows the pool if the target allows that, which saves the fences and storage calls
    /// of the later steps.
    pub(super) fn grow_within_target<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
    ) -> Stepped<S> {
        if central.fences.take_stall() {
            self.pay(central, Cost::Stall);
        }
        // Asking the device for its free memory takes a driver call. So first check that the target
        // would allow the growth on a device with unlimited room.
        if self.has_grown
            || self.is_refused()
            || self.offer_within_target(central, Some(u64::MAX)).is_none()
        {
            return Ok(Step::Passed);
        }
        central.device.survey(self.ask.request.kind);
        let Some(offer) = self.offer_within_target(central, None) else { return Ok(Step::Passed) };
        unless_passed!(self.try_mapping_again(central));
        match self.accept(central, Some(offer)) {
            // The device is fuller than the policy knew, but a later step may still succeed.
            Err(Refusal::Limit | Refusal::Storage) => Ok(Step::Passed),
            outcome => outcome,
        }
    }

    /// Step 3: polls the fences of the lanes that have free memory, and uses what they have
    /// finished with.
    pub(super) fn use_finished_memory<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
    ) -> Stepped<S> {
        let mut polled = Vec::new();
        while polled.len() < POLLED_LANES {
            let (backing, device, fences) = central.backing(self.ask.pool);
            let Some(point) = backing.next_donor(device, &self.ask, &polled) else { break };
            polled.push(point.lane);
            let is_known = fences.is_done(point);
            self.has_seen_busy |= !fences.passed(point);
            let has_gained = backing.settle(device, point, fences.last_done(point.lane));
            let fence = self.costs(central).fence;
            match self.urgency {
                Urgency::Calm if !is_known => self.pay(central, Cost::Fence(fence)),
                Urgency::Frugal if has_gained => self.pay(central, Cost::Calls(fence)),
                _ => {}
            }
            if has_gained {
                unless_passed!(self.reuse(central, false));
            }
        }
        Ok(Step::Passed)
    }

    /// Step 4: uses memory that work still touches, by making streams wait on the device. It tries
    /// this lane's pending blocks first, then the free memory of other lanes, and then the pending
    /// blocks of any lane.
    pub(super) fn use_busy_memory<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
    ) -> Stepped<S> {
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

    /// Step 5: stitches free frames together, or borrows a hole in another lane's page.
    pub(super) fn rearrange<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
    ) -> Stepped<S> {
        let offer = self.offer(central, Means::Rearrange, self.takes_busy(central));
        if let Some(Offer { maps: maps @ 1.., .. }) = offer {
            self.pay(central, Cost::Stitch(maps.saturating_mul(self.costs(central).map)));
        }
        match self.accept(central, offer) {
            // There are no addresses for a new stitch until old ones are unmapped. That would need
            // a wait, so grow instead.
            Err(Refusal::Storage) if self.urgency == Urgency::Calm => {
                self.grow_by(central, Means::GrowWhole)
            }
            outcome => outcome,
        }
    }

    /// Step 6: evicts old pages so that growing stays within the target, and waits for their
    /// release if the miss may wait.
    pub(super) fn make_room<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
    ) -> Stepped<S> {
        let Ask { lane, pool, request, .. } = self.ask;
        // If this miss cannot wait for evicted memory to be released, it is better to reuse that
        // memory.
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
            && let Some(refusal) = self.reclaim.foresee(central, request)
        {
            return Err(refusal);
        }
        let at = self.situation(central, growth);
        // At the ceiling the slack cannot rise, so the pool could release a large page and create a
        // smaller one again and again. Let the request use the oversized page instead.
        if is_regrowth
            && central.footprint.would_pass_ceiling(&at)
            && central.lanes[lane]
                .lock()
                .stock
                .instance_mut(pool)
                .pool
                .open_oversized(self.ask.size)
        {
            unless_passed!(self.place(central));
        }
        if let Some(cost) = central.make_room(pool, &at) {
            let at = self.situation(central, growth);
            // In the check mode every free is in flight for a while, so this wait would be a new one.
            let waits = self.may_wait
                && central.unexamined.is_none()
                && self.urgency > Urgency::Calm
                && !central.footprint.is_within_target(&at)
                && central.footprint.is_worth_waiting(&at, self.waits)
                && central.awaits_device();
            if is_regrowth {
                self.pay(central, Cost::Calls(cost));
            }
            if waits {
                // The wait holds up the other streams too. With a common ceiling, that is accepted.
                if at.ceiling_is_per_stream && central.lane_count() > 1 {
                    self.pay(central, Cost::Stall);
                }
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

    /// Step 7: grows the pool, even past the target.
    pub(super) fn grow<S: ComputeStorage>(&mut self, central: &mut Locked<'_, S>) -> Stepped<S> {
        unless_passed!(self.try_mapping_again(central));
        let step = self.add_memory(central)?;
        // The pool had to grow because other memory was still in flight. The workload needs that
        // memory as much as its live memory, so count the whole footprint towards the peak.
        if self.urgency == Urgency::Calm && (self.has_seen_busy || !central.backlog.is_empty()) {
            let staying = central.device.budget.total().staying();
            central.footprint.observe(staying);
        }
        Ok(step)
    }
}
