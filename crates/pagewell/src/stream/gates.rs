//! What closes a lane's fast paths, and sends a reserve or a free to the manager: cleanup, caps,
//! locks, captures, recording, sleep, and the end of the manager.

use core::time::Duration;

use super::host::Host;
use super::instance::Instance;
use super::lane::LaneState;
use crate::budget::UNCAPPED;
use crate::sync::Arc;

/// With timed cleanup, the clock is read once in this many reserves.
const CLOCK_STRIDE: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Visit {
    Now,
    /// Now, if the clock has reached this time.
    At(Duration),
    Later,
}

#[derive(Debug, Default)]
pub(super) struct Gates {
    /// From this many reserves on, the fast path is closed. Zero while it is closed to all.
    pub(super) slow_from: u64,
    /// Every free takes the slow path.
    pub(super) watched: bool,
    /// A cleanup pass may be due at this many reserves, or at this time.
    visit_at: u64,
    deadline: Option<Duration>,
    /// The clock is next read at this many reserves.
    clock_at: u64,
    /// This lane's share of `max_cached`, if that is set.
    allowance: Option<u64>,
    pub(super) recording: bool,
    asleep: bool,
    closed: bool,
}

impl<R> LaneState<R> {
    /// Asks the lane to see whether a cleanup pass is due, after some more reserves or at a time.
    pub(crate) fn schedule_visit(&mut self, reserves: u64, deadline: Option<Duration>) {
        (self.gates.visit_at, self.gates.deadline) =
            (self.reserves.saturating_add(reserves), deadline);
        self.refresh();
    }

    /// The manager is busy, so the lane comes back a little later.
    pub(crate) fn put_visit_off(&mut self) {
        self.schedule_visit(CLOCK_STRIDE, self.gates.deadline);
    }

    /// When the manager should see whether a cleanup pass is due.
    pub(crate) fn next_visit(&mut self) -> Visit {
        if self.reserves < self.gates.slow_from {
            return Visit::Later;
        }
        self.gates.clock_at = self.reserves + CLOCK_STRIDE;
        self.refresh();
        match self.gates.deadline {
            _ if self.reserves >= self.gates.visit_at => Visit::Now,
            Some(deadline) => Visit::At(deadline),
            None => Visit::Later,
        }
    }

    /// Sets the lane's share of `max_cached`, for its pages. `of_pool` is given an instance's pool, the bytes
    /// that count against it, and whether those are of all lanes. It returns the instance's own allowance, and
    /// the largest page that it may cache.
    pub(crate) fn set_allowances(
        &mut self,
        own: u64,
        of_pool: impl Fn(usize, u64, bool) -> (u64, u64),
    ) {
        self.gates.allowance = Some(own).filter(|&own| own != UNCAPPED);
        for (pool, instance) in self.pools.iter_mut().enumerate() {
            if let Some(instance) = instance {
                (instance.allowance, instance.largest_cached) =
                    of_pool(pool, instance.cached_bound(), instance.pool.range().is_some());
            }
        }
        self.refresh();
    }

    /// The bytes of the lane's idle pages that are not preallocated.
    pub(crate) fn cached(&self) -> u64 {
        self.instances().map(|(_, instance)| instance.cached()).sum()
    }

    pub(crate) fn is_over_allowance(&self) -> bool {
        let over = |(_, instance): (_, &Instance<R>)| instance.cached_bound() > instance.allowance;
        self.gates.watched
            && (self.instances().any(over)
                || self.cached() > self.gates.allowance.unwrap_or(UNCAPPED))
    }

    /// Whether the manager has work to do for this lane after a free.
    pub(crate) fn needs_service(&self) -> bool {
        self.has_outgoing() || self.gates.closed || self.is_over_allowance()
    }

    /// The host, if the manager is gone.
    pub(crate) fn orphaned_host(&self) -> Option<Arc<dyn Host>> {
        self.host.strong.clone()
    }

    pub(crate) fn is_recording(&self) -> bool {
        self.gates.recording
    }

    pub(crate) fn set_recording(&mut self, recording: bool) {
        self.gates.recording = recording;
        self.refresh();
    }

    pub(crate) fn is_asleep(&self) -> bool {
        self.gates.asleep
    }

    pub(crate) fn set_asleep(&mut self, asleep: bool) {
        self.gates.asleep = asleep;
        self.refresh();
    }

    /// The manager is gone. From now on the lane keeps its host, and so itself, until its last
    /// claim has ended.
    pub(crate) fn close(&mut self) {
        self.gates.closed = true;
        self.host.strong = self.host().filter(|_| self.gauge.now().count > 0);
        self.refresh();
    }

    /// Opens or closes the fast paths, after a change to what they skip.
    pub(super) fn refresh(&mut self) {
        let always = self.gates.recording || self.holds.capture.is_some();
        let locked = self.instances().any(|(_, instance)| instance.has_locks());
        let clock = self.gates.deadline.map_or(u64::MAX, |_| self.gates.clock_at);
        let shut = always || locked || self.gates.asleep;
        self.gates.slow_from = if shut { 0 } else { self.gates.visit_at.min(clock) };
        let capped = self.gates.allowance.is_some()
            || self.instances().any(|(_, instance)| instance.allowance != UNCAPPED);
        self.gates.watched = always || capped || self.gates.closed;
    }
}
