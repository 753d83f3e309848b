//! `max_cached` and `max_parked`.
//!
//! A free must not take the central lock just to learn that all is well. So the room under each cap
//! is dealt out as allowances, and a lane comes here only when it has passed its own.

use alloc::vec::Vec;

use super::Central;
use crate::storage::ComputeStorage;

impl<S: ComputeStorage> Central<S> {
    pub(crate) fn set_max_cached(&mut self, cap: Option<u64>) {
        self.max_cached = cap;
        self.deal_allowances();
    }

    pub(super) fn is_capped(&self) -> bool {
        self.max_cached.is_some() || self.plans.iter().any(|plan| plan.max_parked.is_some())
    }

    /// Finishes what no longer waits, and restores the caps.
    pub(crate) fn tend(&mut self) {
        self.service();
        self.restore_caps();
    }

    pub(crate) fn restore_caps(&mut self) {
        if self.closed {
            self.give_up_all();
        } else if self.lanes.iter().any(|lane| lane.lock().needs_tending()) {
            self.enforce_caps();
        }
    }

    /// The cached bytes of each instance, by lane and then by pool.
    fn cached_bytes(&mut self) -> Vec<Vec<u64>> {
        let mut cached: Vec<Vec<u64>> = self
            .lanes
            .iter()
            .map(|lane| lane.lock().pools.iter().map(|instance| instance.cached).collect())
            .collect();
        for (lane, pools) in cached.iter_mut().enumerate() {
            for (pool, bytes) in pools.iter_mut().enumerate() {
                if self.specs[pool].is_virtual() {
                    self.visit_idle(lane, pool, |idle| {
                        *bytes += if idle.preallocated { 0 } else { idle.size };
                        true
                    });
                }
            }
        }
        cached
    }

    fn pools_of(&self, plan: usize) -> Vec<usize> {
        (0..self.specs.len()).filter(|&pool| self.specs[pool].plan == Some(plan)).collect()
    }

    pub(crate) fn enforce_caps(&mut self) {
        let parked = (0..self.plans.len())
            .filter_map(|plan| Some((self.plans[plan].max_parked?, self.pools_of(plan))));
        let caps: Vec<(u64, Vec<usize>)> = parked
            .chain(self.max_cached.map(|cap| (cap, (0..self.specs.len()).collect())))
            .collect();
        for (cap, pools) in caps {
            let excess = sum(&self.cached_bytes(), &pools).saturating_sub(cap);
            if excess > 0 {
                let pages = self
                    .oldest_idle(excess, |idle| !idle.preallocated && pools.contains(&idle.pool));
                self.give_up(pages);
            }
        }
        self.deal_allowances();
    }

    /// Gives each lane and instance what it has cached now, and an equal share of the room left.
    pub(super) fn deal_allowances(&mut self) {
        let cached = self.cached_bytes();
        let lanes = cached.len() as u64;
        // An allowance of `u64::MAX` means that there is no cap.
        let deal = |cap: Option<u64>, total: u64, own: u64, shares: u64| {
            cap.map_or(u64::MAX, |cap| {
                if total > cap { 0 } else { (own + (cap - total) / shares).min(u64::MAX - 1) }
            })
        };
        let total = cached.iter().flatten().sum();
        for (lane, own) in self.lanes.iter().zip(&cached) {
            let mut state = lane.lock();
            state.allowance = deal(self.max_cached, total, own.iter().sum(), lanes);
            for (pool, instance) in state.pools.iter_mut().enumerate() {
                let Some(plan) = self.specs[pool].plan else { continue };
                let (cap, pools) = (self.plans[plan].max_parked, self.pools_of(plan));
                instance.allowance =
                    deal(cap, sum(&cached, &pools), own[pool], lanes * pools.len() as u64);
                instance.largest_cached =
                    cap.into_iter().chain(self.max_cached).fold(u64::MAX, u64::min);
            }
            state.refresh();
        }
    }
}

fn sum(cached: &[Vec<u64>], pools: &[usize]) -> u64 {
    cached.iter().flat_map(|lane| pools.iter().map(|&pool| lane[pool])).sum()
}
