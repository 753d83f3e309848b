//! Configuration as TOML: from text, a file or the environment.

use std::io::Read;
use std::path::Path;
use std::string::{String, ToString};
use std::vec::Vec;
use std::{env, format, fs};

use encoding_rs::{DecoderResult, UTF_8};
use toml::de::{DeTable, DeValue};

use super::value::Value;
use super::{ConfigError, MemoryConfiguration};

const MAX_FILE: u64 = 1 << 20;

impl MemoryConfiguration {
    /// Reads TOML. What depends on the storage, or on custom pools, is checked when the manager is
    /// made; those errors name the line too.
    ///
    /// ```
    /// # use pagewell::MemoryConfiguration;
    /// let error = MemoryConfiguration::from_toml("limt = \"6GiB\"").unwrap_err();
    /// assert_eq!(error.to_string(), "line 1: `limt`: unknown key; did you mean `limit`?");
    /// ```
    pub fn from_toml(text: &str) -> Result<Self, ConfigError> {
        let text = text.trim_start_matches('\u{feff}');
        let breaks: Vec<usize> = text.match_indices('\n').map(|(at, _)| at).collect();
        let line_of = |offset: usize| breaks.partition_point(|&at| at < offset) as u64 + 1;
        let syntax = |error: toml::de::Error| {
            let line = error.span().map(|span| line_of(span.start));
            let row = line.and_then(|line| text.lines().nth(line as usize - 1));
            let key = row.and_then(|row| row.split_once('=')).map_or("", |(key, _)| key.trim());
            ConfigError { line, ..ConfigError::new(key, error.message()) }
        };
        let mut lines = Vec::new();
        find_keys(DeTable::parse(text).map_err(syntax)?.get_ref(), "", &mut |key, at| {
            lines.push((key, line_of(at)))
        });
        Self::checked(toml::from_str(text).map_err(syntax)?, lines)
    }

    /// Reads a TOML file of at most 1 MiB, in UTF-8 or, with a byte-order mark, UTF-16.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        let fail = |cause: &dyn std::fmt::Display| {
            ConfigError::new("", format_args!("cannot read {path:?}: {cause}"))
        };
        let mut bytes = Vec::new();
        fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes))
            .map_err(|error| fail(&error))?;
        if bytes.len() as u64 > MAX_FILE {
            return Err(fail(&"a configuration may have at most 1 MiB"));
        }
        let mut text = String::with_capacity(3 * bytes.len() + 4);
        let decoded =
            UTF_8.new_decoder().decode_to_string_without_replacement(&bytes, &mut text, true);
        if decoded.0 != DecoderResult::InputEmpty {
            let line = Some(text.matches('\n').count() as u64 + 1);
            return Err(ConfigError {
                line,
                ..fail(&"the text is not valid; save the file as UTF-8")
            });
        }
        Self::from_toml(&text)
    }

    /// The default configuration, [with the environment](Self::with_env) applied.
    pub fn from_env() -> Result<Self, ConfigError> {
        Self::default().with_env()
    }

    /// Lets the environment override this configuration. `PAGEWELL_CONFIG` names a file that
    /// replaces its settings, `PAGEWELL_PRESET` then replaces the pools, and `PAGEWELL_RECORD`
    /// names a trace to write. Empty variables are ignored.
    pub fn with_env(mut self) -> Result<Self, ConfigError> {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let blame = |name: &str, error: ConfigError| ConfigError {
            cause: format!("{} (from {name})", error.cause),
            ..error
        };
        if let Some(path) = variable("PAGEWELL_CONFIG") {
            let file = Self::from_file(path).map_err(|error| blame("PAGEWELL_CONFIG", error))?;
            self.table = file.table;
            self.lines = file.lines;
        }
        if let Some(name) = variable("PAGEWELL_PRESET") {
            self = self.preset(
                name.to_string_lossy().parse().map_err(|error| blame("PAGEWELL_PRESET", error))?,
            );
        }
        if let Some(path) = variable("PAGEWELL_RECORD") {
            self = self.record(&path.to_string_lossy());
        }
        Ok(self)
    }

    /// Writes the settings as TOML, which [`from_toml`](Self::from_toml) reads back.
    pub fn to_toml(&self) -> String {
        toml::to_string(&Value::Table(self.table.clone()))
            .unwrap_or_else(|error| format!("# {error}\n"))
    }
}

/// Reports the path and offset of every key, and of every table in a list.
fn find_keys(table: &DeTable<'_>, path: &str, found: &mut dyn FnMut(String, usize)) {
    // No valid key is this long or deep. An error in such a key is reported at its parent's line.
    if path.len() > 100 {
        return;
    }
    for (key, value) in table {
        let path = path.to_string() + key.get_ref();
        match value.get_ref() {
            DeValue::Table(inner) => find_keys(inner, &format!("{path}."), found),
            DeValue::Array(items) if path.len() <= 100 => {
                for (at, item) in items.iter().enumerate() {
                    found(format!("{path}[{at}]"), item.span().start);
                    if let DeValue::Table(inner) = item.get_ref() {
                        find_keys(inner, &format!("{path}[{at}]."), found);
                    }
                }
            }
            _ => {}
        }
        found(path, key.span().start);
    }
}
