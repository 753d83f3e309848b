//! A manager of either backend, and the shared one of each device.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Mutex;

use pagewell::storage::HostStorage;
use pagewell::{Lifetime, MemoryConfiguration, MemoryManagement};
use pagewell_cuda::CudaPool;
use pagewell_cuda::raw::{Addresses, RawPool};

use crate::failure::{Failure, Result};
use crate::sync::lock;

/// A memory manager.
pub struct Manager {
    /// The shares that keep allocations alive for other processes, by share number.
    #[cfg(unix)]
    pub(crate) shares: Mutex<BTreeMap<u64, Box<dyn Send>>>,
    pub(crate) backend: Backend,
    /// The limit that each party has set, indexed by [`LimitOf`].
    limits: Mutex<[Option<u64>; 3]>,
}

/// The party that has set a limit. Each party's limit is stored separately, and the lowest applies.
#[derive(Clone, Copy)]
#[repr(u32)]
#[expect(dead_code, reason = "the Python package names two of them by number")]
pub(crate) enum LimitOf {
    /// The configuration, or `pagewell_set_limit`.
    Pagewell,
    PyTorch,
    CuPy,
}

pub(crate) enum Backend {
    Host(Box<Addresses<HostStorage, ()>>),
    Cuda(Cuda),
}

pub(crate) enum Cuda {
    Own(Box<RawPool>),
    Shared(&'static RawPool),
}

impl Deref for Cuda {
    type Target = RawPool;

    fn deref(&self) -> &RawPool {
        match self {
            Self::Own(pool) => pool,
            Self::Shared(pool) => pool,
        }
    }
}

/// Evaluates an expression with the `MemoryManagement` of either backend. A CUDA manager is first
/// told which captures and graphs have ended.
macro_rules! with_memory {
    ($manager:expr, $memory:ident => $body:expr) => {
        match &$manager.backend {
            $crate::manager::Backend::Host(host) => {
                let $memory = &host.memory;
                $body
            }
            $crate::manager::Backend::Cuda(cuda) => {
                let $memory = cuda.memory();
                $body
            }
        }
    };
}
pub(crate) use with_memory;

/// What C callers are given for the shared pool of each device.
static SHARED: Mutex<BTreeMap<i32, &'static Manager>> = Mutex::new(BTreeMap::new());

/// The configuration in `toml` or, with none, the one that the environment gives.
pub(crate) fn configuration(toml: Option<&str>) -> Result<MemoryConfiguration> {
    Ok(toml.map_or_else(MemoryConfiguration::from_env, MemoryConfiguration::from_toml)?)
}

pub(crate) fn ordinal(device: i32) -> Result<u32> {
    device.try_into().map_err(|_| Failure::argument(format!("{device} is not a device ordinal")))
}

impl Manager {
    fn new(backend: Backend) -> Self {
        let configured = match &backend {
            Backend::Host(host) => host.memory.limit(),
            Backend::Cuda(cuda) => cuda.memory().limit(),
        };
        Self {
            #[cfg(unix)]
            shares: Mutex::default(),
            backend,
            limits: Mutex::new([configured, None, None]),
        }
    }

    pub(crate) fn set_limit(&self, of: LimitOf, bytes: Option<u64>) -> Result<()> {
        let mut limits = lock(&self.limits);
        limits[of as usize] = bytes;
        let tightest = limits.iter().flatten().min().copied();
        Ok(with_memory!(self, memory => memory.set_limit(tightest))?)
    }

    /// Waits for the work of the streams that the manager does not know, too.
    pub(crate) fn at_rest(&self) -> &Self {
        self.as_cuda().inspect(|cuda| cuda.finish_all_work());
        self
    }

    /// # Safety
    ///
    /// As for [`MemoryManagement::sleep`].
    pub(crate) unsafe fn sleep(
        &self,
        keeps: impl Fn(Lifetime, Option<&str>) -> bool,
    ) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        Ok(unsafe { with_memory!(self.at_rest(), memory => memory.sleep(keeps)) }.map(drop)?)
    }

    /// # Safety
    ///
    /// As for [`MemoryManagement::offload`].
    pub(crate) unsafe fn offload(
        &self,
        chooses: impl Fn(Lifetime, Option<&str>) -> bool,
    ) -> Result<u64> {
        // SAFETY: the caller's promise is the same.
        Ok(unsafe { with_memory!(self.at_rest(), memory => memory.offload(chooses)) }?)
    }

    pub(crate) fn host(config: MemoryConfiguration) -> Result<Self> {
        let memory = MemoryManagement::new(HostStorage::new(), config)?;
        Ok(Self::new(Backend::Host(Box::new(Addresses::new(memory)))))
    }

    pub(crate) fn cuda(device: i32, config: MemoryConfiguration) -> Result<Self> {
        let pool = CudaPool::new(&pagewell_cuda::context(ordinal(device)? as usize)?, config)?;
        Ok(Self::new(Backend::Cuda(Cuda::Own(Box::new(RawPool::new(pool))))))
    }

    pub(crate) fn shared(device: i32) -> Result<&'static Self> {
        let pool = RawPool::shared(ordinal(device)? as usize)?;
        let make = || &*Box::leak(Box::new(Self::new(Backend::Cuda(Cuda::Shared(pool)))));
        Ok(lock(&SHARED).entry(device).or_insert_with(make))
    }

    pub(crate) fn shared_devices() -> Vec<i32> {
        lock(&SHARED).keys().copied().collect()
    }

    pub(crate) fn is_shared(&self) -> bool {
        matches!(self.backend, Backend::Cuda(Cuda::Shared(_)))
    }

    pub(crate) fn as_cuda(&self) -> Option<&RawPool> {
        if let Backend::Cuda(cuda) = &self.backend { Some(cuda) } else { None }
    }
}
