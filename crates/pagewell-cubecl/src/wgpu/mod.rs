//! pagewell under cubecl's wgpu backend. cubecl's storage still creates the buffers.
//!
//! ```text
//! management  the replacement for cubecl's `MemoryManagement`, with the same name and methods
//! device      the manager that a device's streams share, and reserving from it
//! pages       cubecl's storage as a pagewell storage, with fences that cover unsubmitted work
//! ```

mod device;
mod management;
mod pages;

pub use device::{DeviceMemory, Reservation};
pub use management::MemoryManagement;
pub use pagewell_wgpu::memory_hints;
