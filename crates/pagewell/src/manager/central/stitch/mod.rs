//! Serves a request that no one hole fits, by mapping several side by side.

mod cache;
mod plan;

use alloc::vec::Vec;

use self::cache::Run;
pub(super) use self::cache::Stitches;
use super::retire::Item;
use super::{Central, Outcome, Refusal};
use crate::manager::lane::Ask;
use crate::pool::Hole;
use crate::storage::{ComputeStorage, StorageError};

/// The most stitches that are kept for reuse, and the most that may wait to be unmapped.
const MAX_STITCHES: usize = 1024;

impl<S: ComputeStorage> Central<S> {
    /// Serves a request from a stitch that is still mapped or from a new one, or says how many
    /// bytes of frames the lane lacks: if `frugal`, the fewest that would do.
    pub(super) fn stitch(&mut self, ask: &Ask<'_>, frugal: bool) -> Result<Outcome<S>, Refusal> {
        let growth = self.growth(ask.pool, ask.size);
        // Never the id of a stitch that an earlier arena left waiting to be unmapped.
        let id = self.activity.stitches;
        let (room, lane) = (self.room(), &self.lanes[ask.lane]);
        let mut state = lane.lock();
        // Another thread may have freed a hole that fits.
        if let Some(slot) = state.place(ask, Some(lane)) {
            return Ok(Outcome::Served(slot));
        }
        let (Some(arena), Some(range)) =
            (&mut self.specs[ask.pool].arena, state.pools[ask.pool].pool.as_virtual())
        else {
            return Ok(Outcome::Lacks(ask.size));
        };
        range.large_holes(&mut arena.holes);
        if let Some((address, user)) = arena.stitches.find(ask.size, &arena.holes) {
            let block = range.take_stitched(&mut arena.stitches.pieces, address, user);
            self.activity.stitches_reused += 1;
            return Ok(Outcome::Served(state.finish(ask, block, true)));
        }
        if let Err(missing) = arena.plan(ask.size) {
            // A stitch maps all of the request, so a plain hole is worth up to half a frame more.
            let worth = growth.total(missing, false) + growth.frame / 2;
            let cheap = |plain: &u64| !frugal && growth.total(*plain, false) <= worth.min(room);
            let plain = arena.plain_growth(ask.size, growth.step);
            return Ok(Outcome::Lacks(plain.filter(cheap).unwrap_or(missing)));
        }
        let frames_of = |piece: &Hole| arena.touching(piece.offset, piece.end());
        let runs: Vec<_> = arena
            .stitches
            .pieces
            .iter()
            .map(frames_of)
            .map(|run| (arena.extent(&run), run))
            .collect();
        let skip = arena.stitches.pieces[0].offset - runs[0].0.0;
        let mut pieces = arena.stitches.pieces.clone();
        let (cached, evicted) = arena.stitches.counts();
        let size = runs.iter().map(|((start, end), _)| end - start).sum();
        let Some((address, stitch)) = Some(&mut arena.stitches)
            .filter(|_| evicted < MAX_STITCHES)
            .and_then(|stitches| stitches.add(id, size))
        else {
            drop(state);
            // Out of addresses: make room for a while, and have the caller try again.
            (0..cached / 4 + 1).all(|_| self.evict_stitch(ask.pool));
            return Err(Refusal::Storage);
        };
        let block = range.take_stitched(&mut pieces, address + skip, stitch.users.clone());
        drop(state);

        event!("miss: a stitch of {} pieces for a request of {}", runs.len(), ask.request.size);
        let frames: Vec<_> = runs
            .iter()
            .flat_map(|(_, run)| &arena.frames[run.clone()])
            .map(|frame| &frame.page)
            .collect();
        let mapped = self.storage.map(&arena.range, address, &frames);
        let mut state = lane.lock();
        if let Err(error) = mapped {
            let tick = state.tick;
            state.pools[ask.pool].pool.free(block, tick);
            arena.stitches.drop_empty();
            return Err(error.into());
        }
        if let Some(stitch) = arena.stitches.get(id) {
            let mut address = address;
            for ((home, end), _) in runs {
                stitch.runs.push(Run { address, home, size: end - home });
                address += end - home;
            }
        }
        state.prepare(ask, lane);
        let slot = state.finish(ask, block, true);
        drop(state);
        self.activity.stitches += 1;
        if cached >= MAX_STITCHES {
            self.evict_stitch(ask.pool);
        }
        Ok(Outcome::Served(slot))
    }

    /// Evicts the least recently used stitch that holds no allocation, if there is one.
    pub(super) fn evict_stitch(&mut self, pool: usize) -> bool {
        let Some(id) = self.specs[pool].arena.as_mut().and_then(|arena| arena.stitches.evict())
        else {
            return false;
        };
        // Any stream may have used it, up to its last free.
        let last_free = |lane: usize| {
            let tick =
                self.lanes[lane].lock().pools[pool].pool.as_virtual().map_or(0, |range| range.now);
            super::timeline::Point { lane, tick }
        };
        self.defer((0..self.lanes.len()).map(last_free).collect(), Item::Stitch { pool, id });
        true
    }

    /// Unmaps an evicted stitch. After a failure it can be called again.
    pub(super) fn unmap_stitch(&mut self, pool: usize, id: u64) -> Result<(), StorageError> {
        let Some(arena) = self.specs[pool].arena.as_mut() else { return Ok(()) };
        while let Some(run) = arena.stitches.get(id).and_then(|stitch| stitch.runs.pop()) {
            let size = arena.frames[arena.touching(run.home, run.home + 1).start].size;
            let outcome = self.storage.unmap(&arena.range, run.address, size);
            let done = if outcome.is_ok() { size } else { 0 };
            if let Some(stitch) = arena.stitches.get(id).filter(|_| run.size > done) {
                stitch.runs.push(Run {
                    address: run.address + done,
                    home: run.home + done,
                    size: run.size - done,
                });
            }
            outcome?;
        }
        arena.stitches.drop_empty();
        Ok(())
    }
}
