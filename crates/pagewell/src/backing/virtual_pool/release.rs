//! Frames and stitches leaving the arena.

use alloc::vec::Vec;

use super::arena::{Arena, Leaving};
use super::frames::Frame;
use super::stitches::Segment;
use crate::backing::device::Device;
use crate::backing::idle::{Idle, keep_oldest};
use crate::fences::Point;
use crate::pool::{Hole, Part};
use crate::storage::{ComputeStorage, StorageError};

/// Adds a point to `points`, which keeps only the latest point of each lane.
pub(super) fn add_point(points: &mut Vec<Point>, point: Point) {
    match points.iter_mut().find(|known| known.lane == point.lane) {
        Some(known) => known.tick = known.tick.max(point.tick),
        None => points.push(point),
    }
}

/// Adds the points that must pass before no work touches these `parts` of a frame.
///
/// There are two upper bounds on the tick of a part's free: the part's own tick, which is the
/// latest free anywhere in its hole, and the frame's `freed_at`, which is the latest free in the
/// frame by any lane. Both are safe, so the earlier one is used.
fn add_points(points: &mut Vec<Point>, frame: &Frame, parts: impl Iterator<Item = Part>) {
    for (lane, tick) in parts.filter_map(|part| part.freed()) {
        add_point(points, Point { lane, tick: tick.min(frame.freed_at) });
    }
}

impl<S: ComputeStorage> Arena<S> {
    /// The wholly free frames, whichever lanes freed their bytes. Each comes with its home range,
    /// in the form that `Range::take` accepts.
    pub(super) fn idle_frames(&self) -> impl Iterator<Item = (Hole, &Frame)> {
        let runs = self.range.lock().all_runs();
        runs.into_iter().flat_map(|run| {
            let frames = self.frames.slice(self.frames.within(run.offset, run.end()));
            frames.iter().map(move |it| (Hole { offset: it.home, size: it.size, ..run }, it))
        })
    }

    fn refresh_ages(&mut self) {
        self.range.lock().drain_ages(|start, end, tick| self.frames.note_use(start, end, tick));
    }

    pub(super) fn oldest_frames(
        &mut self,
        wanted: u64,
        admit: &dyn Fn(&Idle) -> bool,
    ) -> Vec<Idle> {
        self.refresh_ages();
        let frames = self.idle_frames().map(|(_, frame)| Idle {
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
        self.refresh_ages();
        let runs = self.range.lock().all_runs();
        self.frames.mark_only(&runs);
        let mut points = Vec::new();
        for (home, frame) in self.idle_frames().filter(|(_, frame)| !frame.preallocated) {
            add_points(&mut points, frame, self.range.lock().parts_of(home));
        }
        points
    }

    /// Evicts `frames`, except any that another thread has used since they were listed. Returns how
    /// many it evicted.
    pub(super) fn evict_frames(&mut self, device: &mut Device<S>, frames: &[Idle]) -> u64 {
        let mut homes: Vec<u64> = frames.iter().map(|idle| idle.key).collect();
        homes.sort_unstable();
        let idle = self.idle_frames().map(|(home, _)| home);
        let listed: Vec<Hole> = idle.filter(|it| homes.binary_search(&it.offset).is_ok()).collect();
        // Take the highest frame first. A split leaves the node with the lower part, so the nodes
        // of the remaining frames stay valid.
        let taken = listed.into_iter().rev().filter_map(|home| self.range.lock().take(&[home]));
        let taken: Vec<Vec<Part>> = taken.collect();
        self.depart_frames(device, taken)
    }

    /// Announces the departure of frames, each given as the parts that were taken for it. Returns how
    /// many there are.
    pub(super) fn depart_frames(&mut self, device: &mut Device<S>, taken: Vec<Vec<Part>>) -> u64 {
        self.refresh_ages();
        let count = taken.len() as u64;
        for parts in taken {
            let (frame, mut points) = (self.frames.at(parts[0].range.offset), Vec::new());
            add_points(&mut points, frame, parts.iter().copied());
            let counted = if device.is_on_host(frame.key) { 0 } else { frame.size };
            let leaving = Leaving::Frame { home: frame.home, parts, is_mapped: true, counted };
            device.depart(self.spec.number, self.leaving.insert(leaving), counted, points);
        }
        count
    }

    /// Evicts the least recently used stitch that holds no allocation, if there is one.
    pub(super) fn evict_stitch(&mut self, device: &mut Device<S>) -> bool {
        let Some(stitch) = self.stitches.evict() else { return false };
        let last_free = |&lane: &u32| Point { lane, tick: self.range.lock().last_free(lane) };
        let ticket = self.leaving.insert(Leaving::Stitch { id: stitch.id });
        device.depart(self.spec.number, ticket, 0, stitch.lanes.iter().map(last_free).collect());
        true
    }

    pub(super) fn take_back_frame(&mut self, device: &mut Device<S>, ticket: u32) -> bool {
        let Leaving::Frame { home, parts, is_mapped: true, counted } = &self.leaving[ticket] else {
            return false;
        };
        if *counted == 0 || device.is_on_host(self.frames.at(*home).key) {
            return false;
        }
        device.budget.stop_leaving(self.spec.number, *counted);
        self.range.lock().give_back(parts);
        self.leaving.remove(ticket);
        true
    }

    pub(super) fn unmap(
        &mut self,
        device: &mut Device<S>,
        ticket: u32,
    ) -> Result<(), StorageError> {
        match &mut self.leaving[ticket] {
            Leaving::Frame { home, is_mapped, counted, .. } => {
                let (home, counted) = (*home, *counted);
                *is_mapped = false;
                self.release_frame(device, home)?;
                device.budget.stop_leaving(self.spec.number, counted);
            }
            &mut Leaving::Stitch { id } => self.unmap_stitch(device, id)?,
        }
        if let Leaving::Frame { parts, .. } = self.leaving.remove(ticket) {
            self.range.lock().vacate(&parts);
            self.close_if_empty(device);
        }
        Ok(())
    }

    /// Unmaps a frame everywhere and releases it.
    fn release_frame(&mut self, device: &mut Device<S>, home: u64) -> Result<(), StorageError> {
        let Some(range) = self.addresses else { return Ok(()) };
        let size = self.frames.at(home).size;
        self.stitches.cut(home, size, |address| device.unmap(range, address))?;
        device.unmap(range, home)?;
        device.release_frame(self.frames.remove(home).key);
        Ok(())
    }

    fn unmap_stitch(&mut self, device: &mut Device<S>, id: u64) -> Result<(), StorageError> {
        let Some((range, stitch)) = self.addresses.zip(self.stitches.get(id)) else {
            return Ok(());
        };
        while let Some(segment) = stitch.segments.last_mut() {
            let size = self.frames.at(segment.home).size;
            device.unmap(range, segment.address)?;
            *segment = Segment {
                address: segment.address + size,
                home: segment.home + size,
                size: segment.size - size,
            };
            stitch.segments.pop_if(|segment| segment.size == 0);
        }
        self.stitches.drop_empty();
        Ok(())
    }
}
