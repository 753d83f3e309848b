//! Where a pool's memory comes from, and goes back to. It makes the storage's calls for memory.
//!
//! A backing offers ways to serve a request, and carries out the one that the manager accepts. It
//! does not decide between them, and touches no fence.
//!
//! Memory that is evicted *departs*: it is announced with a ticket and the points to wait for, counts
//! as leaving, and is released when the manager hands the ticket back.
//!
//! To add a source of pages, implement [`Backing`] in a new file here, and give it a variant in
//! `pools.rs`, which picks one from a pool's settings.

mod addresses;
mod adopted;
mod device;
mod growable;
mod idle;
#[cfg(all(feature = "share", unix))]
mod imported;
mod interface;
mod lane_set;
mod mapped_page;
mod mapping_table;
mod mappings;
mod offer;
mod pages;
mod pools;
mod room;
mod spec;
#[cfg(test)]
mod tests;
mod virtual_pool;

pub(crate) use self::device::{Device, Refusal};
pub(crate) use self::idle::{Idle, keep_oldest};
pub(crate) use self::interface::{Backing, Span};
pub(crate) use self::mapping_table::FrameKey;
pub(crate) use self::mappings::Direction;
#[cfg(all(feature = "share", unix))]
pub(crate) use self::mappings::SharedFrame;
pub(crate) use self::offer::{Means, Offer, Outcome, Search};
pub(crate) use self::pools::Pools;
pub(crate) use self::spec::{ADOPTED, GROWABLE, Spec};
