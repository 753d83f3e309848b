//! Puts the device memory of candle on [`pagewell`], with candle unpatched.
//!
//! ```no_run
//! pagewell_candle::install()?;
//! # Ok::<(), pagewell_candle::Error>(())
//! ```
//!
//! This crate defines the driver's `cuMemAllocAsync` and `cuMemFreeAsync`, which is how cudarc
//! allocates. So it serves any program on cudarc that links the driver dynamically, as candle does. It
//! needs Linux. `PAGEWELL_PRESET`, `PAGEWELL_CONFIG` and `PAGEWELL_RECORD` configure each device.
//! The memory comes from the same pool as that of [`pagewell_cuda::CudaPool::shared`].
//!
//! The driver still serves and frees these allocations:
//!
//! - what was allocated before [`install`];
//! - what is allocated while the per-thread stream is being captured;
//! - what is allocated in a context that is not a primary one, on a stream that cudarc did not create,
//!   or on a stream beyond the 4,096 that a device can have at once.

#[cfg(target_os = "linux")]
mod driver;
#[cfg(target_os = "linux")]
mod hooks;
#[cfg(target_os = "linux")]
mod pools;

use pagewell::MemoryManagement;
use pagewell_cuda::CudaStorage;
use pagewell_cuda::raw::RawPool;

/// Why pagewell could not be installed, or a device opened.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(String);

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

/// From now on, device memory comes from pagewell. It can be called at any time, and more than once.
/// It opens no device.
///
/// # Errors
///
/// If cudarc's calls would not reach pagewell, or the configuration in the environment is wrong.
pub fn install() -> Result<(), Error> {
    let _checked =
        pagewell::MemoryConfiguration::from_env().map_err(|error| Error(error.to_string()))?;
    #[cfg(target_os = "linux")]
    return hooks::install().map_err(|why| Error(format!("pagewell cannot be installed: {why}")));
    #[cfg(not(target_os = "linux"))]
    Err(Error("pagewell can take the driver's allocations only on Linux".into()))
}

/// The manager of the device with this ordinal, for its usage, its limit or a trim.
pub fn memory(device: usize) -> Result<MemoryManagement<CudaStorage>, Error> {
    RawPool::shared(device).map(|pool| pool.memory().clone()).map_err(|why| Error(why.to_string()))
}
