//! Where a command's result goes: standard output, or a file that appears whole or not at all.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::terminal::plain;

#[derive(Debug)]
pub struct Output(Option<PathBuf>);

impl Output {
    /// Checks `path` before the work starts. No path, or `-`, is standard output.
    pub fn new<'a>(
        path: Option<&Path>,
        inputs: impl IntoIterator<Item = &'a PathBuf>,
    ) -> Result<Self> {
        let Some(path) = path.filter(|&path| path != Path::new("-")) else { return Ok(Self(None)) };
        if path.is_dir() {
            bail!("cannot write {path:?}: it is a folder");
        }
        if !folder(path).is_dir() {
            bail!("cannot write {path:?}: there is no folder {:?}", folder(path));
        }
        if path.is_file() {
            let output = same_file::Handle::from_path(path).ok();
            for input in inputs {
                let handle = match input.to_str() {
                    Some("-") => same_file::Handle::stdin().ok(),
                    _ if input.is_file() => same_file::Handle::from_path(input).ok(),
                    _ => None,
                };
                if handle.is_some() && handle == output {
                    bail!("cannot write {path:?}: that would overwrite the input {input:?}");
                }
            }
        }
        Ok(Self(Some(path.into())))
    }

    pub fn write(&self, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
        match &self.0 {
            Some(path) => replace(path, write).with_context(|| format!("cannot write {path:?}")),
            None if io::stdout().is_terminal() => {
                let mut bytes = Vec::new();
                write(&mut bytes)?;
                let text = String::from_utf8_lossy(&bytes);
                Ok(text.lines().try_for_each(|line| writeln!(io::stdout(), "{}", plain(line)))?)
            }
            None => Ok(write(&mut io::stdout().lock())?),
        }
    }
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Writes a temporary file and renames it to `path`, so that a failure leaves the old file intact.
fn replace(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let old = fs::metadata(path).ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        // A pipe or a device cannot be replaced, so write to it directly.
        return write(&mut File::create(path)?);
    }
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let mut file = tempfile::Builder::new().make_in(folder(&path), |new| File::create_new(new))?;
    write(&mut file)?;
    if let Some(old) = old {
        file.as_file().set_permissions(old.permissions())?;
    }
    file.persist(path)?;
    Ok(())
}
