//! `pagewell replay`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use pagewell::{Error, MemoryConfiguration, Preset};
use pagewell_trace::{Outcome, Replay};

use crate::fit;
use crate::input::{self, Input};
use crate::table::{self, Row};
use crate::target::Target;
use crate::terminal::{plain, progress_bar};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Traces in any format, names of bundled ones or of scenarios, or - for standard input; with none, all bundled ones
    #[arg(value_name = "TRACE")]
    traces: Vec<PathBuf>,
    /// auto, virtual, sliced, exclusive, size-class or direct; with none, all that the backend can serve
    #[arg(long, value_name = "NAME", conflicts_with = "config")]
    preset: Option<Preset>,
    /// A configuration in TOML
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    input: Input,
    /// Fill every allocation of the first pass, and check it before its free
    #[arg(long)]
    verify: bool,
    /// Timed passes after the first, of which the best counts
    #[arg(long, value_name = "N", default_value_t = 5)]
    passes: u32,
    /// Also search for the least limit under which every request is served
    #[arg(long)]
    least_limit: bool,
    /// Print one JSON object a line, for each trace and preset
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let in_config = |error: anyhow::Error| match &args.config {
        Some(path) => error.context(format!("{path:?}")),
        None => error,
    };
    let file = input::config(args.config.as_deref())?;
    let traces = args.input.traces(&args.traces)?;
    let mut device = args.target.open(traces.iter().map(|(_, trace)| trace))?;
    let limits = device.limits()?;
    let strategies: Vec<(&str, MemoryConfiguration)> = match (file, args.preset) {
        (Some(config), _) => vec![("config", config)],
        (None, Some(preset)) => vec![(preset.name(), preset.into())],
        (None, None) => Preset::ALL
            .iter()
            .filter(|preset| preset.is_supported(&limits))
            .map(|&preset| (preset.name(), preset.into()))
            .collect(),
    };

    for (name, trace) in &traces {
        fit::warn_if_too_large(name, trace, &limits)?;
    }
    let bar = progress_bar(traces.len() * strategies.len());
    let (mut rows, mut failed) = (Vec::new(), false);
    for (name, trace) in &traces {
        let trace_peak_live_bytes = trace.peak_live_bytes();
        for (preset, config) in &strategies {
            let title = format!("{} with {preset}", plain(name));
            bar.set_message(title.clone());
            let outcome = match device.replay(
                &Replay::new(trace).verify(args.verify).timed_passes(args.passes),
                args.target.limited(config.clone()),
            ) {
                Ok(outcome) => outcome,
                Err(Error::Config(error)) => return Err(in_config(error.into())),
                Err(error) => {
                    bar.suspend(|| writeln!(io::stderr(), "{title}: {error}"))?;
                    return Ok(ExitCode::FAILURE);
                }
            };
            let least_limit_bytes = match args.least_limit {
                true => fit::least_limit(trace, limits, config.clone())?,
                false => None,
            };
            let row = Row {
                least_limit_bytes,
                trace: name,
                preset,
                backend: args.target.backend.name(),
                outcome,
                recorded_peak_reserved_bytes: trace.recorded_peak_reserved_bytes(),
                recorded_driver_calls: trace.recorded_driver_calls(),
                trace_peak_live_bytes,
                serves_recorded_failure: fit::serves_failure(trace, limits, config.clone())?,
            };
            failed |= bar.suspend(|| announce(&title, &row, args.json))?;
            rows.push(row);
            bar.inc(1);
        }
    }
    drop(bar);
    if !args.json {
        io::stdout().write_all(table::render(&rows, strategies.len(), args.verify).as_bytes())?;
        for ((name, trace), rows) in traces.iter().zip(rows.chunks(strategies.len())) {
            let answers = rows.iter().map(|row| (row.preset, row.serves_recorded_failure));
            if let Some(sentence) = fit::describe_failure(trace, answers) {
                writeln!(io::stdout(), "{}: {sentence}", plain(name))?;
            }
            for row in rows.iter().filter(|_| args.least_limit) {
                let sentence =
                    fit::describe_least_limit(row.least_limit_bytes, row.trace_peak_live_bytes);
                writeln!(io::stdout(), "{}: {} {sentence}", plain(name), row.preset)?;
            }
        }
    }
    Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// Prints a row's JSON, if that is wanted, and its failures. Returns true if it had any.
fn announce(title: &str, row: &Row<'_>, json: bool) -> Result<bool> {
    let Outcome { allocs, failed_allocs, failed_checks, first_failure, .. } = &row.outcome;
    if json {
        writeln!(io::stdout(), "{}", serde_json::to_string(row)?)?;
    }
    if let Some(error) = first_failure {
        writeln!(
            io::stderr(),
            "{title}: {failed_allocs} of {allocs} requests failed; the first: {error}"
        )?;
    }
    if *failed_checks > 0 {
        writeln!(io::stderr(), "{title}: {failed_checks} checks found changed bytes")?;
    }
    Ok(failed_allocs + failed_checks > 0)
}
