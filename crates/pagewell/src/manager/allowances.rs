//! Divides the room under `max_cached` and `max_parked` among the lanes, so that a free need not
//! take the central lock just to check the caps.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;

use crate::backing::Pools;
use crate::budget::{Cap, Caps, UNCAPPED};
use crate::storage::ComputeStorage;
use crate::stream::{Census, Lanes};

/// At most this many lanes have a share of the room, which bounds the cost of dividing it again.
const MAX_SHAREHOLDERS: usize = 64;

pub(super) struct Allowances {
    caps: Caps,
    /// The lanes that have a share of the room. The others may cache nothing.
    shareholders: BTreeSet<u32>,
    /// The lanes that have passed their allowances, or have yet to get any.
    askers: BTreeSet<u32>,
}

/// What the allowances are worked out from.
pub(super) struct Holdings<'a, S: ComputeStorage> {
    pub(super) pools: &'a Pools<S>,
    pub(super) lanes: &'a Lanes<S::Resource>,
    pub(super) census: &'a Census,
}

impl Allowances {
    pub(super) fn new(caps: Caps) -> Self {
        Self { caps, shareholders: BTreeSet::new(), askers: BTreeSet::new() }
    }

    /// Puts a pool under the caps of the configuration with the index `plan`.
    pub(super) fn add_pool(&mut self, pool: usize, plan: usize) {
        self.caps.add_account(pool, plan);
    }

    /// The caps that are set: each `max_parked`, and then `max_cached`.
    pub(super) fn caps(&self) -> Vec<Cap> {
        self.caps.active().cloned().collect()
    }

    pub(super) fn are_capped(&self) -> bool {
        self.caps.active().next().is_some()
    }

    /// Notes that a lane wants a new share.
    pub(super) fn ask(&mut self, lane: u32) {
        self.askers.extend(self.are_capped().then_some(lane));
    }

    pub(super) fn have_askers(&self) -> bool {
        !self.askers.is_empty()
    }

    /// Changes `max_cached`, and takes every share back.
    pub(super) fn set_overall<S: ComputeStorage>(
        &mut self,
        cap: Option<u64>,
        now: &Holdings<'_, S>,
    ) {
        self.caps.set_overall(cap);
        self.shareholders.clear();
        now.lanes.iter().for_each(|lane| self.grant(lane.index(), None, now));
    }

    /// Splits the room that is left among the shareholders, and the lanes that have asked.
    pub(super) fn share_out<S: ComputeStorage>(&mut self, now: &Holdings<'_, S>) {
        if self.shareholders.len() + self.askers.len() > MAX_SHAREHOLDERS {
            core::mem::take(&mut self.shareholders)
                .iter()
                .for_each(|&it| self.grant(it, None, now));
        }
        self.shareholders.append(&mut self.askers);
        let shares = self.shareholders.len() as u64;
        self.shareholders.iter().for_each(|&lane| self.grant(lane, Some(shares), now));
    }

    /// Sets a lane's allowances to what it caches now, plus one of `shares` equal parts of the
    /// remaining room. With `None`, the lane may cache nothing.
    pub(super) fn grant<S: ComputeStorage>(
        &self,
        lane: u32,
        shares: Option<u64>,
        now: &Holdings<'_, S>,
    ) {
        // Hits on other lanes change a virtual pool's free bytes at any time. So the total uses
        // `own` for that pool, since a second reading could disagree with the first.
        let allowance = |cap: &Cap, own: u64, shared_pool: Option<usize>| {
            let bound = |&pool: &usize| match shared_pool {
                Some(shared) if shared == pool => own,
                _ => now.pools.backing(pool).cached_bound(now.census.tally(Some(pool))),
            };
            match shares.filter(|_| cap.bytes.is_some()) {
                Some(shares) => {
                    let total = cap.accounts.iter().map(bound).sum();
                    cap.allowance(total, own, shares * cap.accounts.len() as u64)
                }
                None => cap.bytes.map_or(UNCAPPED, |_| 0),
            }
        };
        let of_pool = |pool: usize, own: u64, is_shared: bool| {
            now.pools.specs()[pool].plan.map_or((UNCAPPED, UNCAPPED), |plan| {
                // A virtual pool's free bytes belong to all lanes, so they are not in any lane's
                // own total. The pool gets a separate share of `max_cached` instead.
                let shared = is_shared.then_some(pool);
                let overall =
                    shared.map_or(UNCAPPED, |_| allowance(self.caps.overall(), own, shared));
                (
                    allowance(self.caps.group(plan), own, shared).min(overall),
                    self.caps.largest_cached(plan),
                )
            })
        };
        let mut state = now.lanes[lane].lock_untracked();
        let own = allowance(self.caps.overall(), state.stock.cached(), None);
        state.set_allowances(own, of_pool);
    }
}
