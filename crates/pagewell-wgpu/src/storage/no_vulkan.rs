//! Stands in for `vulkan.rs` where wgpu is built without Vulkan.

use wgpu::{Buffer, BufferDescriptor, Device};

/// No value of this type is ever made.
#[derive(Debug)]
pub(super) struct Heap {
    pub(super) capacity: u64,
    pub(super) most_allocations: usize,
}

impl Heap {
    pub(super) fn of(_: &Device) -> Option<Self> {
        None
    }

    pub(super) fn free_memory(&self, _: &Device) -> Option<u64> {
        None
    }

    pub(super) fn create_buffer(&self, _: &Device, _: &BufferDescriptor<'_>) -> Option<Buffer> {
        None
    }
}
