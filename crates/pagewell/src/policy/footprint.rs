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
pub(crate) struct Footprint {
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

impl Footprint {
    pub(crate) fn observe(&mut self, live: u64) {
        self.peak = self.peak.max(live);
        self.recent_peak = self.recent_peak.max(live);
    }

    /// Memory went back because it was not being used, so demand has fallen.
    pub(crate) fn relax(&mut self, reserved: u64) {
        self.peak = core::mem::take(&mut self.recent_peak);
        self.granted = self.granted.min(reserved);
        self.lifted = 0;
    }

    /// Notes a situation at `now` reserves, and says whether it is repeating.
    fn repeats(&mut self, size: u64, live: u64, now: u64) -> bool {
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

/// The figures at a miss.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Situation {
    /// The bytes asked for, and the bytes by which serving them would grow the footprint.
    pub(crate) size: u64,
    pub(crate) growth: u64,
    pub(crate) live: u64,
    pub(crate) reserved: u64,
    pub(crate) limit: u64,
    /// Reserves so far.
    pub(crate) reserves: u64,
    /// Of the pool that would grow.
    pub(crate) headroom: f64,
}

impl Footprint {
    fn demand(&self, at: &Situation) -> u64 {
        self.peak.max(at.live + at.size)
    }

    /// The bytes by which growing would pass the target.
    pub(crate) fn excess(&self, at: &Situation) -> u64 {
        let fair = (self.demand(at) as f64 * at.headroom) as u64;
        (at.reserved + at.growth).saturating_sub(fair.max(FLOOR).max(self.granted).min(at.limit))
    }

    /// Notes a miss that would pass the target, and says whether it has happened before.
    pub(crate) fn is_repeating(&mut self, at: &Situation) -> bool {
        self.repeats(at.size, at.live, at.reserves)
    }

    /// Raises the target to fit the growth, as far as the bound lets it.
    pub(crate) fn grant(&mut self, at: &Situation) {
        let wanted = at.reserved + at.growth;
        let bound = self.demand(at).saturating_mul(STRETCH).saturating_add(SLACK);
        if wanted > bound.max(self.lifted)
            && self.cycles([at.size, at.live, at.reserved], at.reserves)
        {
            self.lifted = wanted.saturating_mul(STRETCH);
        }
        self.granted = self.granted.max(wanted.min(bound.max(self.lifted)));
    }

    /// Evict only if that covers the excess, or frees at least 1/128 of the footprint. At the limit
    /// any gain counts.
    pub(crate) fn is_worth_evicting(&self, at: &Situation, gain: u64) -> bool {
        let least = if at.reserved + at.growth > at.limit { 1 } else { (at.reserved / 128).max(1) };
        gain >= least.min(self.excess(at))
    }
}
