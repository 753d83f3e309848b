//! The manager's check of itself.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use super::View;
use crate::pool::ensure;
use crate::storage::ComputeStorage;

impl<S: ComputeStorage> View<'_, S> {
    /// Checks each pool's own invariants, and the accounts against what they count.
    pub(crate) fn validate(&self) -> Result<(), String> {
        let specs = self.pools.specs();
        let mut held: Vec<u64> =
            specs.iter().map(|spec| self.device.budget.account(spec.number).leaving).collect();
        for lane in self.lanes.iter() {
            let state = lane.lock_untracked();
            let entries = state.entries();
            for (pool, instance) in state.stock.instances() {
                let blocks = entries.iter().filter(|entry| entry.pool == pool);
                instance.validate(blocks.map(|entry| entry.block.size).sum()).map_err(|why| {
                    format!("{} pool on stream {}: {why}", specs[pool].name(), lane.index())
                })?;
                held[pool] += instance.held();
            }
            state.stock.outgoing_pages().for_each(|(pool, size)| held[pool] += size);
        }
        for (spec, held) in specs.iter().zip(&mut held) {
            let (name, backing, mut cached) = (spec.name(), self.pools.backing(spec.number), 0);
            backing.validate().map_err(|why| format!("{name} pool: {why}"))?;
            *held += backing.shared_spans(self.device).iter().map(|span| span.size).sum::<u64>();
            *held += backing.unlisted_bytes() + self.device.bytes_in_both_places(spec.number);
            let account = self.device.budget.account(spec.number);
            ensure!(
                *held == account.reserved + account.spilled,
                "{name} pool: a page is in no lane"
            );
            backing.visit_cached(&mut |size| cached += size);
            let counted = self.counters(Some(spec.number)).bytes_cached;
            ensure!(
                cached == counted,
                "{name} pool: {cached} bytes are cached, and {counted} counted"
            );
        }
        let total = self.device.budget.total();
        ensure!(
            held.iter().sum::<u64>() == total.reserved + total.spilled,
            "the pools do not add up to the bytes reserved"
        );
        Ok(())
    }
}
