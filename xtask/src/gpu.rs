//! Gathers the GPU tests and benchmarks, for a machine that has CUDA but no Rust.

use std::fs;
use std::path::Path;

use anyhow::Result;

use crate::python;
use crate::shell::{cargo, programs, root, target};

const PROGRAMS: [&str; 10] = [
    "overlap",
    "pagewell",
    "pagewell-bench",
    "staging_speed",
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
    python::wheel(&python::environment(&target().join("venv"))?, &folder)?;
    fs::copy(root().join("xtask/on-gpu.sh"), folder.join("run"))?;
    println!(
        "On the GPU machine, run {} from the root of a checkout.",
        folder.join("run").display()
    );
    Ok(())
}
