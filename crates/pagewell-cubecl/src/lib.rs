//! Replaces the memory management of cubecl, and therefore of burn, with pagewell.
//!
//! The `pagewell-burn` program patches cubecl to use this crate; the patch is in `cubecl.edits`.
//! cubecl keeps its handles, and only its pools are replaced.
//!
//! ```text
//! cuda     an allocator for cubecl's CUDA streams, on the device's shared pool
//! wgpu     a replacement for cubecl's `MemoryManagement`, on cubecl's own wgpu buffers
//! report   one stream's part of the usage, in cubecl's terms
//! taints   the bytes that a failed launch should have written
//! warm_up  the requests that cubecl refuses while it records a graph
//! convert  pagewell's handles, graphs and errors, as cubecl's
//! ```

mod convert;
#[cfg(feature = "cuda")]
pub mod cuda;
mod report;
mod taints;
mod warm_up;
#[cfg(feature = "wgpu")]
pub mod wgpu;
