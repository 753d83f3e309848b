//! Frames and stitches leaving the arena.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;
use core::ops::Range;

use super::free_map::{Piece, add_point};
use super::stitches::Run;
use super::{Arena, pool_mut};
use crate::backing::{Backing, Device, Idle, keep_oldest};
use crate::fences::Point;
use crate::pool::Hole;
use crate::storage::{ComputeStorage, StorageError};

pub(super) enum Leaving {
    /// With the parts that lanes had of it. They are dropped once unmapping has begun.
    Frame {
        home: u64,
        parts: Vec<Piece>,
    },
    Stitch {
        id: u64,
    },
}

impl<S: ComputeStorage> Arena<S> {
    /// The indices of the frames whose bytes are all free, in whichever lanes.
    pub(super) fn idle_frames(&self) -> Vec<Range<usize>> {
        let mut runs = Vec::new();
        if self.free.idle() != Default::default() {
            self.free.runs(|_| true, &mut runs);
        }
        let large = runs.iter().filter(|run| Some(run.size) >= self.spec.limits.granularity);
        large
            .map(|run| self.frames.within(run.offset, run.end()))
            .filter(|run| !run.is_empty())
            .collect()
    }

    fn refresh_ages(&mut self) {
        while let Some(lane) = self.unaged.pop() {
            let owner = self.lanes[lane].clone();
            self.read_ages(&mut owner.peek());
        }
    }

    pub(super) fn oldest_frames(
        &mut self,
        wanted: u64,
        admit: &dyn Fn(&Idle) -> bool,
    ) -> Vec<Idle> {
        self.refresh();
        let runs = self.idle_frames();
        if !runs.is_empty() {
            self.refresh_ages();
        }
        let frames = runs.into_iter().flat_map(|run| self.frames.slice(run)).map(|frame| Idle {
            pool: self.spec.number,
            key: frame.home,
            size: frame.size,
            freed_at: frame.freed_at,
            marked: frame.marked,
            preallocated: frame.preallocated,
            would_block: false,
        });
        let mut found = frames.filter(admit).collect();
        keep_oldest(&mut found, wanted);
        found
    }

    pub(super) fn mark_frames(&mut self) -> Vec<Point> {
        self.refresh();
        self.refresh_ages();
        let runs = self.idle_frames();
        self.frames.mark_only(&runs);
        let mut points = Vec::new();
        for frame in
            runs.into_iter().flat_map(|run| self.frames.slice(run)).filter(|it| !it.preallocated)
        {
            let parts = self.free.parts(Hole { node: 0, offset: frame.home, size: frame.size });
            parts
                .for_each(|part| add_point(&mut points, no_later_than(part.freed, frame.freed_at)));
        }
        points
    }

    pub(super) fn evict_frames(&mut self, device: &mut Device<S>, frames: &[Idle]) -> u64 {
        self.ranges.clear();
        self.ranges.extend(frames.iter().map(|idle| Hole {
            node: 0,
            offset: idle.key,
            size: idle.size,
        }));
        self.ranges.sort_unstable_by_key(|frame| frame.offset);
        let parts = self.ranges.iter().flat_map(|frame| self.free.parts(*frame));
        let owners: BTreeSet<u32> = parts.map(|part| part.freed.lane).collect();
        let mut taken = Vec::new();
        owners.into_iter().for_each(|lane| self.take_from(lane, &mut taken));
        taken.sort_unstable_by_key(|part| part.hole.offset);

        let mut count = 0;
        while let Some(last) = taken.last() {
            let frame = self.frames.at(last.hole.offset);
            let parts =
                taken.split_off(taken.partition_point(|part| part.hole.offset < frame.home));
            // Another thread may have used some of the frame since it was listed.
            if parts.iter().map(|part| part.hole.size).sum::<u64>() < frame.size {
                self.give(&parts);
                continue;
            }
            let mut points = Vec::new();
            parts
                .iter()
                .for_each(|part| add_point(&mut points, no_later_than(part.freed, frame.freed_at)));
            let ticket = self.leaving.insert(Leaving::Frame { home: frame.home, parts });
            device.depart(self.spec.number, ticket, frame.size, points);
            count += 1;
        }
        count
    }

    /// Evicts the least recently used stitch that holds no allocation, if there is one.
    pub(super) fn evict_stitch(&mut self, device: &mut Device<S>) -> bool {
        let Some(stitch) = self.stitches.evict() else { return false };
        let last_free = |&lane: &u32| {
            let tick = pool_mut(self.lanes[lane].peek().instance_mut(self.spec.number)).last_free();
            Point { lane, tick }
        };
        let ticket = self.leaving.insert(Leaving::Stitch { id: stitch.id });
        device.depart(self.spec.number, ticket, 0, stitch.lanes.iter().map(last_free).collect());
        true
    }

    pub(super) fn take_back_frame(&mut self, device: &mut Device<S>, ticket: u32) -> bool {
        let Leaving::Frame { home, parts } = &mut self.leaving[ticket] else { return false };
        let (size, parts) = (self.frames.at(*home).size, core::mem::take(parts));
        if parts.is_empty() {
            return false;
        }
        self.leaving.remove(ticket);
        device.budget.stop_leaving(self.spec.number, size);
        self.give(&parts);
        true
    }

    pub(super) fn unmap(
        &mut self,
        device: &mut Device<S>,
        ticket: u32,
    ) -> Result<(), StorageError> {
        match &mut self.leaving[ticket] {
            Leaving::Frame { home, parts } => {
                let home = *home;
                parts.clear();
                self.release_frame(device, home)?;
            }
            &mut Leaving::Stitch { id } => self.unmap_stitch(device, id)?,
        }
        self.leaving.remove(ticket);
        Ok(())
    }

    /// Unmaps a frame everywhere and releases it.
    fn release_frame(&mut self, device: &mut Device<S>, home: u64) -> Result<(), StorageError> {
        let Some(range) = self.range else { return Ok(()) };
        let size = self.frames.at(home).size;
        self.stitches.cut(home, size, |address| device.unmap(range, address))?;
        device.unmap(range, home)?;
        device.budget.stop_leaving(self.spec.number, size);
        device.release_frame(self.frames.remove(home).key);
        self.close_if_empty(device);
        Ok(())
    }

    fn unmap_stitch(&mut self, device: &mut Device<S>, id: u64) -> Result<(), StorageError> {
        let Some((range, stitch)) = self.range.zip(self.stitches.get(id)) else {
            return Ok(());
        };
        while let Some(run) = stitch.runs.last_mut() {
            let size = self.frames.at(run.home).size;
            device.unmap(range, run.address)?;
            *run =
                Run { address: run.address + size, home: run.home + size, size: run.size - size };
            stitch.runs.pop_if(|run| run.size == 0);
        }
        self.stitches.drop_empty();
        Ok(())
    }
}

/// A hole's point is that of its lane's last free anywhere, and a frame's age is the last free in
/// it by any lane. Each bounds the work on the bytes that they share, so the earlier one will do.
fn no_later_than(point: Point, tick: u64) -> Point {
    Point { tick: point.tick.min(tick), ..point }
}
