//! How often cleanup runs.

use alloc::format;
use alloc::string::ToString;
use alloc::vec;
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
    pub(super) fn to_value(self) -> Value {
        let every = match self {
            Self::Auto => "auto".into(),
            Self::Reserves(count) => Value::Whole(count),
            Self::Time(time) => Value::Text(format!("{}s", time.as_secs_f64())),
            Self::Never => "never".into(),
        };
        Value::Table(Table(vec![("every".to_string(), every)]))
    }

    /// Reads the `cleanup` table of `parent`.
    pub(super) fn read(parent: &PoolOptions<'_>) -> Result<Option<Self>, ConfigError> {
        let Some(table) = parent.get("cleanup") else { return Ok(None) };
        let table = parent.nested("cleanup", table)?;
        let expected =
            "a number of reserves above zero, a time such as \"30s\", \"auto\" or \"never\"";
        let period = table.typed("every", expected, |value| {
            let period = if let Value::Text(text) = value {
                Self::parse(text.trim())
            } else {
                whole(value).map(Self::Reserves)
            };
            period
                .filter(|period| !matches!(period, Self::Reserves(0) | Self::Time(Duration::ZERO)))
        });
        let period = period.map_err(|error| match table.text("every") {
            Ok(Some(word)) if word.starts_with(char::is_alphabetic) => {
                error.suggest(word, ["auto", "never"])
            }
            _ => error,
        })?;
        table.finish().map(|()| period)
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
