//! The C interface of pagewell. `include/pagewell.h` is generated from `api`.

mod api;
mod failure;
mod manager;
/// cbindgen:ignore
mod python;
#[cfg_attr(not(unix), path = "no_sharing.rs")]
mod sharing;
mod sync;
