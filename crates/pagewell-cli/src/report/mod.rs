//! `pagewell report`: gathers a bounded summary of a trace or snapshot, and puts it in one page.

mod labels;
mod map;
mod page;
mod profile;
mod run;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};
use pagewell::snapshot::Snapshot;
use pagewell::{ByteSize, MemoryConfiguration, Preset};
use pagewell_trace::{Contents, Trace};
use serde::Serialize;

use self::labels::Labels;
use self::map::Moment;
use self::profile::Profile;
use self::run::Run;
use crate::fit;
use crate::input::{self, Input};
use crate::output::Output;
use crate::target::{Target, presets};
use crate::terminal::progress_bar;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A trace in any format, a pagewell snapshot, the name of a bundled trace, or - for standard input
    trace: PathBuf,
    /// The page to write, or - for standard output
    #[arg(short, long, value_name = "FILE.html")]
    output: PathBuf,
    /// Show this preset alone; with none, all that the backend can serve
    #[arg(long, value_name = "NAME")]
    preset: Option<Preset>,
    /// A configuration in TOML, to show beside the presets
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    input: Input,
}

/// All that the page's script is given.
#[derive(Debug, Serialize)]
struct Report {
    name: String,
    warnings: Vec<String>,
    labels: Labels,
    /// For a trace.
    profile: Option<Profile>,
    runs: Vec<Run>,
    /// For a snapshot.
    snapshot: Option<Moment>,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let output = Output::new(Some(&args.output), args.config.iter().chain([&args.trace]))?;
    let config = input::config(args.config.as_deref())?;
    let name = input::name(&args.trace);
    let report = match args.input.contents(&args.trace)? {
        Contents::Trace(trace) => of_trace(name, &trace, config, args)?,
        Contents::Snapshot(snapshot) => of_snapshot(name, &snapshot),
        _ => bail!("{:?}: this kind of file has no report", args.trace),
    };
    output.write(|file| page::write(&report, file))?;
    let mut status = ExitCode::SUCCESS;
    for run in report.runs.iter().filter(|run| run.failed_allocs > 0) {
        writeln!(io::stderr(), "{}: failed requests: {}", run.name, run.failed_allocs)?;
        status = ExitCode::FAILURE;
    }
    Ok(status)
}

fn of_trace(
    name: String,
    trace: &Trace,
    config: Option<MemoryConfiguration>,
    args: &Args,
) -> Result<Report> {
    let limits = args.target.limits([trace])?;
    let auto = crate::target::auto(&limits);
    let mut presets = presets(args.preset, &limits);
    presets.sort_by_key(|&preset| preset != auto);
    let title = |preset: Preset| {
        let is_alias = preset == auto && preset != Preset::Auto;
        if is_alias { format!("{preset} (auto)") } else { preset.to_string() }
    };
    let strategies: Vec<(String, MemoryConfiguration)> =
        (config.map(|config| ("config".into(), config)).into_iter())
            .chain(presets.into_iter().map(|preset| (title(preset), preset.into())))
            .collect();

    let mut warnings: Vec<String> = trace.warnings().iter().map(ToString::to_string).collect();
    warnings.extend(fit::warn_if_too_large(&name, trace, &limits)?);
    let (profile, labels) = Profile::of(trace);
    let bar = progress_bar(strategies.len());
    let (mut runs, mut answers) = (Vec::new(), Vec::new());
    for (name, config) in strategies {
        bar.set_message(name.clone());
        answers.push(fit::serves_failure(trace, limits, config.clone())?);
        runs.push(Run::of(name, trace, limits, args.target.limited(config), &profile, &labels)?);
        bar.inc(1);
    }
    warnings.extend(fit::describe_failure(trace, runs.iter().map(|run| &*run.name).zip(answers)));
    warnings.extend(runs.iter().filter(|run| run.peak_spilled > 0).map(|run| {
        format!("{} spills {} to host memory at its peak", run.name, ByteSize(run.peak_spilled))
    }));
    Ok(Report { name, warnings, labels, profile: Some(profile), runs, snapshot: None })
}

fn of_snapshot(name: String, snapshot: &Snapshot) -> Report {
    let labels = Labels::of_snapshot(snapshot);
    let spilled = Some(snapshot.usage.total.bytes_spilled).filter(|&bytes| bytes > 0);
    let warning =
        |bytes| format!("{} of this memory is on the host, where it is slow", ByteSize(bytes));
    let (warnings, snapshot) =
        (Vec::from_iter(spilled.map(warning)), Some(Moment::of(snapshot, 0, &labels)));
    Report { name, warnings, labels, profile: None, runs: Vec::new(), snapshot }
}
