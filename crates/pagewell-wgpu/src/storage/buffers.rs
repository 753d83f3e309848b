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

    /// Marks a page so that its release only drops the buffer, and does not destroy it. wgpu then
    /// keeps the memory for any encoder or bind group that still uses the buffer.
    pub(crate) fn spare(&self, page: &Buffer) {
        self.spared.lock().unwrap_or_else(PoisonError::into_inner).insert(page.clone());
    }

    pub(super) fn release_buffer(&self, buffer: Buffer) {
        if self.spared.lock().unwrap_or_else(PoisonError::into_inner).remove(&buffer) {
            return;
        }
        // Destroy the buffer, because after a mere drop any bind group that names it would keep its
        // memory. `destroy` panics only if a mapped view is still alive. The memory is then freed
        // when that view is dropped.
        let _ = contain(|| buffer.destroy());
    }
}
