//! Choosing a strategy: builders in code, serde for any format, TOML in files.
//!
//! All three produce the same keys, which one piece of code checks.

mod check;
mod error;
mod options;
mod period;
mod plan;
mod pool;
mod preset;
mod strategy;
#[cfg(feature = "toml")]
mod toml_file;
mod value;

use alloc::boxed::Box;
use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::fmt;
use core::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub use check::Check;
pub(crate) use check::CheckKey;
#[cfg(feature = "std")]
pub(crate) use check::CheckPlan;
pub use error::ConfigError;
pub use options::PoolOptions;
pub use period::Period;
pub(crate) use plan::{Plan, PoolPlan};
pub use pool::PoolConfiguration;
pub use preset::Preset;
pub(crate) use strategy::Strategy;

use self::value::{Table, Value};
use crate::pool::MemoryPool;
use crate::size::ByteSize;
use crate::storage::Limits;
use crate::sync::Arc;

type Factory =
    Arc<dyn Fn(&PoolOptions<'_>) -> Result<Box<dyn MemoryPool>, ConfigError> + Send + Sync>;
type Registry = Vec<(String, Factory)>;
pub(crate) type Clock = Arc<dyn Fn() -> Duration + Send + Sync>;

/// How a manager places, caps and cleans up memory. The default needs no tuning.
///
/// ```
/// use pagewell::pool::Classes;
/// use pagewell::{MemoryConfiguration, PoolConfiguration};
///
/// let config = MemoryConfiguration::new()
///     .limit(6 << 30)
///     .pool(PoolConfiguration::size_class().up_to(1 << 20).classes(Classes::PowerOfTwo))
///     .pool(PoolConfiguration::sliced());
/// assert_eq!(MemoryConfiguration::from_toml(&config.to_toml())?.to_toml(), config.to_toml());
/// # Ok::<(), pagewell::config::ConfigError>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct MemoryConfiguration {
    table: Table,
    /// The line of each key, if the table came from TOML.
    lines: Vec<(String, u64)>,
    registry: Registry,
    pub(crate) clock: Option<Clock>,
    default_idle: Option<Duration>,
}

fn size_value(bytes: u64) -> Value {
    Value::Text(ByteSize(bytes).exact())
}

impl MemoryConfiguration {
    /// The default: the `auto` preset, no limit, and periodic cleanup.
    pub fn new() -> Self {
        Self::default()
    }

    fn set(mut self, key: &str, value: Value) -> Self {
        self.table.set(key, value);
        self.lines.retain(|(known, _)| known != key);
        self
    }

    /// Uses a preset, in place of any pools.
    pub fn preset(mut self, preset: Preset) -> Self {
        self.table.take("pool");
        self.lines.retain(|(key, _)| !key.starts_with("pool"));
        self.set("preset", preset.name().into())
    }

    /// Adds a pool after the others, in place of any preset.
    pub fn pool(mut self, pool: PoolConfiguration) -> Self {
        self.table.take("preset");
        let mut pools =
            if let Some(Value::List(pools)) = self.table.take("pool") { pools } else { Vec::new() };
        pools.push(Value::Table(pool.0));
        self.set("pool", Value::List(pools))
    }

    /// Caps the bytes held from the storage, over all pools and streams.
    pub fn limit(self, bytes: u64) -> Self {
        self.set("limit", size_value(bytes))
    }

    /// Sets the limit as a percentage of the capacity that the storage states.
    pub fn limit_percent(self, percent: f64) -> Self {
        self.set("limit", Value::Text(format!("{percent}%")))
    }

    /// Keeps the footprint under `factor` times the recent live peak, plus 64 MiB, as far as live
    /// allocations allow, by waiting for the device. A pool's own `headroom` raises the ceiling for
    /// that pool.
    ///
    /// The default is 1.45. Without this call, `auto` on CUDA and virtual pools exceed the ceiling
    /// rather than wait.
    pub fn ceiling(self, factor: f64) -> Self {
        self.set("ceiling", Value::Real(factor))
    }

    /// Lets a workload that repeats have all the memory that it needs in order to settle. No pool then
    /// makes a stream or the host wait while there is room.
    pub fn no_ceiling(self) -> Self {
        self.set("ceiling", "none".into())
    }

    /// Caps the wholly free pages of all pools. Zero turns their reuse off.
    pub fn max_cached(self, bytes: u64) -> Self {
        self.set("max_cached", size_value(bytes))
    }

    /// Lets the requests that would fail have up to `bytes` of host memory between them. Work on such
    /// memory can be fifty times as slow, so this is off by default, and warns when it is first used.
    ///
    /// The storage must have [host frames](Limits::has_host_frames).
    pub fn spill(self, bytes: u64) -> Self {
        self.set("spill", size_value(bytes))
    }

    /// Sets the cleanup period of the pools that have none of their own.
    pub fn cleanup(self, period: Period) -> Self {
        self.set_cleanup("every", period)
    }

    /// Starts a thread that gives the cache back once the program has made no reserve or free for
    /// `period`, and when another process on the device asks for it. `None` turns that off.
    ///
    /// It needs `std`, and a storage that is [thread-safe](crate::ComputeStorage::thread_safe).
    pub fn cleanup_idle(self, period: Option<Duration>) -> Self {
        self.set_cleanup("idle", period.map_or(Period::Never, Period::Time))
    }

    /// Like [`cleanup_idle`](Self::cleanup_idle), for a runtime that takes its configuration from its
    /// users. It applies only if they have not set `cleanup.idle`, nor set `cleanup.every` to `"never"`.
    pub fn default_cleanup_idle(self, period: Duration) -> Self {
        Self { default_idle: Some(period), ..self }
    }

    fn set_cleanup(mut self, key: &str, period: Period) -> Self {
        period.write(&mut self.table, key);
        self.lines.retain(|(known, _)| known.strip_prefix("cleanup.") != Some(key));
        self
    }

    /// Records a trace to a new file at `path`. If `trace.csv` exists, `trace.1.csv` is used, and
    /// so on. It needs `std`.
    pub fn record(self, path: &str) -> Self {
        self.set("record", path.into())
    }

    /// Turns the [check mode](crate::check) on or off, with `true`, `false` or a [`Check`]. Without
    /// this call the mode is on if `PAGEWELL_CHECK=1` is in the environment. It needs `std`.
    pub fn check(self, check: impl Into<Check>) -> Self {
        self.set("check", check.into().0)
    }

    /// Gives timed cleanup a clock that never runs backwards, in place of the system's. Without
    /// `std`, and in a browser, timed cleanup needs such a clock.
    pub fn clock(self, now: impl Fn() -> Duration + Send + Sync + 'static) -> Self {
        Self { clock: Some(Arc::new(now)), ..self }
    }

    /// Makes `name` a type of pool. `make` is called for each stream, kind and lifetime, and once
    /// to check the keys.
    ///
    /// In a `[[pool]]` table, a registered type takes precedence over a built-in type of the same
    /// name, so a type that a later release adds changes no program. Presets always use the
    /// built-in types.
    pub fn register<P: MemoryPool>(
        mut self,
        name: &str,
        make: impl Fn(&PoolOptions<'_>) -> Result<P, ConfigError> + Send + Sync + 'static,
    ) -> Self {
        let factory: Factory = Arc::new(move |options| Ok(Box::new(make(options)?)));
        self.registry.insert(0, (name.to_string(), factory));
        self
    }

    /// Checks what can be checked with no storage.
    fn checked(value: Value, lines: Vec<(String, u64)>) -> Result<Self, ConfigError> {
        let Value::Table(table) = value else {
            return Err(ConfigError::new(
                "",
                format_args!("a configuration is a table, not {value}"),
            ));
        };
        let config = Self { table, lines, ..Self::default() };
        let able = Limits::new(1, u64::MAX).with_capacity(u64::MAX).with_mapping(1);
        config.read(able.with_copy().with_host_frames(), None)?;
        Ok(config)
    }

    pub(crate) fn plan(&self, limits: Limits) -> Result<Plan, ConfigError> {
        self.read(limits, Some(&self.registry))
    }

    fn read(&self, limits: Limits, registry: Option<&Registry>) -> Result<Plan, ConfigError> {
        let top = PoolOptions::new(String::new(), &self.table, limits);
        Plan::read(&top, registry, self.default_idle).map_err(|error| self.locate(error))
    }

    /// Adds the line of the error's key or, if that key is missing, of its table.
    pub(crate) fn locate(&self, error: ConfigError) -> ConfigError {
        let mut paths = core::iter::successors(error.key.as_deref(), |key| {
            key.rsplit_once('.').map(|(parent, _)| parent)
        });
        let line = paths
            .find_map(|path| self.lines.iter().find(|(key, _)| key == path))
            .map(|(_, line)| *line);
        ConfigError { line, ..error }
    }
}

impl From<Preset> for MemoryConfiguration {
    fn from(preset: Preset) -> Self {
        Self::new().preset(preset)
    }
}

impl fmt::Debug for MemoryConfiguration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.table.0.iter().map(|(key, value)| (key, value))).finish()
    }
}

impl Serialize for MemoryConfiguration {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Serialize::serialize(&Value::Table(self.table.clone()), serializer)
    }
}

impl<'de> Deserialize<'de> for MemoryConfiguration {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::checked(Deserialize::deserialize(deserializer)?, Vec::new())
            .map_err(serde::de::Error::custom)
    }
}
