//! The simulated device, as the model names it.

use pagewell::StreamId;
use pagewell::storage::{SimStorage, SimStream};

use crate::faulty::FaultyStorage;

pub(super) type Storage = FaultyStorage<SimStorage>;

/// A stream that never has work, so reading on it finishes none.
pub(super) const INSPECTOR: SimStream = SimStream::new(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stream {
    pub(super) id: StreamId,
    pub(super) device: SimStream,
}
