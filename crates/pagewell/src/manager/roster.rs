//! Streams come and go; their lanes stay, and are used again.

use alloc::collections::BTreeSet;
use core::sync::atomic::{AtomicU32, Ordering};

use crate::error::Error;
use crate::stream::MAX_LANES;

/// How many emptied lanes a new stream asks about before it takes a new one.
const PROBES: usize = 8;

static LAST_SERIAL: AtomicU32 = AtomicU32::new(0);

#[derive(Debug, Default)]
pub(super) struct Roster {
    lanes: u32,
    /// Lanes whose streams are retired, and that have no live allocation.
    emptied: BTreeSet<u32>,
}

impl Roster {
    pub(super) fn lanes(&self) -> u32 {
        self.lanes
    }

    pub(super) fn note_emptied(&mut self, lane: u32) {
        self.emptied.insert(lane);
    }

    /// Finds a lane for a stream: an emptied one whose work `is_finished`, or the next new one.
    /// Returns it with the stream's serial, which is zero for the first.
    pub(super) fn admit(
        &mut self,
        mut is_finished: impl FnMut(u32) -> bool,
    ) -> Result<(u32, u32), Error> {
        let full = self.lanes as usize == MAX_LANES;
        let mut candidates =
            self.emptied.iter().copied().take(if full { MAX_LANES } else { PROBES });
        let lane = match candidates.find(|&lane| is_finished(lane)) {
            Some(lane) => lane,
            None if full => {
                return Err(Error::InvalidState(
                    "a manager can have 4,096 streams at once; retire those that are no longer used",
                ));
            }
            None => self.lanes,
        };
        self.emptied.remove(&lane);
        self.lanes = self.lanes.max(lane + 1);
        let next_serial = || LAST_SERIAL.fetch_add(1, Ordering::Relaxed).wrapping_add(1).max(1);
        Ok((lane, if lane == 0 { 0 } else { next_serial() }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_emptied_lane_is_used_again_once_its_work_is_done() {
        let mut roster = Roster::default();
        (0..MAX_LANES).for_each(|_| _ = roster.admit(|_| true).unwrap());
        (1..100).for_each(|lane| roster.note_emptied(lane));
        assert!(roster.admit(|_| false).is_err());
        assert_eq!(roster.admit(|lane| lane == 99).unwrap().0, 99);
        assert!(roster.admit(|lane| lane == 99).is_err());
    }
}
