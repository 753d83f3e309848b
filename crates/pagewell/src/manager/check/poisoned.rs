//! Which free memory is poison already, so that a new allocation there need not wait for the device.
//!
//! A checked block is poison again when it goes back to its pool. So bytes that have been poisoned
//! once are poison whenever they are free, until other memory is mapped at their address.

use alloc::collections::BTreeMap;
use core::ops::Range;

use crate::storage::PageId;

#[derive(Default)]
pub(super) struct Poisoned {
    /// The end of each range, by its page and its start. No two ranges touch.
    ends: BTreeMap<(PageId, u64), u64>,
    /// The device's count of releases and unmappings that the ranges hold for.
    removals: u64,
    has_given_up: bool,
}

impl Poisoned {
    /// Called once some memory may go back to its pool without being poisoned.
    pub(super) fn give_up(&mut self) {
        self.has_given_up = true;
        self.ends.clear();
    }

    /// `removals` must have been read after `range` was reserved.
    pub(super) fn covers(&mut self, page: PageId, range: &Range<u64>, removals: u64) -> bool {
        if removals > self.removals {
            self.removals = removals;
            self.ends.clear();
        }
        self.last_from(page, range.start).is_some_and(|known| known.end >= range.end)
    }

    pub(super) fn add(&mut self, page: PageId, mut range: Range<u64>) {
        if self.has_given_up {
            return;
        }
        while let Some(known) = self.last_from(page, range.end).filter(|it| it.end >= range.start) {
            self.ends.remove(&(page, known.start));
            range = range.start.min(known.start)..range.end.max(known.end);
        }
        self.ends.insert((page, range.start), range.end);
    }

    /// The last range of `page` that starts at `offset` or before.
    fn last_from(&self, page: PageId, offset: u64) -> Option<Range<u64>> {
        let (&(_, start), &end) = self.ends.range((page, 0)..=(page, offset)).next_back()?;
        Some(start..end)
    }
}
