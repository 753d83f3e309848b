//! Empties the sparse pages of an instance, by moving their allocations.
//!
//! A round is planned under the lane's lock, copied with none held, and then committed. An
//! allocation that is used in between stays where it was, so nobody ever waits for a move.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use super::lane::LaneState;
use super::slot::{Hold, Listed, MOVING, Record};
use crate::pool::Block;
use crate::storage::CopyRange;

/// A page that is fuller than this many eighths is left alone.
const FULL_EIGHTHS: u64 = 7;

/// A page all of whose allocations can move.
struct Sparse {
    key: u32,
    size: u64,
    live: u64,
    allocations: Vec<Listed>,
}

/// The moves of one round. It must not be dropped while its lane is locked.
pub(crate) struct Round<R> {
    pool: usize,
    moves: Vec<(Hold<R>, Block)>,
    pub(crate) copies: Vec<CopyRange<R>>,
    pub(crate) bytes: u64,
}

/// What the next round can be.
pub(crate) enum Plan<R> {
    /// Moves into the holes of fuller pages.
    Ready(Round<R>),
    /// These pages would fit in a new one of this size, which is much smaller.
    NeedsPage(Vec<u32>, u64),
    Nothing,
}

impl<R: Clone> LaneState<R> {
    /// Plans moves of at most `budget` bytes that empty some pages. A new page may have at most
    /// `largest_page` bytes.
    pub(crate) fn plan_round(&mut self, pool: usize, budget: u64, largest_page: u64) -> Plan<R> {
        let sparse = self.sparse_pages(pool);
        let (mut room, mut left) = (self.instance_mut(pool).free_bytes(), budget);
        // Emptying a page takes its holes away, and fills as many bytes elsewhere as it has live.
        let fits = |page: &&Sparse| {
            let fits = page.size <= room && page.live <= left;
            (room, left) = if fits { (room - page.size, left - page.live) } else { (room, left) };
            fits
        };
        let chosen: Vec<&Sparse> = sparse.iter().filter(fits).collect();
        // Holes may be too small to use. Each retry leaves the fuller half where it is.
        let mut counts = core::iter::successors(Some(chosen.len()), |count| Some(count / 2))
            .take_while(|&count| count > 0);
        if let Some(round) = counts.find_map(|count| self.evacuate(pool, &chosen[..count])) {
            return Plan::Ready(round);
        }
        let mut live = 0;
        let worthwhile = |page: &&Sparse| {
            let most = largest_page.min(budget).min(page.size.max(live));
            let take = page.live <= page.size / 4 * 3 && live + page.live <= most;
            live += if take { page.live } else { 0 };
            take
        };
        let keys = sparse.iter().filter(worthwhile).map(|page| page.key).collect();
        let possible = live > 0 && self.instance_mut(pool).pool.takes_any_page_size();
        if possible { Plan::NeedsPage(keys, live) } else { Plan::Nothing }
    }

    /// Plans to empty those of the pages `keys` that still can be.
    pub(crate) fn plan_to_empty(&mut self, pool: usize, keys: &[u32]) -> Option<Round<R>> {
        let sparse = self.sparse_pages(pool);
        let chosen: Vec<_> = sparse.iter().filter(|page| keys.contains(&page.key)).collect();
        self.evacuate(pool, &chosen).filter(|round| !round.moves.is_empty())
    }

    /// Moves the allocations that were `copied` and not used meanwhile, and returns how many.
    pub(crate) fn commit_round(&mut self, round: &Round<R>, copied: bool) -> u64 {
        let commit = |(hold, target): &(Hold<R>, Block)| {
            let record = self.slots.record(hold);
            let moves = copied && record.flags & MOVING != 0;
            let (kept, freed) =
                if moves { (*target, record.block) } else { (record.block, *target) };
            (record.block, record.flags) = (kept, record.flags & !MOVING);
            self.free_block(round.pool, freed);
            u64::from(moves)
        };
        round.moves.iter().map(commit).sum()
    }

    /// The pages that could be emptied, sparsest first.
    fn sparse_pages(&mut self, pool: usize) -> Vec<Sparse> {
        let mut pages: BTreeMap<u32, Sparse> = BTreeMap::new();
        for listed in self.slots.list() {
            if usize::from(listed.record.pool) == pool && self.is_movable(&listed) {
                let key = listed.record.block.page;
                let size = self.instance_mut(pool).pages()[key].size;
                let empty = Sparse { key, size, live: 0, allocations: Vec::new() };
                let page = pages.entry(key).or_insert(empty);
                page.live += listed.record.block.size;
                page.allocations.push(listed);
            }
        }
        let entries = self.instance_mut(pool).pages();
        let can_empty = |page: &Sparse| {
            entries[page.key].users() as usize == page.allocations.len()
                && !entries[page.key].preallocated
                && page.live <= page.size / 8 * FULL_EIGHTHS
        };
        let mut pages: Vec<_> = pages.into_values().filter(can_empty).collect();
        pages.sort_by_key(|page| (u128::from(page.live) << 32) / u128::from(page.size));
        pages
    }

    /// Finds a new block for every allocation of `pages`, largest first, or changes nothing.
    fn evacuate(&mut self, pool: usize, pages: &[&Sparse]) -> Option<Round<R>> {
        let mut movers: Vec<&Listed> = pages.iter().flat_map(|page| &page.allocations).collect();
        movers.sort_by_key(|listed| core::cmp::Reverse(listed.record.block.size));
        let instance = self.instance_mut(pool);
        let holes: Vec<Block> =
            pages.iter().flat_map(|page| instance.pool.take_holes(page.key)).collect();
        let place = |listed: &&Listed| {
            instance.pool.get_mut().prepare();
            instance.find_unlocked(listed.record.block.size)
        };
        let mut targets: Vec<Block> = movers.iter().map_while(place).collect();
        let complete = targets.len() == movers.len();
        let unused = if complete { Vec::new() } else { core::mem::take(&mut targets) };
        unused.into_iter().chain(holes).for_each(|block| instance.pool.get_mut().free(block));
        let alignment = instance.alignment;

        let mut round = Round { pool, moves: Vec::new(), copies: Vec::new(), bytes: 0 };
        for (listed, target) in movers.into_iter().zip(targets) {
            let hold = self.slots.hold_listed(listed).expect("the lane has been locked since");
            self.instance_mut(pool).enter(target.page);
            self.slots.record(&hold).flags |= MOVING;
            let [from, to] = [listed.record, Record { block: target, ..listed.record }]
                .map(|record| self.place_of(&record))
                .map(|place| (place.resource, place.offset));
            let size = listed.len.max(1).next_multiple_of(alignment);
            round.copies.push(CopyRange::new(from, to, size));
            round.moves.push((hold, target));
            round.bytes += target.size;
        }
        complete.then_some(round)
    }
}
