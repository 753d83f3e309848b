//! From numbers to decisions: whether a miss may grow the footprint, how much must go back, and when
//! cleanup runs. It has no lock, pool or storage.

mod footprint;
mod peaks;
mod schedule;

pub(crate) use self::footprint::{Cost, Footprint, Situation};
pub(crate) use self::schedule::{RELEASE_RATION, REPORT_EVERY, Schedule};
