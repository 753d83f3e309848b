//! How far each stream's work has got. Fences are recorded only when somebody needs to know.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use super::Central;
use super::retire::Waiting;
use crate::storage::{ComputeStorage, StorageError};
use crate::sync::Arc;

/// With this many fences outstanding on a stream, no more are recorded unless somebody must wait.
const MAX_FENCES: usize = 64;

/// The work that a lane's stream had been given when the lane's tick was `tick`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Point {
    pub(crate) lane: usize,
    pub(crate) tick: u64,
}

/// A fence, and the latest point that it covers.
pub(crate) type Milestone<S> = (Point, Arc<<S as ComputeStorage>::Fence>);

pub(super) struct Timeline<S: ComputeStorage> {
    /// `None` once the stream is retired.
    pub(super) stream: Option<Arc<S::Stream>>,
    /// All work up to this tick is done.
    pub(super) done: u64,
    /// Outstanding fences with their ticks, oldest first.
    fences: VecDeque<(u64, Arc<S::Fence>)>,
    /// What waits for this stream next.
    pub(super) queue: VecDeque<Waiting<S>>,
    pub(super) lending: super::borrow::Lending,
}

impl<S: ComputeStorage> Default for Timeline<S> {
    fn default() -> Self {
        Self {
            stream: None,
            done: 0,
            fences: VecDeque::new(),
            queue: VecDeque::new(),
            lending: Default::default(),
        }
    }
}

impl<S: ComputeStorage> Timeline<S> {
    pub(super) fn begin(&mut self, stream: S::Stream, tick: u64) {
        (self.stream, self.done) = (Some(Arc::new(stream)), tick);
        self.fences.clear();
    }

    /// The last fence covers every free still to come, because the stream gets no more work.
    pub(super) fn end(&mut self, fence: S::Fence) {
        self.fences.push_back((u64::MAX, Arc::new(fence)));
        self.stream = None;
    }

    fn covering(&self, tick: u64) -> Option<&(u64, Arc<S::Fence>)> {
        self.fences.get(self.fences.partition_point(|(covered, _)| *covered < tick))
    }

    /// Whether learning about `tick` takes a new fence.
    pub(super) fn lacks_fence(&self, tick: u64) -> bool {
        tick > self.done && self.covering(tick).is_none()
    }
}

impl<S: ComputeStorage> Central<S> {
    /// All the work that a lane's stream has now.
    pub(crate) fn point(&self, lane: usize) -> Point {
        let mut state = self.lanes[lane].lock();
        state.tick += 1;
        Point { lane, tick: state.tick }
    }

    /// The present point of `lanes`, or with `None` of every lane.
    pub(super) fn points(&self, lanes: Option<Vec<u32>>) -> Vec<Point> {
        let lanes = lanes.unwrap_or_else(|| (0..self.lanes.len() as u32).collect());
        lanes.into_iter().map(|lane| self.point(lane as usize)).collect()
    }

    /// A fence that covers `point`, which is not known to have passed.
    fn milestone(&mut self, point: Point) -> Result<Milestone<S>, StorageError> {
        let timeline = &mut self.timelines[point.lane];
        if self.captures > 0 {
            return Err(StorageError::Unsupported("fences during a capture"));
        }
        if let Some((tick, fence)) = timeline.covering(point.tick) {
            return Ok((Point { tick: *tick, ..point }, fence.clone()));
        }
        // The tick is read first: a free that comes later may follow work that the fence misses.
        let tick = {
            let mut state = self.lanes[point.lane].lock();
            state.tick = state.tick.max(point.tick);
            state.tick
        };
        let stream = timeline
            .stream
            .as_ref()
            .ok_or(StorageError::Unsupported("fences on a retired stream"))?;
        let fence = self.storage.record_fence(stream);
        if matches!(fence, Err(StorageError::DeviceLost(_))) {
            timeline.done = timeline.done.max(tick);
        }
        let fence = Arc::new(fence?);
        timeline.fences.push_back((tick, fence.clone()));
        Ok((Point { tick, ..point }, fence))
    }

    /// Whether the work before `point` is done. If that is unknown, a fence is recorded to find
    /// out. A failure counts as not done.
    pub(crate) fn passed(&mut self, point: Point) -> bool {
        if point.tick > self.timelines[point.lane].done && self.captures == 0 {
            let timeline = &self.timelines[point.lane];
            if timeline.fences.len() >= MAX_FENCES {
                self.poll(point);
            }
            if self.timelines[point.lane].fences.len() < MAX_FENCES
                && self.timelines[point.lane].lacks_fence(point.tick)
            {
                let _ = self.milestone(point);
            }
            self.poll(point);
        }
        point.tick <= self.timelines[point.lane].done
    }

    fn poll(&mut self, until: Point) {
        let timeline = &mut self.timelines[until.lane];
        while let Some((tick, fence)) =
            timeline.fences.front().filter(|_| timeline.done < until.tick)
        {
            // A lost device runs nothing more.
            if !matches!(
                self.storage.poll_fence(fence),
                Ok(true) | Err(StorageError::DeviceLost(_))
            ) {
                break;
            }
            timeline.done = timeline.done.max(*tick);
            timeline.fences.pop_front();
        }
    }

    /// Makes the later work of `lane` follow `point`, on the device. Returns the tick up to which
    /// the point's lane is now ordered before it.
    pub(super) fn follow(&mut self, lane: usize, point: Point) -> Option<u64> {
        if self.passed(point) || lane == point.lane {
            return Some(self.timelines[point.lane].done.max(point.tick));
        }
        let (covered, fence) = self.milestone(point).ok()?;
        self.storage.wait_on_device(self.timelines[lane].stream.as_ref()?, &fence).ok()?;
        self.activity.device_waits += 1;
        Some(covered.tick)
    }

    /// The fences to wait for so that every queue can move, and so that encoders which have been
    /// submitted are seen to be done.
    pub(crate) fn outstanding(&mut self) -> Result<Vec<Milestone<S>>, StorageError> {
        let mut ticks = alloc::vec![0; self.lanes.len()];
        for point in self
            .timelines
            .iter()
            .flat_map(|timeline| &timeline.queue)
            .flat_map(|waiting| &waiting.points)
        {
            ticks[point.lane] = point.tick.max(ticks[point.lane]);
        }
        let mut milestones = Vec::new();
        for (lane, tick) in ticks.into_iter().enumerate() {
            let encoders = self.lanes[lane].lock().holds.awaits_encoders();
            let point = if encoders { self.point(lane) } else { Point { lane, tick } };
            if !self.passed(point) {
                milestones.push(self.milestone(point)?);
            }
        }
        Ok(milestones)
    }

    /// Notes that the host has waited for a milestone.
    pub(crate) fn reached(&mut self, (point, fence): &Milestone<S>) {
        let timeline = &mut self.timelines[point.lane];
        // If the fence is gone, it was seen to pass meanwhile.
        if let Some(at) = timeline.fences.iter().position(|(_, known)| Arc::ptr_eq(known, fence)) {
            timeline.fences.drain(..=at);
            timeline.done = timeline.done.max(point.tick);
        }
        self.activity.host_waits += 1;
    }
}
