//! A picture of every pool, page and allocation, for any serde format.

use alloc::string::String;
use alloc::vec::Vec;

use serde::{Deserialize, Deserializer, Serialize};

use crate::counters::MemoryUsage;
use crate::storage::PageId;

/// What [`snapshot`](crate::MemoryManagement::snapshot) returns.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// The version of the format. One that is newer than [`Self::VERSION`] is refused on reading.
    #[serde(rename = "pagewell_snapshot", deserialize_with = "known_version")]
    pub version: u32,
    /// The counters.
    pub usage: MemoryUsage,
    /// The pages that pools hold.
    pub pages: Vec<PageSnapshot>,
}

impl Snapshot {
    /// The version that this release writes.
    pub const VERSION: u32 = 1;
}

fn known_version<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    match u32::deserialize(deserializer)? {
        version @ 1..=Snapshot::VERSION => Ok(version),
        version => Err(serde::de::Error::custom(format_args!(
            "snapshot version {version} is unknown: this release reads versions 1 to {}",
            Snapshot::VERSION
        ))),
    }
}

/// A page or, in a virtual pool, a run of pages that lie side by side.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PageSnapshot {
    /// The page, or the address range that the run lies in.
    pub id: PageId,
    /// The position of its pool in [`MemoryUsage::pools`].
    pub pool: usize,
    /// The stream that holds it.
    pub stream: u32,
    /// Where a run starts in its address range; zero for a page.
    pub offset: u64,
    /// Its bytes.
    pub size: u64,
    /// The ranges that are not free, in address order.
    pub blocks: Vec<BlockSnapshot>,
    /// The address of its first byte. On a storage that has no addresses, it is `offset`.
    #[serde(default)]
    pub address: u64,
    /// For a run, the offset and size of each range of wholly free pages in it, in address order.
    /// For a single page this is `None`, and the page is cached if it has no blocks.
    pub cached: Option<Vec<(u64, u64)>>,
}

/// An allocation, or one piece of a stitched allocation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct BlockSnapshot {
    /// The [id](crate::Handle::id) of the allocation, which its pieces share.
    pub id: u64,
    /// Where the block starts, from the start of the page or run.
    pub offset: u64,
    /// The bytes that the block takes.
    pub size: u64,
    /// The bytes that the whole allocation asked for.
    pub requested: u64,
    /// Its label.
    pub label: Option<String>,
    /// The other streams that use it.
    pub other_streams: Vec<u32>,
    /// True if it has been dropped, and waits for the device, an encoder or a graph.
    pub pending: bool,
}
