//! Builds and runs cubecl's own tests, without and with pagewell. burn publishes none for its backends.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use pagewell_burn::copy_crate;

use super::{cargo_in, locked, make_workspace, patch, quoted};
use crate::shell::{Run, command, programs, root, target};
use crate::{mock, setup};

/// It reads the inner state of cubecl's adaptive pool, which is what pagewell replaces.
const TEST_OF_CUBECLS_POOL: &str = "relocation_moves_live_bytes_off_outdated_pages";
const OURS: &str = "cuda_memory";

/// Returns the folders of a backend without and with pagewell, after linting our adapter for it.
fn prepare(backend: &str) -> Result<[PathBuf; 2]> {
    let resolved = locked()?;
    let parents = ["plain", "patched"].map(|side| target().join("burn/tests").join(side));
    copy_crate(resolved.package(backend)?, &parents[0])?;
    let mut patches = patch(&resolved, &parents[1])?;
    patches
        .retain(|line| ["cubecl-runtime", "cubecl-server"].iter().any(|it| line.starts_with(it)));
    let folders = parents.map(|parent| parent.join(backend));
    for (folder, patches) in folders.iter().zip([&[], &patches[..]]) {
        let mut manifest = fs::read_to_string(folder.join("Cargo.toml"))?;
        if backend == "cubecl-cuda" {
            let path = root().join(format!("crates/pagewell-cubecl/tests/{OURS}.rs"));
            manifest += &format!("\n[[test]]\nname = '{OURS}'\npath = {}\n", quoted(&path));
        }
        make_workspace(folder, &manifest, patches)?;
    }
    cargo_in(&folders[1], "clippy -p pagewell-cubecl --no-deps -- -D warnings").run()?;
    Ok(folders)
}

/// The test programs of a package, by name.
fn build(folder: &Path, which: &str) -> Result<BTreeMap<String, PathBuf>> {
    let mut build = cargo_in(folder, &format!("test {which} --no-run"));
    programs(build.env("CARGO_PROFILE_DEV_DEBUG", "false"))
}

/// Puts cubecl-cuda's test programs, and ours, in the subfolders `cubecl_baseline` and
/// `cubecl_pagewell`.
pub(super) fn build_for_cuda(folder: &Path) -> Result<()> {
    for (package, side) in prepare("cubecl-cuda")?.iter().zip(["baseline", "pagewell"]) {
        let folder = folder.join(format!("cubecl_{side}"));
        fs::create_dir_all(&folder)?;
        for (name, program) in build(package, "--tests --features cpp")? {
            fs::copy(program, folder.join(name))?;
        }
    }
    Ok(())
}

pub(super) fn on_mock_driver() -> Result<()> {
    for package in prepare("cubecl-cuda")? {
        let built = build(&package, &format!("--test {OURS} --features cpp"))?;
        let mut test = command(
            built.get(&format!("test_{OURS}")).context("cargo built no test")?,
            "--skip kernel",
        );
        mock::run_on(&mut test)?;
    }
    Ok(())
}

pub(super) fn on_wgpu() -> Result<()> {
    setup::adapter_and_browser()?;
    let [without, with] = prepare("cubecl-wgpu")?.map(|folder| outcomes(&folder));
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
    let mut outcomes = BTreeMap::new();
    for program in build(folder, "--tests")?.values() {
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
