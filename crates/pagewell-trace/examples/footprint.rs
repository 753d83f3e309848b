//! What a configuration holds, and what it pays for that, on the simulated device.
//!
//! `footprint [CONFIGURATION [TRACE...]]` takes the configuration as TOML text, such as `ceiling = 1.45`.
//! A trace is a file or the name of a scenario. With none, it runs the bundled traces and every scenario.

use std::error::Error;
use std::fs::File;
use std::path::Path;

use pagewell::MemoryConfiguration;
use pagewell_trace::{Replay, Scenario, SimDevice, Trace};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const MIB: u64 = 1 << 20;

fn print_row(name: &str, trace: &Trace, config: &MemoryConfiguration) -> Result<()> {
    let outcome = Replay::new(trace).timed_passes(2).run(&mut SimDevice::new(), config.clone())?;
    let in_flight = outcome.peak_reserved_bytes.saturating_sub(128 * MIB) as f64
        / trace.in_flight_peak_bytes() as f64;
    let percent = |count: u64| 100.0 * count as f64 / outcome.allocs as f64;
    let steps = &outcome.storage_calls_by_step;
    println!(
        "| {name} | {} | {:.3} | {in_flight:.2} | {} | {:.1} | {:.1} | {} | {:.1} | {} | {:.0} |",
        outcome.peak_live_bytes / MIB,
        outcome.efficiency,
        outcome.final_reserved_bytes / MIB,
        percent(outcome.storage_calls),
        percent(2 * steps.iter().skip(steps.len().div_ceil(2)).sum::<u64>()),
        steps.last().unwrap_or(&0),
        percent(outcome.host_waits + outcome.device_waits),
        outcome.failed_allocs,
        outcome.ns_per_event,
    );
    Ok(())
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let config = MemoryConfiguration::from_toml(&arguments.next().unwrap_or_default())?;
    let mut names: Vec<String> = arguments.collect();
    println!(
        "| trace | live MiB | efficiency | over in flight | final MiB | calls, % | late calls, % | last step's calls | waits, % | failed | ns an event |"
    );
    println!("{}|", "|---".repeat(11));
    if names.is_empty() {
        for (name, file) in pagewell_trace::bundled() {
            print_row(name, &Trace::read(file)?, &config)?;
        }
        names.extend(Scenario::all().map(|scenario| scenario.name().into()));
    }
    for name in &names {
        let trace = match Scenario::named(name) {
            Some(scenario) => scenario.trace(),
            None => Trace::read(File::open(name).map_err(|error| format!("{name}: {error}"))?)?,
        };
        let stem = Path::new(name).file_name().unwrap_or_default().to_string_lossy();
        print_row(stem.split('.').next().unwrap_or_default(), &trace, &config)?;
    }
    Ok(())
}
