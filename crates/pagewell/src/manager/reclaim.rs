//! Making room: before the footprint grows past its target, and after memory has been refused.

use alloc::boxed::Box;

use super::shared::Locked;
use super::wait::Wait;
use crate::backing::{Idle, Refusal};
use crate::error::{Error, OutOfMemory};
use crate::policy::Situation;
use crate::request::Request;
use crate::storage::ComputeStorage;
use crate::stream::Ask;

/// How often a request gathers again because other threads have undone its gathering.
const MAX_REPEATS: u32 = 256;

/// How far a request has got with the remedies for being refused.
#[derive(Debug, Default)]
pub(super) struct Reclaim {
    round: u32,
    repeats: u32,
    /// The traffic when the cache was last given up.
    gathered_at: Option<(u64, u64)>,
}

impl Reclaim {
    pub(super) fn was_refused(&self) -> bool {
        self.round > 0
    }

    /// The request has itself reserved and freed, which says nothing of other threads.
    pub(super) fn disregard_traffic(&mut self) {
        self.gathered_at = None;
    }
}

impl<S: ComputeStorage> Locked<'_, S> {
    /// What the policy needs to know of a request of `size`, for which `pool` would grow.
    pub(super) fn situation(&self, pool: usize, size: u64, growth: u64) -> Situation {
        let (spec, tally, budget) =
            (&self.pools.specs()[pool], self.census.tally(None), &self.device.budget);
        // Growable buffers have no configuration of their own.
        let plan = &self.plans[spec.plan.unwrap_or(0)];
        let headroom = spec.plan.and(plan.headroom);
        Situation {
            size,
            growth,
            live: tally.live.bytes,
            reserved: budget.total().reserved,
            limit: budget.limit().unwrap_or(u64::MAX),
            ceiling: plan.ceiling,
            allocations: tally.reserves,
            headroom: headroom.unwrap_or_else(|| spec.strategy.headroom()),
        }
    }

    /// Evicts old pages so that `pool` can grow within the target, as far as that is worth it. Returns
    /// true if waiting for what is in flight would make more room.
    pub(super) fn make_room(&mut self, pool: usize, size: u64, growth: u64) -> bool {
        let situation = self.situation(pool, size, growth);
        let (excess, leaving) =
            (self.footprint.excess(&situation), self.device.budget.total().leaving);
        if excess == 0 || self.fences.in_capture() {
            return false;
        }
        let pools = self
            .all_pools()
            .filter(|&other| other != pool || !self.pools.backing(pool).uses_all_idle());
        let pools: alloc::vec::Vec<usize> = pools.filter(|_| excess > leaving).collect();
        let pages = self.oldest_idle(pools, excess.saturating_sub(leaving), Idle::is_dispensable);
        let gain = pages.iter().map(|idle| idle.size).sum::<u64>()
            + leaving
            + self.census.tally(None).pending;
        if !self.footprint.is_worth_evicting(&situation, gain) {
            return false;
        }
        let lent = self.lent();
        self.evict(pages);
        if self.lent() < lent {
            // A loan makes no room by going back, but its page may now be idle.
            return self.make_room(pool, size, growth);
        }
        self.footprint.excess(&self.situation(pool, size, growth)) > 0 && self.awaits_device()
    }

    /// Says what a refused request waits for before its next try: first what is in flight, then the
    /// release of the cache, then that again once the runtime has been asked for more. After those
    /// it fails.
    pub(super) fn next_remedy(
        &mut self,
        reclaim: &mut Reclaim,
        request: &Request<'_>,
        refusal: Refusal,
    ) -> Result<Wait, Error> {
        let by_storage = match refusal {
            Refusal::Fatal(error) => return Err(error),
            refusal => matches!(refusal, Refusal::Storage),
        };
        let round = reclaim.round;
        event!(self.device, "reclaim: round {round} for a request of {}", request.size);
        // Gathering drops the lock, so other threads may have taken the room and cached it.
        let repeat = reclaim.repeats < MAX_REPEATS
            && reclaim.gathered_at.is_some_and(|then| then != self.traffic())
            && self.would_fit_once_gathered(request);
        *(if repeat { &mut reclaim.repeats } else { &mut reclaim.round }) += 1;
        if round == 0 {
            self.device.activity.reclaims += 1;
            Ok(Wait::InFlight)
        } else if round == 1 || repeat || round == 2 && self.call_runtime(request, by_storage) {
            reclaim.gathered_at = Some(self.traffic());
            // During a capture nothing could be released, so the cache is better kept.
            Ok(if self.fences.in_capture() { Wait::InFlight } else { Wait::Trim })
        } else {
            Err(Error::OutOfMemory(Box::new(self.out_of_memory(request, by_storage))))
        }
    }

    /// Calls `attempt` until it succeeds, or no remedy is left. It is told whether it has been refused.
    pub(super) fn reclaim_and_retry<T>(
        &mut self,
        request: &Request<'_>,
        mut attempt: impl FnMut(&mut Self, bool) -> Result<T, Refusal>,
    ) -> Result<T, Error> {
        let mut reclaim = Reclaim::default();
        loop {
            let wait = match attempt(self, reclaim.was_refused()) {
                Ok(value) => return Ok(value),
                Err(refusal) => self.next_remedy(&mut reclaim, request, refusal)?,
            };
            self.wait(wait, true)?;
        }
    }

    fn capacity(&self, request: &Request<'_>) -> Option<u64> {
        self.shared.storage.limits(request.kind).ok()?.capacity
    }

    fn out_of_memory(&mut self, request: &Request<'_>, by_storage: bool) -> OutOfMemory {
        let capacity = self.capacity(request);
        let mut report = self.view().out_of_memory(request.size, capacity, by_storage);
        let ask = self.shared.router.route(request).and_then(|route| route.ask(request));
        let can_compact = |ask: Ask<'_>| {
            self.lanes[ask.lane].peek().instance(ask.pool).is_some_and(|it| it.pool.can_compact())
        };
        if report.is_in_pieces() {
            let gain = |(lane, pool): (u32, usize)| {
                self.lanes[lane].lock().compactable_bytes(pool, self.largest_new_page(pool))
            };
            let gain = self.compactable().into_iter().map(gain).sum();
            // Frames come in whole granules, so some of the gain may go to rounding.
            let rounding = ask.and_then(|ask| self.pools.specs()[ask.pool].limits.granularity);
            report.set_compaction(gain, ask.is_some_and(can_compact), rounding.unwrap_or(0));
        }
        report
    }

    /// Changes with every reserve and every free.
    fn traffic(&mut self) -> (u64, u64) {
        self.take_census();
        (self.census.tally(None).reserves, self.census.tally(None).live.count)
    }

    /// Whether some memory is cached or in flight, and the request fits beside the rest.
    fn would_fit_once_gathered(&mut self, request: &Request<'_>) -> bool {
        let usage = self.view().counters(None);
        let loose = usage.bytes_cached + usage.bytes_preallocated + usage.bytes_pending;
        let most = self
            .device
            .budget
            .limit()
            .into_iter()
            .chain(self.capacity(request))
            .fold(u64::MAX, u64::min);
        !self.fences.in_capture()
            && loose > 0
            && usage.bytes_reserved.saturating_sub(loose) + request.size <= most
    }

    /// Calls the pressure callbacks, if there are any and this is not a reserve of their own.
    fn call_runtime(&mut self, request: &Request<'_>, by_storage: bool) -> bool {
        let callbacks = self.shared.on_pressure.lock().clone();
        let Some(_inside) = InCallback::enter().filter(|_| !callbacks.is_empty()) else {
            return false;
        };
        let report = self.out_of_memory(request, by_storage);
        self.unlocked(|_| callbacks.iter().for_each(|callback| callback(&report)));
        true
    }
}

/// Marks the thread, or without `std` the program, as being inside a pressure callback.
struct InCallback;

impl InCallback {
    #[cfg(feature = "std")]
    fn swap(inside: bool) -> bool {
        std::thread_local!(static INSIDE: core::cell::Cell<bool> = const { core::cell::Cell::new(false) });
        INSIDE.replace(inside)
    }

    #[cfg(not(feature = "std"))]
    fn swap(inside: bool) -> bool {
        static INSIDE: crate::sync::AtomicBool = crate::sync::AtomicBool::new(false);
        INSIDE.swap(inside, crate::sync::Ordering::Relaxed)
    }

    fn enter() -> Option<Self> {
        (!Self::swap(true)).then(|| Self)
    }
}

impl Drop for InCallback {
    fn drop(&mut self) {
        Self::swap(false);
    }
}
