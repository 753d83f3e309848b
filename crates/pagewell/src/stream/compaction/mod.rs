//! Empties the sparse pages of an instance, by moving their allocations.
//!
//! A round of moves is planned under the lane's lock, copied with no lock held, and then committed.
//! An allocation that is used during the copy stays where it was, so no user ever waits for a move.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use super::gauge::Level;
use super::holds::Holds;
use super::ledger::Ledger;
use super::slot::{Hold, Listed, MOVING, Record, Slots};
use super::state::LaneState;
use super::stock::Stock;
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

/// Allocations, each with the block that it would move to.
type Moves = Vec<(Listed, Block)>;

/// The moves of one round. It must not be dropped while its lane is locked.
pub(crate) struct Round<R> {
    pool: usize,
    moves: Vec<(Hold<R>, Block)>,
    pub(crate) copies: Vec<CopyRange<R>>,
    pub(crate) bytes: u64,
}

/// What the next round can be.
pub(crate) enum CompactionPlan<R> {
    /// Moves into the holes of fuller pages.
    Ready(Round<R>),
    /// The allocations of these pages would fit in one new page of this size, which is much smaller
    /// than the pages together.
    NeedsPage(Vec<u32>, u64),
    Nothing,
}

/// The parts of a lane that compaction needs.
pub(crate) struct Compactor<'a, R> {
    slots: &'a mut Slots<R>,
    stock: &'a mut Stock<R>,
    holds: &'a mut Holds,
    ledger: &'a mut Ledger,
}

impl<R> LaneState<R> {
    pub(crate) fn compactor(&mut self) -> Compactor<'_, R> {
        let Self { slots, stock, holds, ledger, .. } = self;
        Compactor { slots, stock, holds, ledger }
    }
}

impl<R: Clone> Compactor<'_, R> {
    /// Plans moves of at most `max_copied` bytes that empty some pages. A new page may have at most
    /// `largest_page` bytes.
    pub(crate) fn plan_round(
        &mut self,
        pool: usize,
        max_copied: u64,
        largest_page: u64,
    ) -> CompactionPlan<R> {
        let sparse = self.sparse_pages(pool);
        if let Some((_, moves)) = self.fit_in_holes(pool, &sparse, max_copied) {
            return CompactionPlan::Ready(self.begin_round(pool, moves));
        }
        let pages = self.fit_in_new_page(pool, &sparse, largest_page.min(max_copied));
        let (keys, live) = (pages.iter().map(|page| page.key), pages.iter().map(|page| page.live));
        if pages.is_empty() {
            CompactionPlan::Nothing
        } else {
            CompactionPlan::NeedsPage(keys.collect(), live.sum())
        }
    }

    /// The bytes that the next round would release if it had no limit on copying.
    pub(crate) fn compactable_bytes(&mut self, pool: usize, largest_page: u64) -> u64 {
        let sparse = self.sparse_pages(pool);
        let Some((emptied, moves)) = self.fit_in_holes(pool, &sparse, u64::MAX) else {
            let pages = self.fit_in_new_page(pool, &sparse, largest_page);
            return pages.iter().map(|page| page.size - page.live).sum();
        };
        moves
            .into_iter()
            .for_each(|(_, target)| self.stock.instance_mut(pool).pool.free(&target, 0));
        emptied
    }

    /// Finds moves into the holes of fuller pages. Returns the bytes of the pages that would be
    /// emptied, and the moves.
    fn fit_in_holes(
        &mut self,
        pool: usize,
        sparse: &[Sparse],
        max_copied: u64,
    ) -> Option<(u64, Moves)> {
        let (mut room, mut left) = (self.stock.instance_mut(pool).free_bytes(), max_copied);
        // Emptying a page uses up free room equal to its whole size: its own holes are lost, and
        // its live bytes fill holes elsewhere.
        let fits = |page: &&Sparse| {
            let fits = page.size <= room && page.live <= left;
            if fits {
                room -= page.size;
                left -= page.live;
            }
            fits
        };
        let chosen: Vec<&Sparse> = sparse.iter().filter(fits).collect();
        // The free bytes may lie in holes too small to use. If so, retry without the fullest eighth
        // of the chosen pages.
        let mut counts = core::iter::successors(Some(chosen.len()), |count| Some(count * 7 / 8))
            .take_while(|&count| count > 0);
        counts.find_map(|count| {
            let emptied = chosen[..count].iter().map(|page| page.size).sum();
            Some((emptied, self.find_targets(pool, &chosen[..count])?))
        })
    }

    /// The pages whose allocations would fit in a new one that is much smaller.
    fn fit_in_new_page<'a>(
        &mut self,
        pool: usize,
        sparse: &'a [Sparse],
        largest: u64,
    ) -> Vec<&'a Sparse> {
        let (possible, mut live) = (self.stock.instance_mut(pool).pool.takes_any_page_size(), 0);
        let worthwhile = |page: &&Sparse| {
            let take = page.live <= page.size / 4 * 3
                && live + page.live <= largest.min(page.size.max(live));
            live += if take { page.live } else { 0 };
            take && possible
        };
        sparse.iter().filter(worthwhile).collect()
    }

    /// Plans a round that empties the pages `keys`, leaving out any that can no longer be emptied.
    pub(crate) fn plan_to_empty(&mut self, pool: usize, keys: &[u32]) -> Option<Round<R>> {
        let sparse = self.sparse_pages(pool);
        let chosen: Vec<_> = sparse.iter().filter(|page| keys.contains(&page.key)).collect();
        let moves = self.find_targets(pool, &chosen).filter(|moves| !moves.is_empty())?;
        Some(self.begin_round(pool, moves))
    }

    /// Commits a round. If the copies succeeded, each allocation that was not used meanwhile
    /// switches to its new block. Returns how many did.
    pub(crate) fn commit_round(&mut self, round: &Round<R>, copied: bool) -> u64 {
        let commit = |(hold, target): &(Hold<R>, Block)| {
            let record = self.slots.record(hold);
            let moves = copied && record.flags & MOVING != 0;
            let (kept, freed) =
                if moves { (*target, record.block) } else { (record.block, *target) };
            record.block = kept;
            record.flags &= !MOVING;
            // The old and new blocks may differ in size, since padding for alignment depends on the
            // address.
            if moves && kept.size != freed.size {
                let [old, new] = [freed, kept].map(|block| Level::one(hold.len(), block.size));
                let gauge = &mut self.stock.instance_mut(round.pool).gauge;
                gauge.remove(old);
                gauge.add(new);
                self.ledger.remove(old, record.label);
                self.ledger.add(new, record.label);
            }
            self.stock.free_block(round.pool, freed);
            u64::from(moves)
        };
        round.moves.iter().map(commit).sum()
    }

    /// The pages that could be emptied, sparsest first.
    fn sparse_pages(&mut self, pool: usize) -> Vec<Sparse> {
        let mut pages: BTreeMap<u32, Sparse> = BTreeMap::new();
        for listed in self.slots.list() {
            if usize::from(listed.record.pool) == pool && self.holds.is_movable(&listed) {
                let key = listed.record.block.page;
                let size = self.stock.instance_mut(pool).pages()[key].size;
                let empty = Sparse { key, size, live: 0, allocations: Vec::new() };
                let page = pages.entry(key).or_insert(empty);
                page.live += listed.record.block.size;
                page.allocations.push(listed);
            }
        }
        let entries = self.stock.instance_mut(pool).pages();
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
    fn find_targets(&mut self, pool: usize, pages: &[&Sparse]) -> Option<Moves> {
        let mut movers: Vec<&Listed> = pages.iter().flat_map(|page| &page.allocations).collect();
        movers.sort_by_key(|listed| core::cmp::Reverse(listed.record.block.size));
        let instance = self.stock.instance_mut(pool);
        let holes: Vec<Block> =
            pages.iter().flat_map(|page| instance.pool.take_holes(page.key)).collect();
        let place = |listed: &&Listed| {
            instance.pool.prepare();
            let align = 1u64 << listed.record.align_bits;
            let padded = (listed.len.max(1) + align.saturating_sub(instance.alignment))
                .next_multiple_of(instance.alignment);
            instance.find_aligned((listed.len, align), padded, 0)
        };
        let mut targets: Vec<Block> = movers.iter().map_while(place).collect();
        let complete = targets.len() == movers.len();
        let unused = if complete { Vec::new() } else { core::mem::take(&mut targets) };
        unused.into_iter().chain(holes).for_each(|block| instance.pool.free(&block, 0));
        complete.then(|| movers.into_iter().copied().zip(targets).collect())
    }

    fn begin_round(&mut self, pool: usize, moves: Moves) -> Round<R> {
        let alignment = self.stock.instance_mut(pool).alignment;
        let mut round = Round { pool, moves: Vec::new(), copies: Vec::new(), bytes: 0 };
        for (listed, target) in moves {
            let hold = self.slots.hold_listed(&listed).expect("the lane has been locked since");
            self.stock.instance_mut(pool).enter(target.page);
            self.slots.record(&hold).flags |= MOVING;
            let [from, to] = [listed.record, Record { block: target, ..listed.record }]
                .map(|record| self.stock.place_of(&record))
                .map(|place| (place.resource, place.offset));
            let size = listed.len.max(1).next_multiple_of(alignment);
            round.copies.push(CopyRange::new(from, to, size));
            round.moves.push((hold, target));
            round.bytes += target.size;
        }
        round
    }
}

#[cfg(test)]
mod tests;
