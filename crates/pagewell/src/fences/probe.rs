//! Finds out whether a wait on the device has kept a stream idle.
//!
//! A fence is recorded on the waiting stream just before its wait. If that fence has passed while
//! the awaited point has not, the stream has run out of work and is stalled on the wait.

use super::{Fences, Point};
use crate::storage::ComputeStorage;

pub(super) struct Probe<S: ComputeStorage> {
    before_wait: S::Fence,
    awaited: Point,
    stalled: bool,
}

impl<S: ComputeStorage> Fences<S> {
    /// Watches the wait that `lane` is about to make. One wait is watched at a time, so that the
    /// cost is a poll or two for each miss.
    pub(super) fn watch(&mut self, lane: u32, awaited: Point) {
        if self.probe.is_none() {
            let fence = self.stream(lane).and_then(|stream| self.storage.record_fence(stream).ok());
            self.probe = fence.map(|before_wait| Probe { before_wait, awaited, stalled: false });
            self.check_probe();
        }
    }

    /// Ends the watch once the awaited point has passed, unless the stream was seen to stall first.
    fn check_probe(&mut self) {
        let Some(mut probe) = self.probe.take_if(|probe| !probe.stalled && self.captures == 0)
        else {
            return;
        };
        let Ok(idle) = self.storage.poll_fence(&probe.before_wait) else { return };
        if !idle || !self.passed(probe.awaited) {
            probe.stalled = idle;
            self.probe = Some(probe);
        }
    }

    /// Whether the stream whose wait is watched has been seen to stall. That ends the watch.
    pub(crate) fn take_stall(&mut self) -> bool {
        self.check_probe();
        self.probe.take_if(|probe| probe.stalled).is_some()
    }
}
