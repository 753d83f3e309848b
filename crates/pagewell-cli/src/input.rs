//! The files that a command is given.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use pagewell::MemoryConfiguration;
use pagewell_trace::{Contents, ReadOptions, Scenario, Trace, TraceErrorKind};

/// The options of every command that reads traces.
#[derive(Debug, clap::Args)]
pub struct Input {
    /// The device to take from a PyTorch snapshot or profiler trace that holds several
    #[arg(long, value_name = "N", value_parser = device)]
    device: Option<u32>,
    /// Multiply every size by this, for a small device
    #[arg(long, value_name = "FRACTION", value_parser = fraction)]
    scale: Option<f64>,
}

impl Input {
    /// Reads a file, standard input for `-`, or the bundled trace or scenario of that name if there
    /// is no such file. Warnings go to standard error.
    pub fn contents(&self, path: &Path) -> Result<Contents> {
        let options = self.device.into_iter().fold(ReadOptions::new(), ReadOptions::device);
        let bundled = pagewell_trace::bundled().find(|(name, _)| path == Path::new(name));
        let scenario = path.to_str().and_then(Scenario::named).filter(|_| !path.is_file());
        let read = match (bundled, scenario) {
            (Some((_, file)), _) if !path.is_file() => options.read_any(file),
            (_, Some(scenario)) => Ok(Contents::Trace(scenario.trace())),
            _ if path == Path::new("-") => options.read_any(io::stdin().lock()),
            _ => options.open(path),
        };
        let mut contents = read.map_err(|error| match (error.kind, self.device) {
            (TraceErrorKind::Device, None) => anyhow!("{path:?}: {error} with --device"),
            _ => anyhow!("{path:?}: {error}"),
        })?;
        if let Contents::Trace(trace) = &mut contents {
            for warning in trace.warnings() {
                writeln!(io::stderr(), "warning: {path:?}: {warning}")?;
            }
            self.scale(trace);
        }
        Ok(contents)
    }

    pub fn trace(&self, path: &Path) -> Result<Trace> {
        match self.contents(path)? {
            Contents::Trace(trace) => Ok(trace),
            _ => bail!(
                "{path:?}: this is a snapshot of one moment, not a trace; `pagewell report` opens it"
            ),
        }
    }

    /// Reads the traces at `paths`, or the bundled ones if there are none, each with its name.
    pub fn traces(&self, paths: &[PathBuf]) -> Result<Vec<(String, Trace)>> {
        if !paths.is_empty() {
            return paths.iter().map(|path| Ok((name(path), self.trace(path)?))).collect();
        }
        let read = |(name, file): (&str, &[u8])| {
            let mut trace = Trace::read(file)?;
            self.scale(&mut trace);
            Ok((name.into(), trace))
        };
        pagewell_trace::bundled().map(read).collect()
    }

    fn scale(&self, trace: &mut Trace) {
        if let Some(fraction) = self.scale {
            trace.scale(fraction);
        }
    }
}

/// A file's name, without its folder and without the extensions that traces have.
pub fn name(path: &Path) -> String {
    if path == Path::new("-") {
        return "stdin".into();
    }
    let mut name = Path::new(path.file_name().unwrap_or_default());
    for known in [&["gz"][..], &["csv", "tsv", "pickle", "pkl", "json"]] {
        if name.extension().is_some_and(|end| known.iter().any(|k| end.eq_ignore_ascii_case(k))) {
            name = Path::new(name.file_stem().unwrap_or_default());
        }
    }
    name.to_string_lossy().into()
}

/// Reads the file of `--config`, if there is one.
pub fn config(path: Option<&Path>) -> Result<Option<MemoryConfiguration>> {
    path.map(|path| MemoryConfiguration::from_file(path).with_context(|| format!("{path:?}")))
        .transpose()
}

fn device(text: &str) -> Result<u32, &'static str> {
    let number = text.trim().trim_start_matches("cuda:");
    number.parse().map_err(|_| "expected the number of a device, such as 0 or cuda:1")
}

fn fraction(text: &str) -> Result<f64, &'static str> {
    let number = |text: &str| text.trim().parse::<f64>().ok();
    let value = match text.split_once('/') {
        Some((top, bottom)) => number(top).zip(number(bottom)).map(|(top, bottom)| top / bottom),
        None => number(text),
    };
    value
        .filter(|value| value.is_finite() && *value > 0.0)
        .ok_or("expected a number above zero, such as 0.01 or 1/64")
}
