//! The storage calls on frames and address ranges, which keep the device's mapping table up to
//! date.
//!
//! Backings refer to a frame only by its key, and to a range only by its id. So a sleep can release
//! and recreate a frame's memory, and a peer or another process can be given access to it, without
//! involving the backing.

mod map;
#[cfg(all(feature = "share", unix))]
mod share;
mod sleep;

#[cfg(all(feature = "share", unix))]
pub(crate) use self::share::SharedFrame;
pub(crate) use self::sleep::Direction;
