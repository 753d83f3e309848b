//! Streams come and go; their lanes stay, and are used again.

use core::sync::atomic::{AtomicU32, Ordering};

use super::Central;
use super::timeline::{Point, Timeline};
use crate::error::Error;
use crate::manager::lane::Lane;
use crate::manager::shared::Shared;
use crate::request::StreamId;
use crate::scope::ScopeState;
use crate::storage::ComputeStorage;
use crate::sync::{Arc, Weak};

pub(crate) const MAX_STREAMS: usize = 4096;

static LAST_SERIAL: AtomicU32 = AtomicU32::new(0);

impl<S: ComputeStorage> Central<S> {
    /// Gives a stream a lane. The first stream is the default one.
    pub(crate) fn add_stream(
        &mut self,
        stream: S::Stream,
        shared: &Weak<Shared<S>>,
    ) -> Result<StreamId, Error> {
        let lane = match (0..self.lanes.len()).find(|&lane| self.is_vacant(lane)) {
            Some(lane) => lane,
            None => self.add_lane(shared)?,
        };
        let serial = if lane == 0 {
            0
        } else {
            LAST_SERIAL.fetch_add(1, Ordering::Relaxed).wrapping_add(1).max(1)
        };
        let mut state = self.lanes[lane].lock();
        state.serial = Some(serial);
        self.timelines[lane].begin(stream, state.tick);
        drop(state);
        if self.is_capped() {
            self.deal_allowances();
        }
        self.deal_visits();
        Ok(StreamId { lane: lane as u32, serial })
    }

    /// Whether a lane's stream is retired, and left neither work nor allocations.
    fn is_vacant(&mut self, lane: usize) -> bool {
        self.timelines[lane].stream.is_none()
            && self.lanes[lane].lock().gauge.now.count == 0
            && self.passed(Point { lane, tick: u64::MAX })
    }

    fn add_lane(&mut self, shared: &Weak<Shared<S>>) -> Result<usize, Error> {
        let index = self.lanes.len();
        if index == MAX_STREAMS {
            return Err(Error::InvalidState(
                "a manager can have 4,096 streams at once; retire those that are no longer used",
            ));
        }
        let lane = Lane::new(index as u32, shared.clone());
        {
            let mut state = lane.lock();
            state.pools =
                self.specs.iter().map(|spec| spec.instance()).collect::<Result<_, _>>()?;
            state.routes = self.routes.clone();
            state.recording = self.lanes.first().is_some_and(|first| first.lock().recording);
        }
        self.lanes.push(Arc::new(lane));
        self.timelines.push(Timeline::default());
        Ok(index)
    }

    pub(crate) fn check_stream(&self, stream: StreamId) -> Result<usize, Error> {
        let lane = self
            .lanes
            .get(stream.lane as usize)
            .filter(|lane| lane.lock().serial == Some(stream.serial));
        lane.map(|lane| lane.index as usize).ok_or(Error::UnknownStream)
    }

    /// The storage's stream behind a lane, unless it is retired.
    pub(crate) fn stream_of(&self, lane: usize) -> Result<Arc<S::Stream>, Error> {
        self.timelines[lane].stream.clone().ok_or(Error::UnknownStream)
    }

    /// Records a stream's last fence, and lets go of the stream.
    pub(crate) fn retire_stream(&mut self, stream: StreamId) -> Result<(), Error> {
        let lane = self.check_stream(stream)?;
        if lane == 0 || self.captures > 0 {
            return Err(Error::InvalidState(
                "the default stream cannot be retired, nor can any stream during a capture",
            ));
        }
        let fence = self.storage.record_fence(&*self.stream_of(lane)?)?;
        self.timelines[lane].end(fence);
        self.lanes[lane].lock().serial = None;
        Ok(())
    }

    /// Ties all that a stream reserves, uses or frees to `graph`, until `leave_capture`.
    pub(crate) fn join_capture(
        &mut self,
        stream: StreamId,
        graph: &Arc<ScopeState>,
    ) -> Result<(), Error> {
        let mut state = self.lanes[self.check_stream(stream)?].lock();
        if state.holds.capture.as_ref().is_some_and(|other| !Arc::ptr_eq(other, graph)) {
            return Err(Error::InvalidState("the stream is already in another capture"));
        }
        state.holds.capture = Some(graph.clone());
        state.refresh();
        Ok(())
    }

    /// Learns what the device has finished while that is still allowed, and then stops asking.
    pub(crate) fn begin_capture(&mut self) {
        for lane in 0..self.lanes.len() {
            let now = self.point(lane);
            self.passed(now);
        }
        self.tend();
        self.captures += 1;
    }

    pub(crate) fn end_capture(&mut self, graph: &Arc<ScopeState>) {
        for lane in &self.lanes {
            let mut state = lane.lock();
            state.holds.capture.take_if(|mine| Arc::ptr_eq(mine, graph));
            state.refresh();
        }
        self.captures -= 1;
    }
}
