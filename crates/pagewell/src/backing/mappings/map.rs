//! Creates, maps, unmaps and releases frames and address ranges.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use crate::backing::device::{Device, Refusal};
use crate::backing::mapping_table::{Frame, FrameKey, Mapping, Mappings, Place, Range};
use crate::backing::spec::Spec;
use crate::storage::{ComputeStorage, MemoryKind, PageId, StorageError};

pub(super) fn create_frame<S: ComputeStorage>(
    storage: &S,
    kind: MemoryKind,
    size: u64,
    shareable: bool,
) -> Result<S::Page, StorageError> {
    match shareable {
        #[cfg(all(feature = "share", unix))]
        true => storage.create_shareable_frame(kind, size),
        _ => storage.create_frame(kind, size),
    }
}

impl<S: ComputeStorage> Device<S> {
    pub(in crate::backing) fn reserve_range(
        &mut self,
        kind: MemoryKind,
        size: u64,
    ) -> Result<PageId, StorageError> {
        let page = self.storage.reserve_range(kind, size)?;
        let id = self.next_page_id();
        self.mappings.ranges.insert(id, Range { page, frames: BTreeMap::new() });
        Ok(id)
    }

    pub(in crate::backing) fn resolve_range(&self, range: PageId) -> S::Resource {
        self.storage.resolve(&self.mappings.ranges[&range].page)
    }

    /// Releases a range that maps nothing.
    pub(in crate::backing) fn release_range(&mut self, id: PageId) {
        if let Some(range) = self.mappings.ranges.remove(&id) {
            self.storage.release(range.page);
            self.notices.released.push(id);
        }
    }

    pub(in crate::backing) fn acquire_frame(
        &mut self,
        pool: usize,
        kind: MemoryKind,
        size: u64,
        shareable: bool,
    ) -> Result<FrameKey, Refusal> {
        let page =
            self.acquire(pool, kind, size, |storage| create_frame(storage, kind, size, shareable))?;
        let key = self.mappings.add_frame(Some(page), pool, kind, size);
        self.mappings.frames[key.0].shareable = shareable;
        Ok(key)
    }

    /// Creates the frames for `start..end` of a range, with a boundary at each multiple of
    /// `largest`, on the device or as spilled ones. Returns the size and key of each. On failure it
    /// releases those that it created.
    pub(in crate::backing) fn acquire_frames(
        &mut self,
        spec: &Spec,
        (mut start, end): (u64, u64),
        largest: u64,
        place: Place,
    ) -> Result<Vec<(u64, FrameKey)>, Refusal> {
        let bytes = end - start;
        if bytes > self.allowed_in(place) {
            return Err(Refusal::Limit);
        } else if place == Place::Device
            && (self.room_within_margin(spec.number, spec.kind).is_some_and(|room| bytes > room)
                || bytes > largest.max(self.room()) && self.lacks(spec.kind, &spec.limits, bytes))
        {
            return Err(Refusal::Storage);
        }
        let mut frames = Vec::new();
        while start < end {
            let size = (start + 1).next_multiple_of(largest).min(end) - start;
            let created = match place {
                Place::Device => self.acquire_frame(spec.number, spec.kind, size, false),
                _ => self.acquire_host_frame(spec, size),
            };
            match created {
                Ok(key) => frames.push((size, key)),
                Err(refusal) => {
                    frames.into_iter().for_each(|(_, key)| self.release_frame(key));
                    return Err(refusal);
                }
            }
            start += size;
        }
        Ok(frames)
    }

    /// The bytes of new frames that the configuration still allows in a place.
    pub(in crate::backing) fn allowed_in(&self, place: Place) -> u64 {
        if place == Place::Device { self.budget.room() } else { self.spill.room() }
    }

    /// Releases a frame that is mapped nowhere.
    pub(in crate::backing) fn release_frame(&mut self, key: FrameKey) {
        let place = self.mappings.frames[key.0].place;
        self.set_place(key, Place::Device);
        let Frame { page, host, pool, size, .. } = self.mappings.frames.remove(key.0);
        match page {
            Some(page) => self.release(pool, size, page),
            None if place == Place::Asleep => {
                self.budget.wake(pool, size);
                self.budget.remove(pool, size);
            }
            None => {}
        }
        if let Some(host) = host {
            self.mappings.bytes_on_host -= size;
            host.release(&*self.storage).unwrap_or_else(|kept| self.add_spare(kept));
        }
    }

    /// Maps frames side by side, and on failure maps none. The manager must be awake.
    pub(in crate::backing) fn map(
        &mut self,
        id: PageId,
        mut offset: u64,
        keys: &[FrameKey],
    ) -> Result<(), StorageError> {
        let Mappings { frames, ranges, .. } = &mut self.mappings;
        let range = ranges.get_mut(&id).expect("the range exists");
        let page = |key: &FrameKey| frames[key.0].holder().1;
        self.storage.map(&range.page, offset, &keys.iter().map(page).collect::<Vec<_>>())?;
        for &key in keys {
            range.frames.insert(offset, key);
            let frame = &mut frames[key.0];
            let (memory, bytes) = (frame.holder().0, frame.size);
            frame.mappings.push(Mapping { range: id, offset, memory, bytes });
            offset += bytes;
        }
        Ok(())
    }

    /// Unmaps the frame that starts at `offset`.
    pub(in crate::backing) fn unmap(
        &mut self,
        id: PageId,
        offset: u64,
    ) -> Result<(), StorageError> {
        let key = self.mappings.ranges[&id].frames[&offset];
        let mappings = &self.mappings.frames[key.0].mappings;
        let at = mappings.iter().position(|it| (it.range, it.offset) == (id, offset));
        let at = at.expect("a frame lists its mappings");
        self.clear_mapping(key, at)?;
        self.mappings.frames[key.0].mappings.swap_remove(at);
        self.mappings.ranges.entry(id).and_modify(|range| _ = range.frames.remove(&offset));
        Ok(())
    }

    /// Unmaps whatever a frame's mapping with the index `at` leads to. After a failure it can be called
    /// again.
    pub(super) fn clear_mapping(&mut self, key: FrameKey, at: usize) -> Result<(), StorageError> {
        let Mappings { frames, ranges, granule, .. } = &mut self.mappings;
        let mapping = &mut frames[key.0].mappings[at];
        for (offset, size) in mapping.pieces(*granule).into_iter().rev() {
            self.storage.unmap(&ranges[&mapping.range].page, offset, size)?;
            mapping.bytes -= size;
            self.removals += 1;
        }
        Ok(())
    }

    /// Gives a peer access to the existing mappings. The storage does so itself for later ones.
    pub(crate) fn open_to_peer(&self, peer: u32) -> Result<(), StorageError> {
        let Mappings { frames, ranges, granule, .. } = &self.mappings;
        for mapping in frames.iter().flat_map(|(_, frame)| &frame.mappings) {
            for (offset, size) in mapping.pieces(*granule) {
                self.storage.open_to_peer(&ranges[&mapping.range].page, offset, size, peer)?;
            }
        }
        Ok(())
    }
}
