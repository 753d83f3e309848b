//! Runs programs from the root of the checkout.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use cargo_metadata::Message;

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is in the checkout")
}

pub fn target() -> PathBuf {
    root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// `words` are split at spaces; add paths with `arg`.
pub fn command(program: impl AsRef<OsStr>, words: &str) -> Command {
    let mut command = Command::new(program);
    command.current_dir(root()).args(words.split_whitespace());
    command
}

pub fn cargo(words: &str) -> Command {
    command("cargo", words)
}

/// Runs a build, and returns the programs that it made by name. A test's name starts with `test_`.
pub fn programs(build: &mut Command) -> Result<BTreeMap<String, PathBuf>> {
    let mut programs = BTreeMap::new();
    let output = build.arg("--message-format=json-render-diagnostics").read()?;
    for message in Message::parse_stream(output.as_bytes()) {
        if let Message::CompilerArtifact(artifact) = message?
            && let Some(path) = artifact.executable
        {
            let prefix = if artifact.profile.test { "test_" } else { "" };
            programs.insert(format!("{prefix}{}", artifact.target.name), path.into());
        }
    }
    Ok(programs)
}

pub trait Run {
    /// Runs it, and fails if it does.
    fn run(&mut self) -> Result<()>;
    /// The same, and returns its standard output.
    fn read(&mut self) -> Result<String>;
    /// Whether it exists and succeeds. It prints nothing.
    fn works(&mut self) -> bool;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        self.stdout(Stdio::inherit()).output_checked().map(drop)
    }

    fn read(&mut self) -> Result<String> {
        Ok(String::from_utf8(self.output_checked()?)?)
    }

    fn works(&mut self) -> bool {
        self.output().is_ok_and(|output| output.status.success())
    }
}

trait OutputChecked {
    fn output_checked(&mut self) -> Result<Vec<u8>>;
}

impl OutputChecked for Command {
    fn output_checked(&mut self) -> Result<Vec<u8>> {
        let words = [self.get_program()].into_iter().chain(self.get_args());
        let line = words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ");
        eprintln!("$ {line}");
        let output = self
            .stderr(Stdio::inherit())
            .output()
            .with_context(|| format!("cannot start `{line}`"))?;
        ensure!(output.status.success(), "`{line}` failed: {}", output.status);
        Ok(output.stdout)
    }
}
