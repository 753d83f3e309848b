//! What closes a lane's fast paths, and sends a reserve or a free to the manager: cleanup, caps,
//! locks, captures, recording, sleep, and the end of the manager.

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
    /// From this many reserves on, the fast path is closed. Zero while it is closed to all.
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
    asleep: bool,
    closed: bool,
    /// What the stock was last seen to have: a capture, locked pages, and an instance with an allowance.
    capturing: bool,
    has_locks: bool,
    has_capped_pool: bool,
}

impl Gates {
    /// Whether a reserve may take the fast path, after so many others.
    #[inline(always)]
    pub(super) fn admits(&self, reserves: u64) -> bool {
        reserves < self.slow_from
    }

    #[inline(always)]
    pub(super) fn watches_frees(&self) -> bool {
        self.watched
    }

    /// Asks the lane to see whether a cleanup pass is due, at a count of reserves or at a time.
    pub(super) fn visit_at(&mut self, reserves: u64, deadline: Option<Duration>) {
        self.visit_at = reserves;
        self.deadline = deadline;
        self.refresh();
    }

    /// The manager is busy, so the lane comes back a little later.
    pub(super) fn put_visit_off(&mut self, reserves: u64) {
        self.visit_at(reserves + CLOCK_STRIDE, self.deadline);
    }

    /// When the manager should see whether a cleanup pass is due.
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

    /// Takes note of the stock's capture, locks and allowances, after a change to any of them.
    pub(super) fn follow<R>(&mut self, stock: &Stock<R>) {
        self.capturing = stock.is_capturing();
        self.has_locks = stock.instances().any(|(_, instance)| instance.has_locks());
        self.has_capped_pool = stock.instances().any(|(_, it)| it.allowance != UNCAPPED);
        self.refresh();
    }

    fn refresh(&mut self) {
        let always = self.recording || self.capturing;
        let clock = self.deadline.map_or(u64::MAX, |_| self.clock_at);
        let shut = always || self.has_locks || self.asleep;
        self.slow_from = if shut { 0 } else { self.visit_at.min(clock) };
        self.watched = always || self.allowance.is_some() || self.has_capped_pool || self.closed;
    }
}
