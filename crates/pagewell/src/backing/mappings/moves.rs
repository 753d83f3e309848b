//! Moves a frame between the device and the host, by mapping other memory at its addresses.
//!
//! A frame's `place` says where its bytes are, and changes only once they have been copied. Each step
//! here can be repeated after a failure.

use alloc::vec::Vec;

use super::map::create_frame;
use crate::backing::device::Device;
use crate::backing::mapping_table::{FrameKey, Mappings, Memory, Place, scratch_pieces};
use crate::storage::{ComputeStorage, CopyRange, StorageError};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    ToHost,
    ToDevice,
}

impl<S: ComputeStorage> Device<S> {
    /// The copies of the kept bytes of some frames, whose mappings lead to their device memory.
    pub(crate) fn copies(
        &self,
        keys: &[FrameKey],
        direction: Direction,
    ) -> Vec<CopyRange<S::Resource>> {
        let mut copies = Vec::new();
        for frame in keys.iter().map(|key| &self.mappings.frames[key.0]) {
            let window = frame.host.as_ref().and_then(|host| host.window.as_ref());
            let Some((mapping, window)) = frame.mappings.first().zip(window) else { continue };
            let (range, window) = (self.resolve_range(mapping.range), self.storage.resolve(window));
            copies.extend(frame.kept.iter().map(|&(start, size)| {
                let (device, host) =
                    ((range.clone(), mapping.offset + start), (window.clone(), start));
                match direction {
                    Direction::ToHost => CopyRange::new(device, host, size),
                    Direction::ToDevice => CopyRange::new(host, device, size),
                }
            }));
        }
        copies
    }

    /// Makes every mapping of a frame lead to `memory`, or to nothing if that memory does not exist.
    fn show(&mut self, key: FrameKey, memory: Memory) -> Result<(), StorageError> {
        for at in 0..self.mappings.frames[key.0].mappings.len() {
            let frame = &self.mappings.frames[key.0];
            if (frame.mappings[at].memory, frame.mappings[at].bytes) == (memory, frame.size) {
                continue;
            }
            self.clear_mapping(key, at)?;
            let Mappings { frames, ranges, scratch, granule, .. } = &mut self.mappings;
            let frame = &frames[key.0];
            let pages: Option<Vec<_>> = match memory {
                Memory::Device => frame.page.as_ref().map(|page| alloc::vec![page]),
                Memory::Host => frame.host_frame().map(|page| alloc::vec![page]),
                Memory::Scratch => {
                    scratch_pieces(frame.size, *granule).map(|size| scratch.get(&size)).collect()
                }
            };
            let Some(pages) = pages else { continue };
            let (mapping, size) = (&frame.mappings[at], frame.size);
            self.storage.map(&ranges[&mapping.range].page, mapping.offset, &pages)?;
            let mapping = &mut frames[key.0].mappings[at];
            (mapping.memory, mapping.bytes) = (memory, size);
        }
        Ok(())
    }

    /// Moves a frame whose kept bytes are on the host to `place`, and releases its device memory.
    pub(crate) fn leave_device(&mut self, key: FrameKey, place: Place) -> Result<(), StorageError> {
        self.set_place(key, place);
        self.settle(key)
    }

    /// Makes a frame's mappings lead to where its bytes are. If that is not the device, the frame loses
    /// any memory that it has there.
    fn settle(&mut self, key: FrameKey) -> Result<(), StorageError> {
        let frame = &self.mappings.frames[key.0];
        let (place, pool, size) = (frame.place, frame.pool, frame.size);
        if place == Place::Device {
            return self.show(key, Memory::Device);
        }
        self.show(key, if frame.host.is_some() { Memory::Host } else { Memory::Scratch })?;
        match self.mappings.frames[key.0].page.take() {
            Some(page) if place == Place::Asleep => {
                self.storage.release(page);
                self.budget.sleep(pool, size);
                self.activity.pages_released += 1;
            }
            Some(page) => self.release(pool, size, page),
            None => {}
        }
        Ok(())
    }

    /// Settles every frame, as far as it can, after a move that has failed part of the way.
    pub(crate) fn settle_all(&mut self, includes_sleepers: bool) -> Result<(), StorageError> {
        let keys = self.mappings.keys(|frame| includes_sleepers || frame.place != Place::Asleep);
        keys.into_iter().map(|key| self.settle(key)).fold(Ok(()), Result::and)
    }

    /// Gives a frame device memory, unless it has some, and maps that. Its bytes have yet to be copied.
    pub(crate) fn approach_device(&mut self, key: FrameKey) -> Result<(), StorageError> {
        let frame = &mut self.mappings.frames[key.0];
        if frame.page.is_none() {
            frame.page =
                Some(create_frame(&*self.storage, frame.kind, frame.size, frame.shareable)?);
            self.budget.wake(frame.pool, frame.size);
            self.activity.pages_created += 1;
        }
        self.show(key, Memory::Device)
    }

    /// Notes that the bytes of all moving frames have been copied to the device.
    pub(crate) fn reach_device(&mut self) {
        let keys = self.mappings.keys(|frame| frame.moves);
        keys.into_iter().for_each(|key| self.set_place(key, Place::Device));
    }
}
