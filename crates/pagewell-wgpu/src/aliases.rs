//! Short names for the core's types on wgpu.

use crate::storage::device::WgpuStorage;

/// A manager on wgpu.
pub type WgpuMemory = pagewell::MemoryManagement<WgpuStorage>;
/// An allocation on wgpu.
pub type WgpuHandle = pagewell::Handle<WgpuStorage>;
