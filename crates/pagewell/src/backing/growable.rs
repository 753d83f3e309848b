//! The address ranges and frames of growable buffers.

use alloc::vec::Vec;

use super::frame_sizes::FrameSizes;
use super::mappings::FrameKey;
use super::{Backing, Device, GROWABLE, Refusal};
use crate::error::Error;
use crate::fences::Point;
use crate::request::{Lifetime, Request};
use crate::slab::Slab;
use crate::storage::{ComputeStorage, Limits, MemoryKind, PageId, StorageError};
use crate::stream::PageEntry;

const MAX_SPAN: u64 = 1 << 46;

struct GrowableRange {
    id: PageId,
    kind: MemoryKind,
    lifetime: Lifetime,
    sizes: FrameSizes,
    /// The size of the range.
    span: u64,
    /// Mapped from the start of the range, each with its size.
    frames: Vec<(u64, FrameKey)>,
    mapped: u64,
    /// The bytes of the frames that the buffer needs. The rest are leaving.
    needed: u64,
    /// Unique to the last resize.
    epoch: u64,
}

#[derive(Clone, Copy)]
enum Leaving {
    /// The frames past the end of a buffer, unless it has been resized since.
    Surplus { key: u32, epoch: u64 },
    /// All of a buffer that has been dropped.
    Whole { key: u32 },
}

#[derive(Default)]
pub(crate) struct Growable {
    ranges: Slab<GrowableRange>,
    leaving: Slab<Leaving>,
    resizes: u64,
}

impl Growable {
    /// Makes the page of an empty buffer that can grow to the size of `request`. Its ticket is the
    /// buffer's key.
    pub(crate) fn add<S: ComputeStorage>(
        &mut self,
        device: &mut Device<S>,
        request: &Request<'_>,
        limits: &Limits,
    ) -> Result<PageEntry<S::Resource>, Error> {
        if request.size > MAX_SPAN {
            return Err(Error::TooLarge { requested: request.size, largest: MAX_SPAN });
        }
        let sizes = FrameSizes::of(limits);
        let span = request.size.max(1).next_multiple_of(sizes.granule);
        let id = device.reserve_range(request.kind, span)?;
        let resource = device.resolve_range(id);
        if !device.storage.address(&resource).is_multiple_of(request.align) {
            device.release_range(id);
            return Err(StorageError::Unsupported("that alignment for a growable buffer").into());
        }
        let key = self.ranges.insert(GrowableRange {
            id,
            kind: request.kind,
            lifetime: request.lifetime,
            sizes,
            span,
            frames: Vec::new(),
            mapped: 0,
            needed: 0,
            epoch: 0,
        });
        Ok(device.entry(id, 0, resource, key))
    }

    pub(crate) fn lifetime(&self, key: u32) -> Lifetime {
        self.ranges[key].lifetime
    }

    /// The bytes that a buffer must gain to hold `len`, at the least.
    pub(crate) fn lacks(&self, key: u32, len: u64) -> u64 {
        let buffer = &self.ranges[key];
        len.saturating_sub(buffer.mapped).next_multiple_of(buffer.sizes.granule)
    }

    /// Maps what `len` needs, rounded up unless `exact`, and returns the bytes of those frames. The
    /// frames that it does not need depart after the points that `users` gives.
    pub(crate) fn resize<S: ComputeStorage>(
        &mut self,
        device: &mut Device<S>,
        (key, len, exact): (u32, u64, bool),
        users: impl FnOnce() -> Vec<Point>,
    ) -> Result<u64, Refusal> {
        let lacks = self.lacks(key, len);
        let buffer = &mut self.ranges[key];
        if lacks > 0 {
            let growth = buffer.sizes.for_buffer(len);
            let total = growth.batch(lacks, exact).total.min(buffer.span - buffer.mapped);
            let frames = device.acquire_frames(GROWABLE, buffer.kind, growth.batch(total, true))?;
            let keys: Vec<_> = frames.iter().map(|(_, key)| *key).collect();
            if let Err(error) = device.map(buffer.id, buffer.mapped, &keys) {
                keys.into_iter().for_each(|key| device.release_frame(key));
                return Err(error.into());
            }
            buffer.frames.extend(frames);
            buffer.mapped += total;
            device.budget.start_leaving(GROWABLE, total);
        }
        let mut needed = buffer.mapped;
        for (size, _) in buffer.frames.iter().rev() {
            if needed - size < len {
                break;
            }
            needed -= size;
        }
        device.budget.start_leaving(GROWABLE, core::mem::replace(&mut buffer.needed, needed));
        device.budget.stop_leaving(GROWABLE, needed);
        self.resizes += 1;
        buffer.epoch = self.resizes;
        if buffer.mapped > needed {
            let ticket = self.leaving.insert(Leaving::Surplus { key, epoch: buffer.epoch });
            device.depart(GROWABLE, ticket, 0, users());
        }
        Ok(needed)
    }

    fn unmap_down_to<S: ComputeStorage>(
        &mut self,
        device: &mut Device<S>,
        key: u32,
        keep: u64,
    ) -> Result<(), StorageError> {
        let buffer = &mut self.ranges[key];
        while let Some(&(size, frame)) = buffer.frames.last().filter(|_| buffer.mapped > keep) {
            device.unmap(buffer.id, buffer.mapped - size)?;
            buffer.mapped -= size;
            device.budget.stop_leaving(GROWABLE, size);
            device.release_frame(frame);
            buffer.frames.pop();
        }
        Ok(())
    }
}

impl<S: ComputeStorage> Backing<S> for Growable {
    fn depart(&mut self, device: &mut Device<S>, lane: u32, page: PageEntry<S::Resource>) {
        let ticket = self.leaving.insert(Leaving::Whole { key: page.ticket });
        let points = alloc::vec![Point { lane, tick: page.freed_at() }];
        device.depart(GROWABLE, ticket, page.size, points);
    }

    fn release(&mut self, device: &mut Device<S>, ticket: u32) -> Result<(), StorageError> {
        match self.leaving[ticket] {
            Leaving::Surplus { key, epoch } => {
                if let Some(buffer) = self.ranges.get(key).filter(|buffer| buffer.epoch == epoch) {
                    self.unmap_down_to(device, key, buffer.needed)?;
                }
            }
            Leaving::Whole { key } => {
                self.unmap_down_to(device, key, 0)?;
                device.release_range(self.ranges.remove(key).id);
            }
        }
        self.leaving.remove(ticket);
        Ok(())
    }
}
