//! The promises about the footprint, on generated traces.

use pagewell::{MemoryConfiguration, Preset};
use pagewell_trace::{Outcome, Replay, Scenario, SimDevice, Trace};

const MIB: u64 = 1 << 20;

const ENDING_WITH_A_TRIM: [&str; 3] = ["spike", "batch_job", "warm_survivors"];

fn replay(scenario: Scenario, config: impl Into<MemoryConfiguration>, verify: bool) -> Outcome {
    let trace = scenario.trace();
    let replay = Replay::new(&trace).timed_passes(0).verify(verify);
    replay.run(&mut SimDevice::new(), config).unwrap()
}

/// `auto` has a ceiling only if it is given one.
fn with_ceiling(preset: Preset) -> MemoryConfiguration {
    let config = MemoryConfiguration::from(preset);
    if preset == Preset::Auto { config.ceiling(1.45) } else { config }
}

/// In `holes` and `pieces`, live allocations pin every page.
fn unpinned() -> impl Iterator<Item = Scenario> {
    Scenario::all().filter(|scenario| !["holes", "pieces"].contains(&scenario.name()))
}

#[test]
fn every_preset_stays_under_its_ceiling() {
    for scenario in unpinned() {
        let pinned_by_chance = scenario.name().starts_with("random");
        for (preset, most) in [
            (Preset::Auto, 1.5),
            (Preset::Exclusive, 1.5),
            (Preset::SizeClass, 1.5),
            (Preset::Sliced, if pinned_by_chance { 2.25 } else { 2.0 }),
        ] {
            let outcome = replay(scenario.shortened(10), with_ceiling(preset), false);
            let over = outcome.peak_reserved_bytes.saturating_sub(128 * MIB) as f64
                / outcome.peak_live_bytes as f64;
            assert!(
                over <= most && outcome.failed_allocs == 0,
                "{}, {preset}: {over}",
                scenario.name()
            );
        }
    }
}

#[test]
fn every_allocation_keeps_its_bytes() {
    for scenario in Scenario::all() {
        for preset in [Preset::Auto, Preset::Sliced] {
            let outcome = replay(scenario.seed(2).shortened(60), preset, true);
            assert_eq!(outcome.failed_checks, 0, "{}, {preset}", scenario.name());
        }
    }
}

#[test]
fn storage_calls_become_rare() {
    for name in ["two_streams", "random_sizes", "sharded", "offload", "padded_batches"] {
        let outcome = replay(Scenario::named(name).unwrap(), Preset::Auto, false);
        let steps = &outcome.storage_calls_by_step;
        let calls: u64 = steps[steps.len() / 2..].iter().sum();
        assert!(
            calls * 20 <= outcome.allocs / 2,
            "{name}: {calls} calls for {} allocations",
            outcome.allocs / 2
        );
    }
}

#[test]
fn a_trim_after_a_spike_leaves_little() {
    let outcome = replay(Scenario::named("spike").unwrap().shortened(100), Preset::Auto, false);
    assert!(outcome.final_reserved_bytes <= 600 * MIB, "{}", outcome.final_reserved_bytes / MIB);
}

#[test]
fn small_results_keep_at_most_twice_themselves_after_a_trim() {
    for (name, live) in [("batch_job", 800 * MIB), ("warm_survivors", 360 * MIB)] {
        let held = replay(Scenario::named(name).unwrap(), Preset::Auto, false).final_reserved_bytes;
        assert!(held <= 2 * live + 64 * MIB, "{name}: {} MiB", held / MIB);
    }
}

#[test]
fn auto_holds_little_more_than_is_in_flight() {
    for scenario in unpinned().map(|scenario| scenario.shortened(4)) {
        let (name, in_flight) = (scenario.name(), scenario.trace().in_flight_peak_bytes());
        let held = replay(scenario, Preset::Auto, false).peak_reserved_bytes;
        let most = if name.starts_with("random") || name == "ragged" { 1.45 } else { 1.15 };
        assert!(held.saturating_sub(128 * MIB) as f64 <= most * in_flight as f64, "{name}: {held}");
    }
}

#[test]
fn the_in_flight_peak_adds_up_the_streams_and_keeps_what_another_uses_until_the_step_ends() {
    let rows = "op,id,bytes,stream\nalloc,0,100,0\nuse,0,,1\nfree,0,,\nalloc,1,10,0\nfree,1,,\nstep,,,\nalloc,2,50,0\nfree,2,,\nalloc,3,7,1\n";
    let trace = Trace::read(rows.as_bytes()).unwrap();
    assert_eq!((trace.peak_live_bytes(), trace.in_flight_peak_bytes()), (100, 117));
}

#[test]
fn every_recorded_trace_runs_in_three_percent_more_than_is_live() {
    for (name, file) in pagewell_trace::bundled() {
        let trace = Trace::read(file).unwrap();
        let config =
            MemoryConfiguration::new().limit(trace.peak_live_bytes() / 100 * 103 + 32 * MIB);
        let outcome = Replay::new(&trace).timed_passes(0).run(&mut SimDevice::new(), config);
        assert_eq!(outcome.unwrap().failed_allocs, 0, "{name}");
    }
}

#[test]
fn a_trace_runs_under_its_least_limit_and_fails_just_below() {
    let trace = Scenario::named("padded_batches").unwrap().shortened(100).trace();
    let replay = Replay::new(&trace).timed_passes(0);
    for preset in [Preset::Auto, Preset::Sliced] {
        let least = replay.least_limit(&mut SimDevice::new(), preset).unwrap().unwrap();
        let fails = |limit| {
            let config = MemoryConfiguration::from(preset).limit(limit);
            replay.run(&mut SimDevice::new(), config).unwrap().failed_allocs > 0
        };
        assert_eq!([least, least - MIB].map(fails), [false, true], "{preset}");
    }
}

#[test]
fn waits_between_streams_are_counted() {
    let waits = |name| {
        let scenario = Scenario::named(name).unwrap().shortened(100);
        replay(scenario, with_ceiling(Preset::Auto), false).device_waits
    };
    assert!(waits("far_behind") > 0 && waits("padded_batches") == 0);
}

#[test]
fn auto_adds_no_wait_while_there_is_room() {
    // A trim waits.
    for scenario in
        Scenario::all().filter(|scenario| !ENDING_WITH_A_TRIM.contains(&scenario.name()))
    {
        let outcome = replay(scenario.shortened(100), Preset::Auto, false);
        assert_eq!((outcome.device_waits, outcome.host_waits), (0, 0), "{}", scenario.name());
    }
}

#[test]
fn a_seed_fixes_a_scenario() {
    let trace = |seed| Scenario::named("two_streams").unwrap().seed(seed).shortened(1000).trace();
    assert!(trace(1) == trace(1) && trace(1) != trace(2));
}
