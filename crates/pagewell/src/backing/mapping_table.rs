//! The table of a device's frames and address ranges, which records what is mapped where.
//!
//! This file has only the data. The storage calls that change it are in `mappings`.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use crate::slab::Slab;
use crate::storage::{MemoryKind, PageId};
use crate::sync::Arc;

/// The largest piece of scratch memory, in granules. See [`Memory::Scratch`].
const GRANULES_OF_SCRATCH: u64 = 16;

#[derive(Clone, Copy, Debug)]
#[cfg_attr(test, derive(Default))]
pub(crate) struct FrameKey(pub(super) u32);

/// Where the bytes of a frame are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Place {
    Device,
    /// On the host or discarded, until the wake.
    Asleep,
    /// On the host, because the device had no room for a request.
    Spilled,
    /// On the host, because the caller chose so.
    Offloaded,
}

impl Place {
    /// Whether the frame stays in host memory while the manager is awake.
    pub(super) fn is_host(self) -> bool {
        matches!(self, Self::Spilled | Self::Offloaded)
    }
}

/// The memory that a mapping of a frame can lead to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Memory {
    Device,
    Host,
    /// A few host frames that all discarded frames share during a sleep, so that a touch does no harm.
    Scratch,
}

pub(super) struct Mapping {
    pub(super) range: PageId,
    pub(super) offset: u64,
    pub(super) memory: Memory,
    /// The bytes that are mapped. They are the whole frame's, unless the manager sleeps.
    pub(super) bytes: u64,
}

impl Mapping {
    /// The offset in the range, and the size, of each of the storage's frames that are mapped here.
    pub(super) fn pieces(&self, granule: u64) -> Vec<(u64, u64)> {
        let sizes = match self.memory {
            Memory::Scratch => scratch_pieces(self.bytes, granule).collect(),
            _ => Vec::from_iter(Some(self.bytes).filter(|&bytes| bytes > 0)),
        };
        let mut end = self.offset;
        let place = |size| {
            end += size;
            (end - size, size)
        };
        sizes.into_iter().map(place).collect()
    }
}

/// The sizes of the pieces of scratch memory that add up to `bytes`, largest first.
pub(super) fn scratch_pieces(mut bytes: u64, granule: u64) -> impl Iterator<Item = u64> {
    core::iter::from_fn(move || {
        let size = granule << (bytes / granule).min(GRANULES_OF_SCRATCH).checked_ilog2()?;
        bytes -= size;
        Some(size)
    })
}

/// Host memory of the size of one frame. It has at least one of its two parts.
pub(crate) struct HostMemory<P> {
    pub(super) size: u64,
    /// `None` if the storage has no host frames.
    pub(super) frame: Option<P>,
    /// What copies go through: a range in which `frame` is mapped or, with no frame, a plain page.
    pub(super) window: Option<P>,
}

pub(super) struct Frame<P> {
    /// Its memory on the device. It has this in another place too while it is on its way back.
    pub(super) page: Option<P>,
    pub(super) host: Option<HostMemory<P>>,
    pub(super) place: Place,
    pub(super) pool: usize,
    pub(super) kind: MemoryKind,
    pub(super) size: u64,
    /// The storage made it for another process to open.
    pub(super) shareable: bool,
    pub(super) mappings: Vec<Mapping>,
    /// Each `SharedFrame` holds a clone, so the count tells whether another process may use the
    /// frame.
    pub(super) sharers: Option<Arc<()>>,
    /// The sleep, wake, offload or restore that is in progress moves this frame.
    pub(super) moves: bool,
    /// The start and size of each part whose bytes a move copies.
    pub(super) kept: Vec<(u64, u64)>,
}

impl<P> Frame<P> {
    pub(super) fn is_shared(&self) -> bool {
        self.sharers.as_ref().is_some_and(|it| Arc::strong_count(it) > 1)
    }

    pub(super) fn host_frame(&self) -> Option<&P> {
        self.host.as_ref()?.frame.as_ref()
    }

    /// The storage's frame that has the bytes. The manager must be awake.
    pub(super) fn holder(&self) -> (Memory, &P) {
        let holder = match self.place {
            Place::Device => self.page.as_ref().map(|page| (Memory::Device, page)),
            _ => self.host_frame().map(|frame| (Memory::Host, frame)),
        };
        holder.expect("the manager is awake")
    }
}

pub(super) struct Range<P> {
    pub(super) page: P,
    pub(super) frames: BTreeMap<u64, FrameKey>,
}

pub(super) struct Mappings<P> {
    pub(super) frames: Slab<Frame<P>>,
    pub(super) ranges: BTreeMap<PageId, Range<P>>,
    /// Host memory that no frame has, which is kept for the next move.
    pub(super) spares: Vec<HostMemory<P>>,
    /// The pieces of [`Memory::Scratch`] by size, and the granule that they are multiples of.
    pub(super) scratch: BTreeMap<u64, P>,
    pub(super) granule: u64,
    /// The bytes of all host memory, whatever has it.
    pub(super) bytes_on_host: u64,
}

impl<P> Default for Mappings<P> {
    fn default() -> Self {
        let (frames, ranges, spares, scratch) = Default::default();
        Self { frames, ranges, spares, scratch, granule: 1, bytes_on_host: 0 }
    }
}

impl<P> Mappings<P> {
    pub(super) fn add_frame(
        &mut self,
        page: Option<P>,
        pool: usize,
        kind: MemoryKind,
        size: u64,
    ) -> FrameKey {
        let frame = Frame {
            page,
            host: None,
            place: Place::Device,
            pool,
            kind,
            size,
            shareable: false,
            mappings: Vec::new(),
            sharers: None,
            moves: false,
            kept: Vec::new(),
        };
        FrameKey(self.frames.insert(frame))
    }

    pub(super) fn keys(&self, admit: impl Fn(&Frame<P>) -> bool) -> Vec<FrameKey> {
        self.frames.iter().filter(|(_, frame)| admit(frame)).map(|(key, _)| FrameKey(key)).collect()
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
