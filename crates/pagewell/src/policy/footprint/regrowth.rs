//! Notices a workload that trims often, and grows back each time.
//!
//! What it creates is released at the next trim, so its time goes into driver calls, and the last percent
//! of memory is not worth more of them. What earlier cycles showed fades over one cleanup period, so that
//! a program which turns to smaller work does not go on growing towards the peak of the larger.

use super::ALLOCATIONS_PER_MAP;
use crate::policy::schedule::FIRST_PERIOD;

/// Counts since the manager started.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Counts {
    pub(crate) allocations: u64,
    pub(crate) pages_created: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Regrowth {
    at_last_trim: Option<Counts>,
    /// The most pages created, and bytes live, in one of the recent costly cycles.
    pages: u64,
    pub(super) peak: u64,
}

impl Regrowth {
    /// Ends a cycle at a trim. It was costly if it created pages faster than the budget for maps allows.
    pub(super) fn after(self, now: Counts, peak: u64) -> Self {
        let forgotten = Self { at_last_trim: Some(now), ..Self::default() };
        let Some(last) = self.at_last_trim else { return forgotten };
        let allocations = now.allocations - last.allocations;
        let share_left = FIRST_PERIOD.saturating_sub(allocations) as f64 / FIRST_PERIOD as f64;
        let faded = |figure: u64| (figure as f64 * share_left) as u64;
        // A cycle that grew ahead made fewer pages, which does not show that it had no need to.
        let pages = faded(self.pages).max(now.pages_created - last.pages_created);
        if pages * ALLOCATIONS_PER_MAP <= allocations {
            return forgotten;
        }
        Self { pages, peak: faded(self.peak).max(peak), ..forgotten }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The peak that is kept after each cycle of so many allocations, pages and live bytes.
    fn peaks<const N: usize>(cycles: [(u64, u64, u64); N]) -> [u64; N] {
        let (mut regrowth, mut now) =
            (Regrowth::default(), Counts { allocations: 0, pages_created: 0 });
        cycles.map(|(allocations, pages, peak)| {
            now.allocations += allocations;
            now.pages_created += pages;
            regrowth = regrowth.after(now, peak);
            regrowth.peak
        })
    }

    #[test]
    fn the_highest_peak_is_kept_from_the_second_trim_while_cycles_are_costly() {
        assert_eq!(peaks([(0, 10, 9), (0, 10, 5), (0, 10, 7), (0, 10, 6)]), [0, 5, 7, 7]);
        assert_eq!(peaks([(499, 10, 9), (499, 10, 5)]), [0, 5]);
        assert_eq!(peaks([(500, 10, 9), (500, 10, 5)]), [0, 0]);
    }

    #[test]
    fn fewer_pages_do_not_end_it_but_more_allocations_do() {
        let cycles = [(0, 0, 0), (400, 10, 7), (400, 1, 7), (500, 1, 5), (400, 1, 5), (49, 1, 3)];
        assert_eq!(peaks(cycles), [0, 7, 7, 0, 0, 3]);
    }

    #[test]
    fn an_earlier_peak_and_its_pages_fade_over_a_cleanup_period() {
        let (first, half) = ([(0, 0, 0), (100, 5000, 800)], FIRST_PERIOD / 2);
        let after = |cycle| peaks([first[0], first[1], cycle])[2];
        assert_eq!(after((half, 1, 100)), 400);
        assert_eq!(after((FIRST_PERIOD, 1000, 100)), 100);
        assert_eq!(after((FIRST_PERIOD, 1, 100)), 0);
    }
}
