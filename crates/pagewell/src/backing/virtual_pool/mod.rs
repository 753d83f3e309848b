//! The virtual pool's memory: frames in one address range, the *arena*, which all lanes share.
//!
//! ```text
//! |<-------- homes -------->|<------------- stitches ------------->|
//! [ f0 | f1 | f2 | f3 | f4 ]    [ f1 | f3 | f4 ]   [ f4 | f0 ]
//! ```
//!
//! Each frame is mapped at its home for life, and in any number of stitches. Each byte of a home
//! belongs to one lane, whose [`VirtualPool`] records whether it is free. Bytes move between lanes
//! with no storage call, and need not be whole frames.

mod frames;
mod free_map;
mod growth;
mod plan;
mod release;
mod serve;
mod stitches;
#[cfg(test)]
mod tests;

use alloc::vec::Vec;

use self::frames::Frames;
use self::free_map::{FreeMap, Piece};
use self::release::Leaving;
use self::serve::Plan;
use self::stitches::Stitches;
use super::{Backing, Cached, Device, Idle, LaneSet, Means, Offer, Refusal, Served, Spec};
use crate::fences::Point;
use crate::pool::{AnyPool, Block, Hole, HoleChange, VirtualPool};
use crate::slab::Slab;
use crate::storage::{ComputeStorage, Limits, PageId, StorageError};
use crate::stream::{Ask, Instance, LaneState, Lanes, PageEntry, Tally};
use crate::sync::Arc;

/// The most that a pool can hold.
pub(super) fn span(limits: &Limits) -> u64 {
    limits.capacity.unwrap_or(1 << 38).min(1 << 44)
}

pub(super) struct Arena<S: ComputeStorage> {
    /// The address range. It exists while there is a frame.
    range: Option<PageId>,
    spec: Spec,
    /// The size of frames, if the configuration fixes it.
    frame_size: Option<u64>,
    lanes: Arc<Lanes<S::Resource>>,
    frames: Frames,
    stitches: Stitches,
    free: FreeMap,
    /// The lanes whose changes are not yet in `free`, and those whose frees are not yet in `frames`.
    stale: LaneSet,
    unaged: LaneSet,
    /// The lanes that have the range as their page.
    members: LaneSet,
    /// By ticket.
    leaving: Slab<Leaving>,
    /// The last offer, and the home ranges that it uses, in the order in which they are mapped.
    plan: Option<Plan>,
    ranges: Vec<Hole>,
    /// Kept so that a miss that reuses a stitch does not allocate.
    runs: Vec<Hole>,
    changes: Vec<HoleChange>,
    parts: Vec<Piece>,
    blocks: Vec<Block>,
}

fn pool_of<R>(instance: &Instance<R>) -> &VirtualPool {
    let AnyPool::Virtual(pool) = &instance.pool else {
        unreachable!("an arena backs a virtual pool")
    };
    pool
}

fn pool_mut<R>(instance: &mut Instance<R>) -> &mut VirtualPool {
    let AnyPool::Virtual(pool) = &mut instance.pool else {
        unreachable!("an arena backs a virtual pool")
    };
    pool
}

impl<S: ComputeStorage> Arena<S> {
    pub(super) fn new(spec: Spec, frame_size: Option<u64>, lanes: Arc<Lanes<S::Resource>>) -> Self {
        Self {
            range: None,
            spec,
            frame_size,
            lanes,
            frames: Frames::new(0),
            stitches: Stitches::default(),
            free: FreeMap::default(),
            stale: LaneSet::default(),
            unaged: LaneSet::default(),
            members: LaneSet::default(),
            leaving: Slab::default(),
            plan: None,
            ranges: Vec::new(),
            runs: Vec::new(),
            changes: Vec::new(),
            parts: Vec::new(),
            blocks: Vec::new(),
        }
    }

    /// Copies the changes of a locked lane to the free map.
    fn read_changes(&mut self, lane: u32, state: &mut LaneState<S::Resource>) {
        let pool = pool_mut(state.instance_mut(self.spec.number));
        self.changes.clear();
        pool.drain_changes(&mut self.changes);
        self.free.apply(&self.changes, Point { lane, tick: pool.last_free() }, &self.frames);
    }

    /// Copies the frees of a locked lane to the ages of the frames.
    fn read_ages(&mut self, state: &mut LaneState<S::Resource>) {
        pool_mut(state.instance_mut(self.spec.number))
            .drain_ages(|start, end, tick| self.frames.note_use(start, end, tick));
    }

    /// Leaves in `parts` what a locked lane has free of `ranges`, highest first: cutting a hole
    /// keeps its node for what lies below.
    fn find_parts(&mut self, lane: u32, state: &mut LaneState<S::Resource>) {
        self.read_changes(lane, state);
        let parts = self.ranges.iter().flat_map(|range| self.free.parts(*range));
        self.parts.clear();
        self.parts.extend(parts.filter(|part| part.freed.lane == lane));
        self.parts.sort_unstable_by_key(|part| core::cmp::Reverse(part.hole.offset));
    }

    /// Takes from a lane what it has free of `ranges`, and adds that to `taken`.
    fn take_from(&mut self, lane: u32, taken: &mut Vec<Piece>) {
        let owner = self.lanes[lane].clone();
        let mut state = owner.lock();
        self.find_parts(lane, &mut state);
        self.read_ages(&mut state);
        let instance = state.instance_mut(self.spec.number);
        for part in &self.parts {
            pool_mut(instance).surrender(part.hole);
            instance.lose(part.hole.size);
        }
        taken.append(&mut self.parts);
        self.read_changes(lane, &mut state);
    }

    /// Gives free bytes that no lane has to the lanes that their points name.
    fn give(&mut self, pieces: &[Piece]) {
        for Piece { hole, freed } in pieces {
            let mut state = self.lanes[freed.lane].lock();
            let instance = state.instance_mut(self.spec.number);
            pool_mut(instance).receive_free(hole.offset, hole.size, freed.tick);
            instance.gain(hole.size);
            self.stale.insert(freed.lane);
        }
    }

    /// Gives a lane the range as its page, unless it has it.
    fn admit(&mut self, device: &Device<S>, lane: u32) {
        if let Some(id) = self.range.filter(|_| !self.members.contains(lane)) {
            let page = device.entry(id, 0, device.resolve_range(id), 0);
            self.lanes[lane].lock().instance_mut(self.spec.number).set_range(Some(page));
            self.members.insert(lane);
        }
    }
}

impl<S: ComputeStorage> Backing<S> for Arena<S> {
    fn note_change(&mut self, lane: u32) {
        self.stale.insert(lane);
        self.unaged.insert(lane);
    }

    fn offer(
        &mut self,
        device: &Device<S>,
        ask: &Ask<'_>,
        means: Means,
        usable: &dyn Fn(Point) -> bool,
    ) -> Option<Offer> {
        self.make_offer(device, ask, means, usable)
    }

    fn accept(
        &mut self,
        device: &mut Device<S>,
        ask: &Ask<'_>,
        order: &mut dyn FnMut(Point) -> bool,
    ) -> Served<S> {
        self.carry_out(device, ask, order)
    }

    fn frames(&self) -> u64 {
        self.frames.len() as u64
    }

    fn uses_all_idle(&self) -> bool {
        true
    }

    fn add_free(
        &mut self,
        device: &mut Device<S>,
        lane: u32,
        bytes: u64,
        preallocated: bool,
    ) -> Result<(), Refusal> {
        self.add_frames(device, lane, self.growth(device, bytes).batch(bytes, true), preallocated)
    }

    fn oldest_idle(&mut self, wanted: u64, admit: &dyn Fn(&Idle) -> bool) -> Vec<Idle> {
        self.oldest_frames(wanted, admit)
    }

    fn mark(&mut self) -> Vec<Point> {
        self.mark_frames()
    }

    fn evict(&mut self, device: &mut Device<S>, pages: &[Idle]) -> u64 {
        self.evict_frames(device, pages)
    }

    fn evict_mappings(&mut self, device: &mut Device<S>) {
        while self.evict_stitch(device) {}
    }

    fn take_back(&mut self, device: &mut Device<S>, ticket: u32) -> bool {
        self.take_back_frame(device, ticket)
    }

    fn release(&mut self, device: &mut Device<S>, ticket: u32) -> Result<(), StorageError> {
        self.unmap(device, ticket)
    }

    fn refresh(&mut self) {
        while let Some(lane) = self.stale.pop() {
            let owner = self.lanes[lane].clone();
            self.read_changes(lane, &mut owner.peek());
        }
    }

    fn cached(&self, _: &Tally) -> Cached {
        self.free.idle()
    }

    fn visit_cached(&self, visit: &mut dyn FnMut(u64)) {
        let idle = self.idle_frames().into_iter().flat_map(|run| self.frames.slice(run));
        idle.filter(|frame| !frame.preallocated).for_each(|frame| visit(frame.size));
    }

    fn spans(
        &self,
        instance: &Instance<S::Resource>,
        _: &PageEntry<S::Resource>,
    ) -> Vec<(u64, u64)> {
        pool_of(instance).spans()
    }

    fn cached_spans(&self) -> Option<Vec<(u64, u64)>> {
        let runs = self.idle_frames().into_iter().map(|run| self.frames.slice(run));
        runs.map(|frames| Some((frames.first()?.home, frames.last()?.end()))).collect()
    }

    fn homes(&self, instance: &Instance<S::Resource>, block: &Block) -> Vec<(u64, u64)> {
        pool_of(instance).homes_of(block).iter().map(|home| (home.offset, home.size)).collect()
    }
}
