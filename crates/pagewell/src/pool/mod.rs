//! Placement: which bytes of which page a request gets.
//!
//! A pool knows nothing of devices, streams or locks. The manager keeps one instance of it for each
//! stream, kind and lifetime, and takes care of the limit, reclaiming, cleanup, stream safety and
//! statistics. Choose a built-in pool with [`PoolConfiguration`](crate::PoolConfiguration), or
//! [register](crate::MemoryConfiguration::register) your own under a name.

mod any;
mod bins;
mod direct;
mod exclusive;
mod guarded;
mod index;
mod range;
mod rings;
mod size_class;
mod sliced;
#[cfg(test)]
mod tests;

use alloc::string::String;

pub(crate) use any::AnyPool;
pub(crate) use direct::DirectPool;
pub(crate) use exclusive::ExclusivePool;
pub(crate) use guarded::Guarded;
pub(crate) use index::Hole;
pub(crate) use range::{Part, Range, RangeHandle, Reach, SharedRange};
pub use size_class::Classes;
pub(crate) use size_class::SizeClassPool;
pub(crate) use sliced::SlicedPool;

/// Decides where allocations go.
///
/// Every size that a pool is given is a positive multiple of the storage's alignment, and every
/// offset that it returns must be a multiple too. The manager takes care of larger alignments.
///
/// A pool that panics, or returns a block outside its pages, is taken out of service: its live
/// allocations stay valid, and later requests get [`Error::PoolFailed`](crate::Error::PoolFailed).
///
/// ```
/// use pagewell::pool::{Block, MemoryPool, Need, Page};
///
/// /// One allocation a page, first fit.
/// #[derive(Default)]
/// struct FirstFit(Vec<Page>);
///
/// impl MemoryPool for FirstFit {
///     fn reserve(&mut self, size: u64) -> Option<Block> {
///         let page = self.0.remove(self.0.iter().position(|page| page.size >= size)?);
///         Some(Block::new(page.key, 0, page.size))
///     }
///     fn need(&self, size: u64) -> Need {
///         Need::page(size)
///     }
///     fn free(&mut self, block: Block) {
///         self.0.push(Page::new(block.page, block.size));
///     }
///     fn add_page(&mut self, page: Page) {
///         self.0.push(page);
///     }
///     fn remove_page(&mut self, page: Page) {
///         self.0.retain(|free| free.key != page.key);
///     }
/// }
/// ```
pub trait MemoryPool: Send + 'static {
    /// Returns a block of at least `size` free bytes, or `None` for a miss.
    fn reserve(&mut self, size: u64) -> Option<Block>;

    /// Says what page the pool needs in order to serve `size` after a miss. The manager gets such a
    /// page, adds it, and calls [`reserve`](Self::reserve) again. When memory is short, it may add
    /// a page of only `size` bytes instead, and the pool must be able to use that too.
    fn need(&self, size: u64) -> Need;

    /// Takes back a block, exactly as `reserve` returned it. It may be reused at once.
    fn free(&mut self, block: Block);

    /// Adds a page to the pool. All of the page is free.
    fn add_page(&mut self, page: Page);

    /// Removes a page from the pool. Every block in the page has been freed.
    fn remove_page(&mut self, page: Page);

    /// Called after a miss, before `reserve` is tried again. To keep heap allocations off the hit
    /// path, a pool can miss when its tables are full, and grow them here.
    fn prepare(&mut self) {}

    /// The size of the largest free range, for the out-of-memory report. A pool need not count
    /// wholly free pages, which the manager tracks itself.
    fn largest_free_range(&self) -> u64 {
        0
    }

    /// Checks the pool's own invariants, and describes the first that is broken.
    fn validate(&self) -> Result<(), String> {
        Ok(())
    }
}

/// A page, as a pool sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Page {
    /// Identifies the page within this pool. Keys are small, so they can index a table. The key of
    /// a removed page is used again.
    pub key: u32,
    /// Its bytes.
    pub size: u64,
    /// True if the page was preallocated by the configuration. Any request may use such a page,
    /// however small the request is.
    pub preallocated: bool,
}

impl Page {
    /// A page that was not preallocated.
    pub const fn new(key: u32, size: u64) -> Self {
        Self { key, size, preallocated: false }
    }
}

/// The bytes that a pool gives to one allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Block {
    /// The [key](Page::key) of the page.
    pub page: u32,
    /// A value for the pool's own use, which it gets back when the block is freed.
    pub token: u32,
    /// Where the block starts in the page.
    pub offset: u64,
    /// Its bytes, padding included.
    pub size: u64,
}

impl Block {
    /// A block whose token is zero.
    #[inline]
    pub const fn new(page: u32, offset: u64, size: u64) -> Self {
        Self { page, token: 0, offset, size }
    }

    /// Sets the token.
    #[inline]
    #[must_use]
    pub const fn with_token(self, token: u32) -> Self {
        Self { token, ..self }
    }
}

/// The page that a pool wants after a miss.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Need {
    pub(crate) size: u64,
    pub(crate) largest: u64,
    pub(crate) single_use: bool,
}

impl Need {
    /// A page of `size` bytes. The manager rounds it up to the alignment, and keeps it between the
    /// request and the storage's largest page.
    pub const fn page(size: u64) -> Self {
        Self { size, largest: size, single_use: false }
    }

    /// Says that any page from the size of the request up to `largest` would also do. The manager
    /// can then reuse a page that another stream has cached.
    pub const fn or_up_to(self, largest: u64) -> Self {
        Self { largest, ..self }
    }

    /// Says that the page is not to be cached: it is removed as soon as it is wholly free again.
    pub const fn single_use(self) -> Self {
        Self { single_use: true, ..self }
    }
}

/// Returns an error from `validate` unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err(alloc::format!($($message)*));
        }
    };
}
pub(crate) use ensure;
