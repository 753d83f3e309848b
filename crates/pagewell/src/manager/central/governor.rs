//! Decides whether a miss may simply grow the footprint, or must first economise.
//!
//! Economising (releasing free pages, or waiting for other streams) keeps the footprint near the
//! live peak, but costs driver calls and waits. A workload that repeats would pay them for ever. So
//! the governor remembers each situation in which they were paid, and when one comes round again it
//! lets the footprint grow instead, for good.

use hashbrown::HashSet;

use super::Central;
use crate::manager::lane::Ask;
use crate::storage::ComputeStorage;

/// Situations remembered before all are forgotten.
const MEMORY: usize = 1 << 14;
/// A footprint this small is never worth a wait.
const FLOOR: u64 = 1 << 20;

#[derive(Debug, Default)]
pub(super) struct Governor {
    /// The peak of live bytes since the cleanup pass before last, and since the last.
    peak: u64,
    recent_peak: u64,
    /// A footprint that repetition has shown to be needed.
    granted: u64,
    /// The size asked for, and the live bytes at the time to within a few percent.
    seen: HashSet<(u64, u64)>,
}

impl Governor {
    pub(super) fn observe(&mut self, live: u64) {
        self.peak = self.peak.max(live);
        self.recent_peak = self.recent_peak.max(live);
    }

    /// Memory went back because it was not being used, so demand has fallen.
    pub(super) fn relax(&mut self, reserved: u64) {
        self.peak = core::mem::take(&mut self.recent_peak);
        self.granted = self.granted.min(reserved);
    }

    /// Notes a situation, and says whether it has been seen before.
    pub(super) fn repeats(&mut self, size: u64, live: u64) -> bool {
        if self.seen.len() >= MEMORY {
            self.seen.clear();
        }
        let fine = live.max(1).ilog2().saturating_sub(crate::knob("QB", 8.0) as u32);
        !self.seen.insert((size, live >> fine << fine))
    }
}

impl<S: ComputeStorage> Central<S> {
    /// The footprint that `pool` may grow to, for a request of `size`, without economising.
    fn allowance(&self, pool: usize, size: u64) -> u64 {
        let demand = self.governor.peak.max(self.gauge.now.bytes + size);
        let fair = (demand as f64 * self.specs[pool].headroom) as u64;
        fair.max(FLOOR).max(self.governor.granted).min(self.limit.unwrap_or(u64::MAX))
    }

    /// The bytes by which growing by `growth` would pass the allowance.
    pub(crate) fn excess(&self, pool: usize, size: u64, growth: u64) -> u64 {
        (self.reserved + growth).saturating_sub(self.allowance(pool, size))
    }

    /// Called once for a miss that would pass the allowance. If the same miss has happened before,
    /// raises the allowance to fit it.
    pub(crate) fn grant_if_repeated(&mut self, ask: &Ask<'_>, growth: u64) {
        if self.governor.repeats(ask.size, self.gauge.now.bytes) {
            self.grant(growth);
        }
    }

    pub(super) fn grant(&mut self, growth: u64) {
        self.governor.granted = self.governor.granted.max(self.reserved + growth);
    }

    /// Fewer bytes than this are not worth a wait, unless the limit is near.
    pub(crate) fn trifle(&self, growth: u64) -> u64 {
        if growth > self.room() { 1 } else { (self.reserved / 128).max(1) }
    }

    /// Forgets what demand has been, after a trim.
    pub(crate) fn forget_demand(&mut self) {
        self.sample();
        self.governor = Governor::default();
    }
}
