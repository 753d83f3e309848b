//! The census: the totals of the counters of all lanes. An update reads only the lanes that have
//! changed since the last one.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;

use super::gauge::{Level, Tally};
use super::lanes::Lanes;
use super::state::LaneState;

#[derive(Clone, Copy, Debug, Default)]
struct Totals {
    now: Tally,
    peak: Level,
    /// Used within `take`: the level at the last census, plus the rise of each lane since. It is an
    /// upper bound on the peak in between.
    bound: Level,
}

#[derive(Debug, Default)]
pub(crate) struct Census {
    all: Totals,
    pools: Vec<Totals>,
    /// The lanes on which some block waits for a scope. A scope does not notify lanes when it ends,
    /// so the manager checks these.
    with_scopes: BTreeSet<u32>,
}

impl Census {
    pub(crate) fn add_pool(&mut self) {
        self.pools.push(Totals::default());
    }

    /// Brings the totals up to date, and calls `visit` for each lane that has changed.
    ///
    /// Returns a lower bound on the peak of live bytes since the last call. It is exact if only one
    /// lane has changed. If several have, their peaks may have come at different times, so it takes
    /// one lane at its peak and the others at their lowest.
    pub(crate) fn take<R>(
        &mut self,
        lanes: &Lanes<R>,
        mut visit: impl FnMut(u32, &mut LaneState<R>),
    ) -> u64 {
        let add = |a, b| a + b;
        let (mut lows, mut highest_rise) = (self.all.now.live.bytes, 0);
        lanes.drain_changed(|index, state| {
            visit(index, state);
            let mut before = 0;
            for (pool, instance) in state.stock.instances_mut() {
                let (totals, now) = (&mut self.pools[pool], instance.tally());
                let old = core::mem::replace(&mut instance.counted, now);
                before += old.live.bytes;
                if now == old {
                    continue;
                }
                let change = now.zip(old, u64::wrapping_sub);
                totals.now = totals.now.zip(change, u64::wrapping_add);
                self.all.now = self.all.now.zip(change, u64::wrapping_add);
                totals.bound = totals.bound.zip(instance.gauge.take_rise(), add);
            }
            let (rise, low) = state.ledger.take_rise_and_low();
            self.all.bound = self.all.bound.zip(rise, add);
            lows -= before - low;
            highest_rise = highest_rise.max(before + rise.bytes - low);
            if state.holds.waits_for_scopes() {
                self.with_scopes.insert(index);
            } else if !self.with_scopes.is_empty() {
                self.with_scopes.remove(&index);
            }
        });
        for totals in self.pools.iter_mut().chain([&mut self.all]) {
            totals.peak = totals.peak.zip(totals.bound, u64::max);
            totals.bound = totals.now.live;
        }
        (lows + highest_rise).max(self.all.now.live.bytes)
    }

    /// The counters of a pool or, with `None`, of all.
    pub(crate) fn tally(&self, pool: Option<usize>) -> &Tally {
        &pool.map_or(&self.all, |pool| &self.pools[pool]).now
    }

    /// An upper bound on the peak. It adds up the peaks that the lanes reached between two
    /// censuses.
    pub(crate) fn peak(&self, pool: Option<usize>) -> Level {
        pool.map_or(&self.all, |pool| &self.pools[pool]).peak
    }

    pub(crate) fn reset_peaks(&mut self) {
        let all = self.pools.iter_mut().chain([&mut self.all]);
        all.for_each(|totals| totals.peak = totals.now.live);
    }

    pub(crate) fn lanes_with_scopes(&self) -> impl Iterator<Item = u32> {
        self.with_scopes.iter().copied()
    }
}
