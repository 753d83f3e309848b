//! The manager's check of itself.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use super::Central;
use crate::manager::lane::{Backing, Outgoing};
use crate::pool::ensure;
use crate::storage::ComputeStorage;

impl<S: ComputeStorage> Central<S> {
    /// Checks each pool's own invariants, and the accounts against what they count.
    pub(crate) fn validate(&mut self) -> Result<(), String> {
        let mut held: Vec<u64> = self.specs.iter().map(|spec| spec.leaving).collect();
        for lane in &self.lanes {
            let mut state = lane.lock();
            let slots = state.slots.taken();
            for (pool, instance) in state.pools.iter().enumerate() {
                let name = self.specs[pool].strategy.name();
                instance
                    .pool
                    .get()
                    .validate()
                    .map_err(|why| format!("{name} pool on stream {}: {why}", lane.index))?;
                let blocks: u64 = slots
                    .iter()
                    .filter(|(_, data)| usize::from(data.pool) == pool)
                    .map(|(_, data)| data.block.size)
                    .sum();
                ensure!(
                    blocks == instance.gauge.now.footprint() + instance.pending,
                    "{name} pool: its counters do not match its blocks"
                );
                let cached: u64 = instance
                    .idle()
                    .filter(|(_, page)| !page.preallocated)
                    .map(|(_, page)| page.size)
                    .sum();
                let idle = instance
                    .pages
                    .iter()
                    .filter(|(_, page)| page.users == 0 && !matches!(page.backing, Backing::Arena))
                    .count();
                ensure!(
                    cached == instance.cached && idle == instance.idle().count(),
                    "{name} pool: its idle pages are listed wrongly"
                );
                held[pool] += instance.owned;
            }
            for outgoing in &state.holds.outbox {
                if let Outgoing::Page { pool, page } = outgoing {
                    held[*pool] += page.size;
                }
            }
        }
        ensure!(
            held.iter().eq(self.specs.iter().map(|spec| &spec.reserved)),
            "a page is in no pool"
        );
        ensure!(
            held.iter().sum::<u64>() == self.reserved,
            "the pools do not add up to the bytes reserved"
        );
        Ok(())
    }
}
