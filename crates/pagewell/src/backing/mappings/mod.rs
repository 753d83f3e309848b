//! Every frame and address range of a device, and which is mapped where.
//!
//! Backings name frames by key and ranges by id. So a frame's memory can go and come back, or be
//! opened to others, without their knowing.

mod map;
#[cfg(all(feature = "share", unix))]
mod share;
mod sleep;

#[cfg(all(feature = "share", unix))]
pub(crate) use self::share::SharedFrame;
pub(crate) use self::sleep::Direction;
