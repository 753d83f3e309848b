//! When a pool's next cleanup pass is due, and how much releasing one request may do.

use core::time::Duration;

use crate::config::Period;

/// The shortest and longest automatic period, counted in reserves. It starts at the shortest.
const FIRST_PERIOD: u64 = 1 << 15;
const LONGEST_PERIOD: u64 = 1 << 22;

/// With several streams, each lane checks for a due cleanup pass at least once in this many of its
/// reserves. The period counts the reserves of all streams, which no lane can see by itself.
pub(crate) const REPORT_EVERY: u64 = 1 << 12;

/// The most release and unmap calls that one request makes before it leaves the rest to later
/// requests. On CUDA this many calls take about three milliseconds. The bound does not apply once
/// the request has to wait for the device.
pub(crate) const RELEASE_RATION: u64 = 128;

#[derive(Debug)]
pub(crate) struct Schedule {
    period: Period,
    /// The present length of the automatic period, in reserves.
    automatic: u64,
    /// The reserves, and the time, at the last pass.
    reserves: u64,
    time: Duration,
    /// The bytes that the latest sweep evicted, and the bytes by which the pool has grown since. A
    /// pass that evicts nothing resets them only if the pool has not grown.
    swept: u64,
    regrown: u64,
}

impl Schedule {
    pub(crate) fn new(period: Period, reserves: u64, time: Duration) -> Self {
        Self { period, automatic: FIRST_PERIOD, reserves, time, swept: 0, regrown: 0 }
    }

    /// Notes a pass that evicted `swept` bytes. Every pass shortens the automatic period by an
    /// eighth, so a period that has backed off returns gradually to `FIRST_PERIOD`.
    pub(crate) fn note_pass(&mut self, reserves: u64, time: Duration, swept: u64) {
        self.reserves = reserves;
        self.time = time;
        self.automatic = (self.automatic - self.automatic / 8).max(FIRST_PERIOD);
        if swept > 0 || self.regrown == 0 {
            self.swept = swept;
            self.regrown = 0;
        }
    }

    /// Notes that the pool grew by `bytes`.
    ///
    /// Growth after a sweep suggests that the sweep evicted memory which was still needed, so the
    /// period becomes four times as long. But if the pool grows by more than twice what was swept,
    /// the workload has changed, and the period starts again from `FIRST_PERIOD`.
    pub(crate) fn note_growth(&mut self, bytes: u64) {
        if self.swept > 0 && self.regrown == 0 {
            self.automatic = (self.automatic * 4).min(LONGEST_PERIOD);
        }
        self.regrown = self.regrown.saturating_add(bytes);
        if self.regrown / 2 > self.swept {
            self.automatic = FIRST_PERIOD;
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
        schedule.note_growth(10);
        assert_eq!(schedule.due_reserves(), Some(FIRST_PERIOD));
        schedule.note_pass(100, Duration::ZERO, 10);
        (0..2).for_each(|_| schedule.note_growth(5));
        assert_eq!(schedule.due_reserves(), Some(100 + 4 * FIRST_PERIOD));
    }

    #[test]
    fn the_automatic_period_comes_down_slowly_by_itself_and_at_once_with_new_work() {
        let mut schedule = Schedule::new(Period::Auto, 0, Duration::ZERO);
        schedule.note_pass(0, Duration::ZERO, 10);
        schedule.note_growth(10);
        schedule.note_pass(0, Duration::ZERO, 0);
        schedule.note_growth(10);
        assert_eq!(schedule.due_reserves(), Some(4 * FIRST_PERIOD / 8 * 7));
        schedule.note_growth(2);
        assert_eq!(schedule.due_reserves(), Some(FIRST_PERIOD));
    }

    #[test]
    fn a_timed_pass_is_due_by_the_clock_alone() {
        let schedule =
            Schedule::new(Period::Time(Duration::from_secs(2)), 0, Duration::from_secs(1));
        assert!(!schedule.is_due(u64::MAX, Duration::from_secs(2)));
        assert!(schedule.is_due(0, Duration::from_secs(3)));
    }
}
