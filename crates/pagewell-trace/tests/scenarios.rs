//! The promises about the footprint, on generated traces.

use pagewell::{MemoryConfiguration, Preset};
use pagewell_trace::{Outcome, Replay, Scenario, SimDevice};

const MIB: u64 = 1 << 20;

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
        let outcome = replay(Scenario::named(name).unwrap().shortened(2), Preset::Auto, false);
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
fn waits_between_streams_are_counted() {
    let waits = |name| {
        let scenario = Scenario::named(name).unwrap().shortened(100);
        replay(scenario, with_ceiling(Preset::Auto), false).device_waits
    };
    assert!(waits("far_behind") > 0 && waits("padded_batches") == 0);
}

#[test]
fn auto_adds_no_wait_while_there_is_room() {
    // `spike` ends with a trim, which waits.
    for scenario in Scenario::all().filter(|scenario| scenario.name() != "spike") {
        let outcome = replay(scenario.shortened(100), Preset::Auto, false);
        assert_eq!((outcome.device_waits, outcome.host_waits), (0, 0), "{}", scenario.name());
    }
}

#[test]
fn a_seed_fixes_a_scenario() {
    let trace = |seed| Scenario::named("two_streams").unwrap().seed(seed).shortened(1000).trace();
    assert!(trace(1) == trace(1) && trace(1) != trace(2));
}
