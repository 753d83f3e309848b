//! The address ranges and frames of growable buffers. The frames of a dropped buffer are cached for the next.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;

use super::device::{Device, Refusal};
use super::idle::{Cached, Idle, keep_oldest};
use super::interface::Backing;
use super::mapping_table::{FrameKey, Place};
use super::spec::{GROWABLE, Spec};
use crate::config::Strategy;
use crate::error::Error;
use crate::fences::Point;
use crate::request::{Lifetime, Request};
use crate::slab::Slab;
use crate::storage::{ComputeStorage, Limits, PageId, StorageError};
use crate::stream::{PageEntry, Tally};

const MAX_SPAN: u64 = 1 << 46;
/// The unused end of a buffer's last frame is wasted, so a frame is at most the buffer's length
/// divided by this.
const FRAMES_PER_BUFFER: u64 = 24;

struct GrowableRange {
    id: PageId,
    spec: Spec,
    /// The size of the range.
    span: u64,
    /// Mapped from the start of the range, each with its size.
    frames: Vec<(u64, FrameKey)>,
    mapped: u64,
    /// The bytes of the frames that the buffer needs. The rest are leaving.
    needed: u64,
    /// Identifies the latest resize, so that a departure from an earlier one can be ignored.
    epoch: u64,
}

#[derive(Clone, Copy)]
enum Leaving {
    /// The frames past the end of a buffer, unless it has been resized since.
    Surplus {
        key: u32,
        epoch: u64,
    },
    /// All of a buffer that has been dropped.
    Whole {
        key: u32,
    },
    Spare(Spare),
}

/// A frame that is mapped nowhere, and that no work touches.
#[derive(Clone, Copy)]
struct Spare {
    frame: FrameKey,
    size: u64,
    marked: bool,
}

#[derive(Default)]
pub(crate) struct Growable {
    ranges: Slab<GrowableRange>,
    leaving: Slab<Leaving>,
    resizes: u64,
    /// The cached frames, keyed by kind, size and a serial number.
    spares: BTreeMap<(u32, u64, u64), Spare>,
    spare_bytes: u64,
    spares_made: u64,
    /// The configuration lets frames be cached.
    pub(crate) caches: bool,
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
        let Request { kind, lifetime, .. } = *request;
        let spec = Spec { kind, lifetime, ..Spec::new(GROWABLE, Strategy::Direct, *limits) };
        let span = request.size.max(1).next_multiple_of(spec.granule());
        let id = device.reserve_range(request.kind, span)?;
        let resource = device.resolve_range(id);
        if !device.storage.address(&resource).is_multiple_of(request.align) {
            device.release_range(id);
            return Err(StorageError::Unsupported("that alignment for a growable buffer").into());
        }
        let key = self.ranges.insert(GrowableRange {
            id,
            spec,
            span,
            frames: Vec::new(),
            mapped: 0,
            needed: 0,
            epoch: 0,
        });
        Ok(device.entry(id, 0, resource, key))
    }

    pub(crate) fn lifetime(&self, key: u32) -> Lifetime {
        self.ranges[key].spec.lifetime
    }

    /// The bytes that a buffer must gain to hold `len`, at the least.
    pub(crate) fn lacks(&self, key: u32, len: u64) -> u64 {
        let buffer = &self.ranges[key];
        len.saturating_sub(buffer.mapped).next_multiple_of(buffer.spec.granule())
    }

    /// The part of `lacks` that cached frames cannot supply, and so needs new memory.
    pub(crate) fn growth(&self, key: u32, len: u64) -> u64 {
        let kind = self.ranges[key].spec.kind.bits();
        let mut spares =
            self.spares.range((kind, 0, 0)..=(kind, self.frame_size(key, len), u64::MAX));
        spares
            .try_fold(self.lacks(key, len), |lacks, (_, spare)| lacks.checked_sub(spare.size))
            .unwrap_or(0)
    }

    /// The size of the frames that a buffer gains on its way to `len`.
    fn frame_size(&self, key: u32, len: u64) -> u64 {
        let (granule, most) = (self.ranges[key].spec.granule(), self.ranges[key].spec.frame_size());
        most.min(granule << (len / granule / FRAMES_PER_BUFFER).max(1).ilog2())
    }

    pub(crate) fn spare_bytes(&self) -> u64 {
        self.spare_bytes
    }

    /// Maps cached frames of at most `largest` bytes at the end of a buffer, until it has `len` or none is left.
    fn map_spares<S: ComputeStorage>(
        &mut self,
        device: &mut Device<S>,
        (key, len): (u32, u64),
        largest: u64,
    ) -> Result<(), StorageError> {
        let buffer = &mut self.ranges[key];
        let kind = buffer.spec.kind.bits();
        while buffer.mapped < len
            && let last = (kind, largest.min(buffer.span - buffer.mapped), u64::MAX)
            && let Some((&place, &Spare { frame, size, .. })) =
                self.spares.range((kind, 0, 0)..=last).next_back()
        {
            device.map(buffer.id, buffer.mapped, &[frame])?;
            self.spares.remove(&place);
            self.spare_bytes -= size;
            buffer.frames.push((size, frame));
            buffer.mapped += size;
            device.budget.start_leaving(GROWABLE, size);
        }
        Ok(())
    }

    /// Maps enough frames for `len`. The new frames count as leaving until `resize` accepts them,
    /// so that they are released if the resize fails.
    fn grow<S: ComputeStorage>(
        &mut self,
        device: &mut Device<S>,
        (key, len, exact): (u32, u64, bool),
    ) -> Result<(), Refusal> {
        let (granule, frame) = (self.ranges[key].spec.granule(), self.frame_size(key, len));
        self.map_spares(device, (key, len), frame)?;
        let buffer = &mut self.ranges[key];
        if buffer.mapped < len {
            let end = len.next_multiple_of(if exact { granule } else { frame }).min(buffer.span);
            let frames =
                device.acquire_frames(&buffer.spec, (buffer.mapped, end), frame, Place::Device)?;
            let keys: Vec<_> = frames.iter().map(|(_, key)| *key).collect();
            if let Err(error) = device.map(buffer.id, buffer.mapped, &keys) {
                keys.into_iter().for_each(|key| device.release_frame(key));
                return Err(error.into());
            }
            buffer.frames.extend(frames);
            device
                .budget
                .start_leaving(GROWABLE, end - core::mem::replace(&mut buffer.mapped, end));
        }
        Ok(())
    }

    /// Resizes a buffer's mapping to hold `len`, and returns the bytes of the frames that it now
    /// needs. Growth is rounded up to a whole frame or, if `exact`, only to a granule. Surplus
    /// frames are released after the points that `users` returns.
    pub(crate) fn resize<S: ComputeStorage>(
        &mut self,
        device: &mut Device<S>,
        (key, len, exact): (u32, u64, bool),
        users: impl FnOnce() -> Vec<Point>,
    ) -> Result<u64, Refusal> {
        let grown = self.grow(device, (key, len, exact));
        let buffer = &mut self.ranges[key];
        let len = if grown.is_ok() { len } else { buffer.needed };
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
        grown.map(|()| needed)
    }

    fn unmap_down_to<S: ComputeStorage>(
        &mut self,
        device: &mut Device<S>,
        key: u32,
        keep: u64,
        caches: bool,
    ) -> Result<(), StorageError> {
        let buffer = &mut self.ranges[key];
        while let Some(&(size, frame)) = buffer.frames.last().filter(|_| buffer.mapped > keep) {
            device.unmap(buffer.id, buffer.mapped - size)?;
            buffer.mapped -= size;
            device.budget.stop_leaving(GROWABLE, size);
            buffer.frames.pop();
            if caches {
                self.spares_made += 1;
                self.spare_bytes += size;
                let place = (buffer.spec.kind.bits(), size, self.spares_made);
                self.spares.insert(place, Spare { frame, size, marked: false });
            } else {
                device.release_frame(frame);
            }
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
                    self.unmap_down_to(device, key, buffer.needed, false)?;
                }
            }
            Leaving::Whole { key } => {
                self.unmap_down_to(device, key, 0, self.caches)?;
                device.release_range(self.ranges.remove(key).id);
            }
            Leaving::Spare(Spare { frame, size, .. }) => {
                device.budget.stop_leaving(GROWABLE, size);
                device.release_frame(frame);
            }
        }
        self.leaving.remove(ticket);
        Ok(())
    }

    fn oldest_idle(&mut self, wanted: u64, admit: &dyn Fn(&Idle) -> bool) -> Vec<Idle> {
        let idle = self.spares.iter().map(|(&(.., key), &Spare { size, marked, .. })| Idle {
            pool: GROWABLE,
            key,
            size,
            freed_at: 0,
            marked,
            preallocated: false,
            would_block: false,
        });
        let mut found = idle.filter(admit).collect();
        keep_oldest(&mut found, wanted);
        found
    }

    fn mark(&mut self) -> Vec<Point> {
        self.spares.values_mut().for_each(|spare| spare.marked = true);
        Vec::new()
    }

    fn evict(&mut self, device: &mut Device<S>, pages: &[Idle]) -> u64 {
        let keys: BTreeSet<u64> = pages.iter().map(|idle| idle.key).collect();
        self.spares.retain(|(.., key), spare| {
            if keys.contains(key) {
                self.spare_bytes -= spare.size;
                device.depart(
                    GROWABLE,
                    self.leaving.insert(Leaving::Spare(*spare)),
                    spare.size,
                    Vec::new(),
                );
            }
            !keys.contains(key)
        });
        keys.len() as u64
    }

    fn cached(&self, _: &Tally) -> Cached {
        Cached { bytes: self.spare_bytes, pages: self.spares.len() as u64, preallocated_bytes: 0 }
    }

    fn visit_cached(&self, visit: &mut dyn FnMut(u64)) {
        self.spares.values().for_each(|spare| visit(spare.size));
    }

    fn unlisted_bytes(&self) -> u64 {
        self.spare_bytes
    }
}
