//! The ways to serve a request that has missed, as values.

use alloc::vec::Vec;

use crate::fences::Point;
use crate::pool::{Hole, Reach};
use crate::stream::Allocation;

/// A way to serve a request, from the cheapest to the dearest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Means {
    /// Free memory as it lies, with no storage call. If `snug`, a page may be at most a quarter larger than a
    /// new one, since the request would pin it.
    Reuse { snug: bool },
    /// Free memory in a new form: frames that are stitched together, or a hole in another lane's page.
    Rearrange,
    /// New memory, enough to need no stitch.
    GrowWhole,
    /// New memory for what the free memory lacks, rounded up as the pool prefers.
    GrowLeast,
    /// The same, not rounded up. A page of an odd size is seldom reused, so this comes last.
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

/// A plan for serving a request, and what it would take. It holds only while the central lock does.
#[derive(Debug)]
pub(crate) struct Offer {
    /// Bytes of new memory.
    pub(crate) growth: u64,
    /// The new memory is like some that the pool has given up, so keeping that would have saved the growth.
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

/// Pieces are ranges at home, in the order in which they are mapped.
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

/// Frames to add.
#[derive(Clone, Copy, Debug)]
pub(super) struct Growth {
    pub(super) bytes: u64,
    /// The size of the request, which says on which side of the range they go.
    pub(super) request: u64,
    /// They go in the vacancy that fits this many bytes best.
    pub(super) vacancy: u64,
    pub(super) largest_frame: u64,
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
