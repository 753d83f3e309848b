//! Creates, maps, unmaps and releases frames and address ranges.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use crate::backing::device::{Device, Refusal};
use crate::backing::mapping_table::{Frame, FrameKey, Mapping, Mappings, Range};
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
        let key = self.mappings.add_frame(page, pool, kind, size);
        self.mappings.frames[key.0].shareable = shareable;
        Ok(key)
    }

    /// Creates the frames for `start..end` of a range, with a boundary at each multiple of
    /// `largest`. Returns the size and key of each. On failure it releases those that it created.
    pub(in crate::backing) fn acquire_frames(
        &mut self,
        spec: &Spec,
        (mut start, end): (u64, u64),
        largest: u64,
    ) -> Result<Vec<(u64, FrameKey)>, Refusal> {
        if end - start > self.budget.room() {
            return Err(Refusal::Limit);
        } else if end - start > largest.max(self.room())
            && self.lacks(spec.kind, &spec.limits, end - start)
        {
            return Err(Refusal::Storage);
        }
        let mut frames = Vec::new();
        while start < end {
            let size = (start + 1).next_multiple_of(largest).min(end) - start;
            match self.acquire_frame(spec.number, spec.kind, size, false) {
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

    /// Releases a frame that is mapped nowhere.
    pub(in crate::backing) fn release_frame(&mut self, key: FrameKey) {
        match self.mappings.frames.remove(key.0) {
            Frame { page: Some(page), pool, size, .. } => self.release(pool, size, page),
            Frame { page: None, pool, size, .. } => {
                self.budget.wake(pool, size);
                self.budget.remove(pool, size);
            }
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
        let page = |key: &FrameKey| frames[key.0].page.as_ref().expect("the manager is awake");
        self.storage.map(&range.page, offset, &keys.iter().map(page).collect::<Vec<_>>())?;
        for &key in keys {
            range.frames.insert(offset, key);
            frames[key.0].mappings.push(Mapping { range: id, offset, present: true });
            offset += frames[key.0].size;
        }
        Ok(())
    }

    /// Unmaps the frame that starts at `offset`.
    pub(in crate::backing) fn unmap(
        &mut self,
        id: PageId,
        offset: u64,
    ) -> Result<(), StorageError> {
        let range = self.mappings.ranges.get_mut(&id).expect("the range exists");
        let frame = &mut self.mappings.frames[range.frames[&offset].0];
        let at = frame.mappings.iter().position(|it| (it.range, it.offset) == (id, offset));
        let at = at.expect("a frame lists its mappings");
        if frame.mappings[at].present {
            self.storage.unmap(&range.page, offset, frame.size)?;
            self.removals += 1;
        }
        frame.mappings.swap_remove(at);
        range.frames.remove(&offset);
        Ok(())
    }

    /// Gives a peer access to the existing mappings. The storage does so itself for later ones.
    pub(crate) fn open_to_peer(&self, peer: u32) -> Result<(), StorageError> {
        for (_, frame) in self.mappings.frames.iter() {
            for mapping in frame.mappings.iter().filter(|mapping| mapping.present) {
                let range = &self.mappings.ranges[&mapping.range].page;
                self.storage.open_to_peer(range, mapping.offset, frame.size, peer)?;
            }
        }
        Ok(())
    }
}
