//! The Python package: its wheel, linters and tests.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::setup;
use crate::shell::{Run, command, target};

const PACKAGE: &str = "python";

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

/// Compiles PyTorch's adapter against each of `versions`, or by default the oldest that it is written for
/// and the current release. It needs no GPU.
pub fn adapter(versions: &[String]) -> Result<()> {
    const BUILD: &str = "import sys, pathlib, pagewell._adapter as it; \
        print(it.build(pathlib.Path(sys.argv[1], 'torch'), sys.argv[1], True))";
    let python = environment(&target().join("venv"))?;
    install(&python)?;
    let named = versions.iter().map(|version| format!("torch=={version}"));
    let default =
        ["torch==2.10.*", "torch"].map(String::from).into_iter().filter(|_| versions.is_empty());
    for torch in named.chain(default) {
        let scratch = tempfile::tempdir_in(target())?;
        let fetch = format!(
            "-m pip install -q --no-deps --no-compile {torch} nvidia-cuda-runtime nvidia-cuda-crt --target"
        );
        command(&python, &fetch).arg(scratch.path()).run()?;
        command(&python, "-c")
            .arg(BUILD)
            .arg(scratch.path())
            .env("PAGEWELL_CACHE", target().join("adapter"))
            .run()?;
    }
    Ok(())
}

fn install(python: &Path) -> Result<()> {
    setup::compilers()?;
    command(python, &format!("-m pip install -q --force-reinstall --no-deps ./{PACKAGE}")).run()
}

pub fn check() -> Result<()> {
    let python = environment(&target().join("venv"))?;
    command(&python, "-m pip install -q -r xtask/requirements.txt").run()?;
    command(&python, "-m ruff check .").run()?;
    command(&python, "-m ruff format --check .").run()?;
    command(&python, "-m mypy").run()?;
    install(&python)?;
    command(&python, &format!("-m pytest -q -rs {PACKAGE}/tests")).run()
}
