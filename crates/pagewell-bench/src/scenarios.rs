//! Every scenario on every pooling preset, on the simulated device.

use anyhow::Result;
use pagewell::Preset;
use pagewell_trace::{Replay, SimDevice, Trace};

/// The first so many scenarios are workloads, which the peers run too. The rest each show one hazard.
pub const WORKLOADS: usize = 8;

pub fn print(traces: &[(String, Trace)]) -> Result<()> {
    println!(
        "\n| scenario | live MiB | `auto` | sliced | exclusive | size-class | late calls, % | device waits, % | ns an event |"
    );
    println!("|---|---|---|---|---|---|---|---|---|");
    for (name, trace) in traces {
        let run = |preset: Preset, passes| {
            Replay::new(trace).timed_passes(passes).run(&mut SimDevice::new(), preset)
        };
        let auto = run(Preset::Auto, 2)?;
        print!("| {name} | {} | {:.2} |", auto.peak_live_bytes >> 20, auto.efficiency);
        for preset in [Preset::Sliced, Preset::Exclusive, Preset::SizeClass] {
            print!(" {:.2} |", run(preset, 0)?.efficiency);
        }
        let (steps, allocs) = (&auto.storage_calls_by_step, auto.allocs as f64 / 100.0);
        let late = steps[steps.len() / 2..].iter().sum::<u64>() as f64 / (allocs / 2.0);
        let late = if steps.len() > 1 { format!("{late:.1}") } else { String::new() };
        println!(" {late} | {:.0} | {:.0} |", auto.device_waits as f64 / allocs, auto.ns_per_event);
    }
    Ok(())
}
