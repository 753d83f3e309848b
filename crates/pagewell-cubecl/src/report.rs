//! One stream's part of the usage, in cubecl's terms.

use cubecl_server::memory_management::{
    MemoryPoolKind, MemoryPoolReport, MemoryPoolsReport, MemoryUsage,
};
use pagewell::snapshot::{PageSnapshot, Snapshot};
use pagewell::{Lifetime, PoolUsage, StreamId};

/// Adds up `pages`. pagewell keeps no peak number of pages for a stream, so `pages_peak` is the
/// present number.
pub(crate) fn of_pages<'a>(
    kind: MemoryPoolKind,
    pages: impl Iterator<Item = &'a PageSnapshot>,
    largest_alloc: u64,
) -> MemoryPoolReport {
    let (mut usage, mut count) = (MemoryUsage::default(), 0);
    for page in pages {
        usage.bytes_reserved += page.size;
        count += 1;
        for block in page.blocks.iter().filter(|block| !block.pending) {
            usage.number_allocs += 1;
            usage.bytes_in_use += block.requested;
            usage.bytes_padding += block.size - block.requested;
        }
    }
    MemoryPoolReport {
        kind,
        usage,
        pages: count,
        pages_peak: count,
        pages_unmapped: 0,
        largest_alloc,
    }
}

/// The pools, with only the pages of `streams`.
pub(crate) fn report(
    device: &Snapshot,
    streams: &[StreamId],
    dedicated: MemoryPoolReport,
    largest: u64,
) -> MemoryPoolsReport {
    let pools = &device.usage.pools;
    let is_listed = |page: &&PageSnapshot| streams.iter().any(|it| it.index() == page.stream);
    let pages = || device.pages.iter().filter(is_listed);
    let dynamic = |(at, pool): (usize, &PoolUsage)| {
        let (own, most) = (pages().filter(|page| page.pool == at), pool.up_to.unwrap_or(u64::MAX));
        let page_size = own.clone().map(|page| page.size).max().unwrap_or(0);
        let kind = match &*pool.name {
            "sliced" | "virtual" => MemoryPoolKind::Sliced { page_size, max_slice_size: most },
            "direct" => MemoryPoolKind::Direct,
            _ => MemoryPoolKind::Exclusive { max_alloc_size: most },
        };
        of_pages(kind, own, largest.min(most))
    };
    let transient =
        pools.iter().enumerate().filter(|(_, pool)| pool.lifetime == Lifetime::Transient);
    let persistent = pages().filter(|page| pools[page.pool].lifetime == Lifetime::Persistent);
    MemoryPoolsReport {
        dynamic: transient.map(dynamic).collect(),
        persistent: of_pages(MemoryPoolKind::Persistent, persistent, largest),
        dedicated,
    }
}
