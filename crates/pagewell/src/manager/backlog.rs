//! The work that waits for the device: blocks to free, and memory to release.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use crate::fences::{Point, WaitQueue};
use crate::storage::StorageError;
use crate::stream::Life;

/// Items sort by where they belong, and then by age.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Deferred {
    /// A pending block, which other streams used.
    Block { pool: usize, lane: u32, sequence: u64, key: u32, life: Life },
    /// A departure, for its backing to release.
    Release { pool: usize, sequence: u64, ticket: u32 },
}

/// A checked block, still pending, that no work may touch any more.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "std"), expect(dead_code))]
pub(super) struct Finished {
    pub(super) lane: u32,
    pub(super) key: u32,
    pub(super) id: u64,
    pub(super) size: u64,
}

/// The freed blocks that the check mode has yet to examine.
#[derive(Debug, Default)]
pub(super) struct Unexamined {
    pub(super) finished: Vec<Finished>,
    /// The bytes of those, and of the checked blocks in the backlog.
    pub(super) bytes: u64,
}

/// An item, and the points that it waits for.
type Entry<'a> = (Deferred, &'a [Point]);

#[derive(Default)]
pub(super) struct Backlog {
    queue: WaitQueue<Deferred>,
    last_sequence: u64,
    /// The error of the last release that failed.
    failure: Option<StorageError>,
}

impl Backlog {
    pub(super) fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    pub(super) fn next_sequence(&mut self) -> u64 {
        self.last_sequence += 1;
        self.last_sequence
    }

    /// With no points, the item is put off: see `take_put_off`.
    pub(super) fn add(&mut self, item: Deferred, points: Vec<Point>) {
        self.queue.add(item, points);
    }

    /// Keeps a release that has failed, to try it again.
    pub(super) fn add_failed(&mut self, item: Deferred, error: StorageError) {
        self.failure = Some(error);
        self.queue.add(item, Vec::new());
    }

    /// Returns the error of the last release that has failed since the previous call, if any.
    pub(super) fn take_failure(&mut self) -> Result<(), StorageError> {
        self.failure.take().map_or(Ok(()), Err)
    }

    pub(super) fn remove(&mut self, item: Deferred) {
        self.queue.remove(item);
    }

    /// See [`WaitQueue::take_ready`].
    pub(super) fn take_ready(
        &mut self,
        lanes: usize,
        passed: impl FnMut(Point) -> bool,
    ) -> Vec<Deferred> {
        self.queue.take_ready(lanes, passed)
    }

    pub(super) fn last_turn(&self) -> u64 {
        self.queue.last_turn()
    }

    /// See [`WaitQueue::take_put_off`].
    pub(super) fn take_put_off(&mut self, last_turn: u64) -> Option<Deferred> {
        self.queue.take_put_off(last_turn)
    }

    /// The latest tick that anything waits for, by lane.
    pub(super) fn latest_ticks(&self) -> BTreeMap<u32, u64> {
        self.queue.latest_ticks()
    }

    /// The pending blocks of a pool on one lane or, with `None`, on every lane. The blocks of each
    /// lane come oldest first.
    pub(super) fn blocks(
        &self,
        pool: usize,
        lane: Option<u32>,
    ) -> impl DoubleEndedIterator<Item = Entry<'_>> {
        let first = |lane| Deferred::Block { pool, lane, sequence: 0, key: 0, life: (0, 0) };
        self.queue.range(first(lane.unwrap_or(0))..first(lane.map_or(u32::MAX, |lane| lane + 1)))
    }

    /// The departures of some pools.
    pub(super) fn releases(
        &self,
        pools: core::ops::Range<usize>,
    ) -> impl Iterator<Item = Entry<'_>> {
        let first = |pool| Deferred::Release { pool, sequence: 0, ticket: 0 };
        self.queue.range(first(pools.start)..first(pools.end))
    }
}
