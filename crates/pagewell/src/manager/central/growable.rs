//! The address ranges and frames of growable buffers.

use alloc::vec::Vec;

use super::frame_sizes::FrameSizes;
use super::retire::Item;
use super::{Central, GROWABLE, Refusal};
use crate::error::Error;
use crate::manager::lane::slot::SlotRef;
use crate::manager::lane::{Backing, PageEntry};
use crate::request::Request;
use crate::storage::{ComputeStorage, Limits, MemoryKind, PageId, StorageError};

pub(super) struct Strip<S: ComputeStorage> {
    id: PageId,
    range: S::Page,
    kind: MemoryKind,
    sizes: FrameSizes,
    /// The size of the range.
    span: u64,
    /// Mapped from the start of the range, each with its size.
    frames: Vec<(u64, S::Page)>,
    mapped: u64,
    /// The bytes of the frames that the buffer needs. The rest wait to be released.
    needed: u64,
    /// Unique to the last resize.
    epoch: u64,
}

impl<S: ComputeStorage> Central<S> {
    /// Makes an empty buffer that can grow to the size of `request`. Returns its slot and its key.
    pub(crate) fn add_growable(
        &mut self,
        request: &Request<'_>,
        limits: &Limits,
    ) -> Result<(SlotRef<S>, u32), Error> {
        let sizes = FrameSizes::of(limits);
        let too_large = Error::TooLarge { requested: request.size, largest: 1 << 46 };
        let span = Some(request.size.max(1))
            .filter(|&size| size <= 1 << 46)
            .ok_or(too_large)?
            .next_multiple_of(sizes.granule);
        let range = self.storage.reserve_range(request.kind, span)?;
        let resource = self.storage.resolve(&range);
        if self.storage.address(&resource) % request.align != 0 {
            self.storage.release(range);
            return Err(StorageError::Unsupported("that alignment for a growable buffer").into());
        }
        let id = self.next_page_id();
        let strip = Strip {
            id,
            range,
            kind: request.kind,
            sizes,
            span,
            frames: Vec::new(),
            mapped: 0,
            needed: 0,
            epoch: 0,
        };
        let key = self.growables.insert(strip);
        let page = PageEntry::new(&*self.storage, id, 0, resource, Backing::Growable(key));
        Ok((self.allocate_whole(GROWABLE, &Request { size: 0, ..*request }, page), key))
    }

    /// The bytes that a buffer must gain to hold `len`, at the least.
    pub(crate) fn growable_lacks(&self, key: u32, len: u64) -> u64 {
        let strip = &self.growables[key];
        len.saturating_sub(strip.mapped).next_multiple_of(strip.sizes.granule)
    }

    /// Maps what `len` needs, and lets go of what it does not.
    pub(crate) fn resize_growable(
        &mut self,
        slot: SlotRef<S>,
        key: u32,
        len: u64,
        frugal: bool,
    ) -> Result<(), Refusal> {
        let lacks = self.growable_lacks(key, len);
        if lacks > 0 {
            let strip = &self.growables[key];
            let growth = strip.sizes.for_buffer(len);
            let total = growth.total(lacks, frugal).min(strip.span - strip.mapped);
            let frames = self.create_frames(GROWABLE, strip.kind, total, growth.frame)?;
            let strip = &mut self.growables[key];
            if let Err(error) = self.storage.map(
                &strip.range,
                strip.mapped,
                &frames.iter().map(|(_, page)| page).collect::<Vec<_>>(),
            ) {
                self.drop_frames(GROWABLE, frames);
                return Err(error.into());
            }
            strip.frames.extend(frames);
            strip.mapped += total;
            self.count_leaving(GROWABLE, total);
        }
        let epoch = self.next_page_id().get();
        let strip = &mut self.growables[key];
        let mut needed = strip.mapped;
        for (size, _) in strip.frames.iter().rev() {
            if needed - size < len {
                break;
            }
            needed -= size;
        }
        let (before, surplus) =
            (core::mem::replace(&mut strip.needed, needed), strip.mapped > needed);
        strip.epoch = epoch;
        self.count_leaving(GROWABLE, before);
        self.count_left(GROWABLE, needed);

        let mut state = slot.lane().lock();
        let mut data = *state.slots.data(slot);
        state.count_out(slot, &data);
        data.block.size = needed;
        *state.slots.data(slot) = data;
        state.slots.set_len(slot, len);
        state.count_in(slot, &data);
        let instance = &mut state.pools[GROWABLE];
        instance.pages[data.block.page].size = needed;
        instance.owned = instance.owned - before + needed;
        let streams = state
            .holds
            .streams_to_fence(slot)
            .map(|others| [others, alloc::vec![slot.lane().index]].concat());
        drop(state);
        if surplus {
            self.defer(self.points(streams), Item::Surplus { strip: key, epoch });
        }
        Ok(())
    }

    pub(super) fn release_surplus(&mut self, key: u32, epoch: u64) -> Result<(), StorageError> {
        match self.growables.get(key) {
            Some(strip) if strip.epoch == epoch => self.unmap_down_to(key, strip.needed),
            _ => Ok(()),
        }
    }

    /// Releases all of a buffer that has been dropped. After a failure it can be called again.
    pub(super) fn release_strip(&mut self, key: u32) -> Result<(), StorageError> {
        self.unmap_down_to(key, 0)?;
        let strip = self.growables.remove(key);
        self.released.push(strip.id);
        self.storage.release(strip.range);
        Ok(())
    }

    fn unmap_down_to(&mut self, key: u32, keep: u64) -> Result<(), StorageError> {
        while self.growables[key].mapped > keep {
            let strip = &mut self.growables[key];
            let size = strip.frames.last().map_or(0, |(size, _)| *size);
            self.storage.unmap(&strip.range, strip.mapped - size, size)?;
            strip.mapped -= size;
            let frame = strip.frames.pop();
            self.count_left(GROWABLE, size);
            self.drop_frames(GROWABLE, frame);
        }
        Ok(())
    }
}
