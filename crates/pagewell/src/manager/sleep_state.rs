//! How far a sleep or a wake has got. An offload or a restore counts as both in one.

use crate::error::Error;
use crate::fences::{Fences, Point};
use crate::storage::ComputeStorage;

#[derive(Default)]
pub(super) struct SleepState {
    /// From the start of a sleep to the end of the wake.
    is_asleep: bool,
    /// A thread is within one of the two.
    is_changing: bool,
    /// The sleep or wake has made its list of frames, so no frame may be released.
    has_listed: bool,
    /// The point after its last copy, unless that is known to have passed.
    last_copy: Option<Point>,
}

impl SleepState {
    pub(super) fn is_asleep(&self) -> bool {
        self.is_asleep
    }

    pub(super) fn check_awake(&self) -> Result<(), Error> {
        if self.is_asleep { Err(Error::Asleep) } else { Ok(()) }
    }

    /// Begins a sleep or a wake, unless another thread is in one.
    pub(super) fn begin_change(&mut self) -> Result<(), Error> {
        self.is_asleep = true;
        if core::mem::replace(&mut self.is_changing, true) {
            let why = "another thread is moving the manager's memory to or from the host";
            return Err(Error::InvalidState(why));
        }
        Ok(())
    }

    pub(super) fn end_change(&mut self, is_asleep: bool) {
        *self = Self { is_asleep, last_copy: self.last_copy, ..Self::default() };
    }

    /// No frame may be released from now until the change ends.
    pub(super) fn note_listing(&mut self) {
        self.has_listed = true;
    }

    pub(super) fn note_copy(&mut self, after: Point) {
        self.last_copy = Some(after);
    }

    pub(super) fn last_copy(&self) -> Option<Point> {
        self.last_copy
    }

    /// Whether a sleep or a wake may be working on any frame.
    pub(super) fn moves_frames<S: ComputeStorage>(&mut self, fences: &mut Fences<S>) -> bool {
        self.last_copy.take_if(|point| fences.passed(*point));
        self.has_listed || self.last_copy.is_some()
    }
}
