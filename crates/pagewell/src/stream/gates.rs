//! Decides when a lane's reserves and frees must leave their fast paths.
//!
//! The reasons are a cleanup pass that may be due, a cap, a locked page, a capture, a recording, the
//! check mode, a sleep, and a manager that has been dropped. They are folded into one field for reserves and one
//! for frees, so that each fast path makes a single check.

use core::time::Duration;

use super::instance::Instance;
use super::stock::Stock;
use crate::budget::UNCAPPED;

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
pub(crate) struct Gates {
    /// A reserve takes the slow path once the lane's count of reserves has reached this. Zero sends
    /// every reserve there.
    slow_from: u64,
    /// Every free takes the slow path.
    watched: bool,
    /// A cleanup pass may be due at this many reserves, or at this time.
    visit_at: u64,
    deadline: Option<Duration>,
    /// The clock is next read at this many reserves.
    clock_at: u64,
    /// This lane's share of `max_cached`, if that is set.
    allowance: Option<u64>,
    recording: bool,
    checking: bool,
    asleep: bool,
    closed: bool,
    /// Copied from the stock by `follow`: whether the lane is in a capture, has locked pages, and
    /// has an instance with an allowance.
    capturing: bool,
    has_locks: bool,
    has_capped_pool: bool,
}

impl Gates {
    /// Whether the next reserve may take the fast path. `reserves` is the lane's count so far.
    #[inline(always)]
    pub(super) fn admits(&self, reserves: u64) -> bool {
        reserves < self.slow_from
    }

    #[inline(always)]
    pub(super) fn watches_frees(&self) -> bool {
        self.watched
    }

    /// Schedules a *visit*: at this count of reserves, or at the deadline, the lane asks the
    /// manager whether a cleanup pass is due.
    pub(super) fn visit_at(&mut self, reserves: u64, deadline: Option<Duration>) {
        self.visit_at = reserves;
        self.deadline = deadline;
        self.refresh();
    }

    /// Puts the visit off by a few reserves, because another thread holds the central lock.
    pub(super) fn put_visit_off(&mut self, reserves: u64) {
        self.visit_at(reserves + CLOCK_STRIDE, self.deadline);
    }

    /// Says whether this reserve should visit the manager, and schedules the next reading of the
    /// clock.
    pub(super) fn next_visit(&mut self, reserves: u64) -> Visit {
        if self.admits(reserves) {
            return Visit::Later;
        }
        self.clock_at = reserves + CLOCK_STRIDE;
        self.refresh();
        match self.deadline {
            _ if reserves >= self.visit_at => Visit::Now,
            Some(deadline) => Visit::At(deadline),
            None => Visit::Later,
        }
    }

    /// Sets the lane's share of `max_cached`, for its pages.
    pub(super) fn set_allowance(&mut self, allowance: u64) {
        self.allowance = Some(allowance).filter(|&allowance| allowance != UNCAPPED);
        self.refresh();
    }

    pub(super) fn is_over_allowance<R>(&self, stock: &Stock<R>) -> bool {
        let over = |(_, instance): (_, &Instance<R>)| instance.cached_bound() > instance.allowance;
        self.watched
            && (stock.instances().any(over) || stock.cached() > self.allowance.unwrap_or(UNCAPPED))
    }

    pub(crate) fn is_recording(&self) -> bool {
        self.recording
    }

    pub(crate) fn set_recording(&mut self, recording: bool) {
        self.recording = recording;
        self.refresh();
    }

    pub(super) fn is_checking(&self) -> bool {
        self.checking
    }

    #[cfg(feature = "std")]
    pub(super) fn start_checking(&mut self) {
        self.checking = true;
        self.refresh();
    }

    pub(crate) fn is_asleep(&self) -> bool {
        self.asleep
    }

    pub(crate) fn set_asleep(&mut self, asleep: bool) {
        self.asleep = asleep;
        self.refresh();
    }

    /// Whether the manager is gone.
    pub(super) fn is_closed(&self) -> bool {
        self.closed
    }

    pub(super) fn close(&mut self) {
        self.closed = true;
        self.refresh();
    }

    /// Copies the state of the stock's capture, locks and allowances. Call it after any of them
    /// changes.
    pub(super) fn follow<R>(&mut self, stock: &Stock<R>) {
        self.capturing = stock.is_capturing();
        self.has_locks = stock.instances().any(|(_, instance)| instance.has_locks());
        self.has_capped_pool = stock.instances().any(|(_, it)| it.allowance != UNCAPPED);
        self.refresh();
    }

    fn refresh(&mut self) {
        let always = self.recording || self.checking || self.capturing;
        let clock = self.deadline.map_or(u64::MAX, |_| self.clock_at);
        let shut = always || self.has_locks || self.asleep;
        self.slow_from = if shut { 0 } else { self.visit_at.min(clock) };
        self.watched = always || self.allowance.is_some() || self.has_capped_pool || self.closed;
    }
}
