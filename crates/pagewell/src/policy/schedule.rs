//! When a pool's next cleanup pass is due.

use core::time::Duration;

use crate::config::Period;

/// The automatic period, in reserves: where it starts, and how far it backs off.
pub(super) const FIRST_PERIOD: u64 = 1 << 15;
const LONGEST_PERIOD: u64 = 1 << 22;

#[derive(Debug)]
pub(crate) struct Schedule {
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
    pub(crate) fn new(period: Period, reserves: u64, time: Duration) -> Self {
        Self { period, automatic: FIRST_PERIOD, reserves, time, swept: false }
    }

    pub(crate) fn note_pass(&mut self, reserves: u64, time: Duration, swept: bool) {
        (self.reserves, self.time, self.swept) = (reserves, time, swept);
    }

    /// The pool grew. If the last pass took memory away, passes come too often for this workload.
    pub(crate) fn note_growth(&mut self) {
        if core::mem::take(&mut self.swept) {
            self.automatic = (self.automatic * 4).min(LONGEST_PERIOD);
        }
    }

    pub(crate) fn due_reserves(&self) -> Option<u64> {
        match self.period {
            Period::Auto => Some(self.reserves + self.automatic),
            Period::Reserves(count) => Some(self.reserves.saturating_add(count)),
            _ => None,
        }
    }

    pub(crate) fn due_time(&self) -> Option<Duration> {
        if let Period::Time(time) = self.period {
            Some(self.time.saturating_add(time))
        } else {
            None
        }
    }

    pub(crate) fn is_due(&self, reserves: u64, now: Duration) -> bool {
        self.due_reserves().is_some_and(|due| due <= reserves)
            || self.due_time().is_some_and(|due| due <= now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_automatic_period_backs_off_only_if_swept_memory_is_needed_again() {
        let mut schedule = Schedule::new(Period::Auto, 0, Duration::ZERO);
        schedule.note_growth();
        assert_eq!(schedule.due_reserves(), Some(FIRST_PERIOD));
        schedule.note_pass(100, Duration::ZERO, true);
        (0..2).for_each(|_| schedule.note_growth());
        assert_eq!(schedule.due_reserves(), Some(100 + 4 * FIRST_PERIOD));
    }

    #[test]
    fn a_timed_pass_is_due_by_the_clock_alone() {
        let schedule =
            Schedule::new(Period::Time(Duration::from_secs(2)), 0, Duration::from_secs(1));
        assert!(!schedule.is_due(u64::MAX, Duration::from_secs(2)));
        assert!(schedule.is_due(0, Duration::from_secs(3)));
    }
}
