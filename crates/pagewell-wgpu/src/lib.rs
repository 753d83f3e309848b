//! The wgpu backend of [`pagewell`].
//!
//! `pagewell-wgpu` is for wgpu 31, and `pagewell-wgpu-30` and `pagewell-wgpu-29` are the same source
//! on those versions. The examples here use the first name for all three.
//!
//! Open the device with [`memory_hints`]. You keep your own encoders, `submit` and `poll`. Give
//! each encoder an [`EncoderScope`], and bind memory through the scope. The manager then reuses
//! none of that memory until the encoder has been submitted or dropped. [`PooledBuffer`] needs no
//! scopes, but it reuses memory only if you make [a promise](PooledBuffer::recycled) about when you
//! submit.
//!
//! ```no_run
//! use pagewell::{MemoryConfiguration, MemoryManagement};
//! use pagewell_wgpu::{EncoderScope, WgpuStorage, wgpu};
//!
//! # fn run(device: wgpu::Device, queue: wgpu::Queue) -> Result<(), pagewell::Error> {
//! let memory = MemoryManagement::new(WgpuStorage::new(&device, &queue), MemoryConfiguration::new())?;
//! let input = memory.reserve(4096)?;
//! memory.write(&input, 0, &[7; 4096])?;
//!
//! let encoder = device.create_command_encoder(&Default::default());
//! let scope = EncoderScope::new(&encoder);
//! let binding = scope.bind(&input)?;
//! let entry = wgpu::BindGroupEntry { binding: 0, resource: binding.binding_resource() };
//! // ... record a dispatch ...
//! drop(input); // safe: the scope holds the memory for the encoder
//! queue.submit([encoder.finish()]);
//! scope.submitted();
//! # Ok(()) }
//! ```
//!
//! # What `queue.write_buffer` may write
//!
//! A `queue.write_buffer` takes effect before every command that is recorded but not yet submitted.
//! It must therefore not write memory that such commands use.
//!
//! | memory | may it be written that way? |
//! |---|---|
//! | from [`MemoryManagement::reserve`](pagewell::MemoryManagement::reserve), until it is bound for an encoder | yes |
//! | bound for an encoder that is not yet submitted | no: use [`Staging::upload`] |
//! | from [`EncoderScope::reserve`], until that encoder is submitted | no: use [`Staging::upload`] |
//!
//! [`Handle::is_in_open_scope`](pagewell::Handle::is_in_open_scope) is true in the last two cases,
//! and [`MemoryManagement::write`](pagewell::MemoryManagement::write) refuses them.

mod aliases;
mod binding;
mod outcome;
mod pooled;
mod scope;
mod staging;
mod storage;
mod version;

pub use aliases::{WgpuHandle, WgpuMemory};
pub use binding::WgpuBinding;
pub use pooled::{Contents, PooledBuffer, reserve_zeroed};
pub use scope::EncoderScope;
pub use staging::{ReadBack, Staging};
pub use storage::compute_storage::WgpuPage;
pub use storage::device::WgpuStorage;
pub use storage::fences::WgpuFence;
pub use storage::hints::memory_hints;
pub use storage::kinds::kind;
/// The wgpu that this crate is built on.
pub use wgpu;
