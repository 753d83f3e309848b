//! The memory of one stream, with everything that a hit or a plain free needs. This module makes no
//! storage call.
//!
//! A stream's memory is its *lane*, behind one short lock. `R` is the storage's resource.
//!
//! ```text
//! lane        the lock
//! state       a reserve and a free, which use the next five modules
//! slot        an allocation's record, and the two claims on it: Allocation and Hold
//! stock       an instance of each pool, with its pages, and the clock of frees
//! ledger      ids, and the live bytes
//! holds       decides when a dropped allocation is free, and lets a scope reuse what only it holds
//! gates       decides when a reserve or a free must take the slow path
//! compaction  plans and commits moves
//! hooks       the calls back into the manager
//! lanes       the table of lanes, and which of them have changed
//! census      the totals of all lanes
//! ```

mod ask;
mod census;
mod compaction;
mod gates;
mod gauge;
mod holds;
mod hooks;
mod instance;
mod labels;
mod lane;
mod lanes;
mod ledger;
mod slot;
mod state;
mod stock;
#[cfg(test)]
mod tests;

pub(crate) use self::ask::Ask;
pub(crate) use self::census::Census;
pub(crate) use self::compaction::{CompactionPlan, Round};
pub(crate) use self::gates::Visit;
pub(crate) use self::gauge::Tally;
#[cfg(feature = "std")]
pub(crate) use self::hooks::Freed;
pub(crate) use self::hooks::{ManagerHooks, ManagerRef};
pub(crate) use self::instance::{Instance, PageEntry};
pub(crate) use self::lane::Lane;
pub(crate) use self::lanes::{Lanes, MAX_LANES};
pub(crate) use self::slot::{Allocation, Hold, Slot};
#[cfg(feature = "std")]
pub(crate) use self::state::Entry;
pub(crate) use self::state::{Contents, LaneState};
pub(crate) use self::stock::{Life, Outgoing, Place};
