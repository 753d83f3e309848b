//! Notices a workload that trims often, and grows back each time.
//!
//! What it creates is released at the next trim, so its time goes into driver calls, and the last percent
//! of memory is not worth more of them.

use super::ALLOCATIONS_PER_MAP;

/// Counts since the manager started.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Counts {
    pub(crate) allocations: u64,
    pub(crate) pages_created: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Regrowth {
    at_last_trim: Option<Counts>,
    /// The most pages created, and bytes live, in one of the costly cycles that led up to the last trim.
    pages: u64,
    pub(super) peak: u64,
}

impl Regrowth {
    /// Ends a cycle at a trim. It was costly if it created pages faster than the budget for maps allows.
    pub(super) fn after(self, now: Counts, peak: u64) -> Self {
        // A cycle that grew ahead made fewer pages, which does not show that it had no need to.
        let pages = |last: Counts| self.pages.max(now.pages_created - last.pages_created);
        let is_costly =
            |last: &Counts| pages(*last) * ALLOCATIONS_PER_MAP > now.allocations - last.allocations;
        let costly = self.at_last_trim.filter(is_costly);
        let (pages, peak) = costly.map_or((0, 0), |last| (pages(last), peak.max(self.peak)));
        Self { at_last_trim: Some(now), pages, peak }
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
        assert_eq!(peaks([(499, 10, 9), (499, 10, 5), (499, 10, 7), (499, 10, 6)]), [0, 5, 7, 7]);
        assert_eq!(peaks([(500, 10, 9), (500, 10, 5)]), [0, 0]);
    }

    #[test]
    fn fewer_pages_do_not_end_it_but_more_allocations_do() {
        let cycles = [(0, 0, 0), (499, 10, 7), (499, 1, 5), (500, 1, 5), (499, 1, 5), (49, 1, 3)];
        assert_eq!(peaks(cycles), [0, 7, 7, 0, 0, 3]);
    }
}
