//! Mark and sweep: a pass marks the free pages, use clears a mark, and the next pass gives up what
//! is still marked.

use alloc::vec::Vec;
use core::time::Duration;

use super::Central;
use super::timeline::Point;
use crate::config::Period;
use crate::storage::ComputeStorage;

/// The automatic period, in reserves: where it starts, and how far it backs off.
const FIRST_PERIOD: u64 = 1 << 15;
const LONGEST_PERIOD: u64 = 1 << 22;
/// With several streams, each reports its reserves at least this often.
const REPORT_EVERY: u64 = 1 << 12;

/// When one pool's next pass is due.
#[derive(Debug)]
pub(super) struct Schedule {
    period: Period,
    /// The automatic period as it stands.
    automatic: u64,
    /// The reserves, and the time, at the last pass.
    reserves: u64,
    time: Duration,
    /// The last pass gave something up.
    swept: bool,
}

impl Schedule {
    /// The pool grew. If the last pass took memory away, passes come too often for this workload.
    pub(super) fn note_growth(&mut self) {
        if core::mem::take(&mut self.swept) {
            self.automatic = (self.automatic * 4).min(LONGEST_PERIOD);
        }
    }

    fn due_reserves(&self) -> Option<u64> {
        match self.period {
            Period::Auto => Some(self.reserves + self.automatic),
            Period::Reserves(count) => Some(self.reserves.saturating_add(count)),
            _ => None,
        }
    }

    fn due_time(&self) -> Option<Duration> {
        if let Period::Time(time) = self.period {
            Some(self.time.saturating_add(time))
        } else {
            None
        }
    }
}

impl<S: ComputeStorage> Central<S> {
    fn now(&self) -> Duration {
        self.clock.as_ref().map_or(Duration::ZERO, |clock| clock())
    }

    pub(super) fn schedule(&self, period: Period) -> Schedule {
        Schedule {
            period,
            automatic: FIRST_PERIOD,
            reserves: self.reserves,
            time: self.now(),
            swept: false,
        }
    }

    /// Tells each lane when to come and see whether a pass is due. It samples first, because a
    /// stale count of reserves would put the pass off.
    pub(super) fn deal_visits(&mut self) {
        self.sample();
        let schedules = || self.specs.iter().map(|spec| &spec.schedule);
        let most = if self.lanes.len() > 1 { REPORT_EVERY } else { u64::MAX };
        let left = schedules()
            .filter_map(Schedule::due_reserves)
            .map(|due| due.saturating_sub(self.reserves).min(most))
            .min();
        let deadline = schedules().filter_map(Schedule::due_time).min();
        for lane in &self.lanes {
            let mut state = lane.lock();
            (state.visit_at, state.deadline) =
                (state.reserves.saturating_add(left.unwrap_or(u64::MAX)), deadline);
            state.refresh();
        }
    }

    /// Runs a pass over the pools whose period has come round or, if `all`, over every pool.
    pub(crate) fn run_passes(&mut self, all: bool) {
        self.sample();
        let now = self.now();
        let is_due = |schedule: &Schedule| {
            all || schedule.due_reserves().is_some_and(|due| due <= self.reserves)
                || schedule.due_time().is_some_and(|due| due <= now)
        };
        let due: Vec<usize> =
            (0..self.specs.len()).filter(|&pool| is_due(&self.specs[pool].schedule)).collect();
        if !due.is_empty() {
            self.service();
            let swept: u64 = due.into_iter().map(|pool| self.pass(pool, now)).sum();
            event!("cleanup: swept {swept} pages");
            self.activity.cleanup_passes += 1;
            self.activity.pages_swept += swept;
            if swept > 0 {
                self.governor.relax(self.reserved - self.leaving);
            }
        }
        self.deal_visits();
    }

    fn pass(&mut self, pool: usize, now: Duration) -> u64 {
        self.read_wear(pool);
        let (mut marked, mut fresh) = (Vec::new(), Vec::new());
        for lane in 0..self.lanes.len() {
            let tick = self.lanes[lane].lock().tick;
            let before = fresh.len();
            self.visit_idle(lane, pool, |idle| {
                if !idle.preallocated {
                    if idle.marked { &mut marked } else { &mut fresh }.push(idle);
                }
                true
            });
            self.lanes[lane].lock().pools[pool].mark = tick;
            // By the next pass this fence has most likely passed, so the sweep releases at once.
            if let Some(tick) = fresh[before..].iter().map(|idle| idle.freed_at).max() {
                self.passed(Point { lane, tick });
            }
        }
        if let Some(arena) = &mut self.specs[pool].arena {
            arena.mark_only(fresh.iter().map(|idle| idle.key));
        }
        let swept = self.give_up(marked);
        let schedule = &mut self.specs[pool].schedule;
        (schedule.reserves, schedule.time, schedule.swept) = (self.reserves, now, swept > 0);
        swept
    }
}
