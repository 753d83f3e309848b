//! From a miss to memory, cheapest step first.

use alloc::vec::Vec;

use super::central::Deferred;
use super::router::check_alignment;
use super::shared::{Locked, Shared};
use crate::backing::{Means, Offer, Refusal, Served};
use crate::error::Error;
use crate::fences::Point;
use crate::request::Request;
use crate::storage::ComputeStorage;
use crate::stream::{Allocation, Ask, Lane};

/// How many offers are polled for one whose lenders have finished. Each costs a fence.
const POLLED_OFFERS: usize = 2;

struct Miss<'a> {
    ask: Ask<'a>,
    may_wait: bool,
    /// Memory has been refused, so any means will do.
    refused: bool,
    /// The pool has grown for this request, and should not grow again if that can be helped.
    grown: bool,
}

/// Whose free memory an offer may use.
#[derive(Clone, Copy)]
enum Reach<'a> {
    Own,
    /// Every lane's, but of these lanes only what needs no new wait.
    AllBut(&'a [u32]),
}

const ALL: Reach<'static> = Reach::AllBut(&[]);

impl<S: ComputeStorage> Locked<'_, S> {
    /// The steps, in order. The first that serves the request ends the miss. The last grows the pool,
    /// and then the list starts again.
    fn run_steps(&mut self, miss: &mut Miss<'_>) -> Result<Allocation<S::Resource>, Refusal> {
        let steps = [
            Self::use_own_memory,
            Self::grow_within_target,
            Self::take_from_finished_lanes,
            Self::grow_if_repeated,
            Self::wait_for_own_blocks,
            Self::take_from_busy_lanes,
            Self::stitch,
            Self::borrow_a_hole,
            Self::take_back_evicted,
            Self::evict_and_wait,
            Self::grow,
        ];
        loop {
            let grown = miss.grown;
            for step in steps {
                if let Some(allocation) = step(self, miss)? {
                    return Ok(allocation);
                } else if miss.grown != grown {
                    break;
                }
            }
        }
    }

    /// Finishes what no longer waits for the device, and tries the lane again.
    fn use_own_memory(&mut self, miss: &mut Miss<'_>) -> Served<S> {
        self.service();
        if miss.refused {
            self.lanes[miss.ask.lane]
                .lock()
                .instance_mut(miss.ask.pool)
                .pool
                .search_fully(miss.ask.size);
        }
        if self.awaits_device() {
            if let found @ Some(_) = self.place(miss)? {
                return Ok(found);
            }
            self.progress();
        }
        match self.place(miss)? {
            None => self.take(miss, Means::Reuse, Reach::Own),
            found => Ok(found),
        }
    }

    fn grow_within_target(&mut self, miss: &mut Miss<'_>) -> Served<S> {
        let Some(offer) =
            self.offer(miss, Means::GrowLeast, Reach::Own).filter(|_| !miss.grown && !miss.refused)
        else {
            return Ok(None);
        };
        let situation = self.situation(miss.ask.pool, miss.ask.size, offer.growth);
        if self.footprint.excess(&situation) > 0 {
            return Ok(None);
        }
        // If the device is fuller than the target knows, the other steps may still do.
        self.accept(miss, &offer).or_else(|refusal| match refusal {
            Refusal::Limit | Refusal::Storage => Ok(None),
            fatal => Err(fatal),
        })
    }

    fn take_from_finished_lanes(&mut self, miss: &mut Miss<'_>) -> Served<S> {
        let mut busy = Vec::new();
        for _ in 0..POLLED_OFFERS {
            let Some(offer) = self.offer_of_others(miss, Means::Reuse, Reach::AllBut(&busy)) else {
                break;
            };
            if offer.lenders.iter().any(|&point| !self.fences.is_done(point)) {
                if let found @ Some(_) = self.grow_if_repeated(miss)? {
                    return Ok(found);
                } else if self.offer(miss, Means::Reuse, Reach::AllBut(&busy)).is_none() {
                    break;
                }
            }
            let is_ready = |point: Point| {
                self.fences.is_ordered(miss.ask.lane, point) || self.fences.passed(point)
            };
            match offer.lenders.iter().copied().find(negate(is_ready)) {
                Some(point) => busy.push(point.lane),
                None => return self.accept(miss, &offer),
            }
        }
        Ok(None)
    }

    fn grow_if_repeated(&mut self, miss: &mut Miss<'_>) -> Served<S> {
        let Some(offer) = self.offer(miss, Means::GrowLeast, Reach::Own) else { return Ok(None) };
        let situation = self.situation(miss.ask.pool, miss.ask.size, offer.growth);
        if miss.refused
            || self.fences.in_capture()
            || self.footprint.excess(&situation) == 0
            || !self.footprint.is_repeating(&situation)
        {
            return Ok(None);
        }
        if self.lanes[miss.ask.lane]
            .lock()
            .instance_mut(miss.ask.pool)
            .pool
            .open_oversized(miss.ask.size)
        {
            return self.place(miss);
        }
        self.footprint.grant(&situation);
        self.grow_within_target(miss)
    }

    /// Frees the lane's blocks that other streams still use, oldest first, by making it wait for
    /// those streams on the device.
    fn wait_for_own_blocks(&mut self, miss: &mut Miss<'_>) -> Served<S> {
        let Ask { lane, pool, .. } = miss.ask;
        let first = |pool| Deferred::Block { lane, pool, serial: 0, key: 0 };
        loop {
            let central = &mut **self;
            let Some((item, points)) = central.queue.range(first(pool)..first(pool + 1)).next()
            else {
                return Ok(None);
            };
            if !points.iter().all(|&point| central.fences.order(lane, point)) {
                return Ok(None);
            }
            self.queue.remove(item);
            self.finish(item);
            if let found @ Some(_) = self.use_own_memory(miss)? {
                return Ok(found);
            }
        }
    }

    fn take_from_busy_lanes(&mut self, miss: &mut Miss<'_>) -> Served<S> {
        self.offer_of_others(miss, Means::Reuse, ALL)
            .map_or(Ok(None), |offer| self.accept(miss, &offer))
    }

    fn stitch(&mut self, miss: &mut Miss<'_>) -> Served<S> {
        match self.take(miss, Means::Stitch, Reach::Own)? {
            None => self
                .offer_of_others(miss, Means::Stitch, ALL)
                .map_or(Ok(None), |offer| self.accept(miss, &offer)),
            found => Ok(found),
        }
    }

    fn borrow_a_hole(&mut self, miss: &mut Miss<'_>) -> Served<S> {
        let means = Means::Loan { any_page: miss.refused };
        self.offer_of_others(miss, means, ALL).map_or(Ok(None), |offer| self.accept(miss, &offer))
    }

    /// Nothing is released during a capture, so what was evicted is better used than left waiting.
    fn take_back_evicted(&mut self, miss: &mut Miss<'_>) -> Served<S> {
        if self.fences.in_capture() && self.restore(miss.ask.pool) {
            return self.run_steps(miss).map(Some);
        }
        Ok(None)
    }

    fn evict_and_wait(&mut self, miss: &mut Miss<'_>) -> Served<S> {
        let Some(offer) = self.offer(miss, Means::GrowLeast, ALL).filter(|_| !miss.refused) else {
            return Ok(None);
        };
        let may_wait = core::mem::take(&mut miss.may_wait);
        if self.make_room(miss.ask.pool, miss.ask.size, offer.growth, may_wait) {
            return self.run_steps(miss).map(Some);
        }
        Ok(None)
    }

    fn grow(&mut self, miss: &mut Miss<'_>) -> Served<S> {
        // Once the pool has grown in vain, the memory of other lanes is not counted on.
        let mut grow = |central: &mut Self, means| {
            let offer = (!miss.grown).then(|| central.offer(miss, means, ALL)).flatten();
            let offer = offer.or_else(|| central.offer(miss, means, Reach::Own));
            let outcome = offer.map_or(Ok(None), |offer| central.accept(miss, &offer));
            (outcome, miss.refused)
        };
        match grow(self, Means::GrowLeast) {
            (Err(Refusal::Limit | Refusal::Storage), true) => grow(self, Means::GrowExact).0,
            (outcome, _) => outcome,
        }
    }
}

fn negate(mut test: impl FnMut(Point) -> bool) -> impl FnMut(&Point) -> bool {
    move |point| !test(*point)
}

/// What the steps are made of.
impl<S: ComputeStorage> Locked<'_, S> {
    /// Serves the request from what its lane has now.
    fn place(&mut self, miss: &Miss<'_>) -> Served<S> {
        let mut state = self.lanes[miss.ask.lane].lock_for(&miss.ask);
        let allocation = state.place(&miss.ask, true);
        match state.instance_mut(miss.ask.pool).pool.failure().filter(|_| allocation.is_none()) {
            Some(why) => Err(Refusal::Fatal(Error::PoolFailed { cause: why.into() })),
            None => Ok(allocation),
        }
    }

    fn offer(&mut self, miss: &Miss<'_>, means: Means, reach: Reach<'_>) -> Option<Offer> {
        self.take_census();
        let central = &mut **self;
        let (fences, lane) = (&central.fences, miss.ask.lane);
        let usable = |point: Point| match reach {
            Reach::Own => false,
            Reach::AllBut(busy) if fences.in_capture() || busy.contains(&point.lane) => {
                fences.is_ordered(lane, point)
            }
            Reach::AllBut(_) => true,
        };
        central.pools.backing_mut(miss.ask.pool).offer(&central.device, &miss.ask, means, &usable)
    }

    /// An offer that may use other lanes' memory. It leaves alone those that other threads are
    /// using, which would only take it back, unless memory has been refused.
    fn offer_of_others(
        &mut self,
        miss: &Miss<'_>,
        means: Means,
        reach: Reach<'_>,
    ) -> Option<Offer> {
        let offer = (self.roster.lanes() > 1).then(|| self.offer(miss, means, reach))??;
        let contended = offer.lenders.iter().any(|point| self.lanes[point.lane].is_active());
        (miss.refused || !contended).then_some(offer)
    }

    /// Carries out the last offer.
    fn accept(&mut self, miss: &mut Miss<'_>, offer: &Offer) -> Served<S> {
        let central = &mut **self;
        let mut order = |point| central.fences.order(miss.ask.lane, point);
        let served = central.pools.backing_mut(miss.ask.pool).accept(
            &mut central.device,
            &miss.ask,
            &mut order,
        );
        self.send_departures();
        if offer.growth > 0 && served.is_ok() {
            self.schedules[miss.ask.pool].note_growth();
            miss.grown = true;
        }
        served
    }

    fn take(&mut self, miss: &mut Miss<'_>, means: Means, reach: Reach<'_>) -> Served<S> {
        self.offer(miss, means, reach).map_or(Ok(None), |offer| self.accept(miss, &offer))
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

    fn serve_miss(
        &mut self,
        request: &Request<'_>,
        may_wait: bool,
    ) -> Result<Allocation<S::Resource>, Error> {
        let ask = self.ask(request)?;
        self.reclaim_and_retry(request, may_wait, |central, refused| {
            central.run_steps(&mut Miss { ask, may_wait, refused, grown: false })
        })
    }
}

/// Counts a thread that is serving a miss on a lane.
struct Missing<'a, R>(&'a Lane<R>);

impl<R> Drop for Missing<'_, R> {
    fn drop(&mut self) {
        self.0.peek().missing -= 1;
    }
}

impl<S: ComputeStorage> Shared<S> {
    /// Every reserve that the fast path turned down. It may still be a hit.
    #[inline(never)]
    pub(super) fn reserve_slowly(
        &self,
        request: &Request<'_>,
        may_wait: bool,
    ) -> Result<Allocation<S::Resource>, Error> {
        check_alignment(request)?;
        let lane = self.lanes.get(request.stream.lane).ok_or(Error::UnknownStream)?;
        let mut state = lane.lock();
        if state.visit_is_due(|| self.clock.as_ref().map(|clock| clock()).unwrap_or_default()) {
            drop(state);
            let mut central = self.lock();
            central.progress();
            central.run_passes(false);
            central.restore_caps();
            central.schedule_visit(lane.index());
            drop(central);
            state = lane.lock();
        }
        if state.serial != Some(request.stream.serial) {
            return Err(Error::UnknownStream);
        }
        let ask = self.router.route(request).and_then(|route| route.ask(request));
        if let Some(allocation) = ask.and_then(|ask| state.place(&ask, false)) {
            return Ok(allocation);
        }
        state.missing += 1;
        drop(state);
        let _missing = Missing(lane);
        let mut central = self.lock();
        let served = central.serve_miss(request, may_wait);
        central.restore_caps();
        served
    }
}
