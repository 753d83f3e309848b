//! The address ranges and frames of growable buffers.

use alloc::vec::Vec;

use super::frame_sizes::FrameSizes;
use super::{Backing, Device, GROWABLE, Refusal};
use crate::error::Error;
use crate::fences::Point;
use crate::request::Request;
use crate::slab::Slab;
use crate::storage::{ComputeStorage, Limits, MemoryKind, PageId, StorageError};
use crate::stream::PageEntry;

const MAX_SPAN: u64 = 1 << 46;

struct GrowableRange<S: ComputeStorage> {
    id: PageId,
    range: S::Page,
    kind: MemoryKind,
    sizes: FrameSizes,
    /// The size of the range.
    span: u64,
    /// Mapped from the start of the range, each with its size.
    frames: Vec<(u64, S::Page)>,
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

pub(crate) struct Growable<S: ComputeStorage> {
    ranges: Slab<GrowableRange<S>>,
    leaving: Slab<Leaving>,
    resizes: u64,
}

impl<S: ComputeStorage> Default for Growable<S> {
    fn default() -> Self {
        Self { ranges: Slab::default(), leaving: Slab::default(), resizes: 0 }
    }
}

impl<S: ComputeStorage> Growable<S> {
    /// Makes the page of an empty buffer that can grow to the size of `request`. Its ticket is the
    /// buffer's key.
    pub(crate) fn add(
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
        let range = device.storage.reserve_range(request.kind, span)?;
        let resource = device.storage.resolve(&range);
        if device.storage.address(&resource) % request.align != 0 {
            device.storage.release(range);
            return Err(StorageError::Unsupported("that alignment for a growable buffer").into());
        }
        let id = device.next_page_id();
        let key = self.ranges.insert(GrowableRange {
            id,
            range,
            kind: request.kind,
            sizes,
            span,
            frames: Vec::new(),
            mapped: 0,
            needed: 0,
            epoch: 0,
        });
        Ok(device.entry(id, 0, resource, key))
    }

    /// The bytes that a buffer must gain to hold `len`, at the least.
    pub(crate) fn lacks(&self, key: u32, len: u64) -> u64 {
        let buffer = &self.ranges[key];
        len.saturating_sub(buffer.mapped).next_multiple_of(buffer.sizes.granule)
    }

    /// Maps what `len` needs, rounded up unless `exact`, and returns the bytes of those frames. The
    /// frames that it does not need depart after the points that `users` gives.
    pub(crate) fn resize(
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
            let pages: Vec<_> = frames.iter().map(|(_, page)| page).collect();
            if let Err(error) = device.storage.map(&buffer.range, buffer.mapped, &pages) {
                device.release(GROWABLE, frames);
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

    fn unmap_down_to(
        &mut self,
        device: &mut Device<S>,
        key: u32,
        keep: u64,
    ) -> Result<(), StorageError> {
        let buffer = &mut self.ranges[key];
        while let Some(&(size, _)) = buffer.frames.last().filter(|_| buffer.mapped > keep) {
            device.storage.unmap(&buffer.range, buffer.mapped - size, size)?;
            buffer.mapped -= size;
            device.budget.stop_leaving(GROWABLE, size);
            device.release(GROWABLE, buffer.frames.pop());
        }
        Ok(())
    }
}

impl<S: ComputeStorage> Backing<S> for Growable<S> {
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
                let buffer = self.ranges.remove(key);
                device.notices.released.push(buffer.id);
                device.storage.release(buffer.range);
            }
        }
        self.leaving.remove(ticket);
        Ok(())
    }
}
