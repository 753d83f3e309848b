//! Frames coming into a virtual pool, moving between its streams, and leaving it.

use alloc::vec::Vec;

use super::arena::{Arena, Frame};
use super::frame_sizes::{FrameSizes, Growth};
use super::idle::Idle;
use super::retire::Item;
use super::timeline::Point;
use super::{Central, Refusal};
use crate::config::Strategy;
use crate::manager::lane::{Ask, Backing, Instance, PageEntry};
use crate::pool::Page;
use crate::storage::{ComputeStorage, StorageError};

fn run(home: u64, size: u64) -> Page {
    Page { home, ..Page::new(0, size) }
}

fn take_run<S: ComputeStorage>(instance: &mut Instance<S>, home: u64, size: u64) {
    instance.pool.get_mut().remove_page(run(home, size));
    instance.owned -= size;
}

impl<S: ComputeStorage> Central<S> {
    /// How `pool` would grow, to gain `bytes`. No lane may be locked.
    pub(super) fn growth(&self, pool: usize, bytes: u64) -> Growth {
        let spec = &self.specs[pool];
        let sizes = FrameSizes::of(&spec.limits);
        match spec.strategy {
            Strategy::Virtual { page_size: Some(size) } => sizes.fixed(size),
            _ => {
                let on_device = spec.limits.capacity.unwrap_or(u64::MAX);
                let room = self.room().min(on_device.saturating_sub(spec.reserved));
                // Each stream has partly used frames of its own.
                let holders = self.lanes.iter().filter(|lane| lane.lock().pools[pool].owned > 0);
                sizes.for_pool((spec.reserved + bytes) / holders.count().max(1) as u64, room)
            }
        }
    }

    /// Creates frames of `size` bytes for `pool`, the last perhaps smaller, that add up to `total`:
    /// all of them, or none.
    pub(super) fn create_frames(
        &mut self,
        pool: usize,
        kind: crate::MemoryKind,
        total: u64,
        size: u64,
    ) -> Result<Vec<(u64, S::Page)>, Refusal> {
        if total > self.room() {
            return Err(Refusal::Limit);
        }
        let mut frames = Vec::new();
        for start in (0..total.div_ceil(size)).map(|count| count * size) {
            let size = size.min(total - start);
            match self.acquire(pool, size, |storage| storage.create_frame(kind, size)) {
                Ok(page) => frames.push((size, page)),
                Err(refusal) => {
                    self.drop_frames(pool, frames);
                    return Err(refusal);
                }
            }
        }
        Ok(frames)
    }

    /// Releases frames that were never mapped.
    pub(super) fn drop_frames(
        &mut self,
        pool: usize,
        frames: impl IntoIterator<Item = (u64, S::Page)>,
    ) {
        frames.into_iter().for_each(|(size, page)| self.relinquish(pool, size, page));
    }

    /// Adds at least `bytes` of free frames to a lane, at the lowest homes that are vacant.
    pub(super) fn add_frames(
        &mut self,
        lane: usize,
        pool: usize,
        bytes: u64,
        frugal: bool,
        preallocated: bool,
    ) -> Result<(), Refusal> {
        let growth = self.growth(pool, bytes);
        let total = growth.total(bytes, frugal);
        event!("miss: {total} bytes of frames of {}", growth.frame);
        let frames = self.create_frames(pool, self.specs[pool].kind, total, growth.frame)?;
        let mut frames = frames.into_iter().peekable();
        let mut outcome = self.open_arena(pool);
        while outcome.is_ok() && frames.peek().is_some() {
            outcome = self.house_run(lane, pool, &mut frames, preallocated);
        }
        self.drop_frames(pool, frames);
        self.close_arena_if_empty(pool);
        outcome
    }

    fn open_arena(&mut self, pool: usize) -> Result<(), Refusal> {
        if self.specs[pool].arena.is_none() {
            let id = self.next_page_id();
            let spec = &mut self.specs[pool];
            spec.arena = Some(Arena::new(&*self.storage, id, spec.kind, &spec.limits)?);
        }
        Ok(())
    }

    pub(super) fn close_arena_if_empty(&mut self, pool: usize) {
        if let Some(arena) = self.specs[pool].arena.take_if(|arena| arena.frames.is_empty()) {
            for lane in &self.lanes {
                lane.lock().pools[pool].pages = Default::default();
            }
            self.released.push(arena.id);
            self.storage.release(arena.range);
        }
    }

    /// Maps as many of `frames` as fit side by side at the lowest vacant home.
    fn house_run(
        &mut self,
        lane: usize,
        pool: usize,
        frames: &mut core::iter::Peekable<impl Iterator<Item = (u64, S::Page)>>,
        preallocated: bool,
    ) -> Result<(), Refusal> {
        let arena = self.specs[pool].arena.as_mut().ok_or(Refusal::Storage)?;
        let (home, end) = frames
            .peek()
            .and_then(|(size, _)| arena.homes.first_fit(*size))
            .ok_or(Refusal::Storage)?;
        let (mut housed, mut bytes) = (Vec::new(), 0);
        while let Some((size, page)) = frames.next_if(|(size, _)| home + bytes + size <= end) {
            housed.push(Frame {
                home: home + bytes,
                size,
                page,
                freed_at: 0,
                marked: false,
                preallocated,
            });
            bytes += size;
        }
        if let Err(error) = self.storage.map(
            &arena.range,
            home,
            &housed.iter().map(|frame| &frame.page).collect::<Vec<_>>(),
        ) {
            self.drop_frames(pool, housed.into_iter().map(|frame| (frame.size, frame.page)));
            return Err(error.into());
        }
        arena.homes.take(bytes);
        let at = arena.within(home, home).start;
        arena.frames.splice(at..at, housed);
        self.give_runs(lane, pool, &[(home, bytes)], 0);
        Ok(())
    }

    /// Gives a lane runs of frames, which its work up to `busy_until` may touch.
    fn give_runs(&self, lane: usize, pool: usize, runs: &[(u64, u64)], busy_until: u64) {
        let Some(arena) = &self.specs[pool].arena else { return };
        let known = self.lanes[lane].lock().pools[pool].pages.get(0).is_some();
        let entry = (!known).then(|| {
            PageEntry::new(
                &*self.storage,
                arena.id,
                0,
                self.storage.resolve(&arena.range),
                Backing::Arena,
            )
        });
        let mut state = self.lanes[lane].lock();
        let instance = &mut state.pools[pool];
        if let Some(mut entry) = entry {
            // The range is the one page of the instance, and is never idle.
            entry.users = 1;
            instance.pages.insert(entry);
        }
        for &(home, size) in runs {
            instance.pool.get_mut().add_page(run(home, size));
            instance.owned += size;
        }
        if let Some(range) = instance.pool.as_virtual() {
            range.now = range.now.max(busy_until);
        }
    }

    /// Moves all of `lender`'s free frames to the lane that asks, so that they stay side by side and
    /// their stitches stay useful. The lender's frees up to `covered` are safe for that lane.
    /// Returns the bytes moved.
    pub(super) fn move_frames(
        &mut self,
        ask: &Ask<'_>,
        lender: usize,
        covered: u64,
        busy_until: Option<u64>,
    ) -> u64 {
        let mut state = self.lanes[lender].lock();
        let instance = &mut state.pools[ask.pool];
        let (Some(arena), Some(range)) =
            (&mut self.specs[ask.pool].arena, instance.pool.as_virtual())
        else {
            return 0;
        };
        if range.now > covered {
            return 0;
        }
        range.lent = true;
        let (mut runs, mut moved) = (Vec::new(), 0);
        for run in arena.free_runs(range).collect::<Vec<_>>() {
            let (home, end) = arena.extent(&run);
            let size = end - home;
            if let Some(tick) = busy_until {
                arena.frames[run]
                    .iter_mut()
                    .for_each(|frame| frame.freed_at = frame.freed_at.max(tick));
            }
            take_run(instance, home, size);
            runs.push((home, size));
            moved += size;
        }
        drop(state);
        self.give_runs(ask.lane, ask.pool, &runs, busy_until.unwrap_or(0));
        self.activity.transfers += 1;
        moved
    }

    /// Brings the ages and marks of a pool's frames up to date. Returns true if any changed.
    pub(super) fn read_wear(&mut self, pool: usize) -> bool {
        let Some(arena) = &mut self.specs[pool].arena else { return false };
        let read = |lane: &crate::sync::Arc<crate::manager::lane::Lane<S>>| {
            lane.lock().pools[pool].pool.as_virtual().is_some_and(|range| arena.read_wear(range))
        };
        self.lanes.iter().map(read).fold(false, |any, changed| any | changed)
    }

    /// Takes those of `frames` that are still free from a lane, to be released when that is safe.
    pub(super) fn retire_frames(&mut self, lane: usize, pool: usize, frames: &[Idle]) -> u64 {
        let mut state = self.lanes[lane].lock();
        let instance = &mut state.pools[pool];
        let (Some(arena), Some(range)) = (&mut self.specs[pool].arena, instance.pool.as_virtual())
        else {
            return 0;
        };
        arena.read_wear(range);
        let mut homes: Vec<u64> = frames.iter().map(|idle| idle.key).collect();
        homes.sort_unstable();
        let free: Vec<usize> = arena.free_runs(range).flatten().collect();
        let chosen = free
            .into_iter()
            .map(|at| &arena.frames[at])
            .filter(|frame| homes.binary_search(&frame.home).is_ok());
        let chosen: Vec<_> = chosen.map(|frame| (frame.home, frame.size, frame.freed_at)).collect();
        for run in chosen.chunk_by(|a, b| a.0 + a.1 == b.0) {
            take_run(instance, run[0].0, run.iter().map(|frame| frame.1).sum());
        }
        drop(state);
        for &(home, size, tick) in chosen.iter().rev() {
            self.count_leaving(pool, size);
            self.defer(alloc::vec![Point { lane, tick }], Item::Frame { pool, home });
        }
        chosen.len() as u64
    }

    /// Unmaps a frame everywhere and releases it. After a failure it can be called again.
    pub(super) fn release_frame(&mut self, pool: usize, home: u64) -> Result<(), StorageError> {
        let Some(arena) = &mut self.specs[pool].arena else { return Ok(()) };
        let at = arena.touching(home, home + 1).start;
        let size = arena.frames[at].size;
        arena
            .stitches
            .cut(home, size, |address| self.storage.unmap(&arena.range, address, size))?;
        self.storage.unmap(&arena.range, home, size)?;
        arena.homes.give_back(home, size);
        let frame = arena.frames.remove(at);
        self.count_left(pool, size);
        self.relinquish(pool, size, frame.page);
        self.close_arena_if_empty(pool);
        Ok(())
    }
}
