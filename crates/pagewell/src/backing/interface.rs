//! The [`Backing`] trait, through which the manager reaches the memory of any pool.

use alloc::string::String;
use alloc::vec::Vec;

use super::device::{Device, Refusal};
use super::idle::{Cached, Idle};
use super::offer::{Means, Offer, Outcome, Search};
use crate::fences::Point;
use crate::pool::Block;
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

/// The memory of one pool, over all lanes. The default bodies suit a backing that caches nothing.
///
/// It is called under the central lock, with no lane locked.
pub(crate) trait Backing<S: ComputeStorage> {
    /// Notes that a lane's instance may have changed.
    fn note_change(&mut self, _lane: u32) {}

    /// Gives a lane its share of a pool that all lanes place requests in together. `None` means that each lane
    /// has a pool of its own.
    fn shared_instance(&mut self, _lane: u32) -> Option<Instance<S::Resource>> {
        None
    }

    /// Looks for a way to serve a request by some means. It changes nothing.
    fn offer(&mut self, _: &Device<S>, _: &Ask<'_>, _: Means, _: &Search<'_>) -> Option<Offer> {
        None
    }

    /// Carries out an offer of its own. Memory of another lane is used only if `order` has made the asking
    /// lane follow the point at which it was freed.
    fn accept(
        &mut self,
        _: &mut Device<S>,
        _: &Ask<'_>,
        _: Offer,
        _order: &mut dyn FnMut(Point) -> bool,
    ) -> Result<Outcome<S::Resource>, Refusal> {
        Ok(Outcome::Gone)
    }

    /// A point, on none of the lanes that were `polled`, after which more memory could serve a request.
    fn next_donor(&mut self, _: &Device<S>, _: &Ask<'_>, _polled: &[u32]) -> Option<Point> {
        None
    }

    /// Notes that the lane of such a point has finished its work up to the tick `done`. Returns true if that lets
    /// other lanes use more of its memory.
    fn settle(&mut self, _: &mut Device<S>, donor: Point, done: u64) -> bool {
        donor.tick <= done
    }

    /// Whether an offer to grow counts on every idle page, so that evicting one would make no room.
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

    /// The oldest idle pages that `admit` lets through, as many as make up `wanted` bytes.
    fn oldest_idle(&mut self, _wanted: u64, _admit: &dyn Fn(&Idle) -> bool) -> Vec<Idle> {
        Vec::new()
    }

    /// Marks every idle page. Returns the points after which they could be released.
    fn mark(&mut self) -> Vec<Point> {
        Vec::new()
    }

    /// Takes those of `pages` that are still idle from their lanes, as departures. Returns how many.
    fn evict(&mut self, _: &mut Device<S>, _pages: &[Idle]) -> u64 {
        0
    }

    /// Makes departures of the mappings that nothing uses.
    fn evict_mappings(&mut self, _: &mut Device<S>) {}

    /// Makes a departure of a page that has left its lane.
    fn depart(&mut self, _: &mut Device<S>, _lane: u32, _page: PageEntry<S::Resource>) {}

    /// Undoes a departure, and returns true, if its memory can be used again.
    fn take_back(&mut self, _: &mut Device<S>, _ticket: u32) -> bool {
        false
    }

    /// Whether a departure can be released before its points have passed.
    fn can_release_early(&self, _ticket: u32) -> bool {
        false
    }

    /// Completes a departure whose points have passed. After a failure it can be called again.
    fn release(&mut self, device: &mut Device<S>, ticket: u32) -> Result<(), StorageError>;

    /// Catches up with the changes that were noted, for the methods below.
    fn refresh(&mut self) {}

    /// `tally` is the sum of the pool's instances.
    fn cached(&self, tally: &Tally) -> Cached {
        let (bytes, pages) = (tally.cached, tally.cached_pages);
        Cached { bytes, pages, preallocated_bytes: tally.preallocated }
    }

    /// At least the cached bytes, at no cost.
    fn cached_bound(&self, tally: &Tally) -> u64 {
        tally.cached
    }

    /// Shows `visit` the size of each cached page.
    fn visit_cached(&self, _visit: &mut dyn FnMut(u64)) {}

    /// Whether a page of a lane is listed with that lane. A loan is listed with its lender, and a range by
    /// `shared_spans`.
    fn lists(&self, _: &PageEntry<S::Resource>) -> bool {
        true
    }

    /// The memory that is in no lane's pages, and has not departed.
    fn shared_spans(&self, _: &Device<S>) -> Vec<Span> {
        Vec::new()
    }

    /// The bytes of cached frames that have no address, and so are in no snapshot.
    fn unlisted_bytes(&self) -> u64 {
        0
    }

    /// The splits and merges that no lane has counted.
    fn splits_and_merges(&self) -> (u64, u64) {
        (0, 0)
    }

    /// Checks what no lane's instance can.
    fn validate(&self) -> Result<(), String> {
        Ok(())
    }

    /// Where a block's bytes lie in the spans, as start and size.
    fn homes(&self, instance: &Instance<S::Resource>, block: &Block) -> Vec<(u64, u64)> {
        alloc::vec![(instance.pages()[block.page].start + block.offset, block.size)]
    }
}
