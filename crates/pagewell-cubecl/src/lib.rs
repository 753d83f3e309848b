//! Replaces the memory management of cubecl, and therefore of burn, with pagewell.
//!
//! The `pagewell-burn` program patches two cubecl crates to use this crate; the patch is in
//! `cubecl.edits`. cubecl keeps its handles, and its storage still creates the buffers. Only its
//! pools are replaced.
//!
//! ```text
//! management  the replacement for cubecl's `MemoryManagement`, with the same name and methods
//! report      one stream's part of the usage, in cubecl's terms
//! device      the manager that a device's streams share, and reserving from it
//! pages       cubecl's storage as a pagewell storage, with fences that cover unsubmitted work
//! ```

mod device;
mod management;
mod pages;
mod report;

pub use device::{DeviceMemory, Reservation};
pub use management::MemoryManagement;
pub use pagewell_wgpu::memory_hints;
