//! The size of the blocks that wgpu takes from the driver.

/// The size of the blocks that wgpu cuts buffers from, under [`memory_hints`]. Smaller blocks waste
/// less memory, but each block is one driver allocation, and Vulkan promises only 4,096 of those.
/// At this size, 4,096 blocks hold 64 GiB.
pub(super) const BLOCK: u64 = 16 << 20;

/// The hints to open a device with.
///
/// wgpu cuts buffers from blocks of its own, and frees a block only when it is empty. By default a
/// block is 128 to 256 MiB, so a few small buffers can keep that much memory alive. These hints
/// make the blocks 16 MiB, or 8 MiB for memory that the host can map. A buffer that is larger than
/// a block gets a driver allocation to itself. Only Vulkan and DX12 use the hints.
pub fn memory_hints() -> wgpu::MemoryHints {
    wgpu::MemoryHints::Manual { suballocated_device_memory_block_size: BLOCK..BLOCK }
}
