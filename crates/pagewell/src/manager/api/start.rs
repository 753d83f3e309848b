//! Makes a manager from a storage and a configuration.

use alloc::format;

use crate::backing::Refusal;
use crate::config::{Clock, ConfigError, MemoryConfiguration, Period, Plan};
use crate::error::Error;
#[cfg(feature = "std")]
use crate::manager::background;
use crate::manager::central::limits_of;
#[cfg(feature = "std")]
use crate::manager::check::{self, Checker};
use crate::manager::shared::{Locked, Shared};
use crate::request::Request;
use crate::size::ByteSize;
use crate::storage::{ComputeStorage, MemoryKind};
use crate::sync::Arc;

pub(super) fn start<S: ComputeStorage>(
    storage: S,
    config: &MemoryConfiguration,
) -> Result<Arc<Shared<S>>, Error> {
    let limits = limits_of(&storage, MemoryKind::DEFAULT)?;
    let mut plan = config.plan(limits)?;
    let blame = |key: &str, cause: &dyn core::fmt::Display| {
        Error::from(config.locate(ConfigError::new(key, cause)))
    };
    let clock = clock(config, &plan).map_err(|cause| blame("cleanup.every", &cause))?;
    let (record, idle) = (plan.record.take(), plan.idle);

    #[cfg(feature = "std")]
    let checker = Checker::new(&storage, plan.check).map_err(|cause| blame("check", &cause))?;
    #[cfg(not(feature = "std"))]
    if let crate::config::CheckKey::On(_) = plan.check {
        return Err(blame("check", &"the check mode needs the `std` feature"));
    }

    let shared = Shared::new(
        storage,
        limits,
        plan,
        clock,
        #[cfg(feature = "std")]
        checker,
    )?;
    #[cfg(feature = "std")]
    check::report_at_exit(&shared);
    let mut central = shared.lock();
    for at in 0..central.plans.len() {
        let bytes = central.plans[at].preallocate;
        if bytes == 0 {
            continue;
        }
        let (key, size) = (format!("pool[{at}].preallocate"), ByteSize(bytes));
        preallocate(&mut central, at, bytes).map_err(|refusal| match refusal {
            Refusal::Limit => blame(&key, &format_args!("{size} do not fit under `limit`")),
            Refusal::Storage => blame(&key, &format_args!("the device has no room for {size}")),
            Refusal::Fatal(Error::InvalidState(why)) => blame(&key, &why),
            Refusal::Fatal(error) => error,
        })?;
    }
    drop(central);

    #[cfg(feature = "std")]
    if let Some(path) = record {
        let recorder = crate::Recorder::create_beside(path.as_ref());
        shared.start_recording(
            recorder.map_err(|error| {
                blame("record", &format_args!("cannot create {path:?}: {error}"))
            })?,
        );
    }
    #[cfg(feature = "std")]
    if let Some(period) = idle {
        background::start(&shared, period).map_err(|cause| blame("cleanup.idle", &cause))?;
    }
    #[cfg(not(feature = "std"))]
    if idle.is_some() {
        return Err(blame("cleanup.idle", &"idle cleanup needs the `std` feature"));
    }
    #[cfg(not(feature = "std"))]
    if record.is_some() {
        return Err(blame("record", &"recording needs the `std` feature"));
    }
    Ok(shared)
}

/// Preallocates `bytes` on the default stream, for the pool whose configuration has the index `at`.
fn preallocate<S: ComputeStorage>(
    central: &mut Locked<'_, S>,
    at: usize,
    bytes: u64,
) -> Result<(), Refusal> {
    let plan = &central.plans[at];
    let request = Request::new(bytes)
        .kind(plan.kind.unwrap_or_default())
        .lifetime(plan.lifetime.unwrap_or_default());
    let route = central.route(&request).map_err(Refusal::Fatal)?;
    let unreached = Error::InvalidState("earlier pools take all requests of its kind and lifetime");
    let spec =
        route.pools().map(|pool| &central.pools.specs()[pool]).find(|spec| spec.plan == Some(at));
    let spec = spec.ok_or(Refusal::Fatal(unreached))?;
    if bytes > central.device.budget.room() {
        return Err(Refusal::Limit);
    }
    if bytes > spec.limits.capacity.unwrap_or(1 << 56) {
        return Err(Refusal::Storage);
    }
    let pool = spec.number;
    central.add_instance(0, pool).map_err(Refusal::Fatal)?;
    let (backing, device, _) = central.backing(pool);
    backing.add_free(device, 0, bytes, true)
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
