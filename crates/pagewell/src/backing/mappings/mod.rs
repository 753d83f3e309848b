//! The storage calls on frames and address ranges, which keep the device's mapping table up to
//! date.
//!
//! Backings refer to a frame only by its key, and to a range only by its id. So a frame can move
//! between the device and the host, and a peer or another process can be given access to it, without
//! involving the backing.
//!
//! ```text
//! map    creates, maps, unmaps and releases
//! host   creates and releases host memory
//! plans  chooses the frames that a sleep, a wake, an offload or a restore moves
//! moves  moves one frame
//! share  frames that cross between processes
//! ```

mod host;
mod map;
mod moves;
mod plans;
#[cfg(all(feature = "share", unix))]
mod share;

pub(crate) use self::moves::Direction;
#[cfg(all(feature = "share", unix))]
pub(crate) use self::share::SharedFrame;
