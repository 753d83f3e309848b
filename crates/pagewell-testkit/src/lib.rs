//! Tests for pagewell's pools and storages, and for anybody else's.
//!
//! | to test | use |
//! |---|---|
//! | a [`MemoryPool`](pagewell::MemoryPool) | [`PoolSuite`] |
//! | a [`ComputeStorage`](pagewell::ComputeStorage) | [`StorageSuite`], then [`CaseSuite`] |
//! | a runtime, when its device fails | [`FaultyStorage`] |
//! | a configuration, at length | [`Search`] |
//! | one run of operations, such as a failure that a search printed | [`Sequence`] |
//!
//! ```
//! use pagewell::{Preset, storage::HostStorage};
//! use pagewell_testkit::{PoolSuite, StorageSuite};
//!
//! StorageSuite::new(HostStorage::new()).run()?;
//! PoolSuite::from_config(Preset::Sliced).sequences(8).run()?;
//! # Ok::<(), pagewell_testkit::Failure>(())
//! ```

mod bytes;
mod cases;
mod failure;
mod faulty;
mod model;
mod pool_suite;
mod reach;
mod search;
mod sequence;
mod storage_suite;

pub use cases::CaseSuite;
pub use failure::Failure;
pub use faulty::{Fault, FaultyPage, FaultyStorage};
pub use pool_suite::PoolSuite;
pub use reach::Reach;
pub use search::Search;
pub use sequence::Sequence;
pub use storage_suite::StorageSuite;
