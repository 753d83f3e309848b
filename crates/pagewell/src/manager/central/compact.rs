//! Empties the sparse pages of sliced pools, by moving their allocations.
//!
//! A round is planned under the locks, copied with none held, and then committed. An allocation
//! that is used in between stays where it was, so nobody ever waits for a move.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use super::Central;
use crate::manager::lane::slot::{MOVING, SlotData, SlotRef};
use crate::manager::lane::{Instance, LaneState};
use crate::pool::{AnyPool, Block};
use crate::storage::{ComputeStorage, CopyRange};

/// A page that is fuller than this many eighths is left alone.
const FULL_EIGHTHS: u64 = 7;

/// A page all of whose allocations can move.
struct Sparse<S: ComputeStorage> {
    key: u32,
    size: u64,
    live: u64,
    slots: Vec<SlotRef<S>>,
}

/// The moves of one round. Each slot has a hold, so it outlives the round.
pub(crate) struct Round<S: ComputeStorage> {
    pub(crate) lane: usize,
    pool: usize,
    moves: Vec<(SlotRef<S>, Block)>,
    pub(crate) copies: Vec<CopyRange<S::Resource>>,
    pub(crate) bytes: u64,
}

impl<S: ComputeStorage> Central<S> {
    /// The lanes and pools that can be compacted.
    pub(crate) fn compactable(&self) -> Vec<(usize, usize)> {
        let pools = |lane: usize| {
            let state = self.lanes[lane].lock();
            let sliced = |&pool: &usize| {
                matches!(state.pools[pool].pool, AnyPool::Sliced(_))
                    && self.specs[pool].limits.can_copy
                    && state.serial.is_some()
            };
            (0..self.specs.len()).filter(sliced).map(|pool| (lane, pool)).collect::<Vec<_>>()
        };
        (0..self.lanes.len()).flat_map(pools).collect()
    }

    /// Plans moves of at most `budget` bytes that empty some pages: into the holes of fuller pages
    /// or, failing that, into a new page that is much smaller.
    pub(crate) fn plan_round(&mut self, lane: usize, pool: usize, budget: u64) -> Option<Round<S>> {
        self.give_up_cached(lane, pool);
        let owner = self.lanes[lane].clone();
        let mut state = owner.lock();
        let sparse = sparse_pages(&mut state, pool);
        let mut room = state.pools[pool].free_bytes();
        let mut left = budget;
        // Emptying a page takes its holes away, and fills as many bytes elsewhere as it has live.
        let fits = |page: &&Sparse<S>| {
            let fits = page.size <= room && page.live <= left;
            (room, left) = if fits { (room - page.size, left - page.live) } else { (room, left) };
            fits
        };
        let chosen: Vec<&Sparse<S>> = sparse.iter().filter(fits).collect();
        // Holes may be too small to use. Each retry leaves the fuller half where it is.
        let mut counts = core::iter::successors(Some(chosen.len()), |count| Some(count / 2))
            .take_while(|&count| count > 0);
        if let Some(round) =
            counts.find_map(|count| evacuate(&mut state, lane, pool, &chosen[..count]))
        {
            return Some(round);
        }
        if state.pools[pool].pool.as_sliced()?.has_fixed_pages() {
            return None;
        }
        let largest = self.specs[pool].largest(None).min(self.room()).min(budget);
        let mut live = 0;
        let worthwhile = |page: &&Sparse<S>| {
            let take = page.live <= page.size / 4 * 3
                && live + page.live <= largest.min(page.size.max(live));
            live += if take { page.live } else { 0 };
            take
        };
        let keys: Vec<u32> = sparse.iter().filter(worthwhile).map(|page| page.key).collect();
        drop(state);
        let page = Some(live)
            .filter(|&live| live > 0)
            .and_then(|live| self.create_page(pool, live).ok())?;
        let mut state = owner.lock();
        let sparse = sparse_pages(&mut state, pool);
        state.pools[pool].add_page(page, 0);
        let chosen: Vec<_> = sparse.iter().filter(|page| keys.contains(&page.key)).collect();
        evacuate(&mut state, lane, pool, &chosen).filter(|round| !round.moves.is_empty())
    }

    /// Moves the allocations that were `copied` and not used meanwhile. Returns them all, each with
    /// whether it moved; the caller then ends their holds.
    pub(crate) fn commit_round(
        &mut self,
        round: Round<S>,
        copied: bool,
    ) -> Vec<(SlotRef<S>, bool)> {
        let mut state = self.lanes[round.lane].lock();
        let commit = |(slot, target): (SlotRef<S>, Block)| {
            let old = *state.slots.data(slot);
            let moves = copied && old.flags & MOVING != 0;
            let (kept, freed) = if moves { (target, old.block) } else { (old.block, target) };
            *state.slots.data(slot) = SlotData { block: kept, flags: old.flags & !MOVING, ..old };
            state.free_block(round.pool, freed);
            (slot, moves)
        };
        round.moves.into_iter().map(commit).collect()
    }
}

/// The pages that could be emptied, sparsest first.
fn sparse_pages<S: ComputeStorage>(state: &mut LaneState<S>, pool: usize) -> Vec<Sparse<S>> {
    let mut pages: BTreeMap<u32, Sparse<S>> = BTreeMap::new();
    for (slot, data) in state.slots.taken() {
        if usize::from(data.pool) == pool && state.is_movable(slot) {
            let (key, size) = (data.block.page, state.pools[pool].pages[data.block.page].size);
            let page = pages.entry(key).or_insert(Sparse { key, size, live: 0, slots: Vec::new() });
            page.live += data.block.size;
            page.slots.push(slot);
        }
    }
    let can_empty = |page: &Sparse<S>| {
        let entry = &state.pools[pool].pages[page.key];
        entry.users as usize == page.slots.len()
            && !entry.preallocated
            && page.live <= page.size / 8 * FULL_EIGHTHS
    };
    let mut pages: Vec<_> = pages.into_values().filter(can_empty).collect();
    pages.sort_by_key(|page| (u128::from(page.live) << 32) / u128::from(page.size));
    pages
}

/// Finds a new block for every allocation of `pages`, largest first, or changes nothing.
fn evacuate<S: ComputeStorage>(
    state: &mut LaneState<S>,
    lane: usize,
    pool: usize,
    pages: &[&Sparse<S>],
) -> Option<Round<S>> {
    let mut slots: Vec<_> = pages
        .iter()
        .flat_map(|page| &page.slots)
        .map(|&slot| (slot, *state.slots.data(slot)))
        .collect();
    slots.sort_by_key(|(_, data)| core::cmp::Reverse(data.block.size));
    let instance: &mut Instance<S> = &mut state.pools[pool];
    let sliced = instance.pool.as_sliced()?;
    let holes: Vec<Block> = pages.iter().flat_map(|page| sliced.take_holes(page.key)).collect();
    let place = |(_, data): &(SlotRef<S>, SlotData)| {
        instance.pool.get_mut().prepare();
        instance.find_unlocked(data.block.size)
    };
    let mut targets: Vec<Block> = slots.iter().map_while(place).collect();
    let complete = targets.len() == slots.len();
    let unused = if complete { Vec::new() } else { core::mem::take(&mut targets) };
    unused.into_iter().chain(holes).for_each(|block| instance.pool.get_mut().free(block));

    let mut round = Round { lane, pool, moves: Vec::new(), copies: Vec::new(), bytes: 0 };
    for ((slot, data), target) in slots.into_iter().zip(targets) {
        state.pools[pool].enter(target.page);
        *state.slots.data(slot) =
            SlotData { flags: data.flags | MOVING, holds: data.holds + 1, ..data };
        let end = |data: &SlotData| {
            (state.pools[pool].pages[data.block.page].resource.clone(), state.offset_of(data))
        };
        let size = slot.len().max(1).next_multiple_of(state.pools[pool].alignment);
        round.copies.push(CopyRange::new(
            end(&data),
            end(&SlotData { block: target, ..data }),
            size,
        ));
        round.moves.push((slot, target));
        round.bytes += target.size;
    }
    complete.then_some(round)
}
