//! Whether a point in a stream's work has passed, and what waits for one.
//!
//! Streams are known here by the numbers of their lanes, and time by each lane's ticks.
//!
//! A lane's point stands for all the work that may touch memory which the lane had freed by then. That is
//! the work of the lane's own stream, unless the lane allows undeclared uses. Then it is the work of the
//! whole device, and [`Fences::on_stream`] gives the point that stands for the stream's work alone.

mod probe;
mod queue;
#[cfg(test)]
mod tests;
mod timeline;

use alloc::vec::Vec;

use self::probe::Probe;
pub(crate) use self::queue::WaitQueue;
use self::timeline::Timeline;
use crate::storage::{ComputeStorage, StorageError};
use crate::sync::Arc;

/// How many of its latest waits a stream remembers, so as not to repeat them.
const REMEMBERED_WAITS: usize = 32;

/// Set in the lane of a point that stands for less than the lane's ordinary points do.
const ONLY_STREAM: u32 = 1 << 31;

/// The work that had been submitted when a lane's tick was `tick`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Point {
    pub(crate) lane: u32,
    pub(crate) tick: u64,
}

/// A fence for the host to wait for, and the latest point that it covers.
pub(crate) struct Milestone<S: ComputeStorage> {
    point: Point,
    pub(crate) fence: Arc<S::Fence>,
}

/// The timelines of one lane.
struct Timelines<S: ComputeStorage> {
    stream: Timeline<S>,
    /// Only a lane that allows undeclared uses has this one.
    device: Option<Timeline<S>>,
}

/// The timeline that `point` lies on.
fn timeline_of<S: ComputeStorage>(all: &mut [Timelines<S>], point: Point) -> &mut Timeline<S> {
    let Timelines { stream, device } = &mut all[(point.lane & !ONLY_STREAM) as usize];
    device.as_mut().filter(|_| point.lane & ONLY_STREAM == 0).unwrap_or(stream)
}

pub(crate) struct Fences<S: ComputeStorage> {
    storage: Arc<S>,
    /// By lane.
    timelines: Vec<Timelines<S>>,
    /// By lane: the points of other lanes that it has been made to wait for.
    waits: Vec<Vec<Point>>,
    probe: Option<Probe<S>>,
    /// Graph captures in progress. During one, no fence is touched.
    captures: u32,
    device_waits: u64,
    host_waits: u64,
}

impl<S: ComputeStorage> Fences<S> {
    pub(crate) fn new(storage: Arc<S>) -> Self {
        let (timelines, waits) = (Vec::new(), Vec::new());
        Self { storage, timelines, waits, probe: None, captures: 0, device_waits: 0, host_waits: 0 }
    }

    /// Gives a stream to a lane that is the next new one, or that `is_finished`.
    pub(crate) fn open(&mut self, start: Point, stream: S::Stream) {
        let lane = start.lane as usize;
        let timeline = Timelines { stream: Timeline::new(stream, start.tick), device: None };
        if lane == self.timelines.len() {
            self.timelines.push(timeline);
            self.waits.push(Vec::new());
        } else {
            self.timelines[lane] = timeline;
            self.waits[lane].clear();
        }
    }

    /// From now on, the lane's points stand for the work of the whole device.
    pub(crate) fn allow_undeclared_uses(&mut self, lane: u32) {
        let Timelines { stream, device } = &mut self.timelines[lane as usize];
        device.get_or_insert_with(|| stream.for_device());
    }

    pub(crate) fn allows_undeclared_uses(&self, lane: u32) -> bool {
        self.timelines[lane as usize].device.is_some()
    }

    /// The part of a lane's point that is the work of the lane's own stream.
    pub(crate) fn on_stream(&self, point: Point) -> Point {
        let flag = if self.allows_undeclared_uses(point.lane) { ONLY_STREAM } else { 0 };
        Point { lane: point.lane | flag, ..point }
    }

    /// Records a stream's last fence, and lets go of the stream.
    pub(crate) fn retire(&mut self, lane: u32) -> Result<(), StorageError> {
        self.timelines[lane as usize].stream.retire(&self.storage)
    }

    /// A lane's stream, unless it is retired.
    pub(crate) fn stream(&self, lane: u32) -> Option<&Arc<S::Stream>> {
        self.timelines[lane as usize].stream.stream()
    }

    /// Whether a retired stream has done all its work, and no other work can touch what it has freed.
    pub(crate) fn is_finished(&mut self, lane: u32) -> bool {
        let Timelines { stream, device } = &mut self.timelines[lane as usize];
        let last_free = device.as_ref().map(|device| Point { lane, tick: device.latest() });
        (stream.is_done(u64::MAX) || self.captures == 0 && stream.poll(&self.storage, u64::MAX))
            & last_free.is_none_or(|point| self.passed(point))
    }

    pub(crate) fn begin_capture(&mut self) {
        self.captures += 1;
    }

    pub(crate) fn end_capture(&mut self) {
        self.captures -= 1;
    }

    pub(crate) fn in_capture(&self) -> bool {
        self.captures > 0
    }

    /// Notes that a lane has got to `point`, so that the next fence covers it too.
    pub(crate) fn observe(&mut self, point: Point) {
        let Timelines { stream, device } = &mut self.timelines[point.lane as usize];
        device.iter_mut().chain([stream]).for_each(|timeline| timeline.observe(point.tick));
    }

    /// Whether the work before `point` is known to be done. It makes no call.
    pub(crate) fn is_done(&self, point: Point) -> bool {
        let Timelines { stream, device } = &self.timelines[(point.lane & !ONLY_STREAM) as usize];
        device
            .as_ref()
            .filter(|_| point.lane & ONLY_STREAM == 0)
            .unwrap_or(stream)
            .is_done(point.tick)
    }

    /// Whether new work on `lane` is known to come after `point`. It makes no call.
    pub(crate) fn is_ordered(&self, lane: u32, point: Point) -> bool {
        let covers = |wait: &Point| wait.lane == point.lane && wait.tick >= point.tick;
        // A graph may be launched on another stream, which the waits of this one do not hold back.
        let waited = || !self.in_capture() && self.waits[lane as usize].iter().any(covers);
        lane == point.lane || self.is_done(point) || waited()
    }

    /// Whether the work before `point` is done. If that is unknown, a fence is recorded to find
    /// out. A failure counts as not done.
    pub(crate) fn passed(&mut self, point: Point) -> bool {
        let timeline = timeline_of(&mut self.timelines, point);
        if !timeline.is_done(point.tick) && self.captures == 0 {
            let _ = timeline.fence_for(&self.storage, point.tick);
            timeline.poll(&self.storage, point.tick);
        }
        timeline.is_done(point.tick)
    }

    /// The latest tick of a lane that is known to have passed.
    pub(crate) fn last_done(&mut self, lane: u32) -> u64 {
        timeline_of(&mut self.timelines, Point { lane, tick: 0 }).done()
    }

    /// Makes new work on `lane` come after `point`, by a wait on the device if it must. Returns
    /// false if that cannot be done. If it `watches` the wait, and that keeps the stream idle,
    /// [`take_stall`](Self::take_stall) may report it.
    pub(crate) fn order(&mut self, lane: u32, point: Point, watches: bool) -> bool {
        if self.is_ordered(lane, point) || self.passed(point) {
            return true;
        }
        let Ok(milestone) = self.milestone(point) else { return false };
        if watches {
            self.watch(lane, milestone.point);
        }
        let wait = |stream: &Arc<_>| self.storage.wait_on_device(stream, &milestone.fence).is_ok();
        if !self.stream(lane).is_some_and(wait) {
            return false;
        }
        self.device_waits += 1;
        let waits = &mut self.waits[lane as usize];
        waits.retain(|wait| wait.lane != point.lane);
        waits.insert(0, milestone.point);
        waits.truncate(REMEMBERED_WAITS);
        true
    }

    /// A fence that covers `point`.
    pub(crate) fn milestone(&mut self, point: Point) -> Result<Milestone<S>, StorageError> {
        if self.in_capture() {
            return Err(StorageError::Unsupported("fences during a capture"));
        }
        let timeline = timeline_of(&mut self.timelines, point);
        let (tick, fence) = timeline.fence_for(&self.storage, point.tick)?;
        Ok(Milestone { point: Point { tick, ..point }, fence })
    }

    /// Notes that the host has waited for a milestone.
    pub(crate) fn reached(&mut self, milestone: &Milestone<S>) {
        timeline_of(&mut self.timelines, milestone.point).reach(milestone.point.tick);
        self.host_waits += 1;
    }

    /// The waits so far: of streams for each other, and of the host.
    pub(crate) fn wait_counts(&self) -> (u64, u64) {
        (self.device_waits, self.host_waits)
    }
}
