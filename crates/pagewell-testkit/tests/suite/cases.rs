//! Faults that other pools have shipped: each is a test, on every preset that it applies to.

use pagewell::storage::{HostStorage, Limits, Sharing, SimStorage, SimStream};
use pagewell::{ComputeStorage, Preset};
use pagewell_testkit::CaseSuite;

fn on_every_preset<S: ComputeStorage>(suite: &CaseSuite<S>, case: u32) {
    let presets = Preset::ALL.iter().filter(|&&preset| preset != Preset::Auto);
    let ran = presets.filter(|&&preset| suite.run_case(case, preset).unwrap()).count();
    assert!(ran > 0, "case {case} ran under no preset");
}

fn run(case: u32) {
    let like_wgpu =
        Limits::new(256, 128 << 20).with_sharing(Sharing::Restricted).with_copy().with_access();
    for device in [SimStorage::new(), SimStorage::with_limits(like_wgpu)] {
        let suite = CaseSuite::new(device.clone()).budget(80 << 30).streams(|| SimStream::new(1));
        on_every_preset(&suite, case);
        assert_eq!(device.violations(), [""; 0]);
        assert_eq!(device.stats().bytes_reserved, 0);
    }
    on_every_preset(&CaseSuite::new(HostStorage::new()).streams(|| ()), case);
}

macro_rules! cases {
    ($($number:literal $name:ident)*) => {$(
        #[test]
        fn $name() {
            run($number);
        }
    )*};
}

cases! {
    1 case_01_reserved_follows_live
    2 case_02_small_managers_stay_small
    3 case_03_keepers_pin_no_large_pages
    4 case_04_a_small_request_spares_a_large_page
    5 case_05_an_exact_hole_is_used
    6 case_06_a_huge_request_is_served
    7 case_07_one_byte_over_is_never_short
    8 case_08_impossible_sizes_change_nothing
    9 case_09_rounding_stops_at_the_largest_page
    10 case_10_seventy_thousand_allocations_are_distinct
    11 case_11_tiny_sizes_keep_their_length
    12 case_12_the_cache_yields_to_the_limit
    13 case_13_a_refusal_is_retried
    14 case_14_trim_releases_everything
    15 case_15_periodic_passes_release_idle_pages
    16 case_16_a_lowered_cap_takes_only_the_excess
    17 case_17_a_new_size_gets_cached
    18 case_18_cleanup_keeps_live_bytes
    19 case_19_a_handle_outlives_its_manager
    20 case_20_a_locked_page_is_left_alone
    21 case_21_a_foreign_handle_is_refused
}
