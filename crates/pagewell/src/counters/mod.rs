//! The figures that a manager reports, as plain data.

mod activity;
mod usage;

pub use activity::Activity;
pub use usage::{CachedSize, LabelUsage, MemoryUsage, PoolUsage, Usage};
