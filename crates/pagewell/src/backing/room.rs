//! What is known of how much memory the device can give. `Device` keeps it up to date.

use crate::storage::MemoryKind;

/// An estimate of the most bytes that the manager could have reserved on the device at once.
#[derive(Debug, Default)]
pub(super) struct Room {
    /// The estimate as of the last `Device::survey`, and whether the storage itself reported it.
    pub(super) most: Option<u64>,
    pub(super) is_told: bool,
    /// The fallback for a storage that does not report its free memory: the kind that it last
    /// refused, and the smallest total of reserved bytes at which it has refused that kind.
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
