//! Makes a manager from a storage and a configuration.

use alloc::format;

use crate::config::{Clock, ConfigError, MemoryConfiguration, Period, Plan};
use crate::error::Error;
use crate::manager::central::{Central, Refusal};
use crate::manager::shared::Shared;
use crate::request::Lifetime;
use crate::size::ByteSize;
use crate::storage::{ComputeStorage, MemoryKind};
use crate::sync::Arc;

pub(super) fn start<S: ComputeStorage>(
    storage: S,
    config: &MemoryConfiguration,
) -> Result<Arc<Shared<S>>, Error> {
    let limits = Central::limits_of(&storage, MemoryKind::DEFAULT)?;
    let mut plan = config.plan(limits)?;
    let blame = |key: &str, cause: &dyn core::fmt::Display| {
        Error::from(config.locate(ConfigError::new(key, cause)))
    };
    let clock = clock(config, &plan).map_err(|cause| blame("cleanup.every", &cause))?;
    let record = plan.record.take();

    let shared = Arc::new(Shared::new(storage, plan, clock));
    shared.lock().add_fixed_pools(limits);
    shared.add_stream(shared.storage.default_stream())?;
    shared.lock().route(MemoryKind::DEFAULT, Lifetime::Transient)?;
    let preallocated = shared.lock().preallocate();
    preallocated.map_err(|(pool, bytes, refusal)| {
        let (key, bytes) = (format!("pool[{pool}].preallocate"), ByteSize(bytes));
        match refusal {
            Refusal::Limit => blame(&key, &format_args!("{bytes} do not fit under `limit`")),
            Refusal::Storage => blame(&key, &format_args!("the device has no room for {bytes}")),
            Refusal::Fatal(Error::InvalidState(why)) => blame(&key, &why),
            Refusal::Fatal(error) => error,
        }
    })?;

    #[cfg(feature = "std")]
    if let Some(path) = record {
        let recorder = crate::Recorder::create_beside(path.as_ref());
        shared.start_recording(
            recorder.map_err(|error| {
                blame("record", &format_args!("cannot create {path:?}: {error}"))
            })?,
        );
    }
    #[cfg(not(feature = "std"))]
    if record.is_some() {
        return Err(blame("record", &"recording needs the `std` feature"));
    }
    Ok(shared)
}

/// The clock, if any pool's cleanup is timed.
fn clock(config: &MemoryConfiguration, plan: &Plan) -> Result<Option<Clock>, &'static str> {
    if !plan.pools.iter().any(|pool| matches!(pool.period, Period::Time(_))) {
        return Ok(None);
    }
    #[cfg(all(feature = "std", not(all(target_family = "wasm", target_os = "unknown"))))]
    let system: Option<Clock> = {
        let start = std::time::Instant::now();
        Some(Arc::new(move || start.elapsed()))
    };
    #[cfg(not(all(feature = "std", not(all(target_family = "wasm", target_os = "unknown")))))]
    let system = None;
    config
        .clock
        .clone()
        .or(system)
        .map(Some)
        .ok_or("there is no system clock here: count reserves, or give the configuration a clock")
}
