//! Decides when memory goes back to the storage. It works on numbers alone, and has no lock, pool
//! or storage.
//!
//! - `footprint` decides whether a miss may grow the footprint, and how much it must evict first.
//! - `peaks` remembers the recent peaks of demand, on which that decision rests.
//! - `schedule` decides when a cleanup pass is due, and how many releases one request may make.
//!
//! `manager/evict.rs` carries the decisions out.

mod footprint;
mod peaks;
mod schedule;

pub(crate) use self::footprint::{Cost, Footprint, Situation};
pub(crate) use self::schedule::{RELEASE_RATION, REPORT_EVERY, Schedule};
