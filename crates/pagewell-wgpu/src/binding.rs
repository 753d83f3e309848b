//! Where an allocation lies, in wgpu's terms.

use pagewell::{Binding, Error, PageId};
use wgpu::BufferUsages;

use crate::storage::device::WgpuStorage;
use crate::storage::transfer::WORD;

/// wgpu binds only whole words, and at least one.
pub(crate) fn bound_size(len: u64) -> u64 {
    len.max(1).next_multiple_of(WORD)
}

/// A range of a buffer, for the commands of the encoder that it was bound for.
#[derive(Clone, Debug)]
pub struct WgpuBinding {
    buffer: wgpu::Buffer,
    page: PageId,
    offset: u64,
    size: u64,
}

impl WgpuBinding {
    pub(crate) fn new(binding: &Binding<WgpuStorage>) -> Self {
        Self {
            buffer: binding.resource().clone(),
            page: binding.page_id(),
            offset: binding.offset(),
            size: binding.size(),
        }
    }

    /// The range, for a bind group. wgpu binds only whole four-byte words, and at least one, so the
    /// length is rounded up. The extra bytes belong to the same allocation, never to a neighbour.
    pub fn binding_resource(&self) -> wgpu::BindingResource<'_> {
        let size = wgpu::BufferSize::new(self.bound_size());
        wgpu::BindingResource::Buffer(wgpu::BufferBinding {
            buffer: &self.buffer,
            offset: self.offset,
            size,
        })
    }

    /// Like [`binding_resource`](Self::binding_resource), for a storage binding. It returns an
    /// error where wgpu would panic later: if the range is longer than
    /// `max_storage_buffer_binding_size`, or if the kind of memory lacks `STORAGE`.
    pub fn storage_binding(
        &self,
        storage: &WgpuStorage,
    ) -> Result<wgpu::BindingResource<'_>, Error> {
        if !self.buffer.usage().contains(BufferUsages::STORAGE) {
            return Err(Error::InvalidState(
                "a storage binding needs a kind of memory with `STORAGE`",
            ));
        }
        let limit = storage.device_limits().max_storage_buffer_binding_size;
        Error::check_limit(self.bound_size(), "max_storage_buffer_binding_size", limit)?;
        Ok(self.binding_resource())
    }

    /// The `size` bytes from `start` of this range.
    pub(crate) fn narrowed(self, start: u64, size: u64) -> Self {
        Self { offset: self.offset + start, size, ..self }
    }

    pub(crate) fn bound_size(&self) -> u64 {
        bound_size(self.size)
    }

    /// Records a command that zeroes the range, including the bytes that round it up to whole
    /// words.
    pub(crate) fn clear(&self, encoder: &mut wgpu::CommandEncoder) -> Result<(), Error> {
        self.check_clearable()?;
        encoder.clear_buffer(&self.buffer, self.offset, Some(self.bound_size()));
        Ok(())
    }

    pub(crate) fn check_clearable(&self) -> Result<(), Error> {
        let lacking = Error::InvalidState("zeroing needs a kind of memory with `COPY_DST`");
        self.buffer.usage().contains(BufferUsages::COPY_DST).then_some(()).ok_or(lacking)
    }

    /// The buffer that the range lies in. Other allocations may share this buffer, now or later.
    pub fn buffer(&self) -> &wgpu::Buffer {
        &self.buffer
    }

    /// Where the range starts.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The bytes that were asked for.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Identifies the buffer, as a key for a cache of bind groups. Even if the bind group is
    /// cached, bind the memory again for each encoder, because binding is what holds the memory for
    /// the encoder.
    pub fn page_id(&self) -> PageId {
        self.page
    }
}
