//! The sets of traces that are measured.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use pagewell_trace::{Scenario, Trace};

pub type Traces = Vec<(String, Trace)>;

pub fn bundled() -> Result<Traces> {
    pagewell_trace::bundled().map(|(name, file)| Ok((name.into(), Trace::read(file)?))).collect()
}

pub fn generated() -> Traces {
    Scenario::all().map(|scenario| (scenario.name().into(), scenario.trace())).collect()
}

pub fn files(paths: &[PathBuf]) -> Result<Traces> {
    let read = |path: &Path| anyhow::Ok(Trace::read(File::open(path)?)?);
    let named = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let trace = read(path).with_context(|| format!("cannot read {}", path.display()))?;
        Ok((name.trim_end_matches(".csv.gz").into(), trace))
    };
    paths.iter().map(named).collect()
}

/// The `.csv.gz` files of a folder.
pub fn folder(path: &Path) -> Result<Traces> {
    let entries = fs::read_dir(path).with_context(|| format!("cannot read {}", path.display()))?;
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| path.to_string_lossy().ends_with(".csv.gz"));
    paths.sort();
    ensure!(!paths.is_empty(), "{} has no .csv.gz file", path.display());
    files(&paths)
}
