//! Frames coming into the arena.

use alloc::vec::Vec;
use core::iter::Peekable;

use super::frames::{Frame, Frames};
use super::free_map::Piece;
use super::{Arena, span};
use crate::backing::frame_sizes::{Batch, FrameSizes, Growth};
use crate::backing::mappings::FrameKey;
use crate::backing::{Device, Refusal};
use crate::fences::Point;
use crate::pool::Hole;
use crate::storage::{ComputeStorage, StorageError};

/// Addresses for homes, and for homes and stitches together, as multiples of the span. Homes get
/// spare room because frames differ in size.
const HOMES: u64 = 2;
const WHOLE: u64 = 16;

const NO_ADDRESSES: StorageError =
    StorageError::Unsupported("an address range as large as a virtual pool needs");

impl<S: ComputeStorage> Arena<S> {
    /// How the pool would grow, to gain `bytes`.
    pub(super) fn growth(&self, device: &Device<S>, bytes: u64) -> Growth {
        let (limits, reserved) =
            (&self.spec.limits, device.budget.account(self.spec.number).reserved);
        let on_device = limits.capacity.unwrap_or(u64::MAX).saturating_sub(reserved);
        match self.frame_size {
            Some(size) => FrameSizes::of(limits).fixed(size),
            None => FrameSizes::of(limits)
                .for_pool(reserved + bytes, device.budget.room().min(on_device)),
        }
    }

    /// Gives a lane new frames, at the lowest homes that are vacant.
    pub(super) fn add_frames(
        &mut self,
        device: &mut Device<S>,
        lane: u32,
        batch: Batch,
        preallocated: bool,
    ) -> Result<(), Refusal> {
        event!(device, "miss: {} bytes of frames", batch.total);
        let frames = device.acquire_frames(self.spec.number, self.spec.kind, batch)?;
        let mut frames = frames.into_iter().peekable();
        let mut outcome = self.open(device).map_err(Refusal::from);
        while outcome.is_ok() && frames.peek().is_some() {
            outcome = self.map_run(device, lane, &mut frames, preallocated);
        }
        frames.for_each(|(_, key)| device.release_frame(key));
        self.close_if_empty(device);
        outcome
    }

    /// Reserves the addresses, and makes do with fewer if the storage is short of them. A pool that
    /// can do without mapping takes no range that could run out before the device does.
    fn open(&mut self, device: &mut Device<S>) -> Result<(), StorageError> {
        if self.range.is_some() {
            return Ok(());
        }
        let granule = FrameSizes::of(&self.spec.limits).granule;
        let span = span(&self.spec.limits).next_multiple_of(granule);
        let mut size = WHOLE * span;
        let least = if self.spec.may_fall_back { 2 * HOMES * span } else { 32 * granule };
        let range = loop {
            match device.reserve_range(self.spec.kind, size) {
                Err(StorageError::OutOfMemory | StorageError::Failed(_)) if size / 2 >= least => {
                    size = (size / 2).next_multiple_of(granule)
                }
                // Freeing memory would not help.
                Err(StorageError::OutOfMemory) => return Err(NO_ADDRESSES),
                outcome => break outcome?,
            }
        };
        let homes = (HOMES * span).min((size / 2).next_multiple_of(granule));
        self.range = Some(range);
        self.frames = Frames::new(homes);
        self.stitches.move_to(homes, size);
        Ok(())
    }

    pub(super) fn close_if_empty(&mut self, device: &mut Device<S>) {
        if let Some(range) = self.range.take_if(|_| self.frames.is_empty()) {
            while let Some(lane) = self.members.pop() {
                self.lanes[lane].lock().instance_mut(self.spec.number).set_range(None);
            }
            device.release_range(range);
        }
    }

    /// Maps as many of `frames` as fit side by side at the lowest vacant home.
    fn map_run(
        &mut self,
        device: &mut Device<S>,
        lane: u32,
        frames: &mut Peekable<impl Iterator<Item = (u64, FrameKey)>>,
        preallocated: bool,
    ) -> Result<(), Refusal> {
        let vacant = frames.peek().and_then(|(size, _)| self.frames.vacant_homes(*size));
        let ((start, end), range) = vacant.zip(self.range).ok_or(Refusal::Storage)?;
        let (mut run, mut home) = (Vec::new(), start);
        while let Some((size, key)) = frames.next_if(|(size, _)| home + size <= end) {
            run.push(Frame { home, size, key, freed_at: 0, marked: false, preallocated });
            home += size;
        }
        let keys: Vec<_> = run.iter().map(|frame| frame.key).collect();
        if let Err(error) = device.map(range, start, &keys) {
            keys.into_iter().for_each(|key| device.release_frame(key));
            return Err(error.into());
        }
        self.frames.insert(run);
        self.admit(device, lane);
        let hole = Hole { node: 0, offset: start, size: home - start };
        self.give(&[Piece { hole, freed: Point { lane, tick: 0 } }]);
        Ok(())
    }
}
