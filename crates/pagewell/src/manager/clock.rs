//! The time, for timed cleanup. The clock is the caller's code, so it is read with no lock held, and what
//! runs under a lock uses the latest reading.

use core::time::Duration;

use crate::config::Clock;
use crate::sync::{AtomicBool, Ordering, ShortLock, contain};

pub(super) struct Readings {
    clock: Option<Clock>,
    latest: ShortLock<Duration>,
    /// Set while the clock runs, so that a clock which calls the manager is not called recursively.
    is_reading: AtomicBool,
}

impl Readings {
    pub(super) fn new(clock: Option<Clock>) -> Self {
        let readings = Self {
            clock,
            latest: ShortLock::new(Duration::ZERO),
            is_reading: AtomicBool::new(false),
        };
        readings.read();
        readings
    }

    /// Reads the clock, if there is one. No lock may be held.
    pub(super) fn read(&self) -> Duration {
        let Some(clock) = &self.clock else { return Duration::ZERO };
        if !self.is_reading.swap(true, Ordering::Acquire) {
            if let Some(now) = contain(|| clock()) {
                *self.latest.lock() = now;
            }
            self.is_reading.store(false, Ordering::Release);
        }
        self.latest()
    }

    pub(super) fn latest(&self) -> Duration {
        if self.clock.is_some() { *self.latest.lock() } else { Duration::ZERO }
    }
}
