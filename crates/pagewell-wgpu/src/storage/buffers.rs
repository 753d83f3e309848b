//! Creates and releases the storage's buffers.

use std::sync::PoisonError;

use pagewell::storage::StorageError;
use wgpu::{Buffer, BufferUsages};

use super::device::WgpuStorage;
use crate::outcome::contain;

impl WgpuStorage {
    pub(super) fn create_buffer(
        &self,
        usage: BufferUsages,
        size: u64,
        label: &str,
    ) -> Result<Buffer, StorageError> {
        self.check_alive()?;
        let mapped_at_creation = usage.contains(BufferUsages::MAP_WRITE);
        let descriptor =
            wgpu::BufferDescriptor { label: Some(label), size, usage, mapped_at_creation };
        self.catch(|| self.device().create_buffer(&descriptor))
    }

    /// Has the release of a page leave its memory to any encoder or bind group that still uses it.
    pub(crate) fn spare(&self, page: &Buffer) {
        self.spared.lock().unwrap_or_else(PoisonError::into_inner).insert(page.clone());
    }

    pub(super) fn release_buffer(&self, buffer: Buffer) {
        if self.spared.lock().unwrap_or_else(PoisonError::into_inner).remove(&buffer) {
            return;
        }
        // A drop would leave the memory to any bind group that still names it. Only a mapped view
        // that is still alive makes this panic, and the memory then goes with that view.
        let _ = contain(|| buffer.destroy());
    }
}
