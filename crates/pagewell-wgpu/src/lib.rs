//! The wgpu backend of [`pagewell`].
//!
//! `pagewell-wgpu` is for wgpu 31, and `pagewell-wgpu-30` and `pagewell-wgpu-29` are the same source
//! on those versions. The examples here use the first name for all three.
//!
//! Make a [`WgpuPool`] from your device and queue. It gives you [`Buffer`]s, and [`Encoder`]s that
//! record commands on them. A dispatch takes [`BindGroup`]s, each of which is made for a [`Layout`].
//! You keep your own shaders and pipelines. Drop anything at any time: the pool reuses memory only
//! when no command needs it any more.
//!
//! ```no_run
//! use pagewell_wgpu::{BindGroup, Layout, WgpuPool, wgpu};
//!
//! # fn run(device: wgpu::Device, queue: wgpu::Queue, pipeline: wgpu::ComputePipeline) -> Result<(), pagewell::Error> {
//! let pool = WgpuPool::new(&device, &queue, pagewell::Preset::Auto)?;
//! let layout = Layout::from(pipeline.get_bind_group_layout(0));
//!
//! let (input, output) = (pool.buffer(4096)?, pool.buffer(4096)?);
//! pool.write(&input, &[7; 4096])?;
//! let group = BindGroup::new(&layout)
//!     .constants(0, &2.0f32.to_le_bytes())
//!     .buffer(1, &input)
//!     .buffer(2, &output);
//! let mut encoder = pool.encoder();
//! encoder.dispatch(&pipeline, &[&group], [16, 1, 1])?;
//! pool.submit([encoder])?;
//! let result = pool.read(&output)?;
//! # Ok(()) }
//! ```
//!
//! Open the device with [`memory_hints`], so that wgpu itself holds less.
//!
//! # With wgpu's own encoders
//!
//! A runtime that must keep its own `wgpu::CommandEncoder`s and `submit` uses the layer below: a
//! [`WgpuMemory`] on a [`WgpuStorage`], an [`EncoderScope`] for each encoder, and [`Staging`] for
//! transfers. [`PooledBuffer`] stands in for a `wgpu::Buffer`. That layer has rules which nothing
//! checks; [`EncoderScope`] lists them.

#![cfg_attr(target_family = "wasm", allow(clippy::arc_with_non_send_sync))]

mod aliases;
mod binding;
mod lock;
mod outcome;
mod pool;
mod pooled;
mod scope;
mod staging;
mod storage;
mod version;

pub use aliases::{WgpuHandle, WgpuMemory};
pub use binding::WgpuBinding;
pub use pool::WgpuPool;
pub use pool::bind_group::{BindGroup, Layout};
pub use pool::buffer::Buffer;
pub use pool::encoder::Encoder;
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
