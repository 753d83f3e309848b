//! `pagewell replay`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use pagewell::{ByteSize, Error, MemoryConfiguration, Preset};
use pagewell_trace::{Outcome, Replay};
use serde::Serialize;

use crate::backend::Backend;
use crate::{input, table};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Trace files; with none, the bundled traces
    #[arg(value_name = "TRACE")]
    traces: Vec<PathBuf>,
    /// auto, virtual, sliced, exclusive, size-class or direct; with none, all that the backend can serve
    #[arg(long, value_name = "NAME", conflicts_with = "config")]
    preset: Option<Preset>,
    /// A configuration in TOML
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The device to replay on
    #[arg(long, value_enum, default_value_t)]
    backend: Backend,
    /// The most memory to hold, such as 6GiB or 80%
    #[arg(long, value_name = "SIZE")]
    limit: Option<Limit>,
    /// Multiply every size by this, for a small device
    #[arg(long, value_name = "FRACTION", value_parser = fraction)]
    scale: Option<f64>,
    /// Fill every allocation of the first pass, and check it before its free
    #[arg(long)]
    verify: bool,
    /// Print one JSON object a line, for each trace and preset
    #[arg(long)]
    json: bool,
}

/// The value of `--limit`.
#[derive(Clone, Copy, Debug)]
pub enum Limit {
    Bytes(u64),
    Percent(f64),
}

impl std::str::FromStr for Limit {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text.trim().strip_suffix('%') {
            Some(percent) => {
                Self::Percent(percent.trim().parse().context("the percentage is not a number")?)
            }
            None => Self::Bytes(text.parse::<ByteSize>()?.0),
        })
    }
}

impl Limit {
    pub fn apply(limit: Option<Self>, config: MemoryConfiguration) -> MemoryConfiguration {
        match limit {
            Some(Self::Bytes(bytes)) => config.limit(bytes),
            Some(Self::Percent(percent)) => config.limit_percent(percent),
            None => config,
        }
    }
}

fn fraction(text: &str) -> Result<f64, &'static str> {
    let value = match text.split_once('/') {
        Some((top, bottom)) => top
            .trim()
            .parse::<f64>()
            .ok()
            .zip(bottom.trim().parse::<f64>().ok())
            .map(|(top, bottom)| top / bottom),
        None => text.trim().parse().ok(),
    };
    value
        .filter(|value| value.is_finite() && *value > 0.0)
        .ok_or("expected a number above zero, such as 0.01 or 1/64")
}

/// One trace under one strategy: a line of `--json`.
#[derive(Debug, Serialize)]
pub struct Row<'a> {
    pub trace: &'a str,
    pub preset: &'a str,
    backend: &'a str,
    #[serde(flatten)]
    pub outcome: Outcome,
}

/// A bar on standard error, if that is a terminal.
pub fn progress_bar(len: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {wide_msg}")
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(len as u64).with_style(style).with_finish(indicatif::ProgressFinish::AndClear)
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let in_config = |error: anyhow::Error| match &args.config {
        Some(path) => error.context(format!("{path:?}")),
        None => error,
    };
    let file = args
        .config
        .as_ref()
        .map(MemoryConfiguration::from_file)
        .transpose()
        .map_err(|error| in_config(error.into()))?;
    let mut traces = input::load(&args.traces)?;
    if let Some(fraction) = args.scale {
        traces.iter_mut().for_each(|(_, trace)| trace.scale(fraction));
    }
    let mut device = args.backend.open()?;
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

    let bar = progress_bar(traces.len() * strategies.len());
    let (mut rows, mut failed) = (Vec::new(), false);
    for (name, trace) in &traces {
        for (preset, config) in &strategies {
            let title = format!("{} with {preset}", table::plain(name));
            bar.set_message(title.clone());
            let outcome = match device.replay(
                Replay::new(trace).verify(args.verify),
                Limit::apply(args.limit, config.clone()),
            ) {
                Ok(outcome) => outcome,
                Err(Error::Config(error)) => return Err(in_config(error.into())),
                Err(error) => {
                    bar.suspend(|| writeln!(io::stderr(), "{title}: {error}"))?;
                    return Ok(ExitCode::FAILURE);
                }
            };
            let row = Row { trace: name, preset, backend: args.backend.name(), outcome };
            failed |= bar.suspend(|| announce(&title, &row, args.json))?;
            rows.push(row);
            bar.inc(1);
        }
    }
    drop(bar);
    if !args.json {
        io::stdout().write_all(table::render(&rows, strategies.len(), args.verify).as_bytes())?;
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
