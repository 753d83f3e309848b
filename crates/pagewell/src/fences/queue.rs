//! Items that wait for points to pass.

use alloc::collections::btree_map::Entry;
use alloc::collections::{BTreeMap, VecDeque};
use alloc::vec::Vec;
use core::ops::RangeBounds;

use super::Point;

/// A set of items, each of which waits for some points. An item that has been added with points
/// must not be added with points again, even after its removal, because a stale queue entry may
/// remain. An item that is in the set must not be added.
#[derive(Debug)]
pub(crate) struct WaitQueue<T> {
    /// Each item's turn, and the points that it still waits for.
    items: BTreeMap<T, (u64, Vec<Point>)>,
    /// A queue for each lane, in order of arrival. An item is in the queue of the lane of its last
    /// point, and only the front of a queue is polled. Removed items are skipped when they reach
    /// the front.
    queues: BTreeMap<u32, VecDeque<T>>,
    /// The items that were added with no point, by their turns.
    put_off: BTreeMap<u64, T>,
    /// The turn of the item that was added last.
    last_turn: u64,
    /// Where the round robin over the queues resumes.
    next_lane: u32,
}

impl<T> Default for WaitQueue<T> {
    fn default() -> Self {
        Self {
            items: BTreeMap::new(),
            queues: BTreeMap::new(),
            put_off: BTreeMap::new(),
            last_turn: 0,
            next_lane: 0,
        }
    }
}

impl<T: Copy + Ord> WaitQueue<T> {
    pub(crate) fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub(crate) fn add(&mut self, item: T, points: Vec<Point>) {
        self.last_turn += 1;
        match points.last() {
            Some(point) => self.queues.entry(point.lane).or_default().push_back(item),
            None => _ = self.put_off.insert(self.last_turn, item),
        }
        self.items.insert(item, (self.last_turn, points));
    }

    pub(crate) fn remove(&mut self, item: T) {
        if let Some((turn, _)) = self.items.remove(&item) {
            self.put_off.remove(&turn);
        }
    }

    pub(crate) fn last_turn(&self) -> u64 {
        self.last_turn
    }

    /// Removes and returns the first of the items that were added with no point, up to `last_turn`.
    pub(crate) fn take_put_off(&mut self, last_turn: u64) -> Option<T> {
        let item = *self.put_off.range(..=last_turn).next()?.1;
        self.remove(item);
        Some(item)
    }

    /// The items within a range, in sorted order, each with the points that it waits for.
    pub(crate) fn range(
        &self,
        items: impl RangeBounds<T>,
    ) -> impl DoubleEndedIterator<Item = (T, &[Point])> {
        self.items.range(items).map(|(item, (_, points))| (*item, &points[..]))
    }

    /// Removes and returns the items that had points, all of which have `passed`. It polls the queues
    /// of at most `lanes` lanes, in round-robin order across calls.
    pub(crate) fn take_ready(
        &mut self,
        lanes: usize,
        mut passed: impl FnMut(Point) -> bool,
    ) -> Vec<T> {
        let mut moved_on = Vec::new();
        for _ in 0..lanes.min(self.queues.len()) {
            let mut later = self.queues.range(self.next_lane..).chain(&self.queues);
            let Some(lane) = later.next().map(|(lane, _)| *lane) else { break };
            let Entry::Occupied(mut queue) = self.queues.entry(lane) else { break };
            while let Some(&item) = queue.get().front() {
                if let Some((_, points)) = self.items.get_mut(&item) {
                    if points.last().is_some_and(|&point| !passed(point)) {
                        break;
                    }
                    points.retain(|&point| !passed(point));
                    moved_on.push((item, core::mem::take(points)));
                }
                queue.get_mut().pop_front();
            }
            if queue.get().is_empty() {
                queue.remove();
            }
            self.next_lane = lane.wrapping_add(1);
        }
        let mut ready = Vec::new();
        for (item, points) in moved_on {
            self.remove(item);
            if points.is_empty() {
                ready.push(item);
            } else {
                self.add(item, points);
            }
        }
        ready
    }

    /// The latest tick that anything waits for, by lane.
    pub(crate) fn latest_ticks(&self) -> BTreeMap<u32, u64> {
        let mut ticks = BTreeMap::new();
        for point in self.items.values().flat_map(|(_, points)| points) {
            let tick = ticks.entry(point.lane).or_default();
            *tick = point.tick.max(*tick);
        }
        ticks
    }
}
