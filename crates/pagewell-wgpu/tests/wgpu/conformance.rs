//! The suites that every storage must pass.

use pagewell_testkit::{CaseSuite, StorageSuite};

use crate::gpu::storage;

#[test]
fn the_storage_suite_passes() {
    StorageSuite::new(storage()).run().unwrap();
}

#[test]
fn cases_1_to_21_pass_on_every_preset() {
    CaseSuite::new(storage()).run().unwrap();
}
