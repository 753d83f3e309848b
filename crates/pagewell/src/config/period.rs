//! How often cleanup runs.

use alloc::format;
use core::time::Duration;

use super::options::{same_word, whole};
use super::value::{Table, Value};
use super::{ConfigError, PoolOptions};

/// How often a cleanup pass runs. A page goes back after it has been free from one pass to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Period {
    /// Every 32,768 reserves at first. The period grows whenever memory that a pass released turns
    /// out to be needed again.
    #[default]
    Auto,
    /// Every so many reserves, over all pools and streams.
    Reserves(u64),
    /// Every so often, as long as reserves are being made.
    Time(Duration),
    /// Only when [`cleanup`](crate::MemoryManagement::cleanup) is called.
    Never,
}

const UNITS: [(&str, f64); 7] = [
    ("ns", 1e-9),
    ("us", 1e-6),
    ("ms", 1e-3),
    ("s", 1.0),
    ("m", 60.0),
    ("min", 60.0),
    ("h", 3600.0),
];

impl Period {
    /// Sets a key of the `cleanup` table of `parent` to this period, and keeps its other keys.
    pub(super) fn write(self, parent: &mut Table, key: &str) {
        let value = match self {
            Self::Auto => "auto".into(),
            Self::Reserves(count) => Value::Whole(count),
            Self::Time(time) => Value::Text(format!("{}s", time.as_secs_f64())),
            Self::Never => "never".into(),
        };
        let mut table = match parent.take("cleanup") {
            Some(Value::Table(table)) => table,
            _ => Table::default(),
        };
        table.set(key, value);
        parent.set("cleanup", Value::Table(table));
    }

    /// Reads the `cleanup` table of `parent` with `read`.
    pub(super) fn read_table<T: Default>(
        parent: &PoolOptions<'_>,
        read: impl FnOnce(&PoolOptions<'_>) -> Result<T, ConfigError>,
    ) -> Result<T, ConfigError> {
        let Some(table) = parent.get("cleanup") else { return Ok(T::default()) };
        let table = parent.nested("cleanup", table)?;
        let keys = read(&table)?;
        table.finish().map(|()| keys)
    }

    pub(super) fn read_every(table: &PoolOptions<'_>) -> Result<Option<Self>, ConfigError> {
        let expected =
            "a number of reserves above zero, a time such as \"30s\", \"auto\" or \"never\"";
        Self::read(table, ("every", expected), &["auto", "never"], |_| true)
    }

    pub(super) fn read_idle(table: &PoolOptions<'_>) -> Result<Option<Self>, ConfigError> {
        let expected = "a time above zero, such as \"10s\", or \"never\"";
        let admit = |period| matches!(period, Self::Time(_) | Self::Never);
        Self::read(table, ("idle", expected), &["never"], admit)
    }

    fn read(
        table: &PoolOptions<'_>,
        (key, expected): (&str, &str),
        words: &[&'static str],
        admit: impl Fn(Self) -> bool,
    ) -> Result<Option<Self>, ConfigError> {
        let period = table.typed(key, expected, |value| {
            let period = if let Value::Text(text) = value {
                Self::parse(text.trim())
            } else {
                whole(value).map(Self::Reserves)
            };
            period.filter(|&period| {
                admit(period) && !matches!(period, Self::Reserves(0) | Self::Time(Duration::ZERO))
            })
        });
        period.map_err(|error| match table.text(key) {
            Ok(Some(word)) if word.starts_with(char::is_alphabetic) => {
                error.suggest(word, words.iter().copied())
            }
            _ => error,
        })
    }

    fn parse(text: &str) -> Option<Self> {
        let Some(split) = text.find(char::is_alphabetic) else {
            return text.parse().ok().map(Self::Reserves);
        };
        if split == 0 {
            return [("auto", Self::Auto), ("never", Self::Never)]
                .iter()
                .find(|(word, _)| same_word(word, text))
                .map(|found| found.1);
        }
        let (_, seconds) = UNITS.iter().find(|(unit, _)| same_word(unit, &text[split..]))?;
        Duration::try_from_secs_f64(text[..split].trim().parse::<f64>().ok()? * seconds)
            .ok()
            .map(Self::Time)
    }
}
