//! The [`Backing`] trait, through which the manager reaches the memory of any pool.

use alloc::string::String;
use alloc::vec::Vec;

use super::device::{Device, Refusal};
use super::idle::{Cached, Idle};
use super::offer::{Means, Offer, Outcome, Search};
use crate::fences::Point;
use crate::pool::{Block, Reach};
use crate::storage::{ComputeStorage, PageId, StorageError};
use crate::stream::{Ask, Instance, PageEntry, Tally};

/// A page, or a stretch of a range, as a snapshot lists it.
pub(crate) struct Span {
    pub(crate) id: PageId,
    pub(crate) lane: u32,
    /// The address of the page or range, and where the stretch starts in it.
    pub(crate) base: u64,
    pub(crate) offset: u64,
    pub(crate) size: u64,
    /// In a range: the frames that are wholly free, as an offset from the stretch's start and a size.
    pub(crate) cached: Option<Vec<(u64, u64)>>,
}

/// The source of one pool's memory, for all lanes. The default methods suit a backing that caches
/// nothing.
///
/// The methods are called under the central lock, with no lane locked.
pub(crate) trait Backing<S: ComputeStorage> {
    /// Notes that a lane's instance may have changed.
    fn note_change(&mut self, _lane: u32) {}

    /// For a pool whose placement all lanes share, such as the virtual pool, makes the instance
    /// through which `lane` reaches it. Returns `None` if each lane has a separate pool.
    fn shared_instance(&mut self, _lane: u32) -> Option<Instance<S::Resource>> {
        None
    }

    /// Looks for a way to serve a request by the given means. It moves and creates no memory.
    fn offer(&mut self, _: &Device<S>, _: &Ask<'_>, _: Means, _: &Search<'_>) -> Option<Offer> {
        None
    }

    /// Carries out an offer that this backing made. Before it uses memory that another lane has
    /// freed, it calls `order` with the point of that free. `order` returns true if the asking
    /// lane's work will run after that point.
    fn accept(
        &mut self,
        _: &mut Device<S>,
        _: &Ask<'_>,
        _: Offer,
        _order: &mut dyn FnMut(Point) -> bool,
    ) -> Result<Outcome<S::Resource>, Refusal> {
        Ok(Outcome::Gone)
    }

    /// Suggests the next lane to poll, other than those already `polled`. Returns a point on that
    /// lane whose passing could make memory available to the request.
    fn next_donor(&mut self, _: &Device<S>, _: &Ask<'_>, _polled: &[u32]) -> Option<Point> {
        None
    }

    /// Notes that the lane which `next_donor` suggested has finished its work up to the tick
    /// `done`. Returns true if other lanes can now use more of its memory.
    fn settle(&mut self, _: &mut Device<S>, donor: Point, done: u64) -> bool {
        donor.tick <= done
    }

    /// Whether the backing's offers to grow already make use of every idle page. If so, evicting
    /// one of them would only make the growth larger.
    fn uses_all_idle(&self) -> bool {
        false
    }

    /// Gives a lane at least `bytes` of new, free memory.
    fn add_free(
        &mut self,
        _: &mut Device<S>,
        _lane: u32,
        _bytes: u64,
        _preallocated: bool,
    ) -> Result<(), Refusal> {
        Err(Refusal::Storage)
    }

    /// Makes free memory enough for a request, with as little host memory as it can or, if
    /// `in_one_piece` is set, with new host memory alone. Until `withdraw_host_memory` is called, any
    /// request may get that memory.
    fn offer_host_memory(
        &mut self,
        _: &mut Device<S>,
        _: &Ask<'_>,
        _: Reach,
        _in_one_piece: bool,
    ) -> Result<(), Refusal> {
        Err(Refusal::Storage)
    }

    /// Keeps requests away from all the free host memory.
    fn withdraw_host_memory(&mut self) {}

    /// Looks up which frames are in host memory, after some have moved.
    fn note_moves(&mut self, _: &Device<S>) {}

    /// Evicts the host frames that no allocation lies in. Returns true if there were any.
    fn evict_host_frames(&mut self, _: &mut Device<S>) -> bool {
        false
    }

    /// The bytes of the host frames that no allocation lies in, evicted or not.
    fn unused_host_bytes(&self) -> u64 {
        0
    }

    /// The oldest idle pages for which `admit` is true, enough to add up to `wanted` bytes.
    fn oldest_idle(&mut self, _wanted: u64, _admit: &dyn Fn(&Idle) -> bool) -> Vec<Idle> {
        Vec::new()
    }

    /// Marks every idle page for the next cleanup pass. Returns the points that must pass before
    /// those pages can be released.
    fn mark(&mut self) -> Vec<Point> {
        Vec::new()
    }

    /// Evicts those of `pages` that are still idle, and announces their departures. Returns how
    /// many.
    fn evict(&mut self, _: &mut Device<S>, _pages: &[Idle]) -> u64 {
        0
    }

    /// Evicts the stitches that no allocation uses.
    fn evict_mappings(&mut self, _: &mut Device<S>) {}

    /// Announces the departure of a page that has already been removed from its lane.
    fn depart(&mut self, _: &mut Device<S>, _lane: u32, _page: PageEntry<S::Resource>) {}

    /// Cancels a departure and returns its memory to the pool, if that is possible. Returns true if
    /// it did.
    fn take_back(&mut self, _: &mut Device<S>, _ticket: u32) -> bool {
        false
    }

    /// Whether a departure can be released before its points have passed.
    fn can_release_early(&self, _ticket: u32) -> bool {
        false
    }

    /// Whether releasing a departure may wait for the device's work.
    fn release_may_block(&self, _ticket: u32) -> bool {
        false
    }

    /// Completes a departure whose points have passed. After a failure it can be called again.
    fn release(&mut self, device: &mut Device<S>, ticket: u32) -> Result<(), StorageError>;

    /// Rereads the lanes that were passed to `note_change`. Call it before the methods below.
    fn refresh(&mut self) {}

    /// The pool's wholly free memory. `tally` is the sum of the counters of its instances.
    fn cached(&self, tally: &Tally) -> Cached {
        let (bytes, pages) = (tally.cached, tally.cached_pages);
        Cached { bytes, pages, preallocated_bytes: tally.preallocated }
    }

    /// An upper bound on the cached bytes, which takes constant time.
    fn cached_bound(&self, tally: &Tally) -> u64 {
        tally.cached
    }

    /// Shows `visit` the size of each cached page.
    fn visit_cached(&self, _visit: &mut dyn FnMut(u64)) {}

    /// Whether a snapshot lists this page under the lane that has it. It does not list a loan,
    /// which is part of the lender's page, nor a virtual pool's range, which `shared_spans`
    /// describes.
    fn lists(&self, _: &PageEntry<S::Resource>) -> bool {
        true
    }

    /// For a snapshot: the memory that all lanes share, leaving out what has departed.
    fn shared_spans(&self, _: &Device<S>) -> Vec<Span> {
        Vec::new()
    }

    /// The bytes that are in no snapshot: cached frames that have no address, and free host memory.
    fn unlisted_bytes(&self) -> u64 {
        0
    }

    /// The splits and merges that no lane has counted.
    fn splits_and_merges(&self) -> (u64, u64) {
        (0, 0)
    }

    /// Checks the invariants of the state that all lanes share.
    fn validate(&self) -> Result<(), String> {
        Ok(())
    }

    /// For a snapshot: the start and size of each piece of a block. Only a stitched block has
    /// several.
    fn homes(&self, instance: &Instance<S::Resource>, block: &Block) -> Vec<(u64, u64)> {
        alloc::vec![(instance.pages()[block.page].start + block.offset, block.size)]
    }
}
