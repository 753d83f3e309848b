//! Tests for pagewell's pools and storages, and for anybody else's.

mod bytes;
mod cases;
mod failure;
mod faulty;
mod storage_suite;

pub use cases::CaseSuite;
pub use failure::Failure;
pub use faulty::{Fault, FaultyPage, FaultyStorage};
pub use storage_suite::StorageSuite;
