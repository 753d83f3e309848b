//! The C interface of pagewell. `include/pagewell.h` is generated from `api`.

mod api;
mod cuda;
mod failure;
mod manager;
mod pointers;
/// cbindgen:ignore
mod python;
#[cfg_attr(not(unix), path = "no_sharing.rs")]
mod sharing;

/// What `pagewell-candle` is built on. It is no public interface, so that crate needs exactly this version.
#[doc(hidden)]
pub mod internal {
    pub use crate::cuda::{Cuda, Raw};
    pub use crate::failure::{
        Failure, PAGEWELL_INVALID_STATE, PAGEWELL_OUT_OF_MEMORY, PAGEWELL_TOO_LARGE,
    };
}
