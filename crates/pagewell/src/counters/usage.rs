//! Bytes and allocations, in total, by pool and by label.

use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::fmt;

use serde::{Deserialize, Serialize};

use super::Activity;
use crate::request::Lifetime;
use crate::size::ByteSize;
use crate::storage::MemoryKind;

/// The counters of one pool, or of all together.
///
/// The byte counts add up: `bytes_reserved + bytes_asleep + bytes_spilled` equals the sum of `bytes_in_use`,
/// `bytes_padding`, `bytes_cached`, `bytes_preallocated`, `bytes_pending` and
/// [`bytes_in_holes`](Self::bytes_in_holes).
///
/// With one stream every figure is exact. With several, the peaks of live memory are upper bounds:
/// the manager adds up the peak that each stream reached between two misses, although those may
/// have come at different moments. `peak_bytes_in_use` is never above `peak_bytes_reserved`
/// plus `peak_bytes_spilled`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Usage {
    /// Live allocations.
    pub number_allocs: u64,
    /// Bytes that live allocations asked for.
    pub bytes_in_use: u64,
    /// Bytes that live allocations take beyond what they asked for.
    pub bytes_padding: u64,
    /// Bytes held from the storage.
    pub bytes_reserved: u64,
    /// The peak of `number_allocs`.
    pub peak_number_allocs: u64,
    /// The peak of `bytes_in_use`.
    pub peak_bytes_in_use: u64,
    /// The peak of `bytes_padding`.
    pub peak_bytes_padding: u64,
    /// The peak of `bytes_reserved`.
    pub peak_bytes_reserved: u64,
    /// Bytes of wholly free pages, other than preallocated ones.
    pub bytes_cached: u64,
    /// The number of cached pages.
    pub cached_pages: u64,
    /// The cached pages by size, smallest first.
    pub cached_by_size: Vec<CachedSize>,
    /// Bytes of wholly free preallocated pages.
    pub bytes_preallocated: u64,
    /// Freed bytes that wait for the device, an unsubmitted encoder or a graph.
    pub bytes_pending: u64,
    /// Requests served from what their stream's pool already had.
    pub hits: u64,
    /// Requests that could be served only after the pool got a page or a stitch, or grew its own
    /// tables.
    pub misses: u64,
    /// Allocations that have been freed.
    pub returns: u64,
    /// Bytes that a sleep has given back to the storage, and that the wake will take again.
    pub bytes_asleep: u64,
    /// The number of pages and frames, including those that a sleep has released.
    pub pages: u64,
    /// Bytes of the frames that allocations lie in and that are in host memory, because a request
    /// [spilled](crate::MemoryConfiguration::spill) or because of an
    /// [`offload`](crate::MemoryManagement::offload). They do not count towards the limit.
    pub bytes_spilled: u64,
    /// The most bytes of frames that have been in host memory at once for those reasons, in use or not.
    pub peak_bytes_spilled: u64,
}

impl Usage {
    /// Free bytes in pages that are partly in use.
    pub fn bytes_in_holes(&self) -> u64 {
        let held = [self.bytes_reserved, self.bytes_asleep, self.bytes_spilled];
        let free = [self.bytes_cached, self.bytes_preallocated, self.bytes_pending];
        [self.bytes_in_use, self.bytes_padding]
            .into_iter()
            .chain(free)
            .fold(held.into_iter().fold(0, u64::saturating_add), u64::saturating_sub)
    }
}

/// The cached pages of one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CachedSize {
    /// The bytes of each.
    pub size: u64,
    /// How many there are.
    pub count: u64,
}

/// The counters of one pool, for one kind and lifetime, over all streams. `Display` names the pool.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PoolUsage {
    /// The pool's type, such as `sliced`.
    pub name: String,
    /// The largest request that is routed to the pool, or `None` if it takes all remaining sizes.
    pub up_to: Option<u64>,
    /// The kind of memory.
    pub kind: MemoryKind,
    /// The storage's name for that kind, unless it is the default or has no name.
    #[serde(default)]
    pub kind_name: Option<String>,
    /// The lifetime hint.
    pub lifetime: Lifetime,
    /// The counters.
    pub usage: Usage,
}

/// A manager's counters, in total and for each pool. `Display` prints a table.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct MemoryUsage {
    /// All pools together.
    pub total: Usage,
    /// Each pool.
    pub pools: Vec<PoolUsage>,
    /// The limit on `bytes_reserved`, if there is one.
    pub limit: Option<u64>,
    /// What the manager has done.
    pub activity: Activity,
    /// All the host memory that the manager holds: what is spilled, what a sleep has saved, and what is
    /// kept for the next time. It does not count towards the limit.
    pub bytes_on_host: u64,
    /// If `auto` has fallen back to plain pages because the storage refused to map, the storage's
    /// error.
    pub mapping_refusal: Option<String>,
}

impl fmt::Display for MemoryUsage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<String> = self.pools.iter().map(ToString::to_string).collect();
        let width = names.iter().map(|name| name.chars().count()).fold(5, usize::max);
        write!(f, "{:width$} {:>8}", "pool", "allocs")?;
        for heading in
            ["in use", "padding", "cached", "pending", "reserved", "peak", "hits", "misses"]
        {
            write!(f, " {heading:>11}")?;
        }
        let rows = names.iter().map(String::as_str).zip(self.pools.iter().map(|pool| &pool.usage));
        for (name, u) in rows.chain([("total", &self.total)]) {
            write!(f, "\n{name:width$} {:>8}", u.number_allocs)?;
            let (reserved, peak) = (u.bytes_reserved, u.peak_bytes_reserved);
            for bytes in
                [u.bytes_in_use, u.bytes_padding, u.bytes_cached, u.bytes_pending, reserved, peak]
            {
                write!(f, " {:>11}", ByteSize(bytes))?;
            }
            write!(f, " {:>11} {:>11}", u.hits, u.misses)?;
        }
        for (name, bytes) in [
            ("asleep", self.total.bytes_asleep),
            ("spilled", self.total.bytes_spilled),
            ("spilled at the peak", self.total.peak_bytes_spilled),
            ("on the host", self.bytes_on_host),
        ] {
            if bytes > 0 {
                write!(f, "\n{name} {}", ByteSize(bytes))?;
            }
        }
        if let Some(why) = &self.mapping_refusal {
            write!(f, "\n`auto` went on without mapping, because {}", why.escape_debug())?;
        }
        self.limit.map_or(Ok(()), |limit| write!(f, "\nlimit {}", ByteSize(limit)))
    }
}

impl fmt::Display for PoolUsage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.name.escape_debug())?;
        if let Some(up_to) = self.up_to {
            write!(f, " up to {}", ByteSize(up_to).exact())?;
        }
        if let Some(name) = &self.kind_name {
            write!(f, ", {}", name.escape_debug())?;
        } else if self.kind != MemoryKind::DEFAULT {
            write!(f, ", kind {}", self.kind.bits())?;
        }
        if self.lifetime != Lifetime::Transient {
            write!(f, ", {}", self.lifetime.name())?;
        }
        Ok(())
    }
}

/// The live allocations that carry one label.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LabelUsage {
    /// The label, or `None` for the allocations that have none.
    pub label: Option<String>,
    /// How many there are.
    pub number_allocs: u64,
    /// The bytes that they asked for.
    pub bytes_in_use: u64,
}

impl fmt::Display for LabelUsage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.label {
            Some(label) => write!(f, "{label:?}")?,
            None => f.write_str("no label")?,
        }
        write!(f, ": {} in {} allocations", ByteSize(self.bytes_in_use), self.number_allocs)
    }
}
