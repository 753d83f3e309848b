//! When a pool's next cleanup pass is due, and how much releasing one request may do.

use core::time::Duration;

use crate::config::Period;

/// The shortest and longest automatic period, counted in reserves. It starts at the shortest.
const FIRST_PERIOD: u64 = 1 << 15;
const LONGEST_PERIOD: u64 = 1 << 22;

/// A pool's size varies even under one workload. Growth by no more than its size divided by this is
/// therefore not taken for new work.
const PARTS_OF_USUAL_GROWTH: u64 = 8;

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
    /// A pass has evicted something, and the pool has not grown since.
    has_shrunk: bool,
    /// A pool that grows past this many bytes has new work.
    new_work_above: u64,
    /// The reserves at the pass that set `new_work_above`.
    set_at: u64,
}

impl Schedule {
    pub(crate) fn new(period: Period, reserves: u64, time: Duration) -> Self {
        Self {
            period,
            automatic: FIRST_PERIOD,
            reserves,
            time,
            has_shrunk: false,
            new_work_above: 0,
            set_at: reserves,
        }
    }

    /// Notes a pass that found the pool with `held` bytes, and evicted `swept` of them.
    ///
    /// As long as the pool does without what was last swept, each pass shortens the automatic period
    /// by an eighth. Once it has grown back the period stays, since a shorter one would evict that
    /// memory again.
    pub(crate) fn note_pass(&mut self, reserves: u64, time: Duration, held: u64, swept: u64) {
        self.reserves = reserves;
        self.time = time;
        self.has_shrunk |= swept > 0;
        if self.has_shrunk {
            self.automatic = (self.automatic - self.automatic / 8).max(FIRST_PERIOD);
        }
        // The same work may bring the pool back to `held`, and somewhat past it. What several passes
        // have evicted can come back at once, so the highest bound is kept for `LONGEST_PERIOD`.
        let bound = held.saturating_add(swept.max(held / PARTS_OF_USUAL_GROWTH));
        if bound >= self.new_work_above || reserves - self.set_at > LONGEST_PERIOD {
            self.new_work_above = bound;
            self.set_at = reserves;
        }
    }

    /// Notes that the pool has grown to `held` bytes.
    ///
    /// Growth after a sweep suggests that the sweep evicted memory which was still needed, so the
    /// period becomes four times as long. But growth to well beyond the pool's recent size is new
    /// work, for which the period starts again from `FIRST_PERIOD`.
    pub(crate) fn note_growth(&mut self, held: u64) {
        if core::mem::take(&mut self.has_shrunk) {
            self.automatic = (self.automatic * 4).min(LONGEST_PERIOD);
        }
        if held > self.new_work_above {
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

    /// A schedule that has swept 100 of 800 bytes at its reserve 0, and has needed them again.
    fn backed_off() -> Schedule {
        let mut schedule = Schedule::new(Period::Auto, 0, Duration::ZERO);
        schedule.note_pass(0, Duration::ZERO, 800, 100);
        schedule.note_growth(800);
        schedule
    }

    #[test]
    fn the_automatic_period_backs_off_once_for_each_sweep_that_growth_follows() {
        let mut schedule = Schedule::new(Period::Auto, 0, Duration::ZERO);
        schedule.note_pass(0, Duration::ZERO, 800, 0);
        schedule.note_growth(810);
        assert_eq!(schedule.due_reserves(), Some(FIRST_PERIOD));
        schedule.note_pass(100, Duration::ZERO, 810, 10);
        [805, 810].into_iter().for_each(|held| schedule.note_growth(held));
        assert_eq!(schedule.due_reserves(), Some(100 + 4 * FIRST_PERIOD));
    }

    #[test]
    fn the_automatic_period_comes_down_only_while_the_pool_does_without_what_was_swept() {
        let mut schedule = backed_off();
        schedule.note_pass(0, Duration::ZERO, 800, 0);
        assert_eq!(schedule.automatic, 4 * FIRST_PERIOD);
        schedule.note_pass(0, Duration::ZERO, 800, 100);
        schedule.note_pass(0, Duration::ZERO, 700, 0);
        assert_eq!(schedule.automatic, 4 * FIRST_PERIOD / 8 * 7 / 8 * 7);
    }

    #[test]
    fn new_work_is_growth_past_a_recent_size_by_an_eighth_and_by_what_was_swept() {
        for (held, swept, most) in [(1600, 0, 1800), (1600, 10, 1800), (1600, 500, 2100)] {
            let mut schedule = backed_off();
            schedule.note_pass(0, Duration::ZERO, held, swept);
            schedule.note_growth(most);
            assert!(schedule.automatic > FIRST_PERIOD, "{swept}");
            schedule.note_growth(most + 1);
            assert_eq!(schedule.automatic, FIRST_PERIOD, "{swept}");
        }
    }

    #[test]
    fn returning_to_a_size_is_new_work_only_after_the_longest_period() {
        for (later, is_new) in [(LONGEST_PERIOD, false), (LONGEST_PERIOD + 1, true)] {
            let mut schedule = backed_off();
            schedule.note_pass(7, Duration::ZERO, 800, 790);
            schedule.note_pass(7 + later, Duration::ZERO, 10, 1);
            schedule.note_growth(800);
            assert_eq!(schedule.automatic == FIRST_PERIOD, is_new);
        }
    }

    #[test]
    fn a_timed_pass_is_due_by_the_clock_alone() {
        let schedule =
            Schedule::new(Period::Time(Duration::from_secs(2)), 0, Duration::from_secs(1));
        assert!(!schedule.is_due(u64::MAX, Duration::from_secs(2)));
        assert!(schedule.is_due(0, Duration::from_secs(3)));
    }
}
