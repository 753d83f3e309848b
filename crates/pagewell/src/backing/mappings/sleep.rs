//! Releases the memory of frames and creates it again, and plans the copies that keep their bytes.

use alloc::vec::Vec;

use super::map::create_frame;
use crate::backing::device::Device;
use crate::backing::mapping_table::{FrameKey, Saved};
use crate::storage::{ComputeStorage, CopyRange, PageId, StorageError};
use crate::sync::Arc;

/// Frames are copied in groups of about this many bytes, so that the driver's calls for one group
/// overlap with the copies of the next.
const GROUP_BYTES: u64 = 256 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    ToHost,
    ToDevice,
}

impl<S: ComputeStorage> Device<S> {
    /// Decides which frames the sleep will release, and assigns space in the host pages to the
    /// contents that it must save. Each of `stretches` is a page, an offset and a size; only the
    /// parts that lie in released frames need saving. Returns the total bytes to save.
    pub(crate) fn plan_saves(
        &mut self,
        stretches: impl Iterator<Item = (PageId, u64, u64)>,
    ) -> u64 {
        let table = &mut self.mappings;
        for frame in table.frames.values_mut() {
            frame.sleeps = frame.sharers.as_ref().is_none_or(|it| Arc::strong_count(it) == 1);
        }
        let mut parts = Vec::new();
        for (range, start, size) in stretches {
            parts.extend(table.behind(range, start, start + size).map(|(at, key)| {
                (key.0, start.saturating_sub(at), (start + size - at).min(table.frames[key.0].size))
            }));
        }
        parts.retain(|(key, ..)| table.frames[*key].sleeps);
        parts.sort_unstable();
        let mut position = 0;
        for (key, start, end) in parts {
            let saved = &mut table.frames[key].saved;
            match saved.last_mut().filter(|last| last.start + last.size == start) {
                Some(last) => last.size += end - start,
                None => saved.push(Saved { start, size: end - start, position }),
            }
            position += end - start;
        }
        position
    }

    /// The frames that a sleep releases. Returns those with contents to save, in groups of about
    /// `GROUP_BYTES`, and then the rest.
    pub(crate) fn sleepers(&self) -> (Vec<Vec<FrameKey>>, Vec<FrameKey>) {
        let (mut groups, mut rest, mut room) = (Vec::<Vec<FrameKey>>::new(), Vec::new(), 0u64);
        for (key, frame) in self.mappings.frames.iter().filter(|(_, frame)| frame.sleeps) {
            let bytes: u64 = frame.saved.iter().map(|saved| saved.size).sum();
            match groups.last_mut() {
                _ if bytes == 0 => rest.push(FrameKey(key)),
                Some(group) if room > 0 => group.push(FrameKey(key)),
                _ => {
                    groups.push(alloc::vec![FrameKey(key)]);
                    room = GROUP_BYTES;
                }
            }
            room = room.saturating_sub(bytes);
        }
        (groups, rest)
    }

    /// The copies that save these frames, or that restore those which were emptied.
    pub(crate) fn copies(
        &self,
        keys: &[FrameKey],
        direction: Direction,
    ) -> Vec<CopyRange<S::Resource>> {
        let (table, mut copies) = (&self.mappings, Vec::new());
        let frames = keys.iter().map(|key| &table.frames[key.0]);
        for frame in frames.filter(|frame| frame.emptied == (direction == Direction::ToDevice)) {
            let Some(mapping) = frame.mappings.first() else { continue };
            let range = self.resolve_range(mapping.range);
            for saved in &frame.saved {
                let mut base = 0;
                for (size, page) in &table.host_pages {
                    let first = saved.position.max(base);
                    let len = (saved.position + saved.size).min(base + size).saturating_sub(first);
                    if len > 0 {
                        let offset = mapping.offset + saved.start + (first - saved.position);
                        let (device, host) =
                            ((range.clone(), offset), (self.storage.resolve(page), first - base));
                        copies.push(match direction {
                            Direction::ToHost => CopyRange::new(device, host, len),
                            Direction::ToDevice => CopyRange::new(host, device, len),
                        });
                    }
                    base += size;
                }
            }
        }
        copies
    }

    /// Unmaps a frame everywhere and releases its memory. After a failure it can be called again.
    pub(crate) fn empty_frame(&mut self, key: FrameKey) -> Result<(), StorageError> {
        let frame = &mut self.mappings.frames[key.0];
        for mapping in frame.mappings.iter_mut().filter(|mapping| mapping.present) {
            self.storage.unmap(
                &self.mappings.ranges[&mapping.range].page,
                mapping.offset,
                frame.size,
            )?;
            mapping.present = false;
        }
        if let Some(page) = frame.page.take() {
            self.storage.release(page);
            self.budget.sleep(frame.pool, frame.size);
            self.activity.pages_released += 1;
        }
        frame.emptied = true;
        Ok(())
    }

    /// Gives a frame memory and all its mappings. After a failure it can be called again.
    pub(crate) fn refill_frame(&mut self, key: FrameKey) -> Result<(), StorageError> {
        let frame = &mut self.mappings.frames[key.0];
        let page = match &mut frame.page {
            Some(page) => page,
            vacant => {
                let page = vacant.insert(create_frame(
                    &*self.storage,
                    frame.kind,
                    frame.size,
                    frame.shareable,
                )?);
                self.budget.wake(frame.pool, frame.size);
                self.activity.pages_created += 1;
                page
            }
        };
        for mapping in frame.mappings.iter_mut().filter(|mapping| !mapping.present) {
            self.storage.map(
                &self.mappings.ranges[&mapping.range].page,
                mapping.offset,
                &[page],
            )?;
            mapping.present = true;
        }
        Ok(())
    }

    /// Empties again the frames that a failed wake has refilled, as far as it can.
    pub(crate) fn undo_refills(&mut self) {
        let emptied = self.mappings.frames.iter().filter(|(_, frame)| frame.emptied);
        let keys: Vec<u32> = emptied.map(|(key, _)| key).collect();
        keys.into_iter().for_each(|key| _ = self.empty_frame(FrameKey(key)));
    }

    /// Forgets the saved parts, once every frame has its contents again.
    pub(crate) fn forget_saves(&mut self) {
        for frame in self.mappings.frames.values_mut() {
            frame.saved = Vec::new();
            frame.emptied = false;
        }
    }

    pub(crate) fn bytes_on_host(&self) -> u64 {
        self.mappings.host_pages.iter().map(|(size, _)| size).sum()
    }

    pub(crate) fn add_host_page(&mut self, size: u64, page: S::Page) {
        self.mappings.host_pages.push((size, page));
    }

    /// Takes the host pages for the caller to release. They must hold no contents that are still
    /// needed, and no copy may be using them.
    pub(crate) fn take_host_pages(&mut self) -> Vec<(u64, S::Page)> {
        core::mem::take(&mut self.mappings.host_pages)
    }
}
