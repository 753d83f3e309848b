//! The public types, and the code that coordinates the other modules.
//!
//! ```text
//! api          what callers hold: the manager, handles, locks, captures, growable buffers
//! check        the check mode
//! background   the thread that gives the cache back while the program makes no call
//! miss         a miss, as a list of steps
//! reclaim      what happens when memory is refused
//! moves        moves frames between the device and the host, while no request is served
//! wait         waiting for the device, by blocking or as a future
//! shared       the state that the manager and its handles share, and the central lock's guard
//! evict        the one path by which memory leaves a pool, and the sweep, caps and trim that use it
//! central      the parts behind the central lock, and the census that keeps them up to date
//! allowances   each lane's share of the room under the caps
//! backlog      what waits for the device
//! sweep        when each pool's cleanup pass is due
//! sleep_state  how far a sleep or a wake has got
//! roster       which lane a new stream gets
//! router       picks a request's pool
//! pressure     which managers' pressure callbacks are running
//! survivor     keeps a dropped manager's state alive in a scope that outlives it
//! neighbours   asks other processes for their caches, and hears them ask
//! clock        the time, read with no lock held
//! ```
//!
//! Each file imports only those listed below it. The exception is `shared`, which also calls the
//! trim in `wait` when the manager is dropped, and passes events on to `check` and `background`.
//!
//! A hit and a plain free take one lane's lock and, in a virtual pool, the lock of its range. The
//! lock order is the central lock, then a lane's, then a range's. No thread holds the locks of two
//! lanes at once. No lock is held while waiting for a fence or running a caller's callback.

mod allowances;
mod api;
#[cfg(feature = "std")]
mod background;
mod backlog;
mod central;
#[cfg(feature = "std")]
pub(crate) mod check;
mod clock;
mod evict;
mod miss;
mod moves;
mod neighbours;
mod pressure;
mod reclaim;
mod roster;
mod router;
mod shared;
mod sleep_state;
mod survivor;
mod sweep;
mod wait;

#[cfg(all(feature = "share", unix))]
pub use api::Share;
pub use api::{
    Binding, Capture, Compaction, GraphMemory, GrowableBuffer, Handle, MemoryLock,
    MemoryManagement, Sleep, Slice,
};
