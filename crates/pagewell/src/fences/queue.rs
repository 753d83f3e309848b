//! Items that wait for points to pass.

use alloc::collections::btree_map::Entry;
use alloc::collections::{BTreeMap, BTreeSet, VecDeque};
use alloc::vec::Vec;
use core::ops::{Bound, RangeBounds};

use super::Point;

/// A set of items, each of which waits for some points. An item that has been added with points
/// must not be added with points again, even after its removal, because a stale queue entry may
/// remain.
#[derive(Debug)]
pub(crate) struct WaitQueue<T> {
    /// The points that each item still waits for.
    items: BTreeMap<T, Vec<Point>>,
    /// A queue for each lane, in order of arrival. An item is in the queue of the lane of its last
    /// point, and only the front of a queue is polled. Removed items are skipped when they reach
    /// the front.
    queues: BTreeMap<u32, VecDeque<T>>,
    /// Items that were added with no point. They stay until `take_put_off` or `remove`.
    put_off: BTreeSet<T>,
    /// Where the round robin over the queues resumes.
    next_lane: u32,
}

impl<T> Default for WaitQueue<T> {
    fn default() -> Self {
        Self {
            items: BTreeMap::new(),
            queues: BTreeMap::new(),
            put_off: BTreeSet::new(),
            next_lane: 0,
        }
    }
}

impl<T: Copy + Ord> WaitQueue<T> {
    pub(crate) fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub(crate) fn add(&mut self, item: T, points: Vec<Point>) {
        match points.last() {
            Some(point) => self.queues.entry(point.lane).or_default().push_back(item),
            None => _ = self.put_off.insert(item),
        }
        self.items.insert(item, points);
    }

    pub(crate) fn remove(&mut self, item: T) {
        self.items.remove(&item);
        self.put_off.remove(&item);
    }

    /// Removes and returns the first item that was added with no point, and that sorts after `after`.
    pub(crate) fn take_put_off(&mut self, after: Option<T>) -> Option<T> {
        let start = after.map_or(Bound::Unbounded, Bound::Excluded);
        let item = *self.put_off.range((start, Bound::Unbounded)).next()?;
        self.remove(item);
        Some(item)
    }

    /// The items within a range, in sorted order, each with the points that it waits for.
    pub(crate) fn range(
        &self,
        items: impl RangeBounds<T>,
    ) -> impl DoubleEndedIterator<Item = (T, &[Point])> {
        self.items.range(items).map(|(item, points)| (*item, &points[..]))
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
                if let Some(points) = self.items.get_mut(&item) {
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
            if points.is_empty() {
                self.remove(item);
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
        for point in self.items.values().flatten() {
            let tick = ticks.entry(point.lane).or_default();
            *tick = point.tick.max(*tick);
        }
        ticks
    }
}
