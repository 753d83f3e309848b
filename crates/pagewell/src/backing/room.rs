//! How much more the device can give.

use crate::storage::MemoryKind;

/// What is known of the device's size, as the most that the manager could reserve on it.
#[derive(Debug, Default)]
pub(super) struct Room {
    /// As of the last survey.
    pub(super) most: Option<u64>,
    pub(super) is_told: bool,
    /// For a storage that does not tell: the kind that it last refused, and the least that would have been reserved at
    /// a refusal.
    pub(super) refused: Option<(MemoryKind, u64)>,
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
