//! When a program has been idle for long enough that its cache goes back.
//!
//! Time is counted in *looks*: the idle thread looks at the program `LOOKS_IN_A_PERIOD` times in
//! each period of `cleanup.idle`. The cache is due once no look has seen a reserve or a free for a
//! whole period. If the program then takes that memory again, it works in bursts, so the wait
//! becomes twice the pause that it made.

use super::Traffic;

/// A pause is first seen at the look after it begins. So the cache is due after at most one and a
/// quarter periods, which leaves three more looks for its fences to pass within two.
pub(crate) const LOOKS_IN_A_PERIOD: u32 = 4;
/// A longer pause is no part of a pattern of bursts: creating the memory again costs little beside
/// it. The longest wait is twice this.
const LONGEST_PAUSE: u32 = 16 * LOOKS_IN_A_PERIOD;

/// What went back in the latest pause.
#[derive(Clone, Copy, Debug)]
struct Release {
    /// The reserved bytes before and after.
    before: u64,
    after: u64,
    /// The length of that pause so far, and whether it has ended.
    pause: u32,
    has_ended: bool,
}

#[derive(Debug)]
pub(crate) struct Pauses {
    traffic: Traffic,
    /// The looks since the last that saw traffic, and how many of them make the cache due.
    quiet: u32,
    wait: u32,
    release: Option<Release>,
}

impl Pauses {
    pub(crate) fn new() -> Self {
        Self { traffic: (0, 0), quiet: 0, wait: LOOKS_IN_A_PERIOD, release: None }
    }

    /// Takes the figures of one look, and returns true if the cache is due.
    pub(crate) fn look(&mut self, traffic: Traffic, reserved: u64) -> bool {
        let is_quiet = core::mem::replace(&mut self.traffic, traffic) == traffic;
        self.quiet = if is_quiet { self.quiet.saturating_add(1) } else { 0 };
        if let Some(release) = &mut self.release {
            release.has_ended |= !is_quiet;
            if !release.has_ended {
                release.pause = self.quiet;
            } else if reserved > release.after.midpoint(release.before) {
                if release.pause <= LONGEST_PAUSE {
                    self.wait = 2 * release.pause;
                }
                self.release = None;
            }
        }
        self.quiet >= self.wait
    }

    /// Notes that giving the cache back has brought the reserved bytes from `before` to `after`.
    pub(crate) fn note_release(&mut self, before: u64, after: u64) {
        if after < before {
            let earlier = self.release.filter(|release| !release.has_ended);
            let before = earlier.map_or(before, |release| release.before);
            self.release = Some(Release { before, after, pause: self.quiet, has_ended: false });
            self.wait = LOOKS_IN_A_PERIOD;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A program whose whole cache goes whenever it is due.
    struct Program {
        pauses: Pauses,
        reserves: u64,
        reserved: u64,
    }

    impl Program {
        fn new() -> Self {
            Self { pauses: Pauses::new(), reserves: 0, reserved: 0 }
        }

        /// Needs `bytes`, and then pauses. Returns the look at which the cache went, if it did.
        fn burst(&mut self, bytes: u64, pause: u32) -> Option<u32> {
            self.reserves += 1;
            self.reserved = self.reserved.max(bytes);
            let mut went = None;
            for look in 0..=pause {
                if self.pauses.look((self.reserves, 0), self.reserved) {
                    went = went.or(Some(look));
                    self.pauses.note_release(core::mem::take(&mut self.reserved), 0);
                }
            }
            went
        }
    }

    #[test]
    fn the_cache_is_due_after_a_whole_period_with_no_traffic() {
        let mut program = Program::new();
        (0..50).for_each(|_| assert_eq!(program.burst(100, LOOKS_IN_A_PERIOD - 1), None));
        assert_eq!(program.burst(100, 10), Some(LOOKS_IN_A_PERIOD));
    }

    #[test]
    fn bursts_pay_for_their_memory_again_only_once() {
        for pause in [LOOKS_IN_A_PERIOD + 1, 20, LONGEST_PAUSE] {
            let mut program = Program::new();
            assert!(program.burst(100, pause).is_some());
            (0..50).for_each(|at| assert_eq!(program.burst(100, pause - 1 + at % 3), None));
            assert_eq!(program.burst(100, 1000), Some(2 * pause));
        }
    }

    #[test]
    fn a_long_pause_or_a_small_burst_does_not_lengthen_the_wait() {
        let mut program = Program::new();
        program.burst(100, 10);
        assert_eq!(program.burst(100, LONGEST_PAUSE + 1), Some(20));
        assert_eq!(program.burst(100, 10), Some(LOOKS_IN_A_PERIOD));
        assert_eq!(program.burst(50, 10), Some(LOOKS_IN_A_PERIOD));
    }
}
