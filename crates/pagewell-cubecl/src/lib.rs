//! pagewell in the place of cubecl's memory management, and so of burn's.
//!
//! `cargo xtask burn --into DIR` makes the two cubecl crates that use this one; `cubecl.edits` has the
//! change. cubecl keeps its handles and its storage, which creates the buffers. Its pools are gone.
//!
//! ```text
//! management  what each of cubecl's streams has, under the name and with the methods of its own
//! report      that stream's part of the usage, in cubecl's terms
//! device      the manager that the streams share, and a reserve
//! pages       cubecl's storage as pagewell's, with fences over work that cubecl has yet to submit
//! ```

mod device;
mod management;
mod pages;
mod report;

pub use device::{DeviceMemory, Reservation};
pub use management::MemoryManagement;
pub use pagewell_wgpu::memory_hints;
