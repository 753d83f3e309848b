//! Serves a request that fits in no single hole of its lane: from a run of holes, from a stitch, or
//! by growing.

use alloc::vec::Vec;

use super::arena::Arena;
use super::release::add_point;
use crate::backing::device::{Device, Refusal};
use crate::backing::offer::{FrameAction, Outcome};
use crate::fences::Point;
use crate::pool::{Hole, Reach};
use crate::storage::ComputeStorage;
use crate::stream::Ask;

/// The most stitches that are kept for reuse, and the most that may wait to be unmapped.
const MAX_STITCHES: usize = 1024;

impl<S: ComputeStorage> Arena<S> {
    /// Plans to use the best-fitting run or, if no run fits, an existing stitch whose frames are
    /// free.
    pub(super) fn plan_reuse(&mut self, ask: &Ask<'_>, reach: Reach) -> Option<FrameAction> {
        if self.range.lock().free_bytes() < ask.size {
            return None;
        }
        self.find_runs(ask, reach);
        let fitting = self.runs.iter().filter(|run| run.size >= ask.size);
        if let Some(&run) = fitting.min_by_key(|run| run.size) {
            return Some(FrameAction::Plain(self.better_end(ask, run)));
        }
        let mut pieces = Vec::new();
        let (stitch, address) = self.stitches.find(ask.size, &self.runs, &mut pieces)?;
        Some(FrameAction::Mapped { pieces, stitch, address })
    }

    /// Chooses the end of `run` at which to place a request: the end with more memory that the lane
    /// itself freed. On a tie, large requests take the bottom and small ones the top.
    fn better_end(&self, ask: &Ask<'_>, run: Hole) -> Hole {
        let range = self.range.lock();
        let mut ends =
            [run.offset, run.end() - ask.size].map(|offset| Hole { offset, size: ask.size, ..run });
        ends.rotate_left(range.is_small(ask.size).into());
        let foreign = |end: Hole| {
            let is_own = |lane| lane == ask.lane;
            let parts = range
                .parts_of(end)
                .filter(|part| !part.freed().is_some_and(|(lane, _)| is_own(lane)));
            parts.map(|part| part.range.size).sum::<u64>()
        };
        if foreign(ends[1]) < foreign(ends[0]) { ends[1] } else { ends[0] }
    }

    pub(super) fn plan_stitch(&mut self, ask: &Ask<'_>, reach: Reach) -> Option<FrameAction> {
        if self.range.lock().free_bytes() < ask.size {
            return None;
        }
        self.find_runs(ask, reach);
        self.frames.plan(ask.size, &self.runs).ok().map(FrameAction::NewStitch)
    }

    pub(super) fn carry_out(
        &mut self,
        device: &mut Device<S>,
        ask: &Ask<'_>,
        action: FrameAction,
        order: &mut dyn FnMut(Point) -> bool,
    ) -> Result<Outcome<S::Resource>, Refusal> {
        let pieces = match &action {
            &FrameAction::Grow(growth) => {
                return self.add_frames(device, ask.lane, growth, false).map(|()| Outcome::Grew);
            }
            FrameAction::Plain(piece) => core::slice::from_ref(piece),
            FrameAction::Mapped { pieces, .. } | FrameAction::NewStitch(pieces) => pieces,
        };
        self.admit(device, ask.lane);
        let Some(parts) = self.range.lock().take(pieces) else { return Ok(Outcome::Gone) };
        let mut donors = Vec::new();
        let freed = parts.iter().filter_map(|part| part.freed());
        freed.for_each(|(lane, tick)| add_point(&mut donors, Point { lane, tick }));
        donors.retain(|donor| donor.lane != ask.lane);
        if let Some(&unordered) = donors.iter().find(|&&donor| !order(donor)) {
            self.range.lock().give_back(&parts);
            return Ok(Outcome::Unordered(unordered));
        }
        let place = match action {
            FrameAction::Mapped { stitch, address, .. } => {
                device.activity.stitches_reused += 1;
                Some((stitch, address))
            }
            FrameAction::NewStitch(_) => {
                let mapped = self.map_stitch(device, pieces);
                Some(mapped.inspect_err(|_| self.range.lock().give_back(&parts))?)
            }
            FrameAction::Plain(_) | FrameAction::Grow(_) => None,
        };
        device.activity.transfers += donors.len() as u64;
        let block = {
            let mut range = self.range.lock();
            let blocks = range.make_blocks(ask.lane, pieces, &parts);
            place.map_or(blocks[0], |(stitch, address)| {
                range.stitch(&blocks, address, self.stitches.use_at(stitch, ask.lane))
            })
        };
        Ok(Outcome::Served(self.lanes[ask.lane].lock_for(ask).place_at(ask, block)))
    }

    /// Maps the frames of `pieces` side by side. Returns the position of the stitch, and the address
    /// of the first piece in it.
    fn map_stitch(
        &mut self,
        device: &mut Device<S>,
        pieces: &[Hole],
    ) -> Result<(usize, u64), Refusal> {
        let (cached, evicted) = self.stitches.counts();
        if cached >= MAX_STITCHES {
            self.evict_stitch(device);
        }
        let size = self.frames.behind(pieces).map(|frame| frame.size).sum();
        let added = (evicted < MAX_STITCHES).then(|| self.stitches.add(size)).flatten();
        let Some(((at, stitch), id)) = added.zip(self.addresses) else {
            // There are no addresses left for a stitch. Evict a quarter of the cached stitches, so
            // that this does not recur soon, and have the caller try again.
            (0..cached / 4 + 1).all(|_| self.evict_stitch(device));
            return Err(Refusal::Storage);
        };
        event!(device, "miss: a stitch of {} pieces and {size} bytes", pieces.len());
        let keys: Vec<_> = self.frames.behind(pieces).map(|frame| frame.key).collect();
        if let Err(error) = device.map(id, stitch.address, &keys) {
            self.stitches.drop_empty();
            return Err(error.into());
        }
        let address = stitch.address + pieces[0].offset - self.frames.at(pieces[0].offset).home;
        let homes = |piece: &Hole| {
            let start = self.frames.at(piece.offset).home;
            (start, self.frames.at(piece.end() - 1).end() - start)
        };
        self.stitches.set_segments(at, pieces.iter().map(homes));
        device.activity.stitches += 1;
        Ok((at, address))
    }
}
