//! Puts pagewell under burn, and compares it with cubecl's own memory management.

mod edits;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use self::edits::{Package, parse, quoted};
use crate::setup;
use crate::shell::{Run, cargo, command, programs, root, target};

const OURS: &str = "crates/pagewell-cubecl";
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
    let text = fs::read_to_string(root().join(OURS).join("cubecl.edits"))?;
    let packages = parse(&text)?;
    match (&args.verb, &args.into) {
        (None, Some(folder)) => {
            let patches = patch(&packages, &std::path::absolute(folder)?)?;
            println!("[patch.crates-io]\n{}", patches.join("\n"));
            Ok(())
        }
        (Some(Verb::Test), _) => test(&packages),
        (Some(Verb::Build { folder }), _) => build(&packages, folder).map(drop),
        (None, None) => {
            setup::adapter_and_browser()?;
            let mut compare = command("python3", &format!("{FRAMEWORKS}/side_by_side.py"));
            let programs = build(&packages, &target().join("burn"))?;
            // The script splits each into words, as a shell would.
            compare
                .args(programs.map(|path| quoted(&path)))
                .args(args.divisor.map(|it| format!("--divisor={it}")))
                .run()
        }
    }
}

/// Leaves the patched packages in `parent`, and returns their lines for `[patch.crates-io]`.
fn patch(packages: &[Package<'_>], parent: &Path) -> Result<Vec<String>> {
    let line = |package: &Package<'_>| {
        package.unpack(parent)?;
        package.apply(parent, &root().join(OURS))?;
        Ok(format!("{}.path = {}", package.name, quoted(&package.folder(parent))))
    };
    packages.iter().map(line).collect()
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
fn build(packages: &[Package<'_>], folder: &Path) -> Result<[PathBuf; 2]> {
    let (source, copy) = (root().join(FRAMEWORKS).join("burn"), target().join("burn/programs"));
    fs::create_dir_all(folder).and_then(|()| fs::create_dir_all(&copy))?;
    let program = format!(
        "[[bin]]\nname = 'burn-programs'\npath = {}\n",
        quoted(&source.join("src/main.rs"))
    );
    fs::write(copy.join("Cargo.toml"), fs::read_to_string(source.join("Cargo.toml"))? + &program)?;
    make_workspace(&copy, &patch(packages, &target().join("burn/patched"))?)?;
    let paths = ["burn_baseline", "burn_pagewell"].map(|name| folder.join(name));
    for ((workspace, locked), path) in [(&source, "--locked"), (&copy, "")].into_iter().zip(&paths)
    {
        let built = programs(&mut cargo_in(workspace, &format!("build --release {locked}")))?;
        fs::copy(built.get("burn-programs").context("cargo built no program")?, path)?;
    }
    Ok(paths)
}

/// Runs cubecl-wgpu's own tests without and with pagewell; burn publishes none for its backends.
fn test(packages: &[Package<'_>]) -> Result<()> {
    setup::adapter_and_browser()?;
    let [runtime, backend] = packages else { bail!("the edits are not of two packages") };
    let (plain, patched) = (target().join("burn/tests/plain"), target().join("burn/tests/patched"));
    backend.unpack(&plain)?;
    make_workspace(&backend.folder(&plain), &[])?;
    let patches = patch(std::slice::from_ref(runtime), &target().join("burn/patched"))?;
    patch(std::slice::from_ref(backend), &patched)?;
    make_workspace(&backend.folder(&patched), &patches)?;
    cargo_in(&backend.folder(&patched), "clippy -p pagewell-cubecl --no-deps -- -D warnings")
        .run()?;

    let [without, with] = [plain, patched].map(|parent| outcomes(&backend.folder(&parent)));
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
