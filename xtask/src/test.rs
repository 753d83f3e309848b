//! Every check that needs no GPU.

use anyhow::{Result, ensure};

use crate::shell::{Run, cargo, target};
use crate::{browser, fuzz, header, python, setup};

type Stage = (&'static str, fn() -> Result<()>);

const STAGES: [Stage; 6] = [
    ("lint", lint),
    ("rust", rust),
    ("browser", || browser::run("pagewell-wgpu")),
    ("c", header::check),
    ("python", python::check),
    ("models", models),
];

/// Runs the stages that are named or, with none, all.
pub fn run(names: &[String]) -> Result<()> {
    for name in names {
        ensure!(STAGES.iter().any(|(stage, _)| stage == name), "there is no stage {name:?}");
    }
    STAGES
        .iter()
        .filter(|(stage, _)| names.is_empty() || names.iter().any(|name| name == stage))
        .try_for_each(|(_, run)| run())
}

fn lint() -> Result<()> {
    setup::rustup("component", &["rustfmt", "clippy"])?;
    for manifest in ["Cargo.toml", "fuzz/Cargo.toml", "crates/pagewell-bench/Cargo.toml"] {
        cargo(&format!("fmt --all --check --manifest-path {manifest}")).run()?;
        cargo(&format!("clippy --locked --workspace --all-targets --all-features --manifest-path {manifest} -- -D warnings")).run()?;
    }
    // Clippy would need burn, or a CUDA toolkit, for all of these but the hook's test program.
    for folder in
        ["cubecl", "candle/tests/program", "bench/frameworks/burn", "bench/frameworks/candle"]
    {
        cargo(&format!("fmt --check --manifest-path crates/pagewell-{folder}/Cargo.toml")).run()?;
    }
    let hooked = "crates/pagewell-candle/tests/program/Cargo.toml";
    cargo(&format!("clippy --locked --manifest-path {hooked} --target-dir target -- -D warnings"))
        .run()?;
    setup::rustup("target", &["thumbv7em-none-eabihf", "wasm32-unknown-unknown"])?;
    for build in [
        "-p pagewell --no-default-features --target thumbv7em-none-eabihf",
        "-p pagewell -p pagewell-wgpu --target wasm32-unknown-unknown",
        "-p pagewell-wgpu --test browser --target wasm32-unknown-unknown",
        "-p pagewell-cli --no-default-features",
    ] {
        cargo(&format!("clippy {build} -- -D warnings")).run()?;
    }
    cargo("doc --workspace --lib --no-deps --exclude pagewell-ffi")
        .env("RUSTDOCFLAGS", "-D warnings")
        .run()
}

fn rust() -> Result<()> {
    setup::adapter_and_browser()?;
    setup::compilers()?;
    // Clippy has built the crate for wgpu 29.
    cargo("test --locked --workspace --exclude pagewell-wgpu-29").run()
}

/// The loom models, and a short run of each fuzz target.
fn models() -> Result<()> {
    let mut loom = cargo("test -p pagewell --test loom --target-dir");
    loom.arg(target().join("loom")).env("RUSTFLAGS", "--cfg loom").run()?;
    setup::compilers()?;
    fuzz::run(&[])
}
