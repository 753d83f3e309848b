//! The builder for one pool.

use super::value::{Table, Value};
use super::{Period, size_value};
use crate::pool::Classes;
use crate::request::Lifetime;
use crate::storage::MemoryKind;

/// One pool, and the requests that are routed to it: a `[[pool]]` table.
///
/// A request goes to the first pool whose `up_to`, `kind` and `lifetime` all admit it. A setting
/// that the pool's type does not have is an error when the manager is made.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct PoolConfiguration(pub(super) Table);

impl PoolConfiguration {
    /// A pool of the type that was [registered](super::MemoryConfiguration::register) as `name`.
    pub fn custom(name: &str) -> Self {
        Self(Table::default()).set("type", name.into())
    }

    /// Many allocations a page, split exactly and merged on free.
    pub fn sliced() -> Self {
        Self::custom("sliced")
    }

    /// Like `sliced`, over one address range in which scattered free pages are stitched together.
    pub fn virtual_range() -> Self {
        Self::custom("virtual")
    }

    /// One allocation a page.
    pub fn exclusive() -> Self {
        Self::custom("exclusive")
    }

    /// Free lists by size class.
    pub fn size_class() -> Self {
        Self::custom("size-class")
    }

    /// No reuse.
    pub fn direct() -> Self {
        Self::custom("direct")
    }

    fn set(mut self, key: &str, value: Value) -> Self {
        self.0.set(key, value);
        self
    }

    /// Serves only requests of at most `bytes`.
    pub fn up_to(self, bytes: u64) -> Self {
        self.set("up_to", size_value(bytes))
    }

    /// Serves only this kind of memory.
    pub fn kind(self, kind: MemoryKind) -> Self {
        self.set("kind", Value::Whole(kind.bits().into()))
    }

    /// Serves only requests with this lifetime hint.
    pub fn lifetime(self, lifetime: Lifetime) -> Self {
        self.set("lifetime", lifetime.name().into())
    }

    /// Caps this pool's wholly free pages.
    pub fn max_parked(self, bytes: u64) -> Self {
        self.set("max_parked", size_value(bytes))
    }

    /// Gets `bytes` at the start, and keeps them until a trim or until memory runs out.
    pub fn preallocate(self, bytes: u64) -> Self {
        self.set("preallocate", size_value(bytes))
    }

    /// Gives this pool its own cleanup period.
    pub fn cleanup(mut self, period: Period) -> Self {
        period.write(&mut self.0, "every");
        self
    }

    /// Makes this pool release free pages before it grows the footprint past `factor` times the
    /// live peak.
    pub fn headroom(self, factor: f64) -> Self {
        self.set("headroom", Value::Real(factor))
    }

    /// Sliced and virtual: fixes the size of pages. A larger request still fits.
    pub fn page_size(self, bytes: u64) -> Self {
        self.set("page_size", size_value(bytes))
    }

    /// Exclusive and size-class: a request may reuse a page of up to `factor` times its size.
    pub fn borrow(self, factor: f64) -> Self {
        self.set("borrow", Value::Real(factor))
    }

    /// Size-class: the classes.
    pub fn classes(self, classes: Classes) -> Self {
        let value = match classes {
            Classes::Exact => "exact".into(),
            Classes::PowerOfTwo => "power-of-two".into(),
            Classes::Steps(steps) => Value::Whole(steps.into()),
        };
        self.set("classes", value)
    }

    /// Size-class: the smallest class.
    pub fn smallest(self, bytes: u64) -> Self {
        self.set("smallest", size_value(bytes))
    }

    /// Size-class: the largest class. A larger buffer has its exact size, and is released on return.
    pub fn largest(self, bytes: u64) -> Self {
        self.set("largest", size_value(bytes))
    }

    /// Sets a key of a custom pool to text, such as a size.
    pub fn text(self, key: &str, text: &str) -> Self {
        self.set(key, text.into())
    }

    /// Sets a key of a custom pool to a number.
    pub fn number(self, key: &str, number: f64) -> Self {
        self.set(key, Value::Real(number))
    }

    /// Sets a key of a custom pool to true or false.
    pub fn flag(self, key: &str, flag: bool) -> Self {
        self.set(key, Value::Bool(flag))
    }
}
