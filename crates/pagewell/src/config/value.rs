//! A configuration as plain data, which the builders, serde and TOML all produce.
//!
//! Derived structs cannot take the place of this tree. A custom pool has keys of its own, which are known only once
//! it is registered. And configurations that users have stored in a binary format, such as postcard, hold the tree
//! itself, so they could no longer be read.

use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::fmt;

use serde::de::{self, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The derived form is for formats that do not describe themselves; `Level` reads it back.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(remote = "Self")]
pub(super) enum Value {
    Null,
    Bool(bool),
    Whole(u64),
    Real(f64),
    Text(String),
    List(Vec<Value>),
    Table(Table),
}

/// Keys and values, in the order written.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(transparent)]
pub(super) struct Table(pub(super) Vec<(String, Value)>);

impl Table {
    pub(super) fn get(&self, key: &str) -> Option<&Value> {
        self.0
            .iter()
            .find(|(name, value)| name == key && *value != Value::Null)
            .map(|(_, value)| value)
    }

    pub(super) fn take(&mut self, key: &str) -> Option<Value> {
        Some(self.0.remove(self.0.iter().position(|(name, _)| name == key)?).1)
    }

    pub(super) fn set(&mut self, key: &str, value: Value) {
        self.take(key);
        self.0.push((key.to_string(), value));
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.to_string())
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("null"),
            Self::Bool(value) => value.fmt(f),
            Self::Whole(value) => value.fmt(f),
            Self::Real(value) => write!(f, "{value:?}"),
            Self::Text(text) => write!(f, "{text:?}"),
            Self::List(_) => f.write_str("a list"),
            Self::Table(_) => f.write_str("a table"),
        }
    }
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if !serializer.is_human_readable() {
            return Self::serialize(self, serializer);
        }
        match self {
            Self::Null => serializer.serialize_none(),
            Self::Bool(value) => value.serialize(serializer),
            // TOML's integers are signed.
            Self::Whole(value) if i64::try_from(*value).is_err() => serializer.collect_str(value),
            Self::Whole(value) => value.serialize(serializer),
            Self::Real(value) => value.serialize(serializer),
            Self::Text(text) => text.serialize(serializer),
            Self::List(items) => items.serialize(serializer),
            Self::Table(table) => {
                serializer.collect_map(table.0.iter().map(|(key, value)| (key, value)))
            }
        }
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            deserializer.deserialize_any(AnyValue)
        } else {
            Level::<Level<Level<Level<Level<TooDeep>>>>>::deserialize(deserializer).map(Self::from)
        }
    }
}

/// One level of a `Value` in its derived form. Binary formats set no bound on nesting, so this type
/// sets one. The five levels are a configuration, its list of pools, a pool, the pool's `cleanup`
/// table, and the period.
#[derive(Deserialize)]
#[serde(rename = "Value")]
enum Level<T> {
    Null,
    Bool(bool),
    Whole(u64),
    Real(f64),
    Text(String),
    List(Vec<T>),
    Table(Vec<(String, T)>),
}

#[derive(Deserialize)]
enum TooDeep {}

impl From<TooDeep> for Value {
    fn from(never: TooDeep) -> Self {
        match never {}
    }
}

impl<T: Into<Value>> From<Level<T>> for Value {
    fn from(level: Level<T>) -> Self {
        match level {
            Level::Null => Self::Null,
            Level::Bool(value) => Self::Bool(value),
            Level::Whole(value) => Self::Whole(value),
            Level::Real(value) => Self::Real(value),
            Level::Text(text) => Self::Text(text),
            Level::List(items) => Self::List(items.into_iter().map(T::into).collect()),
            Level::Table(entries) => Self::Table(Table(
                entries.into_iter().map(|(key, value)| (key, value.into())).collect(),
            )),
        }
    }
}

struct AnyValue;

impl<'de> Visitor<'de> for AnyValue {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table, a list, text, a number of up to 64 bits or a boolean")
    }

    fn visit_unit<E: de::Error>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Value, E> {
        Ok(Value::Bool(value))
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<Value, E> {
        Ok(Value::Whole(value))
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<Value, E> {
        Ok(value.try_into().map_or(Value::Real(value as f64), Value::Whole))
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Value, E> {
        Ok(Value::Real(value))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Value, E> {
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        core::iter::from_fn(|| items.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Value::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let entries = core::iter::from_fn(|| entries.next_entry().transpose());
        entries.collect::<Result<_, _>>().map(Table).map(Value::Table)
    }
}
