//! Decides whether a miss may simply grow the footprint, or must first economise.
//!
//! Economising (releasing free pages, or waiting for other streams) keeps the footprint near the
//! live peak, but costs driver calls and waits. A workload that repeats would pay them for ever. So
//! the governor remembers each situation in which they were paid, and when one comes round again it
//! lets the footprint grow instead, for good.
//!
//! Where shapes vary at random, every situation comes round in the end, and the footprint would grow
//! to hold the pages of them all. So that growth has a bound, which only an exact cycle lifts.

use hashbrown::HashMap;

use super::Central;
use crate::manager::lane::Ask;
use crate::storage::ComputeStorage;

/// Situations remembered before all are forgotten.
const MEMORY: usize = 1 << 14;
/// A situation counts as repeating once it has recurred over this many reserves. The layers of one
/// step also repeat, but are soon over, and it is cheaper to pay for them than to grow for good.
const PATIENCE: u64 = 256;
/// A footprint this small is never worth a wait.
const FLOOR: u64 = 8 << 20;
/// Repetition earns a footprint of up to this many times the live peak...
const STRETCH: u64 = 2;
/// ...and this much more, since a small program minds waits more than memory.
const SLACK: u64 = 64 << 20;

#[derive(Debug, Default)]
pub(super) struct Governor {
    /// The peak of live bytes since the cleanup pass before last, and since the last.
    peak: u64,
    recent_peak: u64,
    /// A footprint that repetition has shown to be needed.
    granted: u64,
    /// When each situation was first met. One is the size asked for, and the live bytes at the time
    /// to within half a percent.
    seen: HashMap<(u64, u64), u64>,
    /// The bound on `granted` that a cycle has earned.
    lifted: u64,
    /// Misses at the bound, by size, live bytes and footprint: when each last came, and how long that
    /// was after the time before.
    laps: HashMap<[u64; 3], (u64, u64)>,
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
        self.lifted = 0;
    }

    /// Notes a situation at `now` reserves, and says whether it is repeating.
    pub(super) fn repeats(&mut self, size: u64, live: u64, now: u64) -> bool {
        if self.seen.len() >= MEMORY {
            self.seen.clear();
        }
        let fine = live.max(1).ilog2().saturating_sub(8);
        now - *self.seen.entry((size, live >> fine << fine)).or_insert(now) >= PATIENCE
    }

    /// Notes a miss at `now` reserves, and says whether it has come three times at even intervals.
    fn cycles(&mut self, miss: [u64; 3], now: u64) -> bool {
        if self.laps.len() >= MEMORY {
            self.laps.clear();
        }
        let (last, lap) = self.laps.entry(miss).or_insert((now, 0));
        let this_lap = now - core::mem::replace(last, now);
        core::mem::replace(lap, this_lap) == this_lap && this_lap > 0
    }
}

impl<S: ComputeStorage> Central<S> {
    fn demand(&self, size: u64) -> u64 {
        self.governor.peak.max(self.gauge.now.bytes + size)
    }

    /// The footprint that `pool` may grow to, for a request of `size`, without economising.
    fn allowance(&self, pool: usize, size: u64) -> u64 {
        let fair = (self.demand(size) as f64 * self.specs[pool].headroom) as u64;
        fair.max(FLOOR).max(self.governor.granted).min(self.limit.unwrap_or(u64::MAX))
    }

    /// The bytes by which growing by `growth` would pass the allowance.
    pub(crate) fn excess(&self, pool: usize, size: u64, growth: u64) -> u64 {
        (self.reserved + growth).saturating_sub(self.allowance(pool, size))
    }

    /// Called once for a miss that would pass the allowance. If the same miss has happened before,
    /// lets the request use a page that was thought too large for it, and returns true; or, if there
    /// is none, raises the allowance to fit it.
    pub(crate) fn relent_if_repeated(&mut self, ask: &Ask<'_>, growth: u64) -> bool {
        if !self.governor.repeats(ask.size, self.gauge.now.bytes, self.reserves) {
            return false;
        }
        let mut state = self.lanes[ask.lane].lock();
        let opened = state.pools[ask.pool]
            .pool
            .as_sliced()
            .is_some_and(|pool| pool.open_oversized(ask.size));
        drop(state);
        if !opened {
            self.grant(ask.size, growth);
        }
        opened
    }

    /// Raises the allowance to fit `growth` for a request of `size`, as far as the bound lets it.
    pub(super) fn grant(&mut self, size: u64, growth: u64) {
        let wanted = self.reserved + growth;
        let bound = self.demand(size).saturating_mul(STRETCH).saturating_add(SLACK);
        let governor = &mut self.governor;
        if wanted > bound.max(governor.lifted)
            && governor.cycles([size, self.gauge.now.bytes, self.reserved], self.reserves)
        {
            governor.lifted = wanted.saturating_mul(STRETCH);
        }
        governor.granted = governor.granted.max(wanted.min(bound.max(governor.lifted)));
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
