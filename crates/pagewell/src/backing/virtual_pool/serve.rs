//! Serves a request that its own lane has no hole for.

use alloc::vec::Vec;

use super::free_map::add_point;
use super::{Arena, pool_mut};
use crate::backing::frame_sizes::{Batch, Growth};
use crate::backing::{Backing, Device, Means, Offer, Refusal, Served};
use crate::fences::Point;
use crate::pool::Hole;
use crate::storage::ComputeStorage;
use crate::stream::{Ask, LaneState};

/// The most stitches that are kept for reuse, and the most that may wait to be unmapped.
const MAX_STITCHES: usize = 1024;

/// A stitch is sought among the lowest runs only, so that its cost does not grow with the pool: at
/// least this many, with at least this many times the bytes that are asked for.
const FIRST_RUNS: usize = 96;
const FIRST_BYTES_PER_BYTE: u64 = 16;

/// A request is moved up, to the end of its new frames, by at most this fraction of its size.
const SHIFTS_PER_REQUEST: u64 = 32;

pub(super) fn first_runs(runs: &[Hole], size: u64) -> &[Hole] {
    let (wanted, mut bytes) = (size.saturating_mul(FIRST_BYTES_PER_BYTE), 0);
    let enough = runs.iter().position(|run| {
        bytes += run.size;
        bytes >= wanted
    });
    &runs[..enough.map_or(runs.len(), |at| FIRST_RUNS.max(at + 1).min(runs.len()))]
}

#[derive(Clone, Copy)]
pub(super) enum Plan {
    /// One range, at home.
    Plain,
    /// Ranges that a stitch, given by its position, already maps side by side.
    Mapped {
        stitch: usize,
        address: u64,
    },
    NewStitch,
    /// New frames, which the lane then finds among its holes.
    Frames(Batch),
    /// New frames, and one range that ends where they do. What is left over stays in older frames.
    Top(Batch),
}

impl<S: ComputeStorage> Arena<S> {
    pub(super) fn make_offer(
        &mut self,
        device: &Device<S>,
        ask: &Ask<'_>,
        means: Means,
        usable: &dyn Fn(Point) -> bool,
    ) -> Option<Offer> {
        if matches!(means, Means::Loan { .. }) {
            return None;
        }
        self.refresh();
        self.free.runs(|freed| freed.lane == ask.lane || usable(freed), &mut self.runs);
        let mut offer = Offer::default();
        self.plan = Some(match means {
            Means::Reuse { .. } | Means::Stitch { .. } if self.free_bytes() < ask.size => {
                return None;
            }
            Means::Reuse { in_stitches: false, .. } => self.plan_plain(ask)?,
            Means::Reuse { in_stitches: true, .. } => self.plan_plain(ask).or_else(|| {
                let (stitch, address) = self.stitches.find(
                    ask.size,
                    first_runs(&self.runs, ask.size),
                    &mut self.ranges,
                )?;
                Some(Plan::Mapped { stitch, address })
            })?,
            Means::Stitch { fewest_maps } => {
                self.plan_stitch(ask.size, fewest_maps).ok()?;
                let frames = |range: &Hole| self.frames.touching(range.offset, range.end()).len();
                offer.maps = self.ranges.iter().map(frames).sum::<usize>() as u64;
                Plan::NewStitch
            }
            _ => {
                let (growth, bytes) = self.plan_growth(device, ask.size, means)?;
                let batch = growth.batch(bytes, means == Means::GrowExact);
                offer.growth = batch.total;
                let top = batch.has_leftover().then(|| self.top(ask.size, batch.total)).flatten();
                self.ranges.clear();
                self.ranges.extend(top);
                match top {
                    Some(_) => Plan::Top(growth.batch(batch.total, means == Means::GrowExact)),
                    None => Plan::Frames(batch),
                }
            }
        });
        offer.donors = self.donors(ask.lane);
        Some(offer)
    }

    fn free_bytes(&self) -> u64 {
        self.runs.iter().map(|run| run.size).sum()
    }

    /// The latest point of each other lane that has a part of `ranges`.
    fn donors(&self, lane: u32) -> Vec<Point> {
        let mut points = Vec::new();
        let parts = self.ranges.iter().flat_map(|range| self.free.parts(*range));
        parts
            .filter(|part| part.freed.lane != lane)
            .for_each(|part| add_point(&mut points, part.freed));
        points
    }

    /// Takes from the run that fits best, at the end that has less of other lanes.
    fn plan_plain(&mut self, ask: &Ask<'_>) -> Option<Plan> {
        let run = self.runs.iter().filter(|run| run.size >= ask.size).min_by_key(|run| run.size)?;
        let ends = [run.offset, run.end() - ask.size].map(|offset| Hole {
            offset,
            size: ask.size,
            ..*run
        });
        let foreign = |range: &Hole| {
            let parts = self.free.parts(*range).filter(|part| part.freed.lane != ask.lane);
            parts.map(|part| part.hole.size).sum::<u64>()
        };
        let range = ends.into_iter().min_by_key(foreign);
        self.ranges.clear();
        self.ranges.extend(range);
        Some(Plan::Plain)
    }

    /// Leaves the pieces of a stitch in `ranges`, or returns the bytes that are missing.
    fn plan_stitch(&mut self, size: u64, fewest_maps: bool) -> Result<(), u64> {
        let first = first_runs(&self.runs, size);
        match self.frames.plan(size, fewest_maps, first, &mut self.ranges) {
            Err(_) if first.len() < self.runs.len() => {
                self.frames.plan(size, fewest_maps, &self.runs, &mut self.ranges)
            }
            outcome => outcome,
        }
    }

    /// How to grow, and by how many bytes at least. `None` if a stitch would do with none.
    fn plan_growth(
        &mut self,
        device: &Device<S>,
        size: u64,
        means: Means,
    ) -> Option<(Growth, u64)> {
        let growth = self.growth(device, size);
        let plain = self.frames.plain_growth(size, growth.step(size, false), &self.runs);
        let bytes = if matches!(means, Means::Grow | Means::GrowAhead) {
            plain.unwrap_or(size)
        } else {
            let missing = self.plan_stitch(size, false).err()?;
            // A stitch maps all of the request, so a plain hole is worth up to a frame more.
            let worth =
                (growth.batch(missing, false).total + growth.frame).min(device.budget.room());
            let cheap = |plain: &u64| {
                means == Means::GrowLeast && growth.batch(*plain, false).total <= worth
            };
            plain.filter(cheap).unwrap_or(missing)
        };
        let growth = self.growth(device, bytes);
        let ahead = means == Means::GrowAhead && self.frame_size.is_none();
        Some((if ahead { growth.ahead() } else { growth }, bytes))
    }

    /// The range of `size` that would cover all of `added` bytes of new frames, and nearly all of the
    /// hole below them. It saves the calls for a frame that holds the leftover.
    fn top(&self, size: u64, added: u64) -> Option<Hole> {
        let (start, _) = self.frames.vacant_homes(1).filter(|(start, end)| added <= end - start)?;
        let below = self.runs.iter().find(|run| run.end() == start)?;
        let shift = below.size.checked_sub(size.checked_sub(added)?)?;
        (shift <= size / SHIFTS_PER_REQUEST).then_some(Hole {
            offset: below.offset + shift,
            size,
            ..*below
        })
    }

    pub(super) fn carry_out(
        &mut self,
        device: &mut Device<S>,
        ask: &Ask<'_>,
        order: &mut dyn FnMut(Point) -> bool,
    ) -> Served<S> {
        let Some(plan) = self.plan.take() else { return Ok(None) };
        if let Plan::Frames(batch) | Plan::Top(batch) = plan {
            self.add_frames(device, ask.lane, batch, false)?;
            if self.ranges.is_empty() {
                return Ok(None);
            }
            self.refresh();
        }
        self.admit(device, ask.lane);
        let mut taken = Vec::new();
        self.donors(ask.lane).iter().for_each(|donor| self.take_from(donor.lane, &mut taken));
        let mut points = Vec::new();
        taken.iter().for_each(|piece| add_point(&mut points, piece.freed));
        let ordered = points.iter().all(|&point| order(point));

        let lane = self.lanes[ask.lane].clone();
        let mut state = lane.lock_for(ask);
        self.find_parts(ask.lane, &mut state);
        // Another thread may have used some of the bytes since the offer.
        let found = self.parts.iter().chain(&taken).map(|part| part.hole.size).sum::<u64>();
        if !ordered || found < ask.size {
            drop(state);
            self.give(&taken);
            return Ok(None);
        }
        device.activity.transfers += points.len() as u64;
        self.make_blocks(&mut state, taken.iter().map(|piece| piece.hole));
        let (stitch, address) = match plan {
            Plan::Mapped { stitch, address } => {
                device.activity.stitches_reused += 1;
                (stitch, address)
            }
            Plan::NewStitch => {
                drop(state);
                let mapped = self.map_stitch(device);
                state = lane.lock_for(ask);
                mapped.inspect_err(|_| {
                    let tick = state.next_tick();
                    let pool = pool_mut(state.instance_mut(ask.pool));
                    self.blocks.iter().for_each(|block| pool.free_at(*block, tick));
                })?
            }
            Plan::Plain | Plan::Frames(_) | Plan::Top(_) => {
                return Ok(Some(state.place_at(ask, self.blocks[0])));
            }
        };
        let user = self.stitches.use_at(stitch, ask.lane);
        let block = pool_mut(state.instance_mut(ask.pool)).stitch(&self.blocks, address, user);
        Ok(Some(state.place_at(ask, block)))
    }

    /// Leaves in `blocks` one block for each of `ranges`, made of the lane's `parts` and of bytes
    /// that were `taken` from other lanes.
    fn make_blocks(
        &mut self,
        state: &mut LaneState<S::Resource>,
        taken: impl Iterator<Item = Hole>,
    ) {
        let instance = state.instance_mut(self.spec.number);
        self.blocks.clear();
        self.blocks.extend(self.parts.iter().map(|part| pool_mut(instance).take(part.hole)));
        for hole in taken {
            instance.gain(hole.size);
            self.blocks.push(pool_mut(instance).receive(hole.offset, hole.size));
        }
        self.blocks.sort_unstable_by_key(|block| block.offset);
        let parts = self.blocks.len();
        for range in &self.ranges {
            let first = self.blocks[..parts].partition_point(|block| block.offset < range.offset);
            let within =
                self.blocks[first..parts].iter().take_while(|block| block.offset < range.end());
            let join =
                |lower, upper| pool_mut(instance).join(lower, upper).expect("they are neighbours");
            let whole = within.copied().reduce(join);
            self.blocks.extend(whole);
        }
        self.blocks.drain(..parts);
    }

    /// Maps the frames of `ranges` side by side. Returns the position of the stitch, and the address
    /// of the first range in it.
    fn map_stitch(&mut self, device: &mut Device<S>) -> Result<(usize, u64), Refusal> {
        let (cached, evicted) = self.stitches.counts();
        if cached >= MAX_STITCHES {
            self.evict_stitch(device);
        }
        let frames_of =
            |range: &Hole| self.frames.slice(self.frames.touching(range.offset, range.end()));
        let frames: Vec<_> = self.ranges.iter().flat_map(frames_of).collect();
        let size = frames.iter().map(|frame| frame.size).sum();
        let added = (evicted < MAX_STITCHES).then(|| self.stitches.add(size)).flatten();
        let Some(((at, stitch), range)) = added.zip(self.range) else {
            // Out of addresses: make room for a while, and have the caller try again.
            (0..cached / 4 + 1).all(|_| self.evict_stitch(device));
            return Err(Refusal::Storage);
        };
        event!(device, "miss: a stitch of {} pieces and {size} bytes", self.ranges.len());
        let keys: Vec<_> = frames.iter().map(|frame| frame.key).collect();
        if let Err(error) = device.map(range, stitch.address, &keys) {
            self.stitches.drop_empty();
            return Err(error.into());
        }
        let address = stitch.address + self.ranges[0].offset - frames[0].home;
        let runs = self.ranges.iter().map(frames_of);
        self.stitches
            .set_runs(at, runs.map(|run| (run[0].home, run.iter().map(|frame| frame.size).sum())));
        device.activity.stitches += 1;
        Ok((at, address))
    }
}
