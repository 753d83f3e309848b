//! Says where the bytes are. It reads the other parts, and changes nothing.

mod snapshot;
mod usage;
mod validate;

use crate::backing::{Device, Pools};
use crate::counters::Activity;
use crate::storage::{ComputeStorage, StorageError};
use crate::stream::{Census, Lanes};

/// The parts that a report reads. The census and the backings are up to date.
pub(crate) struct View<'a, S: ComputeStorage> {
    pub(crate) device: &'a Device<S>,
    pub(crate) pools: &'a Pools<S>,
    pub(crate) lanes: &'a Lanes<S::Resource>,
    pub(crate) census: &'a Census,
    pub(crate) activity: Activity,
    pub(crate) mapping_refusal: Option<&'a StorageError>,
}
