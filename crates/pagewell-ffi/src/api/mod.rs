//! The exported functions.
//!
//! They are all unsafe in one way: a pointer argument is null, or valid for what its name and type
//! say. A manager is valid until it is destroyed, text ends with a nul, and a stream is live.

/// cbindgen:ignore
mod adapter;
mod allocate;
mod arguments;
mod check;
/// cbindgen:ignore
mod cupy;
mod inspect;
mod lifecycle;
mod options;
mod others;
/// cbindgen:ignore
mod python;
mod sleep;
