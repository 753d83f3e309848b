//! How much host memory requests may get, and what is left free on the device because they may.

use alloc::vec::Vec;

use crate::storage::Limits;

/// With `spill` set, the pools that can spill leave this much of the device free, or this fraction of
/// a small device. Such a program fills the device as a matter of course, and the driver still needs
/// room for page tables, for the kernels that it loads at their first use, and for libraries.
const MARGIN: u64 = 512 << 20;
const MARGINS_IN_DEVICE: u64 = 64;

#[derive(Debug, Default)]
pub(crate) struct Spill {
    /// The configuration's `spill`, in whole granules.
    pub(crate) cap: u64,
    /// The bytes of the host frames that were made for requests.
    pub(crate) used: u64,
    /// The pools whose requests may spill.
    pools: Vec<usize>,
    margin: u64,
}

impl Spill {
    pub(crate) fn new(cap: u64, limits: &Limits) -> Self {
        let cap = cap - cap % limits.granularity.unwrap_or(1);
        let margin = limits.capacity.map_or(MARGIN, |all| MARGIN.min(all / MARGINS_IN_DEVICE));
        Self { cap, margin, ..Self::default() }
    }

    pub(crate) fn admit(&mut self, pool: usize) {
        self.pools.push(pool);
    }

    pub(crate) fn room(&self) -> u64 {
        self.cap.saturating_sub(self.used)
    }

    /// The bytes of the device that `pool` must leave free. It is never more than can still be
    /// spilled, so no request fails because of it unless the host refuses too.
    pub(super) fn margin(&self, pool: usize) -> u64 {
        if self.pools.contains(&pool) { self.margin.min(self.room()) } else { 0 }
    }
}
