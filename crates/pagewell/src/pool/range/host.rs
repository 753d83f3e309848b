//! Keeps requests away from the free bytes of frames that lie in host memory.
//!
//! Such bytes are on no shelf, so no hit and no ordinary miss finds them. They are kept here as parts,
//! each with the lane and the tick of its free. A request that would otherwise fail *opens* as many
//! frames as it needs, which puts their parts back on the shelves, and closes them again once it has
//! been served.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use super::{FINISHED, Part, Range, VACANT};
use crate::pool::Hole;

#[derive(Debug)]
struct HostFrame {
    size: u64,
    is_open: bool,
    /// The free bytes of a closed frame, and their sum.
    parts: Vec<Part>,
    free: u64,
}

/// By home.
#[derive(Debug, Default)]
pub(super) struct HostFrames(BTreeMap<u64, HostFrame>);

impl HostFrames {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The home and the end of each closed frame that has a byte in `range`, from the highest down.
    fn closed_in(&self, range: Hole) -> impl Iterator<Item = (u64, u64)> {
        let below = self.0.range(..range.end()).rev();
        let touched = below.take_while(move |(home, frame)| *home + frame.size > range.offset);
        touched.filter(|(_, frame)| !frame.is_open).map(|(&home, frame)| (home, home + frame.size))
    }
}

impl Range {
    /// Notes that a frame is in host memory, unless that is known. It is open at first.
    pub(crate) fn add_host_frame(&mut self, home: u64, size: u64) {
        let frame = HostFrame { size, is_open: true, parts: Vec::new(), free: 0 };
        self.host.0.entry(home).or_insert(frame);
    }

    /// Notes that a frame is on the device.
    pub(crate) fn remove_host_frame(&mut self, home: u64) {
        if let Some(frame) = self.host.0.remove(&home) {
            self.give_back(&frame.parts);
        }
    }

    /// Opens frames for a request of `size`, which lacks `missing` bytes. It opens the fullest frame
    /// that has enough free for the whole request, or else idle frames until they add up to what is
    /// missing. Returns false if there is no such frame.
    pub(crate) fn open_host_frames(&mut self, size: u64, missing: u64) -> bool {
        let closed = || self.host.0.iter().filter(|(_, frame)| !frame.is_open);
        let roomy = closed().filter(|(_, frame)| frame.free >= size);
        let mut homes = Vec::from_iter(roomy.min_by_key(|(_, it)| it.free).map(|(&home, _)| home));
        let mut wanted = if homes.is_empty() { missing } else { 0 };
        for (&home, frame) in closed().filter(|(_, frame)| frame.free == frame.size) {
            if wanted == 0 {
                break;
            }
            wanted = wanted.saturating_sub(frame.size);
            homes.push(home);
        }
        for home in &homes {
            let frame = self.host.0.get_mut(home).expect("it was listed");
            (frame.is_open, frame.free) = (true, 0);
            let parts = core::mem::take(&mut frame.parts);
            self.give_back(&parts);
        }
        !homes.is_empty()
    }

    /// Closes every frame, and takes its free bytes off the shelves.
    pub(crate) fn close_host_frames(&mut self) {
        let close = |frame: &mut HostFrame| core::mem::take(&mut frame.is_open);
        if self.host.0.values_mut().map(close).filter(|&was_open| was_open).count() == 0 {
            return;
        }
        let shelves = FINISHED..self.index.shelves().shelves.len() as u32;
        let holes = shelves.flat_map(|shelf| self.index.holes_from_largest(shelf));
        let holes: Vec<Hole> =
            holes.filter(|&it| self.host.closed_in(it).next().is_some()).collect();
        // Take them all first, because shelving the rest of one hole can change another.
        let parts: Vec<Part> =
            holes.iter().filter_map(|&hole| self.take(&[hole])).flatten().collect();
        self.give_back(&parts);
    }

    /// Like `shelve`, and keeps what lies in closed frames off the shelf.
    #[cold]
    pub(super) fn shelve_around_host_frames(&mut self, node: u32, shelf: u32, tick: u64) {
        let whole = self.index.range(node);
        let (mut end, mut usable) = (whole.end(), Vec::new());
        for (home, frame_end) in self.host.closed_in(whole).collect::<Vec<_>>() {
            if frame_end < end {
                usable.push(self.index.split_used(node, frame_end));
            }
            end = home.max(whole.offset);
            let inside = if end > whole.offset { self.index.split_used(node, end) } else { node };
            self.index.set_shelf(inside, VACANT);
            let range = self.index.range(inside);
            let frame = self.host.0.get_mut(&home).expect("it was listed");
            frame.parts.push(Part { range, shelf, tick });
            frame.free += range.size;
        }
        usable.extend((end > whole.offset).then_some(node));
        usable.into_iter().for_each(|node| self.shelve_on_device(node, shelf, tick));
    }

    /// Forgets the host frames that are wholly free, and returns the parts of each.
    pub(crate) fn take_idle_host_frames(&mut self) -> Vec<Vec<Part>> {
        let mut taken = Vec::new();
        self.host.0.retain(|_, frame| {
            let is_idle = frame.free == frame.size;
            taken.extend(is_idle.then(|| core::mem::take(&mut frame.parts)));
            !is_idle
        });
        taken
    }

    pub(crate) fn idle_host_bytes(&self) -> u64 {
        self.host.0.values().filter(|frame| frame.free == frame.size).map(|it| it.size).sum()
    }

    /// The free bytes that are kept off the shelves.
    pub(crate) fn withheld_host_bytes(&self) -> u64 {
        self.host.0.values().map(|frame| frame.free).sum()
    }

    /// Whether a hole on a shelf lies in host memory.
    pub(super) fn shelves_host_memory(&self, hole: Hole) -> bool {
        self.is_free(hole.node) && self.host.closed_in(hole).next().is_some()
    }
}
