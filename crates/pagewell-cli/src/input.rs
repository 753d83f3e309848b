//! The traces that a command is given.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};
use pagewell_trace::Trace;

/// Reads the traces at `paths`, or the bundled ones if there are none, each with its name.
pub fn load(paths: &[PathBuf]) -> Result<Vec<(String, Trace)>> {
    if paths.is_empty() {
        return pagewell_trace::bundled()
            .map(|(name, file)| Ok((name.into(), Trace::read(file)?)))
            .collect();
    }
    let read = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let trace = Trace::read(File::open(path).with_context(|| format!("{path:?}"))?)
            .with_context(|| format!("{path:?}"))?;
        Ok((name.trim_end_matches(".gz").trim_end_matches(".csv").into(), trace))
    };
    paths.iter().map(read).collect()
}
