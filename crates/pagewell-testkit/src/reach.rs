//! How much of the manager a run exercised.

use std::fmt;
use std::ops::AddAssign;

use pagewell::Activity;

use crate::bytes::mix;

/// Counts how often one or more runs exercised each mechanism of the manager. Use it to check a
/// test's coverage: a search that made no stitch proves nothing about stitches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reach {
    /// Sequences run.
    pub sequences: u64,
    /// Operations run.
    pub operations: u64,
    /// Allocations made.
    pub allocations: u64,
    /// Free ranges split.
    pub splits: u64,
    /// Free ranges merged.
    pub merges: u64,
    /// Pages that cleanup passes gave up.
    pub pages_swept: u64,
    /// Times that memory was refused, and the manager reclaimed some and tried again.
    pub reclaims: u64,
    /// Stitches mapped or reused.
    pub stitches: u64,
    /// Times that free pages moved between streams.
    pub transfers: u64,
    /// Times that a stream used memory, and the manager was not told.
    pub undeclared_uses: u64,
    /// Allocations that compaction moved.
    pub allocations_moved: u64,
    /// Times that a graph reused a temporary of another in its pool.
    pub temporaries_shared: u64,
    /// Sleeps that released memory.
    pub sleeps: u64,
    /// Allocations that got host memory, because the device was full.
    pub spills: u64,
    /// Offloads that moved memory.
    pub offloads: u64,
    /// Restores that moved memory.
    pub restores: u64,
    /// Allocations that another manager opened.
    pub shares: u64,
    /// Sequences in which `auto` went on without mapping.
    pub fallbacks: u64,
    /// Requests for which the footprint grew past the ceiling.
    pub past_ceiling: u64,
    /// Storage calls that could fail.
    pub calls: u64,
    /// Storage calls that were made to fail.
    pub faults: u64,
    /// A digest of where every allocation was placed.
    pub placement: u64,
}

impl Reach {
    pub(crate) fn note_activity(&mut self, activity: &Activity) {
        self.splits = activity.splits;
        self.merges = activity.merges;
        self.pages_swept = activity.pages_swept;
        self.reclaims = activity.reclaims;
        self.stitches = activity.stitches + activity.stitches_reused;
        self.transfers = activity.transfers;
    }

    pub(crate) fn digest(&mut self, value: u64) {
        self.placement = mix(self.placement ^ value);
    }
}

impl AddAssign for Reach {
    fn add_assign(&mut self, other: Self) {
        self.sequences += other.sequences;
        self.operations += other.operations;
        self.allocations += other.allocations;
        self.splits += other.splits;
        self.merges += other.merges;
        self.pages_swept += other.pages_swept;
        self.reclaims += other.reclaims;
        self.stitches += other.stitches;
        self.transfers += other.transfers;
        self.undeclared_uses += other.undeclared_uses;
        self.allocations_moved += other.allocations_moved;
        self.temporaries_shared += other.temporaries_shared;
        self.sleeps += other.sleeps;
        self.spills += other.spills;
        self.offloads += other.offloads;
        self.restores += other.restores;
        self.shares += other.shares;
        self.fallbacks += other.fallbacks;
        self.past_ceiling += other.past_ceiling;
        self.calls += other.calls;
        self.faults += other.faults;
        self.digest(other.placement);
    }
}

impl fmt::Display for Reach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { sequences, operations, splits, merges, pages_swept: sweeps, reclaims, .. } =
            self;
        let Self { stitches, transfers, undeclared_uses, allocations_moved: moves, faults, .. } =
            self;
        let Self { temporaries_shared: shared, sleeps, shares, fallbacks, past_ceiling, .. } = self;
        let Self { spills, offloads, restores, .. } = self;
        write!(
            f,
            "{operations} operations in {sequences} sequences: {splits} splits, {merges} merges, \
             {sweeps} sweeps, {reclaims} reclaims, {stitches} stitches, {transfers} transfers, \
             {undeclared_uses} undeclared uses, {moves} moves, {shared} shared temporaries, \
             {sleeps} sleeps, {spills} spills, {offloads} offloads, {restores} restores, \
             {shares} shares, {fallbacks} fallbacks, \
             {past_ceiling} past the ceiling, {faults} faults"
        )
    }
}
