//! The size of the blocks that wgpu takes from the driver.

/// The size of the blocks that wgpu cuts buffers from, under [`memory_hints`]. Smaller ones waste
/// less, but each is one of the 4,096 allocations that Vulkan promises.
pub(super) const BLOCK: u64 = 16 << 20;

/// The hints to open a device with.
///
/// wgpu cuts buffers from blocks of its own, and frees a block only when it is empty. By default they
/// are 128 to 256 MiB, and a few small buffers keep a whole one. These hints make them 16 MiB, and
/// half that for memory that the host can map. A larger buffer gets an allocation to itself, so a
/// driver that allows only 4,096 allocations still has room for 64 GiB. Only Vulkan and DX12 take hints.
pub fn memory_hints() -> wgpu::MemoryHints {
    wgpu::MemoryHints::Manual { suballocated_device_memory_block_size: BLOCK..BLOCK }
}
