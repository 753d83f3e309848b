//! Puts pagewell under burn, and compares it with cubecl's own memory management.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use pagewell_burn::{PATCHED, Resolved, copy_crate, write_crates};

use crate::setup;
use crate::shell::{Run, cargo, command, programs, root, target};

const FRAMEWORKS: &str = "crates/pagewell-bench/frameworks";
/// It reads the inner state of cubecl's adaptive pool, which is what pagewell replaces.
const TEST_OF_CUBECLS_POOL: &str = "relocation_moves_live_bytes_off_outdated_pages";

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
    /// Run cubecl's tests with and without pagewell
    Test,
    /// Put the comparison's programs in the folder of `cargo xtask gpu`
    Build { folder: PathBuf },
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
        (Some(Verb::Test), _) => test(),
        (Some(Verb::Build { folder }), _) => build(folder).map(drop),
        (None, None) => {
            setup::adapter_and_browser()?;
            let mut compare =
                command("python3", &format!("{FRAMEWORKS}/side_by_side.py --also server"));
            let programs = build(&target().join("burn"))?;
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
        [dependencies]\ncubecl-wgpu = '0.11'\n[workspace]\n";
    fs::write(folder.path().join("Cargo.toml"), manifest)?;
    Resolved::of(folder.path())
}

/// The cubecl of the comparison's lock file.
fn locked() -> Result<Resolved> {
    Resolved::of(&root().join(FRAMEWORKS).join("burn"))
}

/// Leaves the patched packages in `parent`, and returns their lines for `[patch.crates-io]`.
fn patch(resolved: &Resolved, parent: &Path) -> Result<[String; 2]> {
    write_crates(resolved, parent)?;
    Ok(PATCHED.map(|name| format!("{name}.path = {}", quoted(&parent.join(name)))))
}

/// Makes a workspace of its own, with these patches, of a manifest that lies under `target`. It starts
/// from the comparison's lock file, so that all of them have the same versions.
fn make_workspace(folder: &Path, patches: &[String]) -> Result<()> {
    fs::copy(root().join(FRAMEWORKS).join("burn/Cargo.lock"), folder.join("Cargo.lock"))?;
    let manifest = fs::read_to_string(folder.join("Cargo.toml"))?.replace("[workspace]\n", "");
    let manifest = format!("{manifest}\n[workspace]\n[patch.crates-io]\n{}\n", patches.join("\n"));
    Ok(fs::write(folder.join("Cargo.toml"), manifest)?)
}

fn cargo_in(folder: &Path, words: &str) -> Command {
    let mut command = cargo(words);
    command.current_dir(folder).env("CARGO_TARGET_DIR", target().join("burn/build"));
    command
}

/// Builds the same programs without and with pagewell, and returns their paths in `folder`.
fn build(folder: &Path) -> Result<[PathBuf; 2]> {
    let (source, copy) = (root().join(FRAMEWORKS).join("burn"), target().join("burn/programs"));
    fs::create_dir_all(folder).and_then(|()| fs::create_dir_all(&copy))?;
    let program = format!(
        "[[bin]]\nname = 'burn-programs'\npath = {}\n",
        quoted(&source.join("src/main.rs"))
    );
    fs::write(copy.join("Cargo.toml"), fs::read_to_string(source.join("Cargo.toml"))? + &program)?;
    make_workspace(&copy, &patch(&locked()?, &target().join("burn/patched"))?)?;
    let paths = ["burn_baseline", "burn_pagewell"].map(|name| folder.join(name));
    for ((workspace, locked), path) in [(&source, "--locked"), (&copy, "")].into_iter().zip(&paths)
    {
        let built = programs(&mut cargo_in(workspace, &format!("build --release {locked}")))?;
        fs::copy(built.get("burn-programs").context("cargo built no program")?, path)?;
    }
    Ok(paths)
}

/// Runs cubecl-wgpu's own tests without and with pagewell; burn publishes none for its backends.
fn test() -> Result<()> {
    setup::adapter_and_browser()?;
    let (resolved, [_, backend]) = (locked()?, PATCHED);
    let (plain, patched) = (target().join("burn/tests/plain"), target().join("burn/tests/patched"));
    copy_crate(resolved.package(backend)?, &plain)?;
    make_workspace(&plain.join(backend), &[])?;
    let [runtime, _] = patch(&resolved, &patched)?;
    make_workspace(&patched.join(backend), &[runtime])?;
    cargo_in(&patched.join(backend), "clippy -p pagewell-cubecl --no-deps -- -D warnings").run()?;

    let [without, with] = [plain, patched].map(|parent| outcomes(&parent.join(backend)));
    let (without, with) = (without?, with?);
    let passed = || without.iter().filter(|(_, passed)| **passed).map(|(name, _)| name);
    let broken: Vec<_> = passed().filter(|name| with.get(*name) != Some(&true)).collect();
    let count = passed().count();
    println!(
        "{count} of {} tests pass without pagewell, and {} of those with it",
        without.len(),
        count - broken.len()
    );
    ensure!(
        count > 0 && broken == [TEST_OF_CUBECLS_POOL],
        "these differ from what is known: {broken:#?}"
    );
    Ok(())
}

/// Whether each test of a package passes.
fn outcomes(folder: &Path) -> Result<BTreeMap<String, bool>> {
    let mut build = cargo_in(folder, "test --tests --no-run");
    let mut outcomes = BTreeMap::new();
    for program in programs(build.env("CARGO_PROFILE_DEV_DEBUG", "false"))?.values() {
        // A software driver aborts on some shaders. That test has failed, and the rest run again.
        let mut seen: Vec<String> = Vec::new();
        loop {
            let mut run = command(program, "--exact --test-threads 1");
            let output = run
                .args(seen.iter().flat_map(|name| ["--skip", name]))
                .current_dir(folder)
                .output()?;
            let (text, before) = (String::from_utf8_lossy(&output.stdout), seen.len());
            for (name, outcome) in
                text.lines().filter_map(|line| line.strip_prefix("test ")?.split_once(" ... "))
            {
                seen.push(name.trim_end_matches(" - should panic").to_string());
                outcomes.extend(
                    (!outcome.starts_with("ignored")).then(|| (name.to_string(), outcome == "ok")),
                );
            }
            if text.contains("\ntest result: ") {
                break;
            }
            ensure!(seen.len() > before, "{} ends before any test", program.display());
        }
    }
    Ok(outcomes)
}
