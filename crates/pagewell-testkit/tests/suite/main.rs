//! The core under the testkit, and the testkit against things that are broken on purpose.

mod broken_pools;
mod broken_storages;
mod cases;
#[path = "../../examples/custom_pool.rs"]
mod custom_pool;
mod faults;
mod mixed;
mod properties;
mod regressions;
mod storages;
