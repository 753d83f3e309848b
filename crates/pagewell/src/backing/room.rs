//! How much more the device can give.

use super::Device;
use crate::storage::{ComputeStorage, Limits, MemoryKind, StorageError};

/// What is known of the device's size, as the most that the manager could reserve on it.
#[derive(Debug, Default)]
pub(super) struct Room {
    /// As of the last survey.
    most: Option<u64>,
    is_told: bool,
    /// For a storage that does not tell: the kind that it last refused, and the least that would have been reserved at
    /// a refusal.
    refused: Option<(MemoryKind, u64)>,
}

impl Room {
    pub(super) fn note_creation(&mut self, kind: MemoryKind, reserved: u64, was_refused: bool) {
        if was_refused {
            let earlier = self.refused.filter(|(refused, _)| *refused == kind);
            self.refused = Some((kind, earlier.map_or(reserved, |(_, at)| at.min(reserved))));
        } else {
            self.refused.take_if(|&mut (refused, at)| refused == kind && at <= reserved);
        }
    }
}

impl<S: ComputeStorage> Device<S> {
    /// Asks the storage what it has free for a kind of memory, which [`most`](Self::most) then allows for.
    pub(crate) fn survey(&mut self, kind: MemoryKind) {
        let reserved = self.budget.total().reserved;
        let told = self.storage.free_memory(kind).map(|free| free.saturating_add(reserved));
        let refused = self.room.refused.filter(|(refused, _)| *refused == kind);
        let capacity = || self.storage.limits(kind).ok()?.capacity;
        self.room.is_told = told.is_some();
        self.room.most = told.or(refused.map(|(_, at)| at)).or_else(capacity);
    }

    /// Whether the storage said what it has free, at the last survey.
    pub(super) fn tells_room(&self) -> bool {
        self.room.is_told
    }

    /// The most that the limit and the device are thought to let be reserved.
    pub(crate) fn most(&self) -> u64 {
        self.room.most.into_iter().chain(self.budget.limit()).fold(u64::MAX, u64::min)
    }

    /// The bytes of that which are not reserved yet.
    pub(crate) fn room(&self) -> u64 {
        self.most().saturating_sub(self.budget.total().reserved)
    }

    /// Whether the device is sure not to have `bytes` more. A storage may say less than it can give, so that is
    /// put to the test, with one call in place of one for each frame.
    pub(crate) fn lacks(&self, kind: MemoryKind, limits: &Limits, bytes: u64) -> bool {
        if self.storage.free_memory(kind).is_none_or(|free| bytes <= free) {
            return false;
        }
        // Releasing a plain page may wait for the device, so one is never made just to find out.
        let size = limits.granularity.and_then(|granule| bytes.checked_next_multiple_of(granule));
        size.filter(|&size| size <= limits.max_page_size).is_some_and(|size| {
            let trial = self.storage.create_frame(kind, size);
            trial.map(|frame| self.storage.release(frame)) == Err(StorageError::OutOfMemory)
        })
    }
}
