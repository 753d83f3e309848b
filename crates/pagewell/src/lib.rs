//! The memory manager for a GPU compute runtime.
//!
//! Give [`MemoryManagement`] a device, as a [`ComputeStorage`], and it hands out [`Handle`]s. The
//! last drop of a handle returns the memory to its [`MemoryPool`], and memory is never reused
//! while the device may still touch it.
//!
//! ```
//! use pagewell::storage::HostStorage;
//! use pagewell::{MemoryConfiguration, MemoryManagement, Request};
//!
//! let memory = MemoryManagement::new(HostStorage::new(), MemoryConfiguration::default())?;
//! let weights = memory.reserve(64 << 20)?;
//! let scores = memory.reserve_with(Request::new(4000).align(512).label("scores"))?;
//! memory.write(&scores, 0, &[1; 4000])?;
//! drop(weights); // back in its pool at once
//! assert_eq!(memory.usage().total.bytes_in_use, 4000);
//! # Ok::<(), pagewell::Error>(())
//! ```
//!
//! On a GPU, start from the backend's crate: `WgpuPool` in `pagewell-wgpu`, or `CudaPool` in
//! `pagewell-cuda`. Their buffers tell the manager which commands use them.
//!
//! # Features
//!
//! | feature | default | adds |
//! |---|---|---|
//! | `std` | yes | blocking locks, timed cleanup, the recorder, the check mode, mapped host memory |
//! | `toml` | yes | configuration as TOML, and from the environment |
//! | `share` | no | allocations that other processes can open, on Unix; `pagewell-cuda` turns it on |
//! | `log` | no | misses, sweeps and reclaims as `log` records |

#![no_std]

extern crate alloc;
#[cfg(feature = "std")]
extern crate std;

/// Leaves a debug record with a `Device`, where the feature `log` is on. The logger is the caller's code, so
/// it gets the record once the central lock is dropped.
macro_rules! event {
    ($device:expr, $($arg:tt)*) => {{
        #[cfg(feature = "log")]
        if log::max_level() >= log::LevelFilter::Debug {
            let record = alloc::format!($($arg)*);
            $device.notices.records.push(record);
        }
        #[cfg(not(feature = "log"))]
        let _ = format_args!($($arg)*);
    }};
}

mod backing;
mod budget;
#[cfg(feature = "std")]
pub mod check;
pub mod config;
mod counters;
mod error;
mod fences;
mod manager;
mod policy;
pub mod pool;
#[cfg(feature = "std")]
mod recorder;
mod report;
mod request;
mod scope;
mod size;
mod slab;
pub mod snapshot;
pub mod storage;
mod stream;
mod sync;

pub use config::{MemoryConfiguration, PoolConfiguration, Preset};
pub use counters::{Activity, CachedSize, LabelUsage, MemoryUsage, PoolUsage, Usage};
pub use error::{Error, OutOfMemory};
#[cfg(all(feature = "share", unix))]
pub use manager::Share;
pub use manager::{
    Binding, Capture, Compaction, GraphMemory, GrowableBuffer, Handle, MemoryLock,
    MemoryManagement, Sleep, Slice,
};
pub use pool::MemoryPool;
#[cfg(feature = "std")]
pub use recorder::Recorder;
pub use request::{Lifetime, Request, StreamId};
pub use scope::{GraphPool, Scope};
pub use size::{ByteSize, ParseSizeError};
pub use storage::{ComputeStorage, MemoryKind, PageId};
