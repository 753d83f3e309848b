//! How a pool knows its streams, and the graph captures that callers begin on raw ones.
//!
//! `handle` asks the driver about a raw handle. `table` gives each stream its id in the manager. `captures` notices
//! the captures that nobody announced.

mod captures;
mod handle;
mod table;

pub(crate) use self::captures::NoticedCaptures;
pub use self::handle::RawStream;
pub(crate) use self::handle::capturing;
pub(crate) use self::table::{Known, Streams, TypedKey};
