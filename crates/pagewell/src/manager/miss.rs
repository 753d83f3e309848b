//! From a miss to memory, cheapest step first.

use alloc::vec::Vec;

use super::central::Deferred;
use super::reclaim::Reclaim;
use super::shared::Locked;
use super::wait::Wait;
use crate::backing::{Means, Offer, Refusal, Served};
use crate::error::Error;
use crate::fences::Point;
use crate::policy::{Cost, Footprint, Situation};
use crate::request::Request;
use crate::storage::ComputeStorage;
use crate::stream::{Allocation, Ask};

/// How many offers are polled for one whose donors have finished. Each costs a fence.
const POLLED_OFFERS: usize = 2;

/// A miss that adds no wait polls no more lanes once it has found this many busy, which bounds its cost.
const POLLED_LANES: usize = 8;

pub(super) struct Miss<'a> {
    ask: Ask<'a>,
    /// The caller lets the host wait.
    may_wait: bool,
    /// It may take or release memory that work still touches, by making a stream or the host wait.
    takes_busy_memory: bool,
    /// Until it does: the lanes whose free memory it has found to be busy.
    busy_lanes: Vec<u32>,
    pub(super) reclaim: Reclaim,
    /// Memory has been refused, so any means will do.
    refused: bool,
    /// The pool has grown for this request, and should not grow again if that can be helped.
    pub(super) grown: bool,
    /// The last step has changed what is free, so the list starts again.
    restart: bool,
    /// The last step asks for this, after which the list starts again.
    wait: Option<Wait>,
    /// How often the host has waited since the last refusal.
    waits: u32,
    /// A point that the lane could not be made to wait for, on the device.
    unordered: Option<Point>,
    /// While it waits for room: the situation, and the bytes that were pending.
    before_wait: Option<(Situation, u64)>,
}

impl<'a> Miss<'a> {
    fn new(ask: Ask<'a>, may_wait: bool, reclaim: Reclaim) -> Self {
        Self {
            ask,
            may_wait,
            takes_busy_memory: reclaim.was_refused(),
            busy_lanes: Vec::new(),
            refused: reclaim.was_refused(),
            reclaim,
            grown: false,
            restart: false,
            wait: None,
            waits: 0,
            unordered: None,
            before_wait: None,
        }
    }
}

/// How far a miss has got.
pub(super) enum Progress<S: ComputeStorage> {
    Served(Allocation<S::Resource>),
    Waits(Wait),
}

/// Whose free memory an offer may use.
#[derive(Clone, Copy)]
enum Reach<'a> {
    Own,
    /// Every lane's, as far as that is known to need no new wait.
    Finished,
    /// Every lane's, but of these lanes only what needs no new wait.
    AllBut(&'a [u32]),
}

const ALL: Reach<'static> = Reach::AllBut(&[]);

impl<S: ComputeStorage> Locked<'_, S> {
    /// The first step that serves the request ends the miss.
    fn run_steps(&mut self, miss: &mut Miss<'_>) -> Result<Progress<S>, Refusal> {
        let steps = [
            Self::use_own_memory,
            Self::grow_within_target,
            Self::take_from_finished_lanes,
            Self::wait_for_own_blocks,
            Self::take_from_busy_lanes,
            Self::wait_for_other_blocks,
            Self::stitch,
            Self::borrow_a_hole,
            Self::wait_for_donors,
            Self::take_back_evicted,
            Self::evict_and_wait,
            Self::use_oversized_temporary,
            Self::grow,
        ];
        loop {
            for step in steps {
                if let Some(allocation) = step(self, miss)? {
                    return Ok(Progress::Served(allocation));
                } else if let Some(wait) = miss.wait.take() {
                    miss.waits += 1;
                    return Ok(Progress::Waits(wait));
                } else if core::mem::take(&mut miss.restart) {
                    break;
                }
            }
        }
    }

    /// Finishes what no longer waits for the device, and tries the lane again.
    fn use_own_memory(&mut self, miss: &mut Miss<'_>) -> Served<S> {
        self.service();
        if miss.refused {
            let mut state = self.lanes[miss.ask.lane].lock();
            state.instance_mut(miss.ask.pool).pool.search_fully(miss.ask.size);
        }
        if self.awaits_device() {
            if let found @ Some(_) = self.place(miss)? {
                return Ok(found);
            }
            self.progress();
        }
        self.reuse_own(miss)
    }

    /// Only memory that was earned, or the room of a size that creeps, is spent on saving calls.
    fn grow_within_target(&mut self, miss: &mut Miss<'_>) -> Served<S> {
        if let Some(size) = self.fences.take_stall() {
            let stalled = self.situation(miss.ask.pool, size, size);
            self.footprint.earn(Cost::Stall, &stalled);
        }
        let least = self.situation(miss.ask.pool, miss.ask.size, 1);
        if miss.grown || miss.refused {
            return Ok(None);
        }
        let stitches = self.pools.backing(miss.ask.pool).frames() > 0;
        let creeps = stitches && self.footprint.creeps(&least);
        let mut growth = |means, allows: fn(&Footprint, &Situation) -> bool| {
            let offer =
                allows(&self.footprint, &least).then(|| self.offer(miss, means, Reach::Own));
            let at = |offer: &Offer| Situation { growth: offer.growth, ..least };
            offer.flatten().filter(|offer| allows(&self.footprint, &at(offer)))
        };
        let offer = (creeps.then(|| growth(Means::Grow, Footprint::has_room_to_creep)).flatten())
            .or_else(|| growth(Means::GrowAhead, Footprint::has_earned))
            .or_else(|| growth(Means::Grow, Footprint::has_earned))
            .or_else(|| growth(Means::GrowLeast, Footprint::is_within_target));
        match self.accept(miss, offer) {
            // The device is fuller than the policy knows, but a later step may still do.
            Err(Refusal::Limit | Refusal::Storage) => Ok(None),
            outcome => outcome,
        }
    }

    fn take_from_finished_lanes(&mut self, miss: &mut Miss<'_>) -> Served<S> {
        let mut busy = Vec::new();
        while busy.len() < POLLED_OFFERS
            && let Some(offer) = self.offer_of_others(miss, false, Reach::AllBut(&busy))
        {
            match self.busy_donor(miss, &offer) {
                Some(lane) => busy.push(lane),
                None => return self.accept(miss, Some(offer)),
            }
        }
        Ok(None)
    }

    /// Frees the lane's blocks that other streams still use, oldest first.
    fn wait_for_own_blocks(&mut self, miss: &mut Miss<'_>) -> Served<S> {
        while self.free_oldest_block(miss, miss.ask.lane) {
            if let found @ Some(_) = self.reuse_own(miss)? {
                return Ok(found);
            }
        }
        Ok(None)
    }

    fn take_from_busy_lanes(&mut self, miss: &mut Miss<'_>) -> Served<S> {
        let offer = self.offer_of_others(miss, true, ALL);
        self.accept(miss, offer)
    }

    /// Frees the blocks that other lanes have in flight, and takes those.
    fn wait_for_other_blocks(&mut self, miss: &mut Miss<'_>) -> Served<S> {
        while let Some(lane) = self.lane_with_blocks(miss.ask.pool)
            && self.free_oldest_block(miss, lane)
        {
            if let found @ Some(_) = self.take_from_busy_lanes(miss)? {
                return Ok(found);
            }
        }
        Ok(None)
    }

    fn stitch(&mut self, miss: &mut Miss<'_>) -> Served<S> {
        let at = self.situation(miss.ask.pool, miss.ask.size, miss.ask.size);
        let frames = self.pools.backing(miss.ask.pool).frames();
        let means = Means::Stitch { fewest_maps: self.footprint.is_short_of_maps(&at, frames) };
        // The second try is for a storage on which one stream cannot wait for another.
        for reach in [ALL, Reach::Own] {
            let Some(offer) = self.offer(miss, means, reach) else { break };
            let maps = offer.maps;
            let served = match self.accept(miss, Some(offer)) {
                // It is out of addresses for stitches until old ones are unmapped, which would take a wait.
                Err(Refusal::Storage) if !miss.takes_busy_memory => {
                    let offer = self.offer(miss, Means::Grow, Reach::Own);
                    return self.accept(miss, offer);
                }
                outcome => outcome?,
            };
            if let found @ Some(_) = served {
                self.footprint.note_stitch(&at, maps, frames);
                return Ok(found);
            }
        }
        Ok(None)
    }

    fn borrow_a_hole(&mut self, miss: &mut Miss<'_>) -> Served<S> {
        let offer = self.offer(miss, Means::Loan { any_page: miss.refused }, ALL);
        self.accept(miss, offer)
    }

    /// Where one stream cannot wait for another, the host does, once memory has been refused.
    fn wait_for_donors(&mut self, miss: &mut Miss<'_>) -> Served<S> {
        // A donor that goes on freeing would have a new point each time.
        let may_wait = miss.refused && miss.may_wait && miss.waits < self.roster.lanes();
        miss.wait = miss.unordered.take().filter(|_| may_wait).map(Wait::Donor);
        Ok(None)
    }

    /// What was evicted is better used than left waiting, if this miss cannot wait for its release.
    fn take_back_evicted(&mut self, miss: &mut Miss<'_>) -> Served<S> {
        let cannot_wait = !miss.takes_busy_memory || self.fences.in_capture();
        miss.restart = cannot_wait && self.take_back(miss.ask.pool);
        Ok(None)
    }

    /// Makes room under the target. If this miss has had to before, it first uses a page that was
    /// thought too large for it or, failing that, earns the room.
    fn evict_and_wait(&mut self, miss: &mut Miss<'_>) -> Served<S> {
        let Ask { lane, pool, size, .. } = miss.ask;
        let offer = (!miss.refused).then(|| self.offer(miss, Means::GrowLeast, ALL)).flatten();
        let at = offer.map(|offer| self.situation(pool, size, offer.growth));
        let Some(at) = at.filter(|at| self.footprint.excess(at) > 0) else { return Ok(None) };
        if self.footprint.is_refault(&at) {
            let opened = self.lanes[lane].lock().instance_mut(pool).pool.open_oversized(size);
            if opened && let found @ Some(_) = self.place(miss)? {
                return Ok(found);
            }
            self.footprint.earn(Cost::Refault, &at);
        }
        let pending = self.census.tally(None).pending;
        if self.make_room(pool, size, at.growth)
            && miss.may_wait
            && miss.takes_busy_memory
            && self.footprint.is_worth_waiting(&self.situation(pool, size, at.growth), miss.waits)
        {
            (miss.wait, miss.before_wait) = (Some(Wait::Room), Some((at, pending)));
        }
        Ok(None)
    }

    /// A large page that the request's own scope holds cannot be evicted, so pinning it is better
    /// than growing past the target.
    fn use_oversized_temporary(&mut self, miss: &mut Miss<'_>) -> Served<S> {
        let at = self.situation(miss.ask.pool, miss.ask.size, miss.ask.size);
        if self.footprint.is_within_target(&at) {
            return Ok(None);
        }
        self.lanes[miss.ask.lane].place_miss(&miss.ask, true).map_err(Refusal::Fatal)
    }

    fn grow(&mut self, miss: &mut Miss<'_>) -> Served<S> {
        // Memory that is in flight is as much the workload's need as memory that is live.
        if !miss.takes_busy_memory && (!miss.busy_lanes.is_empty() || !self.queue.is_empty()) {
            let reserved = self.device.budget.total().reserved;
            self.footprint.observe(reserved.saturating_add(miss.ask.size));
        }
        match self.grow_by(miss, Means::GrowLeast) {
            Err(Refusal::Limit | Refusal::Storage) if miss.refused => {
                self.grow_by(miss, Means::GrowExact)
            }
            outcome => outcome,
        }
    }
}

/// What the steps are made of.
impl<S: ComputeStorage> Locked<'_, S> {
    /// Serves the request from what its lane has now.
    fn place(&mut self, miss: &Miss<'_>) -> Served<S> {
        self.lanes[miss.ask.lane].place_miss(&miss.ask, miss.refused).map_err(Refusal::Fatal)
    }

    /// Like `place`, and also in a stitch that is still mapped.
    fn reuse_own(&mut self, miss: &mut Miss<'_>) -> Served<S> {
        if let found @ Some(_) = self.place(miss)? {
            return Ok(found);
        }
        let offer = self.offer(miss, Means::Reuse { in_stitches: true, snug: false }, Reach::Own);
        self.accept(miss, offer)
    }

    /// Once the pool has grown in vain, memory that would need a wait is not counted on.
    fn grow_by(&mut self, miss: &mut Miss<'_>, means: Means) -> Served<S> {
        let offer = match (miss.grown, miss.takes_busy_memory) {
            (false, _) => self.offer(miss, means, ALL),
            (true, false) => self.offer(miss, means, Reach::Finished),
            (true, true) => None,
        };
        let offer = offer.or_else(|| self.offer(miss, means, Reach::Own));
        self.accept(miss, offer)
    }

    /// Unless the miss takes busy memory, the offer's donors have all finished with theirs.
    fn offer(&mut self, miss: &mut Miss<'_>, means: Means, reach: Reach<'_>) -> Option<Offer> {
        loop {
            let offer = self.ask_backing(miss, means, reach)?;
            match (!miss.takes_busy_memory).then(|| self.busy_donor(miss, &offer)).flatten() {
                Some(lane) if miss.busy_lanes.contains(&lane) => return None,
                Some(lane) => miss.busy_lanes.push(lane),
                None => return Some(offer),
            }
        }
    }

    fn ask_backing(&mut self, miss: &Miss<'_>, means: Means, reach: Reach<'_>) -> Option<Offer> {
        self.take_census();
        let central = &mut **self;
        let (fences, lane) = (&central.fences, miss.ask.lane);
        let may_poll = |donor| {
            !fences.in_capture()
                && miss.busy_lanes.len() < POLLED_LANES
                && !miss.busy_lanes.contains(&donor)
        };
        let usable = |point: Point| match reach {
            Reach::Own => false,
            Reach::Finished => fences.is_ordered(lane, point),
            Reach::AllBut(busy) => {
                may_poll(point.lane) && !busy.contains(&point.lane)
                    || fences.is_ordered(lane, point)
            }
        };
        central.pools.backing_mut(miss.ask.pool).offer(&central.device, &miss.ask, means, &usable)
    }

    /// A lane that the miss would have to wait for, in order to take an offer.
    fn busy_donor(&mut self, miss: &Miss<'_>, offer: &Offer) -> Option<u32> {
        let busy =
            offer.donors.iter().find(|&&point| !self.fences.needs_no_wait(miss.ask.lane, point));
        busy.map(|point| point.lane)
    }

    fn offer_of_others(
        &mut self,
        miss: &mut Miss<'_>,
        in_stitches: bool,
        reach: Reach<'_>,
    ) -> Option<Offer> {
        if self.roster.lanes() == 1 {
            return None;
        }
        let at = self.situation(miss.ask.pool, miss.ask.size, 0);
        let snug = !miss.refused && self.footprint.is_past_ceiling(&at);
        self.offer(miss, Means::Reuse { in_stitches, snug }, reach)
    }

    /// Carries out the last offer, if there is one.
    fn accept(&mut self, miss: &mut Miss<'_>, offer: Option<Offer>) -> Served<S> {
        let (Some(offer), Ask { lane, pool, size, .. }) = (offer, miss.ask) else {
            return Ok(None);
        };
        if !offer.donors.is_empty() {
            // A donor that another thread is using would only take the memory back.
            let contended = offer.donors.iter().any(|point| self.lanes[point.lane].is_active());
            let at = self.situation(pool, size, size);
            self.footprint.earn(if contended { Cost::Wait } else { Cost::Fence }, &at);
        }
        let central = &mut **self;
        let mut order = |point| {
            if !miss.takes_busy_memory {
                return central.fences.needs_no_wait(lane, point);
            }
            let ordered = central.fences.order(lane, point, Some(size));
            miss.unordered = miss.unordered.or((!ordered).then_some(point));
            ordered
        };
        let served =
            central.pools.backing_mut(pool).accept(&mut central.device, &miss.ask, &mut order);
        self.send_departures();
        if offer.growth > 0 && served.is_ok() {
            self.schedules[pool].note_growth();
            (miss.grown, miss.restart) = (true, true);
        }
        served
    }

    /// A lane that has a block of `pool` in flight.
    fn lane_with_blocks(&self, pool: usize) -> Option<u32> {
        match self
            .queue
            .range(Deferred::first_block(pool, 0)..Deferred::first_block(pool + 1, 0))
            .next()?
        {
            (Deferred::Block { lane, .. }, _) => Some(lane),
            (Deferred::Release { .. }, _) => None,
        }
    }

    /// Frees the oldest block that a lane has in flight, by making it wait on the device for the
    /// streams that use the block. Returns false if there is none, or it cannot wait.
    fn free_oldest_block(&mut self, miss: &Miss<'_>, lane: u32) -> bool {
        if !miss.takes_busy_memory {
            return false;
        }
        let (central, pool) = (&mut **self, miss.ask.pool);
        let range = Deferred::first_block(pool, lane)..Deferred::first_block(pool, lane + 1);
        let Some((oldest, points)) = central.queue.range(range.clone()).next() else {
            return false;
        };
        // If a whole later use is in flight too, the other stream has work to go on with, and more
        // memory would only let this one run further ahead of it.
        let pipelined = matches!((oldest, central.queue.range(range).next_back()),
            (Deferred::Block { life: (_, dropped), .. }, Some((Deferred::Block { life: (born, _), .. }, _)))
                if born > dropped);
        let watch = (!pipelined).then_some(miss.ask.size);
        let ordered = points.iter().all(|&point| central.fences.order(lane, point, watch));
        if ordered {
            self.queue.remove(oldest);
            self.finish(oldest);
            self.service();
        }
        ordered
    }

    /// Routes a request, or says that it can never fit.
    fn ask<'a>(&mut self, request: &'a Request<'a>) -> Result<Ask<'a>, Error> {
        let (route, limit) = (self.route(request)?, self.device.budget.limit());
        let specs = self.pools.specs();
        let ask = route.ask(request).filter(|ask| ask.size <= specs[ask.pool].largest(limit));
        let too_large = || Error::TooLarge {
            requested: request.size,
            largest: route.largest_like(request, specs, limit),
        };
        let ask = ask.ok_or_else(too_large)?;
        self.add_instance(ask.lane, ask.pool).map(|()| ask)
    }

    pub(super) fn begin_miss<'a>(
        &mut self,
        request: &'a Request<'a>,
        may_wait: bool,
    ) -> Result<Miss<'a>, Error> {
        self.check_awake()?;
        let ask = self.ask(request)?;
        // A lane that makes few reserves would be long in coming to see whether a pass is due.
        if self.roster.lanes() > 1 {
            self.run_passes(false);
        }
        let takes_busy_memory = self.pools.specs()[ask.pool].waits_to_save_memory;
        Ok(Miss { takes_busy_memory, ..Miss::new(ask, may_wait, Reclaim::default()) })
    }

    /// Takes a miss as far as it can go without waiting.
    pub(super) fn advance(&mut self, miss: &mut Miss<'_>) -> Result<Progress<S>, Error> {
        // Another thread, or a callback, may have retired the stream or begun a sleep.
        self.check_stream(miss.ask.request.stream)?;
        self.check_awake()?;
        if let Some((at, pending)) = miss.before_wait.take() {
            self.take_census();
            if self.census.tally(None).pending < pending {
                self.footprint.earn(Cost::Wait, &at);
            }
        }
        self.run_steps(miss)
            .or_else(|refusal| self.try_busy_memory(miss, refusal))
            .or_else(|refusal| self.try_plain_pages(miss, refusal).map(Progress::Served))
            .or_else(|refusal| self.refuse(miss, refusal).map(Progress::Waits))
    }

    /// There is no room to grow, so a miss that has added no wait so far runs the steps again with waits.
    fn try_busy_memory(
        &mut self,
        miss: &mut Miss<'_>,
        refusal: Refusal,
    ) -> Result<Progress<S>, Refusal> {
        if miss.takes_busy_memory || matches!(refusal, Refusal::Fatal(_)) {
            return Err(refusal);
        }
        miss.takes_busy_memory = true;
        miss.busy_lanes.clear();
        self.run_steps(miss)
    }

    /// Serves a request without mapping, if its pool may and that helps.
    fn try_plain_pages(
        &mut self,
        miss: &mut Miss<'_>,
        refusal: Refusal,
    ) -> Result<Allocation<S::Resource>, Refusal> {
        let Some(trial) = self.begin_trial(&miss.ask, &refusal, miss.refused) else {
            return Err(refusal);
        };
        let mut plain = Miss::new(Ask { pool: trial.pool, ..miss.ask }, false, Reclaim::default());
        plain.refused = miss.refused;
        let served = self.place(&plain).transpose().or_else(|| self.grow(&mut plain).transpose());
        let allocation = served.unwrap_or(Err(refusal))?;
        self.conclude_trial(trial);
        miss.grown |= plain.grown;
        Ok(allocation)
    }

    /// Finds the next remedy for a refusal, and starts the miss afresh.
    pub(super) fn refuse(&mut self, miss: &mut Miss<'_>, refusal: Refusal) -> Result<Wait, Error> {
        let mut reclaim = core::mem::take(&mut miss.reclaim);
        let wait = self.next_remedy(&mut reclaim, miss.ask.request, refusal)?;
        *miss = Miss::new(miss.ask, miss.may_wait, reclaim);
        Ok(wait)
    }
}
