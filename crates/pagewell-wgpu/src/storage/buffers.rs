//! Creates and releases the storage's buffers.

use pagewell::storage::StorageError;
use wgpu::{Buffer, BufferDescriptor, BufferUsages};

use super::blocks::PAGE_LABEL;
use super::device::{LABEL, WgpuStorage};
use super::kinds::MAPPABLE;
use crate::lock::lock;
use crate::outcome::contain;

impl WgpuStorage {
    /// Creates a buffer that the caller will drop.
    pub(super) fn create_buffer(
        &self,
        usage: BufferUsages,
        size: u64,
        label: &str,
    ) -> Result<Buffer, StorageError> {
        self.check_alive()?;
        let mapped_at_creation = usage.contains(BufferUsages::MAP_WRITE);
        let descriptor = BufferDescriptor { label: Some(label), size, usage, mapped_at_creation };
        self.catch(|| self.device().create_buffer(&descriptor))
    }

    /// Creates a buffer that the caller will pass to `release_page`.
    pub(super) fn create_page(
        &self,
        usage: BufferUsages,
        size: u64,
        label: Option<&str>,
    ) -> Result<Buffer, StorageError> {
        if usage.intersects(MAPPABLE) {
            return self.create_buffer(usage, size, label.unwrap_or(LABEL));
        }
        let name = label.unwrap_or(PAGE_LABEL);
        if let Some(page) = self.create_outside_blocks(usage, size, name)? {
            return Ok(page);
        }
        let page = self.create_buffer(usage, size, name)?;
        self.shared.blocks.note_creation(&page, label);
        Ok(page)
    }

    /// Gives a buffer a driver allocation of its own, if it would waste much of one of wgpu's
    /// blocks. It leaves half of the allocations that the driver allows to wgpu.
    fn create_outside_blocks(
        &self,
        usage: BufferUsages,
        size: u64,
        label: &str,
    ) -> Result<Option<Buffer>, StorageError> {
        let (shared, device) = (&self.shared, self.device());
        let Some(heap) = shared.heap.as_ref().filter(|heap| {
            shared.blocks.fits_badly(device, size)
                && size <= self.device_limits().max_buffer_size
                && lock(&shared.outside).buffers.len() < heap.most_allocations / 2
        }) else {
            return Ok(None);
        };
        self.check_alive()?;
        let descriptor =
            BufferDescriptor { label: Some(label), size, usage, mapped_at_creation: false };
        let buffer = self.catch(|| heap.create_buffer(device, &descriptor))?;
        Ok(buffer.inspect(|buffer| {
            let mut outside = lock(&shared.outside);
            outside.buffers.insert(buffer.clone());
            outside.bytes += size;
        }))
    }

    /// Whether a page holds zeros when it is new. Only wgpu's own buffers do.
    pub(crate) fn starts_zeroed(&self, page: &Buffer) -> bool {
        !lock(&self.shared.outside).buffers.contains(page)
    }

    /// Marks a page so that its release only drops the buffer, and does not destroy it. wgpu then
    /// keeps the memory for any encoder or bind group that still uses the buffer.
    pub(crate) fn spare(&self, page: &Buffer) {
        lock(&self.shared.spared).insert(page.clone());
    }

    pub(super) fn release_page(&self, buffer: Buffer) {
        let mut outside = lock(&self.shared.outside);
        if outside.buffers.remove(&buffer) {
            outside.bytes -= buffer.size();
        } else {
            self.shared.blocks.note_release(&buffer);
        }
        drop(outside);
        if lock(&self.shared.spared).remove(&buffer) {
            return;
        }
        // Destroy the buffer, because after a mere drop any bind group that names it would keep its
        // memory. `destroy` panics only if a mapped view is still alive. The memory is then freed
        // when that view is dropped.
        let _ = contain(|| buffer.destroy());
    }
}
