//! Runs the manager's async calls.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use super::state::Model;
use crate::failure::{Checked, Failure, ensure};
use crate::faulty::Event;

/// The device finishes all its work between two polls, so a call that needs this many is stuck.
const MOST_POLLS: u64 = 1000;

impl Model {
    /// Polls `future` as [`Op::awaits`](crate::sequence::op::Op::awaits) says, and checks that it never
    /// blocks. Returns `None` if it was dropped before its end.
    pub(super) fn drive<T>(
        &self,
        awaits: u64,
        future: impl Future<Output = T>,
    ) -> Checked<Option<T>> {
        let mut future = pin!(future);
        for polls in 1..=MOST_POLLS {
            let poll = future.as_mut().poll(&mut Context::from_waker(Waker::noop()));
            let state = self.storage.state();
            let has_blocked =
                state.events.iter().flatten().any(|it| matches!(it, Event::HostWaited));
            drop(state);
            ensure!(!has_blocked, "an async call blocked");
            match poll {
                Poll::Ready(value) => return Ok(Some(value)),
                Poll::Pending if polls + 1 == awaits => return Ok(None),
                Poll::Pending => self.device.step(),
            }
        }
        Err(Failure::new("the future makes no progress"))
    }
}
