//! The CUDA backend of [`pagewell`], on [`cudarc`].
//!
//! [`CudaPool`] hands out [`CudaBuffer`]s, which go wherever cudarc takes a `CudaSlice`: kernel
//! launches, copies and cuBLAS calls. Below it, [`CudaStorage`] serves a plain
//! [`MemoryManagement`](pagewell::MemoryManagement), also for a runtime that has only raw CUDA handles.
//!
//! ```no_run
//! use pagewell_cuda::CudaPool;
//!
//! let context = pagewell_cuda::context(0)?;
//! let stream = context.new_stream()?;
//! let memory = CudaPool::shared(&context)?.on(&stream)?;
//!
//! let input = memory.alloc_from(&[1.0f32, 2.0, 3.0])?;
//! let mut output = memory.alloc_zeros::<f32>(3)?;
//! stream.memcpy_dtod(&input, &mut output)?;
//! drop(input); // reused at once on this stream, and on others once the copy is done
//! assert_eq!(stream.clone_dtoh(&output)?, [1.0, 2.0, 3.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! It builds with no CUDA toolkit. With no driver, [`context`] gives an error.

mod buffer;
mod captures;
mod context;
mod driver;
mod fence;
mod graph;
mod pinned;
mod pool;
#[doc(hidden)]
pub mod raw;
mod raw_error;
mod storage;
mod stream;
mod streams;
mod sync;

pub use buffer::{BufferView, BufferViewMut, CudaBuffer};
pub use captures::{KnownCapture, captures_are_announced};
/// The cudarc that this crate is built on.
pub use cudarc;
pub use driver::context;
pub use fence::CudaFence;
pub use graph::{GraphCapture, PooledGraph};
pub use pinned::PinnedBuffer;
pub use pool::{CudaPool, PoolStream};
pub use storage::{CudaPage, CudaResource, CudaStorage, PINNED};
pub use stream::Stream;
