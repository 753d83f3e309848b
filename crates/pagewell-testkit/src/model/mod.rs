//! The shadow model: it plays a runtime, and checks the manager's contracts from outside.
//!
//! It shares no code with the pools. It learns where memory is from bindings and from the calls
//! that reach the storage. Every allocation gets work on the device, which finishes only when the
//! sequence says so; the simulated device then notices any reuse or release that comes too early.
//!
//! Each file uses only the files that are listed below it. The files from `run` to `audit` each add
//! methods to `Model`.
//!
//! ```text
//! run         a whole sequence
//! step        one operation
//! upkeep      trims, caps, limits, and dropping the manager
//! host        spills, offloads and restores
//! sleep       sleep and wake
//! others      other devices and processes
//! owning      handles, slices, bindings and locks
//! undeclared  uses that the manager is not told of
//! waits       the check that a request adds no wait
//! placing     reserving, resizing and compacting
//! awaiting    the executor of the async calls
//! ceiling     the check that growth respects the ceiling
//! work        work on streams, in encoders and in graphs
//! audit       the checks that follow an operation
//! state       the `Model` type
//! allocation  the record of one allocation
//! batch       the records of encoders and graphs
//! ledger      which physical bytes lie behind an address
//! device      the simulated device and its streams
//! ```

mod allocation;
mod audit;
mod awaiting;
mod batch;
mod ceiling;
mod device;
mod host;
mod ledger;
mod others;
mod owning;
mod placing;
mod run;
mod sleep;
mod state;
mod step;
mod undeclared;
mod upkeep;
mod waits;
mod work;
