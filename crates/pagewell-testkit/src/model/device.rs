//! The simulated device, as the model names it.

use pagewell::StreamId;
use pagewell::storage::{SimStorage, SimStream};

use crate::faulty::FaultyStorage;

pub(super) type Storage = FaultyStorage<SimStorage>;

/// The stream on which the model reads bytes. It never has work, so a read on it does not make the
/// simulated device finish any.
pub(super) const INSPECTOR: SimStream = SimStream::new(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stream {
    pub(super) id: StreamId,
    pub(super) device: SimStream,
}
