//! Items that wait for points to pass.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::vec::Vec;
use core::ops::RangeBounds;

use super::Point;

/// An item must not be added twice with points, even after it has been removed.
#[derive(Debug)]
pub(crate) struct WaitQueue<T> {
    /// The points that each item still waits for.
    items: BTreeMap<T, Vec<Point>>,
    /// By lane, in order of arrival: the items whose last point is on it, and some that have been
    /// removed. Only the front of a queue is polled.
    queues: BTreeMap<u32, VecDeque<T>>,
    /// Items that wait for no point.
    ready: Vec<T>,
}

impl<T> Default for WaitQueue<T> {
    fn default() -> Self {
        Self { items: BTreeMap::new(), queues: BTreeMap::new(), ready: Vec::new() }
    }
}

impl<T: Copy + Ord> WaitQueue<T> {
    pub(crate) fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub(crate) fn add(&mut self, item: T, points: Vec<Point>) {
        match points.last() {
            Some(point) => self.queues.entry(point.lane).or_default().push_back(item),
            None => self.ready.push(item),
        }
        self.items.insert(item, points);
    }

    pub(crate) fn remove(&mut self, item: T) {
        self.items.remove(&item);
    }

    /// Some of the items in their own order, each with the points that it waits for.
    pub(crate) fn range(
        &self,
        items: impl RangeBounds<T>,
    ) -> impl DoubleEndedIterator<Item = (T, &[Point])> {
        self.items.range(items).map(|(item, points)| (*item, &points[..]))
    }

    /// Removes and returns the items all of whose points have `passed`.
    pub(crate) fn take_ready(&mut self, mut passed: impl FnMut(Point) -> bool) -> Vec<T> {
        let mut moved_on = Vec::new();
        self.queues.retain(|_, queue| {
            while let Some(&item) = queue.front() {
                if let Some(points) = self.items.get_mut(&item) {
                    if points.last().is_some_and(|&point| !passed(point)) {
                        break;
                    }
                    points.retain(|&point| !passed(point));
                    moved_on.push((item, core::mem::take(points)));
                }
                queue.pop_front();
            }
            !queue.is_empty()
        });
        moved_on.into_iter().for_each(|(item, points)| self.add(item, points));
        let mut ready = core::mem::take(&mut self.ready);
        ready.retain(|item| self.items.remove(item).is_some());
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
