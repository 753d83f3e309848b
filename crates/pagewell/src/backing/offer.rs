//! The ways to serve a request that has missed, as values.

use alloc::vec::Vec;

use super::mapping_table::Place;
use crate::fences::Point;
use crate::pool::{Hole, Reach};
use crate::stream::Allocation;

/// A way to serve a request, from the cheapest to the dearest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Means {
    /// Use free memory as it is, with no storage call. If `snug` is set, a reused page may be at
    /// most a quarter larger than a new one would be, because the request will pin all of it.
    Reuse { snug: bool },
    /// Stitch free frames together, or borrow a hole in another lane's page.
    Rearrange,
    /// Add enough new memory that the request needs no stitch.
    GrowWhole,
    /// Add only the bytes that the free memory lacks, rounded up as the pool prefers.
    GrowLeast,
    /// Like `GrowLeast`, without the rounding. A page of an odd size is seldom reused, so this is
    /// the last resort.
    GrowExact,
}

/// Which free memory an offer may count on.
pub(crate) struct Search<'a> {
    pub(crate) reach: Reach,
    /// Whether the asking lane is already known to come after a point.
    pub(crate) is_ordered: &'a dyn Fn(Point) -> bool,
}

impl Search<'_> {
    pub(super) fn admits(&self, point: Point) -> bool {
        self.reach.takes_busy || (self.is_ordered)(point)
    }
}

/// A way to serve a request, and what it would cost. It is valid only until the central lock is
/// dropped.
#[derive(Debug)]
pub(crate) struct Offer {
    /// Bytes of new memory.
    pub(crate) growth: u64,
    /// The pool has released similar memory before, so keeping that would have avoided this growth.
    pub(crate) is_regrowth: bool,
    /// Frames to map for a stitch.
    pub(crate) maps: u64,
    pub(super) action: Action,
}

/// What the backing will do if its offer is accepted.
#[derive(Debug)]
pub(super) enum Action {
    Pages(PageAction),
    Frames(FrameAction),
}

/// How a pool of pages gets a page: from another lane, as a loan, or from the storage.
#[derive(Clone, Copy, Debug)]
pub(super) enum PageAction {
    Move { donor: u32, key: u32, size: u64 },
    Loan { lender: u32, size: u64 },
    Create { size: u64, single_use: bool },
}

/// How a virtual pool serves a request: from one run, from an existing stitch, from a new stitch,
/// or by growing. Pieces are home ranges, in the order in which they are mapped.
#[derive(Debug)]
pub(super) enum FrameAction {
    Plain(Hole),
    /// Pieces that a stitch, given by its position, already maps side by side at `address`.
    Mapped {
        pieces: Vec<Hole>,
        stitch: usize,
        address: u64,
    },
    NewStitch(Vec<Hole>),
    Grow(Growth),
}

/// New frames for a virtual pool: how many bytes, where, and in what sizes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Growth {
    pub(super) bytes: u64,
    /// The size of the request, which says on which side of the range they go.
    pub(super) request: u64,
    /// The frames go in the vacancy that best fits this many bytes.
    pub(super) vacancy: u64,
    pub(super) largest_frame: u64,
    pub(super) place: Place,
}

/// What came of accepting an offer.
pub(crate) enum Outcome<R> {
    Served(Allocation<R>),
    /// The pool has grown, and the request has yet to be placed.
    Grew,
    /// Another thread has used the memory since the offer, or its pool would not hand it over.
    Gone,
    /// The asking lane could not be made to wait for this point, so the memory stays where it was.
    Unordered(Point),
}
