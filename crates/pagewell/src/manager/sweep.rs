//! The timetable of the cleanup passes.

use alloc::vec::Vec;

use super::clock::Readings;
use crate::config::Period;
use crate::policy::Schedule;
use crate::sync::Arc;

pub(super) struct Sweeps {
    /// By pool.
    schedules: Vec<Schedule>,
    clock: Arc<Readings>,
}

impl Sweeps {
    pub(super) fn new(clock: Arc<Readings>) -> Self {
        Self { schedules: Vec::new(), clock }
    }

    /// `reserves`, here and below, is the count of all streams' reserves so far.
    pub(super) fn add_pool(&mut self, period: Period, reserves: u64) {
        self.schedules.push(Schedule::new(period, reserves, self.clock.latest()));
    }

    pub(super) fn due_pools(&self, reserves: u64) -> Vec<usize> {
        let now = self.clock.latest();
        (0..self.schedules.len())
            .filter(|&pool| self.schedules[pool].is_due(reserves, now))
            .collect()
    }

    pub(super) fn note_pass(&mut self, pool: usize, reserves: u64, held: u64, swept: u64) {
        self.schedules[pool].note_pass(reserves, self.clock.latest(), held, swept);
    }

    pub(super) fn note_growth(&mut self, pool: usize, held: u64) {
        self.schedules[pool].note_growth(held);
    }

    /// The count of reserves at which the next pass is due.
    pub(super) fn next_count(&self) -> Option<u64> {
        self.schedules.iter().filter_map(Schedule::due_reserves).min()
    }

    /// The time at which the next pass is due.
    pub(super) fn next_time(&self) -> Option<core::time::Duration> {
        self.schedules.iter().filter_map(Schedule::due_time).min()
    }
}
