//! Where a pool's memory comes from, and goes back to. This module makes the storage calls that
//! create, map and release memory.
//!
//! After a miss, a backing makes *offers*: ways in which it could serve the request. The manager
//! decides which to accept, and the backing carries that one out. A backing touches no fence.
//!
//! Evicted memory is not released at once, because work may still touch it. It *departs*: the
//! backing announces a ticket and the points to wait for, and the bytes count as leaving. Once the
//! points have passed, the manager hands the ticket back, and the backing releases the memory.
//!
//! To add a source of pages, implement [`Backing`] in a new file here, and give it a variant in
//! `pools.rs`, which picks a backing from a pool's settings.
//!
//! The files form layers, and each imports only from the layers listed after its own:
//!
//! - `pools` has the backing of every pool.
//! - `pages`, `virtual_pool`, `growable` and `adopted` are the backings.
//! - `interface` has their trait, and `mapped_page` and `imported` are their helpers.
//! - `mappings` makes the storage calls on frames and address ranges.
//! - `device` has the storage, with the accounts of what is taken from it.
//! - `spec`, `offer`, `idle`, `mapping_table`, `room`, `spill`, `addresses` and `lane_set` are plain data.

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
mod spill;
#[cfg(test)]
mod tests;
mod virtual_pool;

pub(crate) use self::device::{Device, Refusal};
pub(crate) use self::idle::{Idle, keep_oldest};
pub(crate) use self::interface::{Backing, Span};
pub(crate) use self::mapping_table::{FrameKey, HostMemory, Place};
pub(crate) use self::mappings::Direction;
#[cfg(all(feature = "share", unix))]
pub(crate) use self::mappings::SharedFrame;
pub(crate) use self::offer::{Means, Offer, Outcome, Search};
pub(crate) use self::pools::Pools;
pub(crate) use self::spec::{ADOPTED, GROWABLE, Spec};
pub(crate) use self::spill::Spill;
