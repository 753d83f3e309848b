//! Vacant addresses: where new frames go, and what released frames leave behind.
//!
//! The pool grows outwards from the middle of the range, upwards for large requests and downwards
//! for small ones. That keeps the two kinds apart even while the pool only grows.

use alloc::vec::Vec;

use super::{NONE, Part, Range, Reach, SMALL, VACANT};
use crate::pool::Hole;

/// A pool that has reached this many usual frames grows by whole frames. That saves storage calls,
/// and the unused end of one frame is small beside such a pool.
const FRAMES_OF_LARGE_POOL: u64 = 16;

/// A place to grow: a stretch of vacant addresses, and the end of it at which frames are added.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Site {
    vacancy: Hole,
    grows_down: bool,
    /// The free bytes next to that end, which the new frames would extend into one run.
    pub(crate) beside: u64,
}

impl Site {
    pub(crate) fn room(&self) -> u64 {
        self.vacancy.size
    }

    /// The addresses for `bytes` of new frames. Their far edge is rounded outwards to a multiple of
    /// `unit`, but stays within the vacancy.
    pub(crate) fn addresses(&self, bytes: u64, unit: u64) -> Hole {
        let (mut offset, mut end) = (self.vacancy.offset, self.vacancy.end());
        if self.grows_down {
            offset = offset.max(end.saturating_sub(bytes) / unit * unit);
        } else {
            end = end.min((offset + bytes).next_multiple_of(unit));
        }
        Hole { offset, size: end - offset, ..self.vacancy }
    }
}

impl Range {
    /// Gives the range `size` vacant addresses. It must be closed.
    pub(crate) fn open(&mut self, size: u64) {
        self.first_node = self.index.add_used(VACANT, size);
        self.size = size;
        self.ages.restart(self.middle());
        self.vacate_node(self.first_node);
    }

    /// Forgets the addresses, all of which are vacant.
    pub(crate) fn close(&mut self) {
        let first = core::mem::replace(&mut self.first_node, NONE);
        let sides: Vec<Hole> = self.index.nodes_from(first).collect();
        sides.iter().for_each(|side| _ = self.index.take(side.node, side.size));
        sides.iter().for_each(|side| _ = self.put(side.node, VACANT, 0));
        self.index.remove_page(first);
        self.size = 0;
        self.zone = self.usual_frame;
    }

    fn middle(&self) -> u64 {
        self.size / 2 / self.usual_frame * self.usual_frame
    }

    /// Whether the pool is large enough to grow by whole frames of the usual size.
    pub(crate) fn grows_by_frames(&self) -> bool {
        self.mapped / FRAMES_OF_LARGE_POOL >= self.usual_frame
    }

    /// Chooses where to add `bytes` of frames for a request of `size`. It takes the best-fitting
    /// vacancy on the request's side of the middle or, if none fits, the largest on either side. A
    /// closed range returns an unbounded vacancy, since it will be opened for the growth.
    pub(crate) fn site(&mut self, lane: u32, size: u64, bytes: u64, reach: Reach) -> Option<Site> {
        if self.first_node == NONE {
            let vacancy = Hole { node: NONE, offset: 0, size: u64::MAX / 2 };
            return Some(Site { vacancy, grows_down: false, beside: 0 });
        }
        self.index.prepare();
        let largest = |shelf| self.index.holes_from_largest(shelf).next();
        let side = VACANT | u32::from(self.is_small(size));
        let vacancy =
            self.index.find(side, bytes).map(|node| self.index.range(node)).or_else(|| {
                largest(side ^ SMALL).into_iter().chain(largest(side)).max_by_key(|hole| hole.size)
            })?;
        let grows_down = self.index.shelf(vacancy.node) & SMALL != 0;
        let neighbour = self.index.neighbours(vacancy.node)[usize::from(grows_down)];
        let belongs = |node| self.is_within(node, lane, reach);
        let run = belongs(neighbour).then(|| self.run_around(neighbour, belongs, |_| ()));
        Some(Site { vacancy, grows_down, beside: run.map_or(0, |run| run.size) })
    }

    /// Notes that frames have been mapped at `addresses`, which came from a [`Site`]. They become a
    /// hole on the shelf of `lane`, in the half for requests of `size`.
    pub(crate) fn fill(&mut self, addresses: Hole, lane: u32, size: u64) {
        let node = self.index.take_at(addresses.node, addresses.offset, addresses.size).token;
        let shelf = self.members[lane as usize].source | u32::from(self.is_small(size));
        self.ages.cover(addresses);
        self.mapped += addresses.size;
        self.free += addresses.size;
        self.put(node, shelf, 0);
        self.note_old_hole(shelf);
    }

    /// Notes that frames of up to `size` bytes are being added.
    pub(crate) fn note_frame_size(&mut self, size: u64) {
        self.zone = self.zone.max(size);
    }

    /// The frame behind `parts` has been released.
    pub(crate) fn vacate(&mut self, parts: &[Part]) {
        for part in parts {
            self.mapped -= part.range.size;
            self.vacate_node(part.range.node);
        }
    }

    fn vacate_node(&mut self, node: u32) {
        let (range, middle) = (self.index.range(node), self.middle());
        if range.offset < middle && middle < range.end() {
            let upper = self.index.split_used(node, middle);
            self.put(upper, VACANT, 0);
        }
        self.put(node, VACANT | u32::from(range.offset < middle), 0);
    }
}
