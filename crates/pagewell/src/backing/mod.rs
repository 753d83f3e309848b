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
mod frame_sizes;
mod growable;
#[cfg(all(feature = "share", unix))]
mod imported;
mod mapped_page;
mod mappings;
mod pages;
mod pools;
#[cfg(test)]
mod tests;
mod virtual_pool;

use alloc::vec::Vec;

pub(crate) use self::device::{Device, Refusal};
#[cfg(all(feature = "share", unix))]
pub(crate) use self::mappings::SharedFrame;
pub(crate) use self::mappings::{Direction, FrameKey};
pub(crate) use self::pools::{ADOPTED, GROWABLE, Pools, Spec};
use crate::fences::Point;
use crate::pool::Block;
use crate::storage::{ComputeStorage, StorageError};
use crate::stream::{Allocation, Ask, Instance, PageEntry, Tally};

/// A way to serve a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Means {
    /// Free memory as it lies, with no storage call. Looking in the stitches that are mapped takes longer.
    /// If `snug`, a page may be at most a quarter larger than a new one, since the request would pin it.
    Reuse { in_stitches: bool, snug: bool },
    /// Free memory, mapped side by side at a new address: with the fewest maps, or else so as to
    /// leave the large holes.
    Stitch { fewest_maps: bool },
    /// A hole in another lane's page. Unless `any_page`, the page must be preallocated or its lane
    /// retired, since the loan keeps the page from being released.
    Loan { any_page: bool },
    /// Like `Grow`, and more, in few and large frames.
    GrowAhead,
    /// New memory, enough to need no stitch.
    Grow,
    /// New memory for what the free memory lacks, rounded up as the pool prefers.
    GrowLeast,
    /// The same, not rounded up. A page of an odd size is seldom reused, so this comes last.
    GrowExact,
}

/// What serving a request by some means would cost.
#[derive(Debug, Default)]
pub(crate) struct Offer {
    /// The other lanes that the memory comes from, each with the point after which it is safe.
    pub(crate) donors: Vec<Point>,
    /// Bytes of new memory.
    pub(crate) growth: u64,
    /// Frames to map for a stitch.
    pub(crate) maps: u64,
}

/// A wholly free page or frame.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Idle {
    pub(crate) pool: usize,
    /// What the backing finds it by.
    pub(crate) key: u64,
    pub(crate) size: u64,
    pub(crate) freed_at: u64,
    /// It has been free since the last cleanup pass.
    pub(crate) marked: bool,
    pub(crate) preallocated: bool,
    /// Releasing it would wait for the device, and its pool adds no wait while there is room.
    pub(crate) would_block: bool,
}

impl Idle {
    /// Whether it may be released although nobody has asked for that and memory has not run out.
    pub(crate) fn is_dispensable(&self) -> bool {
        !self.preallocated && !self.would_block
    }
}

/// The wholly free memory of a pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cached {
    /// The bytes and number of the pages that are not preallocated.
    pub(crate) bytes: u64,
    pub(crate) pages: u64,
    pub(crate) preallocated_bytes: u64,
}

/// `None` means that the caller should look again.
pub(crate) type Served<S> = Result<Option<Allocation<<S as ComputeStorage>::Resource>>, Refusal>;

/// The memory of one pool, over all lanes. The default bodies suit a backing that caches nothing.
///
/// It is called under the central lock, with no lane locked.
pub(crate) trait Backing<S: ComputeStorage> {
    /// Notes that a lane's instance may have changed.
    fn note_change(&mut self, _lane: u32) {}

    /// Looks for a way to serve a request, with only memory that was freed at a `usable` point.
    fn offer(
        &mut self,
        _: &Device<S>,
        _: &Ask<'_>,
        _: Means,
        _usable: &dyn Fn(Point) -> bool,
    ) -> Option<Offer> {
        None
    }

    /// Carries out the last offer. Memory of another lane is used only if `order` has made the
    /// asking lane follow the point at which it was freed.
    fn accept(
        &mut self,
        _: &mut Device<S>,
        _: &Ask<'_>,
        _order: &mut dyn FnMut(Point) -> bool,
    ) -> Served<S> {
        Ok(None)
    }

    /// The number of frames, which are what a stitch maps.
    fn frames(&self) -> u64 {
        0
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

    /// Shows `visit` the size of each cached page.
    fn visit_cached(&self, _visit: &mut dyn FnMut(u64)) {}

    /// The parts of a page that an instance holds, as start and end. A part that is on loan is
    /// listed with its lender.
    fn spans(&self, _: &Instance<S::Resource>, page: &PageEntry<S::Resource>) -> Vec<(u64, u64)> {
        alloc::vec![(0, page.size)]
    }

    /// Where spans are runs of frames, the frames that are wholly free, as start and end.
    fn cached_spans(&self) -> Option<Vec<(u64, u64)>> {
        None
    }

    /// Where a block's bytes lie in the spans, as start and size.
    fn homes(&self, instance: &Instance<S::Resource>, block: &Block) -> Vec<(u64, u64)> {
        alloc::vec![(instance.pages()[block.page].start + block.offset, block.size)]
    }
}

/// Sorts pages oldest first, and keeps as many as make up `wanted` bytes. Returns their bytes.
pub(crate) fn keep_oldest(pages: &mut Vec<Idle>, wanted: u64) -> u64 {
    // Of frames freed together the highest goes first, which keeps the rest side by side.
    pages.sort_by_key(|idle| (idle.freed_at, core::cmp::Reverse(idle.key)));
    let mut bytes = 0;
    pages.retain(|idle| {
        let short = bytes < wanted;
        bytes += if short { idle.size } else { 0 };
        short
    });
    bytes
}

/// A set of lanes that is emptied as it is read.
#[derive(Debug, Default)]
struct LaneSet {
    lanes: Vec<u32>,
    member: Vec<bool>,
}

impl LaneSet {
    fn insert(&mut self, lane: u32) {
        self.member.resize(self.member.len().max(lane as usize + 1), false);
        if !core::mem::replace(&mut self.member[lane as usize], true) {
            self.lanes.push(lane);
        }
    }

    fn contains(&self, lane: u32) -> bool {
        self.member.get(lane as usize) == Some(&true)
    }

    fn pop(&mut self) -> Option<u32> {
        self.lanes.pop().inspect(|&lane| self.member[lane as usize] = false)
    }
}
