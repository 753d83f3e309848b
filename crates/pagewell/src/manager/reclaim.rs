//! Making room: before the footprint grows past its target, and after memory has been refused.

use alloc::boxed::Box;

use super::shared::Locked;
use crate::backing::Refusal;
use crate::error::{Error, OutOfMemory};
use crate::policy::Situation;
use crate::request::Request;
use crate::storage::ComputeStorage;
use crate::stream::Ask;

/// How often a request gathers again because other threads have undone its gathering.
const MAX_REPEATS: u32 = 256;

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

    /// Evicts old pages, and waits for what is in flight, so that `pool` can grow within the target;
    /// as far as that is worth it. Returns true if it waited.
    pub(super) fn make_room(
        &mut self,
        pool: usize,
        size: u64,
        growth: u64,
        may_wait: bool,
    ) -> bool {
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
        let pages =
            self.oldest_idle(pools, excess.saturating_sub(leaving), |idle| !idle.preallocated);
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
            return self.make_room(pool, size, growth, may_wait);
        }
        let waits = may_wait
            && self.footprint.excess(&self.situation(pool, size, growth)) > 0
            && self.awaits_device();
        if waits {
            // If the wait fails, growing is still correct.
            let _ = self.drain();
        }
        waits
    }

    /// Calls `attempt` until it succeeds. Between tries it waits for what is in flight, then evicts
    /// everything, then asks the runtime for more. `attempt` is told whether it has been refused.
    pub(super) fn reclaim_and_retry<T>(
        &mut self,
        request: &Request<'_>,
        may_wait: bool,
        mut attempt: impl FnMut(&mut Self, bool) -> Result<T, Refusal>,
    ) -> Result<T, Error> {
        let (mut round, mut repeats, mut gathered_at) = (0, 0, None);
        let by_storage = loop {
            let by_storage = match attempt(self, round > 0) {
                Ok(value) => return Ok(value),
                Err(Refusal::Fatal(error)) => return Err(error),
                Err(refusal) => matches!(refusal, Refusal::Storage),
            };
            event!("reclaim: round {round} for a request of {}", request.size);
            self.device.activity.reclaims += u64::from(round == 0);
            // Gathering drops the lock, so other threads may have taken the room and cached it.
            let repeat = repeats < MAX_REPEATS
                && gathered_at.is_some_and(|then| then != self.traffic())
                && self.would_fit_once_gathered(request);
            match round {
                0 if may_wait => self.drain()?,
                0 => self.progress(),
                _ if round == 1
                    || repeat
                    || round == 2 && self.call_runtime(request, by_storage) =>
                {
                    gathered_at = Some(self.traffic());
                    self.gather(may_wait)?;
                }
                _ => break by_storage,
            }
            (round, repeats) = if repeat { (round, repeats + 1) } else { (round + 1, repeats) };
            if by_storage {
                // Adopted memory, and what the runtime caches for a page, go once the lock is dropped.
                self.unlocked(|_| ());
            }
        };
        Err(Error::OutOfMemory(Box::new(self.out_of_memory(request, by_storage))))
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

    /// Gives up all that is cached.
    fn gather(&mut self, may_wait: bool) -> Result<(), Error> {
        if self.fences.in_capture() {
            // Nothing could be released, so the cache is better kept.
        } else if may_wait {
            self.trim()?;
        } else {
            self.evict_all();
            self.progress();
        }
        Ok(())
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
