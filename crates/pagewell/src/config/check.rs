//! The settings of the check mode.

use alloc::format;

use super::options::whole;
use super::value::{Table, Value};
use super::{ConfigError, PoolOptions, size_value};

/// The settings of the [check mode](crate::check), for
/// [`MemoryConfiguration::check`](super::MemoryConfiguration::check). `true` stands for the default
/// settings, and `false` turns the mode off.
///
/// ```
/// use pagewell::MemoryConfiguration;
/// use pagewell::config::Check;
///
/// let config = MemoryConfiguration::new().check(Check::new().fatal());
/// assert_eq!(config.to_toml(), "[check]\nfatal = true\n");
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Check(pub(super) Value);

impl Check {
    /// The mode is on, with its default settings.
    pub fn new() -> Self {
        true.into()
    }

    fn set(self, key: &str, value: Value) -> Self {
        let mut table = if let Value::Table(table) = self.0 { table } else { Table::default() };
        table.set(key, value);
        Self(Value::Table(table))
    }

    /// Keeps this many bytes of freed memory from reuse, so that a write to them can be found. The
    /// default is 128 MiB.
    pub fn hold_back(self, bytes: u64) -> Self {
        self.set("hold_back", size_value(bytes))
    }

    /// Puts an unmapped page behind each allocation, so that a kernel which goes past the end faults.
    /// Each allocation then takes whole pages. The storage must be able to map.
    pub fn guard_pages(self) -> Self {
        self.set("guard_pages", Value::Bool(true))
    }

    /// Delays streams by times that follow from `seed`, and poisons freed memory as early as its own
    /// stream could reuse it. A use on another stream that nobody declared then reads poison.
    pub fn delay_streams(self, seed: u32) -> Self {
        self.set("delay_streams", Value::Whole(seed.into()))
    }

    /// Aborts the process at the first fault. A leak is only listed.
    pub fn fatal(self) -> Self {
        self.set("fatal", Value::Bool(true))
    }
}

impl Default for Check {
    fn default() -> Self {
        Self::new()
    }
}

impl From<bool> for Check {
    fn from(is_on: bool) -> Self {
        Self(Value::Bool(is_on))
    }
}

/// What the key `check` says.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "std"), expect(dead_code))]
pub(crate) enum CheckKey {
    /// The key is missing, so `PAGEWELL_CHECK` decides.
    Unset,
    Off,
    On(CheckPlan),
}

#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "std"), expect(dead_code))]
pub(crate) struct CheckPlan {
    pub(crate) hold_back: u64,
    pub(crate) guard_pages: bool,
    pub(crate) delay_seed: Option<u64>,
    pub(crate) is_fatal: bool,
}

impl CheckPlan {
    pub(crate) const DEFAULT: Self =
        Self { hold_back: 128 << 20, guard_pages: false, delay_seed: None, is_fatal: false };
}

impl CheckKey {
    pub(super) fn read(top: &PoolOptions<'_>) -> Result<Self, ConfigError> {
        let table = match top.get("check") {
            None => return Ok(Self::Unset),
            Some(Value::Bool(false)) => return Ok(Self::Off),
            Some(Value::Bool(true)) => return Ok(Self::On(CheckPlan::DEFAULT)),
            Some(table @ Value::Table(_)) => top.nested("check", table)?,
            Some(other) => {
                let cause = format!("expected true, false or a table, found {other}");
                return Err(top.error("check", cause));
            }
        };
        let plan = CheckPlan {
            hold_back: table.size("hold_back")?.unwrap_or(CheckPlan::DEFAULT.hold_back),
            guard_pages: table.flag("guard_pages")?.unwrap_or(false),
            delay_seed: table.typed("delay_streams", "a whole number, as a seed", whole)?,
            is_fatal: table.flag("fatal")?.unwrap_or(false),
        };
        if plan.guard_pages && top.limits().granularity.is_none() {
            return Err(table.error("guard_pages", "this device cannot map pages"));
        }
        table.finish().map(|()| Self::On(plan))
    }
}
