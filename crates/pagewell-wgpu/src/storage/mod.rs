//! The storage on wgpu. Its pages are wgpu buffers, and its one stream is the queue.
//!
//! Each file uses only the files that are listed below it.
//!
//! ```text
//! compute_storage  the implementation of `ComputeStorage`
//! inspector        poison, and the search for changes to it
//! transfer         reads, writes and copies
//! queue            submits and queue writes, in a safe order
//! buffers          creating and releasing buffers
//! fences           fences, and waiting for submitted work
//! failures         wgpu's failures as errors
//! kinds            kinds of memory as usage flags
//! device           the `WgpuStorage` type
//! blocks           wgpu's own blocks, and what they waste
//! vulkan           the memory budget, and buffers outside those blocks
//! hints            the size of wgpu's own blocks
//! ```

mod blocks;
mod buffers;
pub(crate) mod compute_storage;
pub(crate) mod device;
mod failures;
pub(crate) mod fences;
pub(crate) mod hints;
mod inspector;
pub(crate) mod kinds;
mod queue;
pub(crate) mod transfer;
#[cfg_attr(not(vulkan), path = "no_vulkan.rs")]
mod vulkan;
