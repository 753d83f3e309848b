//! Gathers the GPU tests and benchmarks, for a machine that has CUDA but no Rust.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::python;
use crate::shell::{Run, cargo, command, programs, root, target};

const PROGRAMS: [&str; 14] = [
    "overlap",
    "pagewell",
    "pagewell-bench",
    "serve_cuda",
    "sleep_speed",
    "staging_speed",
    "test_card",
    "test_check",
    "test_cuda",
    "test_pagewell",
    "test_thread_exit",
    "test_wgpu",
    "train_cuda",
    "train_wgpu",
];

pub fn assemble(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    let folder = folder.canonicalize()?;
    let packages = "-p pagewell-cli -p pagewell-cuda -p pagewell-wgpu --bins --examples --tests";
    let builds = [
        format!("build --release {packages}"),
        "build --release --manifest-path crates/pagewell-bench/Cargo.toml".into(),
    ];
    for build in builds {
        for (name, path) in programs(cargo(&build).env("CARGO_PROFILE_RELEASE_LTO", "off"))? {
            if PROGRAMS.contains(&&*name) {
                fs::copy(path, folder.join(name))?;
            }
        }
    }
    // The test links this program with a mock of the driver, and it runs on the real one too.
    cargo("test -p pagewell-candle --test hook").run()?;
    fs::copy(target().join("tmp/hooked/debug/hooked"), folder.join("hooked"))?;
    add_candle(&folder)?;
    python::wheel(&python::environment(&target().join("venv"))?, &folder)?;
    fs::copy(root().join("xtask/on-gpu.sh"), folder.join("run"))?;
    println!(
        "On the GPU machine, run {} from the root of a checkout.",
        folder.join("run").display()
    );
    Ok(())
}

/// candle builds its kernels with the CUDA toolkit, for the GPU that `CUDA_COMPUTE_CAP` names.
fn add_candle(folder: &Path) -> Result<()> {
    if !command("nvcc", "--version").works() {
        eprintln!("skipped: candle's programs need nvcc on PATH");
        return Ok(());
    }
    let manifest = "crates/pagewell-bench/frameworks/candle/Cargo.toml";
    let mut build =
        cargo(&format!("build --locked --release --manifest-path {manifest} --target-dir"));
    let built = programs(build.arg(target().join("candle")))?;
    let program = built.get("candle-programs").context("cargo built no program")?;
    Ok(fs::copy(program, folder.join("candle_programs")).map(drop)?)
}
