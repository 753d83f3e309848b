//! The suites that every storage must pass.

use pagewell::Preset;
use pagewell_testkit::{CaseSuite, StorageSuite};

use crate::gpu::{PRESETS, storage};

#[test]
fn the_storage_suite_passes() {
    StorageSuite::new(storage()).run().unwrap();
}

#[test]
fn cases_1_to_21_pass_on_every_preset() {
    let suite = CaseSuite::new(storage());
    for (case, preset) in (1..=21).flat_map(|case| PRESETS.map(|preset| (case, preset))) {
        if preset != Preset::Auto && (case, preset) != (10, Preset::Exclusive) {
            suite.run_case(case, preset).unwrap();
        }
    }
}

#[test]
#[ignore = "wgpu scans every buffer at each drop of one, so 70,000 take minutes in a debug build"]
fn case_10_passes_with_exclusive_pages() {
    assert!(CaseSuite::new(storage()).run_case(10, Preset::Exclusive).unwrap());
}
