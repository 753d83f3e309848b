//! The generated scenarios: every pooling preset on the simulated device, and `auto` beside
//! cudaMallocAsync on a GPU.

use anyhow::Result;
use pagewell::Preset;
use pagewell_trace::{Replay, Scenario, SimDevice, Trace};

use crate::cuda_peers;
use crate::harness::measure;
use crate::report::{ON_CUDA, Row};
use crate::subjects::Pagewell;

/// The first so many scenarios are workloads. The rest each show one hazard.
const WORKLOADS: usize = 8;

pub fn print() -> Result<()> {
    let traces: Vec<(String, Trace)> =
        Scenario::all().map(|scenario| (scenario.name().into(), scenario.trace())).collect();
    println!(
        "| scenario | live MiB | `auto` | sliced | exclusive | size-class | late calls, % | device waits, % | ns an event |"
    );
    println!("|---|---|---|---|---|---|---|---|---|");
    for (name, trace) in &traces {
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
    match pagewell_cuda::context(0) {
        Ok(context) => {
            let (traces, mut rows) = (&traces[..WORKLOADS], Vec::new());
            for (at, (_, trace)) in traces.iter().enumerate() {
                Row::note(
                    &mut rows,
                    ON_CUDA,
                    at,
                    measure(trace, Pagewell::on_cuda(trace, &context)?),
                );
            }
            cuda_peers::run(traces, &cuda_peers::ALL[..1], &mut rows)?;
            println!("\nGPU: {}", context.name()?);
            crate::report::print(traces, &rows);
        }
        Err(error) => println!("skipped the CUDA allocators: {error}"),
    }
    Ok(())
}
