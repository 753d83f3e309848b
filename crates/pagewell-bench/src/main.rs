//! Measures pagewell beside its peers, in one run.

mod chart;
mod contest;
mod cuda_peers;
mod harness;
mod micro;
mod report;
mod scenarios;
mod sets;
mod subjects;
mod wgpu_footprint;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};

use crate::contest::Field;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Part {
    /// The bundled traces, or the files that are named
    Short,
    /// The traces of `--long`
    Long,
    /// The generated scenarios
    Scenarios,
    /// What wgpu really holds for the short traces, with and without pagewell's hints
    Wgpu,
    /// How a hit scales, and its host memory
    Hits,
}

/// Replays traces through every preset and every peer. With an NVIDIA GPU, nvcc and PyTorch, it adds
/// the CUDA allocators.
#[derive(Debug, Parser)]
struct Args {
    /// Trace files, in place of the bundled ones
    traces: Vec<PathBuf>,
    /// A folder of long traces, as .csv.gz files
    #[arg(long, value_name = "FOLDER")]
    long: Option<PathBuf>,
    /// Measure only these parts; by default all or, with trace files, `short` and `hits`
    #[arg(long, value_name = "PARTS", value_delimiter = ',')]
    only: Vec<Part>,
    /// Draw the chart of the short traces into this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Rounds in which the allocators take turns on the short traces; each keeps its best time
    #[arg(long, default_value_t = 3)]
    rounds: u32,
    /// Measure only pagewell and offset-allocator, by default on `short` and `hits`
    #[arg(long)]
    quick: bool,
}

impl Args {
    fn wants(&self, part: Part) -> bool {
        match part {
            _ if !self.only.is_empty() => self.only.contains(&part),
            Part::Short | Part::Hits => true,
            Part::Long => self.long.is_some(),
            Part::Scenarios | Part::Wgpu => self.traces.is_empty() && !self.quick,
        }
    }
}

fn main() -> Result<()> {
    let args = Args::parse();
    ensure!(
        args.wants(Part::Long) == args.long.is_some(),
        "the part `long` and `--long` go together"
    );
    ensure!(args.chart.is_none() || args.wants(Part::Short), "`--chart` needs the part `short`");
    let short = if args.traces.is_empty() { sets::bundled() } else { sets::files(&args.traces) }?;
    let long = args.long.as_deref().map(sets::folder).transpose()?;

    let mut results = Vec::new();
    let mut compare = |title, traces: &[_], field, rounds| {
        println!("\n## {title}");
        let rows = contest::run(traces, if args.quick { Field::Ours } else { field }, rounds)?;
        report::print(traces, &rows);
        results.push((title, rows));
        anyhow::Ok(())
    };
    if args.wants(Part::Short) {
        compare("short traces", &short, Field::Unpooled, args.rounds)?;
    }
    if let Some(long) = long {
        compare("long traces", &long, Field::Peers, 1)?;
    }
    if args.wants(Part::Scenarios) {
        let generated = sets::generated();
        compare("scenarios", &generated[..scenarios::WORKLOADS], Field::Peers, 1)?;
        scenarios::print(&generated)?;
    }
    if let Some(path) = &args.chart {
        std::fs::write(path, chart::draw(&results[0].1))?;
    }
    if args.wants(Part::Wgpu) {
        println!("\n## wgpu");
        match subjects::best_adapter() {
            Ok(adapter) => wgpu_footprint::print(&adapter, short)?,
            Err(error) => println!("skipped what wgpu really holds: {error}"),
        }
    }
    if args.wants(Part::Hits) {
        println!("\n## hits");
        micro::print()?;
    }
    if results.len() > 1 {
        report::print_summary(&results);
    }
    Ok(())
}
