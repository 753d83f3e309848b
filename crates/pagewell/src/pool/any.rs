//! An enum of all pool types, so that a hit on a built-in pool needs no indirect call.
//!
//! It also exposes the operations that only some pools support, such as splitting a block. For the
//! other pools these return `None` or false, or do nothing.

use alloc::string::String;
use alloc::vec::Vec;

use super::rings::Rings;
use super::{
    Block, DirectPool, ExclusivePool, Guarded, MemoryPool, Need, Page, RangeHandle, SizeClassPool,
    SlicedPool,
};

/// In a custom pool, a scope may reuse a dropped block for a request that is up to this many times
/// smaller than the block.
const CUSTOM_BORROW: f64 = 2.0;

/// `repr(u8)` gives the enum an explicit tag, which a hit reads faster than a niche in a field.
#[repr(u8)]
pub(crate) enum AnyPool {
    Sliced(SlicedPool),
    Virtual(RangeHandle),
    Exclusive(ExclusivePool),
    SizeClass(SizeClassPool),
    Direct(DirectPool),
    Custom(Guarded),
}

/// Dispatches to a pool: `$call` for those that implement `MemoryPool`, and `$otherwise` for the
/// virtual pool, which does not.
macro_rules! each {
    ($any:expr, $pool:ident => $call:expr, $range:pat => $otherwise:expr) => {
        match $any {
            AnyPool::Sliced($pool) => $call,
            AnyPool::Virtual($range) => $otherwise,
            AnyPool::Exclusive($pool) => $call,
            AnyPool::SizeClass($pool) => $call,
            AnyPool::Direct($pool) => $call,
            AnyPool::Custom($pool) => $call,
        }
    };
}

const HAS_NO_PAGES: &str = "a range is backed by frames, and is never given a page";

impl AnyPool {
    pub(crate) fn gives_whole_pages(&self) -> bool {
        matches!(self, Self::Exclusive(_) | Self::SizeClass(_) | Self::Direct(_))
    }

    /// Turns stable placement on in an empty pool. See `Limits::with_stable_placement`.
    pub(crate) fn make_stable(&mut self) {
        match self {
            Self::Sliced(pool) => pool.is_stable = true,
            Self::Exclusive(pool) => pool.rings.is_stable = true,
            Self::SizeClass(pool) => pool.rings.is_stable = true,
            Self::Virtual(_) | Self::Direct(_) | Self::Custom(_) => {}
        }
    }

    /// The free lists of a pool that hands out whole pages, and places them stably.
    fn stable_rings(&mut self) -> Option<&mut Rings> {
        match self {
            Self::Exclusive(ExclusivePool { rings, .. })
            | Self::SizeClass(SizeClassPool { rings, .. }) => rings.is_stable.then_some(rings),
            _ => None,
        }
    }

    pub(crate) fn can_take_pages(&mut self) -> bool {
        self.stable_rings().is_some()
    }

    /// Reserves the whole of a page, if it is free.
    pub(crate) fn take_page(&mut self, page: Page) -> Option<Block> {
        self.stable_rings()?.take_page(page)
    }

    pub(crate) fn reserve(&mut self, size: u64) -> Option<Block> {
        each!(self, pool => pool.reserve(size), range => range.reserve(size))
    }

    /// Like `reserve`, but writes the block straight into its destination, which saves a hit a
    /// copy.
    #[inline(always)]
    pub(crate) fn reserve_into(&mut self, size: u64, block: &mut Block) -> Option<()> {
        each!(self, pool => *block = pool.reserve(size)?, range => *block = range.reserve(size)?);
        Some(())
    }

    /// Frees a block at time `tick`.
    #[inline(always)]
    pub(crate) fn free(&mut self, block: &Block, tick: u64) {
        each!(self, pool => pool.free(*block), range => range.free(block, tick))
    }

    /// Gives back all or part of a block that has just been reserved, so that the next reserve can find it again.
    pub(crate) fn put_back(&mut self, block: &Block, tick: u64) {
        each!(self, pool => pool.free(*block), range => range.put_back(block, tick))
    }

    pub(crate) fn prepare(&mut self) {
        each!(self, pool => pool.prepare(), range => range.prepare())
    }

    pub(crate) fn largest_free_range(&self) -> u64 {
        each!(self, pool => pool.largest_free_range(), range => range.largest_hole())
    }

    /// The virtual pool's range is shared by all lanes, so its backing validates it instead.
    pub(crate) fn validate(&self) -> Result<(), String> {
        each!(self, pool => pool.validate(), _ => Ok(()))
    }

    pub(crate) fn need(&self, size: u64) -> Need {
        each!(self, pool => pool.need(size), _ => unreachable!("{HAS_NO_PAGES}"))
    }

    pub(crate) fn add_page(&mut self, page: Page) {
        each!(self, pool => pool.add_page(page), _ => unreachable!("{HAS_NO_PAGES}"))
    }

    pub(crate) fn remove_page(&mut self, page: Page) {
        each!(self, pool => pool.remove_page(page), _ => unreachable!("{HAS_NO_PAGES}"))
    }

    /// The lane's handle to the shared range, if this is a virtual pool.
    pub(crate) fn range(&self) -> Option<&RangeHandle> {
        if let Self::Virtual(range) = self { Some(range) } else { None }
    }

    pub(crate) fn range_mut(&mut self) -> Option<&mut RangeHandle> {
        if let Self::Virtual(range) = self { Some(range) } else { None }
    }

    /// Why a custom pool is out of service.
    pub(crate) fn failure(&self) -> Option<&str> {
        if let Self::Custom(pool) = self { pool.failure.as_deref() } else { None }
    }

    pub(crate) fn splits_and_merges(&self) -> (u64, u64) {
        if let Self::Sliced(pool) = self { pool.index.splits_and_merges() } else { (0, 0) }
    }

    /// Makes the empty pool in which a scope keeps its dropped blocks, as if they were pages. It
    /// places requests by the same rules as this pool.
    ///
    /// A custom pool may be given only the pages that it asks for, so an exclusive pool stands in
    /// for it, and reuses each block whole.
    pub(crate) fn nested(&self) -> Self {
        match self {
            Self::Sliced(_) | Self::Virtual(_) => Self::Sliced(SlicedPool::without_size_rule()),
            Self::Exclusive(pool) => Self::Exclusive(pool.empty_copy()),
            Self::SizeClass(pool) => Self::SizeClass(pool.empty_copy()),
            Self::Direct(_) | Self::Custom(_) => Self::Exclusive(ExclusivePool::new(CUSTOM_BORROW)),
        }
    }

    /// Cuts a block after `size` bytes, into two that are freed separately.
    pub(crate) fn split(&mut self, block: Block, size: u64) -> Option<(Block, Block)> {
        match self {
            Self::Sliced(pool) => Some(pool.index.split_block(block, size)),
            Self::Virtual(pool) => Some(pool.split(block, size)),
            _ => None,
        }
    }

    /// Whether `split` can cut a block twice with no heap allocation.
    pub(crate) fn can_split_freely(&self) -> bool {
        match self {
            Self::Sliced(pool) => pool.index.has_spares(),
            Self::Virtual(range) => range.has_spares(),
            _ => false,
        }
    }

    /// Makes one block of two, where `upper` starts at the end of `lower`.
    pub(crate) fn join(&mut self, lower: Block, upper: Block) -> Option<Block> {
        match self {
            Self::Sliced(pool) => pool.index.join_blocks(lower, upper),
            Self::Virtual(pool) => pool.join(lower, upper),
            _ => None,
        }
    }

    /// Whether a block can grow into the holes beside it.
    pub(crate) fn can_widen(&self) -> bool {
        matches!(self, Self::Sliced(_))
    }

    /// The range of a block together with the holes that it could grow into.
    pub(crate) fn with_holes(&self, block: Block) -> Block {
        if let Self::Sliced(pool) = self { pool.index.with_holes(block) } else { block }
    }

    /// Extends a block over the whole hole before it. If the block is still shorter than `size`, it
    /// also takes what it lacks from the hole after it.
    pub(crate) fn widen(&mut self, block: Block, size: u64) -> Block {
        if let Self::Sliced(pool) = self { pool.index.widen(block, size) } else { block }
    }

    /// Whether a hole elsewhere fits `size` better than `block` and the holes beside it do.
    pub(crate) fn has_tighter_hole(&self, block: Block, size: u64) -> bool {
        matches!(self, Self::Sliced(pool) if pool.has_tighter_hole(block, size))
    }

    /// Whether a request of `size` should stay out of `page`, which has `free` contiguous free
    /// bytes. That is so if the page is wholly free and much larger than the request, which would
    /// pin it.
    pub(crate) fn is_oversized(&self, page: u32, free: u64, size: u64) -> bool {
        matches!(self, Self::Sliced(pool) if pool.is_oversized(page, free, size))
    }

    /// Makes sure that the next `reserve` finds a hole of `size` if one exists. A normal search
    /// gives up after a fixed number of holes.
    pub(crate) fn search_fully(&mut self, size: u64) {
        if let Self::Sliced(pool) = self {
            pool.index.promote(0, size);
        }
    }

    /// Lifts the size rule from one empty page that has room for `size` but was too large for it.
    /// Returns false if there is no such page.
    pub(crate) fn open_oversized(&mut self, size: u64) -> bool {
        if let Self::Sliced(pool) = self { pool.open_oversized(size) } else { false }
    }

    /// Whether moving blocks can empty pages.
    pub(crate) fn can_compact(&self) -> bool {
        matches!(self, Self::Sliced(_))
    }

    /// Whether compaction may give the pool a page of just the size that it needs.
    pub(crate) fn takes_any_page_size(&self) -> bool {
        matches!(self, Self::Sliced(pool) if !pool.has_fixed_pages())
    }

    /// Reserves every hole of a page, so that nothing is placed there until the returned blocks are
    /// freed.
    pub(crate) fn take_holes(&mut self, page: u32) -> Vec<Block> {
        if let Self::Sliced(pool) = self { pool.take_holes(page) } else { Vec::new() }
    }
}
