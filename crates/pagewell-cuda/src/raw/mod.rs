//! Memory by raw address, on raw streams. The C library and the candle hook are built on it.
//!
//! This module is not a public interface, so those crates depend on exactly this version.

mod addresses;
mod pool;
mod shared;

pub use self::addresses::Addresses;
pub use self::pool::RawPool;
pub use crate::captures::{begin_capture, intercept_captures};
pub use crate::raw_error::RawError;
pub use crate::streams::RawStream;
