//! Tracks how far each stream's work has got, so that freed memory is reused only when it is safe.
//!
//! Every free raises its lane's *tick*. A [`Point`] is a lane and a tick, and stands for all the
//! work that may touch the memory which the lane had freed by that tick. A point has *passed* once
//! that work is done. Fences are recorded lazily, when somebody asks about a point, and one fence
//! covers all earlier ticks.
//!
//! Normally a point stands for the work of the lane's own stream. If the lane allows undeclared
//! uses, it stands for the work of the whole device, and [`Fences::on_stream`] gives the point for
//! the stream's work alone.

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

/// A flag in `Point::lane`. On a lane that allows undeclared uses, it marks a point that stands
/// only for the work of the lane's stream, and not of the whole device.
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
    /// The timeline of the whole device. Only a lane that allows undeclared uses has one.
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

    /// Starts the timeline of a new stream. Its lane must be the next new one, or one for which
    /// `is_finished` is true.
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

    /// The point at the same tick that stands only for the work of the lane's own stream.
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

    /// Notes that a lane's tick has reached `point`, so that the next fence is known to cover it.
    pub(crate) fn observe(&mut self, point: Point) {
        let Timelines { stream, device } = &mut self.timelines[point.lane as usize];
        device.iter_mut().chain([stream]).for_each(|timeline| timeline.observe(point.tick));
    }

    /// Whether the work before `point` is known to be done. It makes no storage call.
    pub(crate) fn is_done(&self, point: Point) -> bool {
        let Timelines { stream, device } = &self.timelines[(point.lane & !ONLY_STREAM) as usize];
        device
            .as_ref()
            .filter(|_| point.lane & ONLY_STREAM == 0)
            .unwrap_or(stream)
            .is_done(point.tick)
    }

    /// Whether new work on `lane` is known to run after `point`. It makes no storage call.
    pub(crate) fn is_ordered(&self, lane: u32, point: Point) -> bool {
        let covers = |wait: &Point| wait.lane == point.lane && wait.tick >= point.tick;
        // Earlier waits do not count during a capture, because the graph may be launched on another
        // stream, which has not waited.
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

    /// Whether the device has no work at this moment. It is false if that cannot be told.
    pub(crate) fn device_is_idle(&self) -> bool {
        let has_passed = |fence| self.storage.poll_fence(&fence) == Ok(true);
        self.storage.record_device_fence().is_ok_and(has_passed)
    }

    /// The latest tick of a lane that is known to have passed.
    pub(crate) fn last_done(&mut self, lane: u32) -> u64 {
        timeline_of(&mut self.timelines, Point { lane, tick: 0 }).done()
    }

    /// Makes new work on `lane` run after `point`, with a wait on the device if necessary. Returns
    /// false if that cannot be done.
    ///
    /// If `watches` is set, a probe checks whether the wait leaves the stream idle, and
    /// [`take_stall`](Self::take_stall) reports the result.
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

    /// The number of waits so far: first those of one stream for another, and then those of the
    /// host.
    pub(crate) fn wait_counts(&self) -> (u64, u64) {
        (self.device_waits, self.host_waits)
    }
}
