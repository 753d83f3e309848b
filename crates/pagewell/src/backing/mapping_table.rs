//! The table of a device's frames and address ranges, which records what is mapped where.
//!
//! This file has only the data. The storage calls that change it are in `mappings`.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use crate::slab::Slab;
use crate::storage::{MemoryKind, PageId};
use crate::sync::Arc;

#[derive(Clone, Copy, Debug)]
#[cfg_attr(test, derive(Default))]
pub(crate) struct FrameKey(pub(super) u32);

pub(super) struct Mapping {
    pub(super) range: PageId,
    pub(super) offset: u64,
    /// False while the manager sleeps.
    pub(super) present: bool,
}

pub(super) struct Frame<P> {
    /// `None` while the manager sleeps.
    pub(super) page: Option<P>,
    pub(super) pool: usize,
    pub(super) kind: MemoryKind,
    pub(super) size: u64,
    /// The storage made it for another process to open.
    pub(super) shareable: bool,
    pub(super) mappings: Vec<Mapping>,
    /// Each `SharedFrame` holds a clone, so the count tells whether another process may use the
    /// frame.
    pub(super) sharers: Option<Arc<()>>,
    /// The present sleep releases this frame. A frame that was shared when the sleep began stays.
    pub(super) sleeps: bool,
    /// The parts that are kept on the host during a sleep.
    pub(super) saved: Vec<Saved>,
    /// A sleep has released the frame's memory, and the saved parts are not yet known to be
    /// restored.
    pub(super) emptied: bool,
}

pub(super) struct Range<P> {
    pub(super) page: P,
    pub(super) frames: BTreeMap<u64, FrameKey>,
}

/// A part of a frame that is saved during a sleep, and its position in the host pages.
#[derive(Clone, Copy)]
pub(super) struct Saved {
    pub(super) start: u64,
    pub(super) size: u64,
    pub(super) position: u64,
}

pub(super) struct Mappings<P> {
    pub(super) frames: Slab<Frame<P>>,
    pub(super) ranges: BTreeMap<PageId, Range<P>>,
    /// The pages of host memory in which a sleep saves contents, each with its size. They are
    /// addressed as one buffer, laid end to end.
    pub(super) host_pages: Vec<(u64, P)>,
}

impl<P> Default for Mappings<P> {
    fn default() -> Self {
        Self { frames: Slab::default(), ranges: BTreeMap::new(), host_pages: Vec::new() }
    }
}

impl<P> Mappings<P> {
    pub(super) fn add_frame(
        &mut self,
        page: P,
        pool: usize,
        kind: MemoryKind,
        size: u64,
    ) -> FrameKey {
        let (page, mappings, saved) = (Some(page), Vec::new(), Vec::new());
        let frame = Frame {
            page,
            pool,
            kind,
            size,
            shareable: false,
            mappings,
            sharers: None,
            sleeps: false,
            saved,
            emptied: false,
        };
        FrameKey(self.frames.insert(frame))
    }

    /// The frames behind `start..end` of a range, each with its offset. A plain page has none.
    pub(super) fn behind(
        &self,
        range: PageId,
        start: u64,
        end: u64,
    ) -> impl Iterator<Item = (u64, FrameKey)> {
        self.ranges.get(&range).filter(|_| start < end).into_iter().flat_map(move |range| {
            let first = range.frames.range(..=start).next_back().map_or(start, |(at, _)| *at);
            range.frames.range(first..end).map(|(at, key)| (*at, *key))
        })
    }
}
