//! The state of one virtual pool, and the helpers that serving, growing and releasing share.

use alloc::vec::Vec;

use super::frames::Frames;
use super::stitches::Stitches;
use crate::backing::device::Device;
use crate::backing::lane_set::LaneSet;
use crate::backing::spec::Spec;
use crate::pool::{Hole, Part, Range, Reach, SharedRange};
use crate::slab::Slab;
use crate::storage::{ComputeStorage, PageId};
use crate::stream::{Ask, Lanes};
use crate::sync::{Arc, ShortLock};

/// A frame or a stitch that has been evicted, and waits to be unmapped.
pub(super) enum Leaving {
    /// A frame, with the parts of holes that it was taken from. Once unmapping has begun,
    /// `is_mapped` is false and the frame can no longer be taken back.
    Frame {
        home: u64,
        parts: Vec<Part>,
        is_mapped: bool,
        /// The bytes that count as leaving, which are none for a frame in host memory.
        counted: u64,
    },
    Stitch {
        id: u64,
    },
}

pub(in crate::backing) struct Arena<S: ComputeStorage> {
    /// The storage's address range. It exists while there is a frame.
    pub(super) addresses: Option<PageId>,
    pub(super) spec: Spec,
    pub(super) lanes: Arc<Lanes<S::Resource>>,
    pub(super) range: SharedRange,
    pub(super) frames: Frames,
    pub(super) stitches: Stitches,
    /// The lanes that have the address range as their page.
    pub(super) members: LaneSet,
    /// By ticket.
    pub(super) leaving: Slab<Leaving>,
    /// The result of the last search for runs. It is kept so that the next one does not allocate.
    pub(super) runs: Vec<Hole>,
}

impl<S: ComputeStorage> Arena<S> {
    pub(in crate::backing) fn new(spec: Spec, lanes: Arc<Lanes<S::Resource>>) -> Self {
        Self {
            addresses: None,
            range: Arc::new(ShortLock::new(Range::new(spec.granule(), spec.frame_size()))),
            spec,
            lanes,
            frames: Frames::default(),
            stitches: Stitches::default(),
            members: LaneSet::default(),
            leaving: Slab::default(),
            runs: Vec::new(),
        }
    }

    /// Gives a lane the address range as its page. It does nothing if the lane already has it, or
    /// no range is reserved.
    pub(super) fn admit(&mut self, device: &Device<S>, lane: u32) {
        if let Some(id) = self.addresses.filter(|_| !self.members.contains(lane)) {
            let page = device.entry(id, 0, device.resolve_range(id), 0);
            self.lanes[lane].lock().stock.instance_mut(self.spec.number).set_range(Some(page));
            self.members.insert(lane);
        }
    }

    /// Fills `self.runs` with the runs of free memory that a request may use.
    pub(super) fn find_runs(&mut self, ask: &Ask<'_>, reach: Reach) {
        let mut range = self.range.lock();
        range.find_runs(ask.lane, ask.size, reach, &mut self.runs);
        if range.is_small(ask.size) && !reach.is_thorough {
            self.runs.retain(|&run| !range.is_kept_for_large(run));
        }
    }

    pub(super) fn close_if_empty(&mut self, device: &mut Device<S>) {
        if let Some(id) = self.addresses.take_if(|_| self.frames.is_empty()) {
            while let Some(lane) = self.members.pop() {
                self.lanes[lane].lock().stock.instance_mut(self.spec.number).set_range(None);
            }
            self.range.lock().close();
            device.release_range(id);
        }
    }
}
