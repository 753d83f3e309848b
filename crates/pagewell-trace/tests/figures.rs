//! Placement is deterministic, so what each strategy costs is on record in `figures.txt`.
//!
//! A change of policy is meant to move some of these figures, and no other change may. Run with
//! `PAGEWELL_RECORD_FIGURES=1` to write the file, and review its diff.

use std::fmt::Write;

use pagewell::MemoryConfiguration;
use pagewell_trace::{Replay, Scenario, SimDevice, Trace};

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/figures.txt");
const PRESETS: [&str; 4] = ["auto", "sliced", "exclusive", "size-class"];

fn traces() -> Vec<(&'static str, Trace)> {
    let (name, file) = pagewell_trace::bundled().find(|(name, _)| *name == "gnn_train").unwrap();
    let scenarios = Scenario::all().filter(|scenario| scenario.name() != "holes");
    let generated = scenarios.map(|scenario| (scenario.name(), scenario.shortened(40).trace()));
    generated.chain([(name, Trace::read(file).unwrap())]).collect()
}

fn rows(name: &str, trace: &Trace) -> String {
    let limit = format!("limit = {}", trace.peak_live_bytes() / 8 * 9);
    let capped = "max_cached = '256MiB'\ncleanup.every = 500";
    let plain = PRESETS.map(|preset| (preset, "", ""));
    let tight =
        PRESETS[..2].iter().flat_map(|&it| [(it, "limited", &*limit), (it, "capped", capped)]);
    let mut text = String::new();
    for (preset, variant, keys) in plain.into_iter().chain(tight) {
        let config =
            MemoryConfiguration::from_toml(&format!("preset = '{preset}'\n{keys}")).unwrap();
        let it = Replay::new(trace).timed_passes(0).run(&mut SimDevice::new(), config).unwrap();
        let (peak, last) = (it.peak_reserved_bytes >> 10, it.final_reserved_bytes >> 10);
        let cells =
            [peak, last, it.storage_calls, it.host_waits, it.device_waits, it.failed_allocs];
        let cells: String = cells.map(|cell| format!("{cell:>13}")).concat();
        writeln!(text, "{name:<19}{preset:<11}{variant:<8}{cells}").unwrap();
    }
    text
}

#[test]
fn every_strategy_costs_what_is_on_record() {
    let titles = ["peak KiB", "final KiB", "calls", "host waits", "device waits", "failed"];
    let mut figures = format!("{:38}{}\n", "trace", titles.map(|it| format!("{it:>13}")).concat());
    traces().iter().for_each(|(name, trace)| figures += &rows(name, trace));
    if std::env::var_os("PAGEWELL_RECORD_FIGURES").is_some() {
        std::fs::write(FILE, &figures).unwrap();
    }
    let recorded = std::fs::read_to_string(FILE).unwrap();
    let changed = recorded.lines().zip(figures.lines()).filter(|(old, new)| old != new);
    let diff: String = changed.map(|(old, new)| format!("- {old}\n+ {new}\n")).collect();
    assert!(diff.is_empty(), "if this is meant, run with PAGEWELL_RECORD_FIGURES=1:\n{diff}");
    assert_eq!(recorded.lines().count(), figures.lines().count());
}
