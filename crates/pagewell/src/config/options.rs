//! Reads the keys of one table, and finds those that nothing read.

use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::cell::RefCell;
use core::fmt;

use super::ConfigError;
use super::value::{Table, Value};
use crate::size::ByteSize;
use crate::storage::Limits;

/// The keys of a `[[pool]]` table, and the limits of the storage: what a custom pool is made from.
///
/// A key that is never read is reported as unknown, so read every key that the pool takes.
#[derive(Debug)]
pub struct PoolOptions<'a> {
    /// Ends with a dot, unless it is empty.
    path: String,
    table: &'a Table,
    limits: Limits,
    read: RefCell<Vec<String>>,
}

impl<'a> PoolOptions<'a> {
    pub(super) fn new(path: String, table: &'a Table, limits: Limits) -> Self {
        Self { path, table, limits, read: RefCell::default() }
    }

    /// The storage's limits, for the kind of memory that the pool serves.
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    /// An error about `key`.
    pub fn error(&self, key: &str, cause: impl fmt::Display) -> ConfigError {
        ConfigError::new(format!("{}{key}", self.path), cause)
    }

    /// Reads a size: a number of bytes, or text such as `"64MiB"`.
    pub fn size(&self, key: &str) -> Result<Option<u64>, ConfigError> {
        match self.get(key) {
            Some(Value::Text(text)) => text
                .parse()
                .map(|ByteSize(size)| Some(size))
                .map_err(|error| self.error(key, error)),
            _ => self.typed(key, "a size such as \"512MiB\", or a whole number of bytes", whole),
        }
    }

    /// Reads a number.
    pub fn number(&self, key: &str) -> Result<Option<f64>, ConfigError> {
        self.typed(key, "a number", |value| match *value {
            Value::Whole(number) => Some(number as f64),
            Value::Real(number) => number.is_finite().then_some(number),
            _ => None,
        })
    }

    /// Reads text.
    pub fn text(&self, key: &str) -> Result<Option<&'a str>, ConfigError> {
        self.typed(key, "text in quotes", |value| {
            if let Value::Text(text) = value { Some(&**text) } else { None }
        })
    }

    /// Reads `true` or `false`.
    pub fn flag(&self, key: &str) -> Result<Option<bool>, ConfigError> {
        self.typed(key, "true or false", |value| {
            if let Value::Bool(flag) = value { Some(*flag) } else { None }
        })
    }

    /// Reads a number of at least one.
    pub(super) fn factor(&self, key: &str) -> Result<Option<f64>, ConfigError> {
        match self.number(key)? {
            Some(factor) if factor < 1.0 => {
                Err(self.error(key, format_args!("a factor must be at least 1, not {factor}")))
            }
            factor => Ok(factor),
        }
    }

    pub(super) fn get(&self, key: &str) -> Option<&'a Value> {
        self.read.borrow_mut().push(key.to_string());
        self.table.get(key)
    }

    pub(super) fn typed<T>(
        &self,
        key: &str,
        expected: &str,
        read: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, ConfigError> {
        let convert = |value| {
            read(value)
                .ok_or_else(|| self.error(key, format_args!("expected {expected}, found {value}")))
        };
        self.get(key).map(convert).transpose()
    }

    /// Reads one of `words`, in any letter case.
    pub(super) fn word<T: Copy>(
        &self,
        key: &str,
        words: &[(&str, T)],
    ) -> Result<Option<T>, ConfigError> {
        let Some(text) = self.text(key)? else { return Ok(None) };
        let known = words.iter().find(|(word, _)| same_word(word, text));
        let unknown = || {
            self.error(key, format_args!("{text:?} is not known"))
                .suggest(text, words.iter().map(|word| word.0))
        };
        known.map(|(_, meaning)| Some(*meaning)).ok_or_else(unknown)
    }

    pub(super) fn nested(&self, key: &str, value: &'a Value) -> Result<Self, ConfigError> {
        match value {
            Value::Table(table) => {
                Ok(Self::new(format!("{}{key}.", self.path), table, self.limits))
            }
            _ => Err(self.error(key, format_args!("expected a table, found {value}"))),
        }
    }

    pub(super) fn table(&self) -> &'a Table {
        self.table
    }

    /// Fails if a key was not read, or is there twice.
    pub(super) fn finish(&self) -> Result<(), ConfigError> {
        let read = self.read.borrow();
        for (at, (key, _)) in self.table.0.iter().enumerate() {
            if !read.contains(key) {
                return Err(self
                    .error(key, "unknown key")
                    .suggest(key, read.iter().map(String::as_str)));
            }
            if self.table.0[..at].iter().any(|(earlier, _)| earlier == key) {
                return Err(self.error(key, "the key is given twice"));
            }
        }
        Ok(())
    }
}

pub(super) fn whole(value: &Value) -> Option<u64> {
    match *value {
        Value::Whole(number) => Some(number),
        Value::Real(number) if (number as u64) as f64 == number => Some(number as u64),
        _ => None,
    }
}

pub(super) fn same_word(word: &str, text: &str) -> bool {
    word.eq_ignore_ascii_case(&text.trim().replace('_', "-"))
}
