//! From a miss to memory, cheapest step first.
//!
//! 1. Finish what no longer waits for the device.
//! 2. Borrow from streams that are done with their free pages; stitch.
//! 3. If growing would pass the allowance: wait on the device for busy streams, give up old free
//!    pages, and wait for what is in flight.
//! 4. Grow.
//! 5. If that is refused: gather everything, ask the runtime for more, and only then fail.

use alloc::boxed::Box;

use super::central::{Central, Outcome, Refusal, Urgency, frugally_if_refused};
use super::lane::slot::SlotRef;
use super::lane::{Ask, Lane};
use super::shared::{Locked, Shared};
use crate::error::Error;
use crate::request::Request;
use crate::storage::ComputeStorage;

/// How often a request gathers again because other threads have undone its gathering.
const MAX_REPEATS: u32 = 256;

/// Counts a thread that is serving a miss on a lane.
struct Missing<'a, S: ComputeStorage>(&'a Lane<S>);

impl<S: ComputeStorage> Drop for Missing<'_, S> {
    fn drop(&mut self) {
        self.0.lock().missing -= 1;
    }
}

impl<S: ComputeStorage> Shared<S> {
    /// Every reserve that the fast path turned down. It may still be a hit.
    #[inline(never)]
    pub(super) fn reserve_slowly(
        &self,
        request: &Request<'_>,
        may_wait: bool,
    ) -> Result<SlotRef<S>, Error> {
        Central::<S>::check_alignment(request)?;
        let lane = self.lane(request.stream).ok_or(Error::UnknownStream)?;
        let mut state = lane.lock();
        if state.visit_is_due(|| self.clock.as_ref().map(|clock| clock()).unwrap_or_default()) {
            drop(state);
            let mut central = self.lock();
            central.progress();
            central.run_passes(false);
            central.restore_caps();
            drop(central);
            state = lane.lock();
        }
        if state.serial != Some(request.stream.serial) {
            return Err(Error::UnknownStream);
        }
        if let Some(slot) = state.ask(request).and_then(|ask| state.place(&ask, None)) {
            return Ok(slot);
        }
        state.missing += 1;
        drop(state);
        let _missing = Missing(lane);
        let mut central = self.lock();
        let ask = central.ask(request)?;
        let served = central.miss(&ask, may_wait);
        central.restore_caps();
        served
    }
}

impl<S: ComputeStorage> Locked<'_, S> {
    fn miss(&mut self, ask: &Ask<'_>, may_wait: bool) -> Result<SlotRef<S>, Error> {
        self.sample();
        match self.without_growing(ask, may_wait) {
            Ok(Some(slot)) => return Ok(slot),
            Err(Refusal::Fatal(error)) => return Err(error),
            Ok(None) | Err(_) => {}
        }
        self.insist(ask.request, may_wait, |central, pressed| {
            if pressed {
                central.overtake(ask.lane);
                let found = match central.serve(ask, false)? {
                    Outcome::Served(slot) => Some(slot),
                    Outcome::Lacks(lacks) => central.borrow(ask, Urgency::Any, lacks),
                };
                if let Some(slot) = found {
                    return Ok(slot);
                }
            }
            frugally_if_refused(pressed, |frugal| central.serve_or_grow(ask, frugal))
        })
    }

    /// Steps 1 to 3.
    fn without_growing(
        &mut self,
        ask: &Ask<'_>,
        may_wait: bool,
    ) -> Result<Option<SlotRef<S>>, Refusal> {
        macro_rules! serve {
            () => {
                match self.serve(ask, false)? {
                    Outcome::Served(slot) => return Ok(Some(slot)),
                    Outcome::Lacks(bytes) => bytes,
                }
            };
        }
        self.service();
        if self.awaits_device()
            && let found @ Some(_) = self.place(ask)?
        {
            return Ok(found);
        }
        self.progress();
        let alone = self.lanes.len() == 1;
        if !alone
            && let found @ Some(_) =
                self.place(ask)?.or_else(|| self.borrow(ask, Urgency::Finished, u64::MAX))
        {
            return Ok(found);
        }
        let mut lacks = serve!();
        if self.excess(ask.pool, ask.size, lacks) == 0 || self.captures > 0 {
            return Ok(None);
        }
        if self.relent_if_repeated(ask, lacks) {
            lacks = serve!();
        }
        if !alone && self.excess(ask.pool, ask.size, lacks) > 0 {
            if self.overtake(ask.lane) {
                lacks = serve!();
            }
            if let found @ Some(_) = self.borrow(ask, Urgency::Busy, lacks) {
                return Ok(found);
            }
            lacks = serve!();
        }
        if self.economise(ask.pool, ask.size, lacks, may_wait) {
            serve!();
        }
        Ok(None)
    }

    /// Makes room for `growth` bytes within the allowance, as far as that is worth it. Returns true
    /// if it waited for the device.
    pub(super) fn economise(
        &mut self,
        pool: usize,
        size: u64,
        growth: u64,
        may_wait: bool,
    ) -> bool {
        let excess = self.excess(pool, size, growth);
        if excess == 0 {
            return false;
        }
        let pages = if excess > self.leaving {
            let wanted = excess - self.leaving;
            self.sheddable(pool, wanted)
        } else {
            alloc::vec::Vec::new()
        };
        let bytes: u64 = pages.iter().map(|idle| idle.size).sum();
        // What is enough is always worth it; what is not must at least be no trifle.
        let gain = bytes + self.pending();
        if gain < self.trifle(growth).min(excess) {
            return false;
        }
        self.give_up(pages);
        let waits = may_wait && self.excess(pool, size, growth) > 0 && self.awaits_device();
        if waits {
            // If the wait fails, growing is still correct.
            let _ = self.drain();
        }
        waits
    }

    /// Steps 4 and 5. `attempt` is told whether it has been refused before.
    pub(super) fn insist<T>(
        &mut self,
        request: &Request<'_>,
        may_wait: bool,
        mut attempt: impl FnMut(&mut Central<S>, bool) -> Result<T, Refusal>,
    ) -> Result<T, Error> {
        let (mut round, mut repeats, mut gathered_at) = (0, 0, None);
        let by_storage = loop {
            let by_storage = match attempt(self, round > 0) {
                Ok(value) => return Ok(value),
                Err(Refusal::Fatal(error)) => return Err(error),
                Err(refusal) => matches!(refusal, Refusal::Storage),
            };
            event!("reclaim: round {round} for a request of {}", request.size);
            self.activity.reclaims += u64::from(round == 0);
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
        Err(Error::OutOfMemory(Box::new(self.out_of_memory(
            request.size,
            request.kind,
            by_storage,
        ))))
    }

    /// Changes with every reserve and every free.
    fn traffic(&self) -> (u64, u64) {
        self.lanes.iter().fold((0, 0), |(reserves, live), lane| {
            let state = lane.lock();
            (reserves + state.reserves, live + state.gauge.now.count)
        })
    }

    /// Whether some memory is cached or in flight, and the request fits beside the rest.
    fn would_fit_once_gathered(&mut self, request: &Request<'_>) -> bool {
        let report = self.out_of_memory(request.size, request.kind, false);
        let loose = report.bytes_cached + report.bytes_pending;
        let ceiling = report.limit.into_iter().chain(report.capacity).fold(u64::MAX, u64::min);
        self.captures == 0
            && loose > 0
            && report.bytes_reserved.saturating_sub(loose) + request.size <= ceiling
    }

    /// Gives up all that is cached.
    fn gather(&mut self, may_wait: bool) -> Result<(), Error> {
        if self.captures > 0 {
            // Nothing could be released, so the cache is better kept.
        } else if may_wait {
            self.trim()?;
        } else {
            self.give_up_all();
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
        let report = self.out_of_memory(request.size, request.kind, by_storage);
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
