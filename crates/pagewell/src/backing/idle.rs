//! Wholly free pages and frames, which are the candidates for eviction.

use alloc::vec::Vec;

/// A wholly free page or frame.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Idle {
    pub(crate) pool: usize,
    /// The key by which the backing identifies the page.
    pub(crate) key: u64,
    pub(crate) size: u64,
    pub(crate) freed_at: u64,
    /// It has been free since the last cleanup pass.
    pub(crate) marked: bool,
    pub(crate) preallocated: bool,
    /// Releasing the page would block on the device, and its pool is configured not to wait while
    /// there is room.
    pub(crate) would_block: bool,
}

impl Idle {
    /// Whether the manager may release the page by its own choice, in a sweep or to stay within the
    /// target. Other pages go only on request, under a cap, or when memory has run out.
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
