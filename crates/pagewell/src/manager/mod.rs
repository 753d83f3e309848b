//! Routing and protection.
//!
//! ```text
//! api       what callers hold: the manager, handles, locks, captures, growable buffers
//!  |  shared    what they all keep alive; takes and drops the central lock
//!  |  miss      the steps from a miss to memory, or to an explained error
//!  v
//! central   one for each device: the budget, fences, cleanup, arenas; makes the storage calls
//!  v
//! lane      one for each stream: pools, pages, slots and holds; makes no storage call
//! ```
//!
//! A hit and a plain free take one lane's lock, and nothing else. The central lock is taken before
//! a lane's, no thread holds two lanes' at once, and no lock is held while waiting for the device
//! or running a caller's callback.

mod api;
mod central;
mod lane;
mod miss;
mod shared;

pub use api::{
    Binding, Capture, Compaction, GraphMemory, GrowableBuffer, Handle, MemoryLock,
    MemoryManagement, Slice,
};
