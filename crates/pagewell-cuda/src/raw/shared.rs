//! The one pool that a process shares for each device, whether Rust, C or the candle hook asks for it.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use cudarc::driver::CudaContext;
use pagewell::{Error, MemoryConfiguration};

use super::pool::RawPool;
use crate::pool::CudaPool;
use crate::storage::CudaStorage;
use crate::sync::lock;

/// The default of `cleanup.idle`.
const IDLE: Duration = Duration::from_secs(10);

/// The maps are by the ordinal of the device.
struct Shared {
    /// They are never dropped, because the driver may already be gone when the process exits.
    pools: BTreeMap<usize, &'static RawPool>,
    configs: BTreeMap<usize, MemoryConfiguration>,
    /// For a device with no configuration of its own. Without this, the environment configures it.
    common_config: Option<MemoryConfiguration>,
}

static SHARED: Mutex<Shared> =
    Mutex::new(Shared { pools: BTreeMap::new(), configs: BTreeMap::new(), common_config: None });

/// The process that made the first pool. A forked child must not write out its copy of that one's traces.
static OWNER: OnceLock<u32> = OnceLock::new();

fn pool_of(
    ordinal: usize,
    storage: impl FnOnce() -> Result<CudaStorage, Error>,
) -> Result<&'static RawPool, Error> {
    unsafe extern "C" {
        safe fn atexit(function: extern "C" fn()) -> c_int;
    }
    let mut shared = lock(&SHARED);
    if let Some(pool) = shared.pools.get(&ordinal) {
        return Ok(pool);
    }
    let config = shared.configs.get(&ordinal).or(shared.common_config.as_ref()).cloned();
    let config = config.map_or_else(MemoryConfiguration::from_env, Ok)?.default_cleanup_idle(IDLE);
    let pool = Box::leak(Box::new(RawPool::new(CudaPool::on_storage(storage()?, config)?)));
    shared.pools.insert(ordinal, pool);
    OWNER.get_or_init(|| {
        atexit(finish_recordings);
        std::process::id()
    });
    Ok(pool)
}

/// Writes out the end of each pool's trace. It makes no driver call, so it is safe however late it runs.
extern "C" fn finish_recordings() {
    if OWNER.get() == Some(&std::process::id()) {
        // A recorder's sink may ask for a shared pool, so the lock is not held while it runs.
        let pools: Vec<_> = lock(&SHARED).pools.values().copied().collect();
        for pool in pools {
            // The recorder has already warned of any failure.
            let _ = pool.typed().streams().memory.stop_recording();
        }
    }
}

impl CudaPool {
    /// The pool that the whole process shares for the device of `context`, made on first use. The candle hook uses
    /// it too, as does the C library where that is linked into the same program.
    ///
    /// Unless [`configure_shared`](Self::configure_shared) has been called, it is configured by
    /// [the environment](MemoryConfiguration::with_env).
    pub fn shared(context: &Arc<CudaContext>) -> Result<Self, Error> {
        let pool = pool_of(context.ordinal(), || CudaStorage::new(context))?.typed();
        if pool.streams().memory.storage().events().context.get()? != context {
            return Err(Error::InvalidState(
                "the device's shared pool belongs to another context; make a pool with `CudaPool::new`",
            ));
        }
        Ok(pool.clone())
    }

    /// Sets the configuration of a device's shared pool, which must not have been used yet.
    pub fn configure_shared(
        ordinal: usize,
        config: impl Into<MemoryConfiguration>,
    ) -> Result<(), Error> {
        let mut shared = lock(&SHARED);
        if shared.pools.contains_key(&ordinal) {
            return Err(Error::InvalidState(
                "the device's shared pool is already in use; configure it before its first use",
            ));
        }
        shared.configs.insert(ordinal, config.into());
        Ok(())
    }
}

impl RawPool {
    /// The shared pool of a device's primary context. It opens that context only once it needs memory.
    pub fn shared(ordinal: usize) -> Result<&'static Self, Error> {
        let pool = pool_of(ordinal, || CudaStorage::for_device(ordinal))?;
        if !pool.typed().memory().storage().events().context.is_primary() {
            return Err(Error::InvalidState(
                "the device's shared pool belongs to a context that is not its primary one",
            ));
        }
        Ok(pool)
    }

    /// Configures the shared pool of every device that has no configuration of its own. None may have been made.
    pub fn configure_all_shared(config: MemoryConfiguration) -> Result<(), Error> {
        let mut shared = lock(&SHARED);
        if !shared.pools.is_empty() {
            return Err(Error::InvalidState(
                "it is too late to configure the shared pools: one is already in use",
            ));
        }
        shared.common_config = Some(config);
        Ok(())
    }
}
