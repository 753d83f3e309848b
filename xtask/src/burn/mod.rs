//! Puts pagewell under burn, and compares it with cubecl's own memory management.

mod tests;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use pagewell_burn::{Resolved, write_crates};

use crate::setup;
use crate::shell::{Run, cargo, command, programs, root, target};

const FRAMEWORKS: &str = "crates/pagewell-bench/frameworks";

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    /// Leave cubecl with pagewell in this folder, and print the lines for a project's manifest
    #[arg(long, value_name = "DIR", conflicts_with = "divisor")]
    into: Option<PathBuf>,
    /// Divide the sizes of the comparison's programs by this, for a small device
    #[arg(long)]
    divisor: Option<u32>,
    #[command(subcommand)]
    verb: Option<Verb>,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Run cubecl-wgpu's tests without and with pagewell
    Test,
    /// Put the comparison's programs in the folder of `cargo xtask gpu`, and for CUDA cubecl's tests
    Build {
        folder: PathBuf,
        #[arg(long, default_value = "wgpu", value_parser = ["wgpu", "cuda"])]
        backend: String,
    },
    /// Run our tests of cubecl's CUDA memory on a mock of the driver, without and with pagewell
    Mock,
}

pub fn run(args: &Args) -> Result<()> {
    match (&args.verb, &args.into) {
        (None, Some(folder)) => {
            let resolved = newest()?;
            let name = format!("cubecl-{}", resolved.package("cubecl-wgpu")?.version);
            let patches = patch(&resolved, &std::path::absolute(folder)?.join(name))?;
            println!("[patch.crates-io]\n{}", patches.join("\n"));
            Ok(())
        }
        (Some(Verb::Test), _) => tests::on_wgpu(),
        (Some(Verb::Mock), _) => tests::on_mock_driver(),
        (Some(Verb::Build { folder, backend }), _) => {
            build(folder, backend)?;
            if backend == "cuda" { tests::build_for_cuda(folder) } else { Ok(()) }
        }
        (None, None) => {
            setup::adapter_and_browser()?;
            let mut compare =
                command("python3", &format!("{FRAMEWORKS}/side_by_side.py --also server"));
            let programs = build(&target().join("burn"), "wgpu")?;
            // The script splits each into words, as a shell would.
            compare
                .args(programs.map(|path| quoted(&path)))
                .args(args.divisor.map(|it| format!("--divisor={it}")))
                .run()
        }
    }
}

/// A path as a TOML string, which a JSON string is too.
fn quoted(path: &Path) -> String {
    serde_json::Value::from(path.to_string_lossy()).to_string()
}

/// The cubecl that a new project on burn 0.22 resolves to.
fn newest() -> Result<Resolved> {
    let folder = tempfile::tempdir()?;
    let manifest = "[package]\nname = 'newest'\nedition = '2024'\n[lib]\npath = 'Cargo.toml'\n\
        [dependencies]\ncubecl-cuda = '0.11'\ncubecl-wgpu = '0.11'\n[workspace]\n";
    fs::write(folder.path().join("Cargo.toml"), manifest)?;
    Resolved::of(folder.path())
}

/// The cubecl of the comparison's lock file.
fn locked() -> Result<Resolved> {
    Resolved::of(&root().join(FRAMEWORKS).join("burn"))
}

/// Leaves the patched packages in `parent`, and returns their lines for `[patch.crates-io]`.
fn patch(resolved: &Resolved, parent: &Path) -> Result<Vec<String>> {
    write_crates(resolved, parent)?;
    let line = |name| format!("{name}.path = {}", quoted(&parent.join(name)));
    Ok(resolved.patched().map(line).collect())
}

/// Writes the manifest of a workspace of its own, under `target`, with these patches and with no LLVM.
/// It starts from the comparison's lock file, so that all of them have the same versions.
fn make_workspace(folder: &Path, manifest: &str, patches: &[String]) -> Result<()> {
    let no_llvm = quoted(&root().join(FRAMEWORKS).join("no-llvm"));
    let patches = format!("{}\ncubecl-llvm.path = {no_llvm}", patches.join("\n"));
    let mut manifest: toml_edit::DocumentMut = manifest.parse()?;
    manifest["workspace"] = toml_edit::table();
    manifest["patch"] =
        format!("[crates-io]\n{patches}").parse::<toml_edit::DocumentMut>()?.into_item();
    fs::copy(root().join(FRAMEWORKS).join("burn/Cargo.lock"), folder.join("Cargo.lock"))?;
    Ok(fs::write(folder.join("Cargo.toml"), manifest.to_string())?)
}

fn cargo_in(folder: &Path, words: &str) -> Command {
    let mut command = cargo(words);
    command.current_dir(folder).env("CARGO_TARGET_DIR", target().join("burn/build"));
    command
}

/// Builds the same programs without and with pagewell, and returns their paths in `folder`.
fn build(folder: &Path, backend: &str) -> Result<[PathBuf; 2]> {
    let (source, copy) = (root().join(FRAMEWORKS).join("burn"), target().join("burn/programs"));
    fs::create_dir_all(folder).and_then(|()| fs::create_dir_all(&copy))?;
    let program = format!(
        "[[bin]]\nname = 'burn-programs'\npath = {}\n",
        quoted(&source.join("src/main.rs"))
    );
    let manifest = fs::read_to_string(source.join("Cargo.toml"))? + &program;
    make_workspace(&copy, &manifest, &patch(&locked()?, &target().join("burn/patched"))?)?;
    let paths = ["baseline", "pagewell"].map(|side| folder.join(format!("burn_{backend}_{side}")));
    for ((workspace, locked), path) in [(&source, "--locked"), (&copy, "")].into_iter().zip(&paths)
    {
        let words = format!("build --release --features {backend} {locked}");
        let built = programs(&mut cargo_in(workspace, &words))?;
        fs::copy(built.get("burn-programs").context("cargo built no program")?, path)?;
    }
    Ok(paths)
}
