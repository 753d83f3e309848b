//! The Python package: its wheel, linters and tests.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::setup;
use crate::shell::{Run, command, target};

const PACKAGE: &str = "crates/pagewell-ffi";

/// Makes a virtual environment, unless it exists, and returns its interpreter.
pub fn environment(folder: &Path) -> Result<PathBuf> {
    let python = folder.join("bin/python");
    if !command(&python, "-m pip --version").works() {
        setup::python()?;
        command("python3", "-m venv --clear").arg(folder).run()?;
    }
    Ok(python)
}

/// Builds the wheel into `folder`, which has no other, and returns its path.
pub fn wheel(python: &Path, folder: &Path) -> Result<PathBuf> {
    setup::compilers()?;
    command(python, &format!("-m pip wheel -q --no-deps ./{PACKAGE} -w")).arg(folder).run()?;
    let mut files = fs::read_dir(folder)?.flatten().map(|entry| entry.path());
    files
        .find(|path| path.extension().is_some_and(|extension| extension == "whl"))
        .context("pip made no wheel")
}

pub fn check() -> Result<()> {
    let python = environment(&target().join("venv"))?;
    command(&python, "-m pip install -q -r xtask/requirements.txt").run()?;
    command(&python, "-m ruff check .").run()?;
    command(&python, "-m ruff format --check .").run()?;
    command(&python, "-m mypy").run()?;
    setup::compilers()?;
    command(&python, &format!("-m pip install -q --force-reinstall --no-deps ./{PACKAGE}"))
        .run()?;
    command(&python, &format!("-m pytest -q -rs {PACKAGE}/tests")).run()
}
