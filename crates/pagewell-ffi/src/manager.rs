//! A manager of either backend, and the shared one of each device.

use std::collections::BTreeMap;
use std::sync::Mutex;

use pagewell::storage::HostStorage;
use pagewell::{Error, Lifetime, MemoryConfiguration, MemoryManagement};
use pagewell_cuda::CudaStorage;

use crate::cuda::Cuda;
use crate::failure::{Failure, Result};
use crate::pointers::{Pointers, lock};

/// A memory manager.
pub struct Manager {
    /// What keeps allocations for other processes, by number.
    #[cfg(unix)]
    pub(crate) shares: Mutex<BTreeMap<u64, Box<dyn Send>>>,
    pub(crate) backend: Backend,
    pub(crate) shared: bool,
    /// By [`LimitOf`].
    limits: Mutex<[Option<u64>; 3]>,
}

/// Who has set a limit. Each keeps its own, and the tightest holds.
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
    Host(Box<Pointers<HostStorage, ()>>),
    Cuda(Box<Cuda>),
}

/// Evaluates an expression with the `MemoryManagement` of either backend, brought up to date.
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

struct Shared {
    config: Option<MemoryConfiguration>,
    managers: BTreeMap<i32, &'static Manager>,
}

static SHARED: Mutex<Shared> = Mutex::new(Shared { config: None, managers: BTreeMap::new() });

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
            shared: false,
            limits: Mutex::new([configured, None, None]),
        }
    }

    pub(crate) fn set_limit(&self, of: LimitOf, bytes: Option<u64>) -> Result<()> {
        let mut limits = lock(&self.limits);
        limits[of as usize] = bytes;
        let tightest = limits.iter().flatten().min().copied();
        Ok(with_memory!(self, memory => memory.set_limit(tightest))?)
    }

    /// # Safety
    ///
    /// Nothing touches the memory until the wake.
    pub(crate) unsafe fn sleep(
        &self,
        keeps: impl Fn(Lifetime, Option<&str>) -> bool,
    ) -> Result<()> {
        self.as_cuda().inspect(|cuda| cuda.finish_all_work());
        // SAFETY: the caller's promise is the same.
        Ok(unsafe { with_memory!(self, memory => memory.sleep(keeps)) }.map(drop)?)
    }

    pub(crate) fn host(config: MemoryConfiguration) -> Result<Self> {
        let memory = MemoryManagement::new(HostStorage::new(), config)?;
        Ok(Self::new(Backend::Host(Box::new(Pointers::new(memory)))))
    }

    pub(crate) fn cuda(device: i32, config: MemoryConfiguration) -> Result<Self> {
        Self::on(CudaStorage::new(&pagewell_cuda::context(ordinal(device)? as usize)?)?, config)
    }

    fn on(storage: CudaStorage, config: MemoryConfiguration) -> Result<Self> {
        Ok(Self::new(Backend::Cuda(Box::new(Cuda::new(storage, config)?))))
    }

    /// It is never dropped: at exit the driver may already be gone.
    pub(crate) fn shared(device: i32) -> Result<&'static Self> {
        let mut shared = lock(&SHARED);
        if let Some(manager) = shared.managers.get(&device) {
            return Ok(manager);
        }
        let config = shared.config.clone().map_or_else(|| configuration(None), Ok)?;
        let storage = CudaStorage::for_device(ordinal(device)? as usize)?;
        let manager = Box::leak(Box::new(Self { shared: true, ..Self::on(storage, config)? }));
        shared.managers.insert(device, manager);
        Ok(manager)
    }

    pub(crate) fn shared_devices() -> Vec<i32> {
        lock(&SHARED).managers.keys().copied().collect()
    }

    pub(crate) fn configure_shared(config: MemoryConfiguration) -> Result<()> {
        let mut shared = lock(&SHARED);
        if !shared.managers.is_empty() {
            return Err(Error::InvalidState(
                "it is too late to configure the shared pools: one is already in use",
            )
            .into());
        }
        shared.config = Some(config);
        Ok(())
    }

    pub(crate) fn as_cuda(&self) -> Option<&Cuda> {
        if let Backend::Cuda(cuda) = &self.backend { Some(cuda) } else { None }
    }
}
