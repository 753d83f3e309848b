//! Notices sizes that creep upwards, as when a buffer is copied into a slightly longer one on every step.
//!
//! Such a request never fits the hole that its forerunner left. With no memory to spare, each would need
//! a new stitch, and no stitch would be used twice.

use alloc::collections::VecDeque;

/// A size has crept if it is above an earlier one by at most this fraction of itself.
const STEPS_PER_SIZE: u64 = 32;
/// The number of sizes that are followed at once.
const FOLLOWED: usize = 8;

#[derive(Debug, Default)]
pub(super) struct Creep {
    /// The sizes of the last misses, newest first, and whether each has crept.
    sizes: VecDeque<(u64, bool)>,
}

impl Creep {
    /// Notes the size of a miss, and says whether it has crept to that.
    pub(super) fn note(&mut self, size: u64) -> bool {
        let near = size - size / STEPS_PER_SIZE..=size;
        let earlier = self.sizes.iter().position(|(earlier, _)| near.contains(earlier));
        let earlier = earlier.and_then(|at| self.sizes.remove(at));
        let crept = earlier.is_some_and(|(earlier, crept)| crept || earlier < size);
        self.sizes.truncate(FOLLOWED - 1);
        self.sizes.push_front((size, crept));
        crept
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn notes<const N: usize>(sizes: [u64; N]) -> [bool; N] {
        let mut creep = Creep::default();
        sizes.map(|size| creep.note(size))
    }

    #[test]
    fn a_size_creeps_from_its_first_small_step_up() {
        assert_eq!(notes([3100, 3100, 3200, 3200]), [false, false, true, true]);
        assert_eq!(notes([3099, 3200]), [false, false]);
        assert_eq!(notes([3200, 3199]), [false, false]);
    }

    #[test]
    fn a_size_is_forgotten_after_eight_others() {
        assert!(notes([1000, 1, 2, 3, 4, 5, 6, 7, 1001])[8]);
        assert!(!notes([1000, 1, 2, 3, 4, 5, 6, 7, 8, 1001])[9]);
    }
}
