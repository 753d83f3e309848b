//! Assigns lanes to streams. A lane is never destroyed: once its stream is retired, it can be given
//! to a new one.

use alloc::collections::BTreeSet;
use core::sync::atomic::{AtomicU32, Ordering};

use crate::error::Error;
use crate::stream::MAX_LANES;

/// How many emptied lanes are checked for reuse before a new lane is made.
const PROBES: usize = 8;

static LAST_SERIAL: AtomicU32 = AtomicU32::new(0);

#[derive(Debug, Default)]
pub(super) struct Roster {
    lanes: u32,
    /// Lanes whose streams are retired: those that have no live allocation, and the rest.
    emptied: BTreeSet<u32>,
    occupied: BTreeSet<u32>,
}

impl Roster {
    pub(super) fn lanes(&self) -> u32 {
        self.lanes
    }

    pub(super) fn note_retired(&mut self, lane: u32, is_empty: bool) {
        if is_empty {
            self.occupied.remove(&lane);
            self.emptied.insert(lane);
        } else {
            self.occupied.insert(lane);
        }
    }

    /// Finds a lane for a new stream, and returns it with the stream's serial, which is zero for
    /// the default stream.
    ///
    /// It prefers a retired lane that is empty and whose work `is_finished`, and then a new lane.
    /// If all `MAX_LANES` exist, it takes a finished lane that still has live allocations.
    pub(super) fn admit(
        &mut self,
        mut is_finished: impl FnMut(u32) -> bool,
    ) -> Result<(u32, u32), Error> {
        let full = self.lanes as usize == MAX_LANES;
        let emptied = self.emptied.iter().take(if full { MAX_LANES } else { PROBES });
        let mut candidates = emptied.chain(self.occupied.iter().take_while(|_| full)).copied();
        let lane = match candidates.find(|&lane| is_finished(lane)) {
            Some(lane) => lane,
            None if full => {
                return Err(Error::InvalidState(
                    "a manager can have 4,096 streams at once, and a retired one counts until its work is done; retire those that are no longer used",
                ));
            }
            None => self.lanes,
        };
        self.emptied.remove(&lane);
        self.occupied.remove(&lane);
        self.lanes = self.lanes.max(lane + 1);
        let next_serial = || LAST_SERIAL.fetch_add(1, Ordering::Relaxed).wrapping_add(1).max(1);
        Ok((lane, if lane == 0 { 0 } else { next_serial() }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lane_is_used_again_once_its_work_is_done_and_an_emptied_one_first() {
        let mut roster = Roster::default();
        (0..MAX_LANES).for_each(|_| _ = roster.admit(|_| true).unwrap());
        (1..100).for_each(|lane| roster.note_retired(lane, lane > 50));
        assert!(roster.admit(|_| false).is_err());
        let mut admit = || roster.admit(|lane| lane == 7 || lane == 99).ok().map(|(lane, _)| lane);
        assert_eq!([admit(), admit(), admit()], [Some(99), Some(7), None]);
    }
}
