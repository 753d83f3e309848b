//! The public types, and what puts the other parts to work.
//!
//! ```text
//! api       what callers hold: the manager, handles, locks, captures, growable buffers
//! miss      a miss, as a list of steps
//! fallback  a sliced pool in place of a virtual one, where the storage refuses to map
//! reclaim   what happens when memory is refused
//! wait      waiting for the device, by blocking or as a future
//! shared    what every handle keeps alive; the way in and out of the central lock
//! evict     the one path by which memory leaves a pool, and the sweep, caps and trim that use it
//! central   the parts behind the central lock, and what waits for the device
//! router    picks a request's pool
//! survivor  what a scope keeps of a manager that it outlives
//! clock     the time, read with no lock held
//! roster    which lane a new stream gets
//! ```
//!
//! Each file imports only those below it, but `shared` also trims, at the manager's end.
//!
//! A hit and a plain free take one lane's lock, and nothing else. The central lock is taken before
//! a lane's, no thread holds two lanes' at once, and neither is held while waiting for the device
//! or running a caller's callback.

mod api;
mod central;
mod clock;
mod evict;
mod fallback;
mod miss;
mod reclaim;
mod roster;
mod router;
mod shared;
mod survivor;
mod wait;

#[cfg(all(feature = "share", unix))]
pub use api::Share;
pub use api::{
    Binding, Capture, Compaction, GraphMemory, GrowableBuffer, Handle, MemoryLock,
    MemoryManagement, Sleep, Slice,
};
