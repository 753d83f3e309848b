//! Gathers the GPU tests and benchmarks, for a machine that has CUDA but no Rust.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use crate::python;
use crate::shell::{Run, cargo, root, target};

pub fn assemble(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    let folder = folder.canonicalize()?;
    let packages = "-p pagewell-cli -p pagewell-cuda -p pagewell-wgpu --bins --examples --test cuda --test wgpu";
    let builds = [
        format!("build --release {packages}"),
        "build --release --manifest-path crates/pagewell-bench/Cargo.toml".into(),
    ];
    for build in builds {
        for line in
            cargo(&format!("{build} --message-format=json-render-diagnostics")).read()?.lines()
        {
            let message: Value = serde_json::from_str(line)?;
            if let (Some(path), Some(name)) =
                (message["executable"].as_str(), message["target"]["name"].as_str())
            {
                let prefix = if message["profile"]["test"] == true { "test_" } else { "" };
                fs::copy(path, folder.join(format!("{prefix}{name}")))?;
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
