//! Decides when memory goes back to the storage. It works on numbers alone, and has no lock, pool
//! or storage.
//!
//! - `footprint` decides whether a miss may grow the footprint, and how much it must evict first.
//! - `pauses` decides when a program has been idle for long enough that its cache goes back.
//! - `peaks` remembers the recent peaks of demand, on which that decision rests.
//! - `schedule` decides when a cleanup pass is due, and how many releases one request may make.
//!
//! `manager/evict.rs` carries the decisions out.

mod footprint;
#[cfg(feature = "std")]
mod pauses;
mod peaks;
mod schedule;

pub(crate) use self::footprint::{Cost, Footprint, Situation};
#[cfg(feature = "std")]
pub(crate) use self::pauses::{LOOKS_IN_A_PERIOD, Pauses};
pub(crate) use self::schedule::{RELEASE_RATION, REPORT_EVERY, Schedule};

/// The counts of reserves and of live allocations. Every reserve and every free changes the pair.
pub(crate) type Traffic = (u64, u64);
