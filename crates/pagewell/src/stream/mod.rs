//! One stream's pool instances, slots and holds: all of a hit. It makes no storage call.
//!
//! A stream's memory is its *lane*, behind one short lock. `R` is the storage's resource.
//!
//! ```text
//! slot        an allocation's record, and the two claims on it: Allocation and Hold
//! lane        the lock, the hit and the plain free
//! gates       what closes those fast paths
//! binding     where an allocation lies, and what keeps it there
//! instance    one pool on this stream, and its pages
//! holds       decides when a dropped allocation is free, and lets a scope reuse what only it holds
//! compaction  plans and commits moves
//! host        the way back to the manager
//! lanes       the table of lanes, and which of them have changed
//! census      the totals of all lanes
//! ```

mod binding;
mod census;
mod compaction;
mod gates;
mod gauge;
mod holds;
mod host;
mod instance;
mod labels;
mod lane;
mod lanes;
mod slot;
#[cfg(test)]
mod tests;

pub(crate) use self::binding::Place;
pub(crate) use self::census::Census;
pub(crate) use self::compaction::{Plan as CompactionPlan, Round};
pub(crate) use self::gates::Visit;
pub(crate) use self::gauge::Tally;
#[cfg(feature = "std")]
pub(crate) use self::holds::Entry;
pub(crate) use self::holds::{Contents, Life, Outgoing};
pub(crate) use self::host::{Host, HostRef};
pub(crate) use self::instance::{Instance, PageEntry};
pub(crate) use self::lane::{Ask, Lane};
pub(crate) use self::lanes::{Lanes, MAX_LANES};
pub(crate) use self::slot::{Allocation, Hold, Slot};
