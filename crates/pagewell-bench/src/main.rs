//! Measures pagewell beside its peers, in one run.

mod chart;
mod cuda_peers;
mod harness;
mod micro;
mod report;
mod scenarios;
mod subjects;
mod wgpu_footprint;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;
use pagewell::Preset;
use pagewell_trace::Trace;

use crate::harness::measure;
use crate::report::Row;
use crate::subjects::{Cubecl, Offset, Pagewell, PlainWgpu};

/// Replays traces through every preset and every peer. With an NVIDIA GPU, nvcc and PyTorch, it adds
/// the CUDA allocators.
#[derive(Debug, Parser)]
struct Args {
    /// Trace files; with none, the bundled traces
    traces: Vec<PathBuf>,
    /// Replay the generated scenarios through `auto` and, with an NVIDIA GPU, cudaMallocAsync
    #[arg(long, conflicts_with_all = ["traces", "chart", "quick"])]
    scenarios: bool,
    /// Measure what wgpu really holds, with and without pagewell's hints
    #[arg(long, conflicts_with_all = ["scenarios", "chart", "quick"])]
    wgpu: bool,
    /// Draw the chart into this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Rounds in which the allocators take turns; each keeps its best time
    #[arg(long, default_value_t = 3)]
    rounds: u32,
    /// Measure only pagewell and offset-allocator, which takes seconds
    #[arg(long)]
    quick: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    if args.scenarios {
        return scenarios::print();
    }
    let mut traces = Vec::new();
    for path in &args.traces {
        traces.push((path.display().to_string(), Trace::read(std::fs::File::open(path)?)?));
    }
    if traces.is_empty() {
        traces = pagewell_trace::bundled()
            .map(|(name, file)| Ok((name.to_string(), Trace::read(file)?)))
            .collect::<Result<_>>()?;
    }
    if args.wgpu {
        return wgpu_footprint::print(traces);
    }

    let mut rows = Vec::new();
    for _ in 0..args.rounds.max(1) {
        for (at, (_, trace)) in traces.iter().enumerate() {
            for &preset in Preset::ALL {
                Row::note(
                    &mut rows,
                    &format!("pagewell {preset}"),
                    at,
                    measure(trace, Pagewell::simulated(trace, preset)?),
                );
            }
            Row::note(&mut rows, report::OFFSET, at, measure(trace, Offset::new(trace.slots())));
            if !args.quick {
                Row::note(&mut rows, report::CUBECL, at, measure(trace, Cubecl::new(trace, false)));
                Row::note(
                    &mut rows,
                    "cubecl exclusive pages",
                    at,
                    measure(trace, Cubecl::new(trace, true)),
                );
            }
        }
    }
    if !args.quick {
        match PlainWgpu::open() {
            Ok((name, device)) => {
                for (at, (_, trace)) in traces.iter().enumerate() {
                    Row::note(
                        &mut rows,
                        &format!("wgpu buffers on {name}"),
                        at,
                        measure(trace, PlainWgpu::new(&device)),
                    );
                }
            }
            Err(error) => println!("skipped plain wgpu buffers: {error}"),
        }
        match pagewell_cuda::context(0) {
            Ok(context) => {
                println!("GPU: {}", context.name()?);
                for (at, (_, trace)) in traces.iter().enumerate() {
                    Row::note(
                        &mut rows,
                        report::ON_CUDA,
                        at,
                        measure(trace, Pagewell::on_cuda(trace, &context)?),
                    );
                }
                if let Err(error) = cuda_peers::run(&traces, &cuda_peers::ALL, &mut rows) {
                    println!("skipped the CUDA peers: {error:#}");
                }
            }
            Err(error) => println!("skipped the CUDA allocators: {error}"),
        }
    }

    report::print(&traces, &rows);
    micro::print()?;
    if let Some(path) = args.chart {
        std::fs::write(path, chart::draw(&rows))?;
    }
    Ok(())
}
