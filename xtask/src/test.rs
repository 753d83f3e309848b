//! Every check that needs no GPU.

use anyhow::Result;
use clap::ValueEnum;

use crate::shell::{Run, cargo, target};
use crate::{browser, fuzz, header, mock, python, setup};

#[derive(Clone, Copy, ValueEnum)]
pub enum Stage {
    Lint,
    Rust,
    Browser,
    C,
    Python,
    Models,
}

/// Runs the stages that are named or, with none, all.
pub fn run(stages: &[Stage]) -> Result<()> {
    let stages = if stages.is_empty() { Stage::value_variants() } else { stages };
    stages.iter().try_for_each(|stage| match stage {
        Stage::Lint => lint(),
        Stage::Rust => rust(),
        Stage::Browser => browser::run("pagewell-wgpu"),
        Stage::C => header::check(),
        Stage::Python => python::check(),
        Stage::Models => models(),
    })
}

fn lint() -> Result<()> {
    setup::rustup("component", &["rustfmt", "clippy"])?;
    for manifest in ["Cargo.toml", "fuzz/Cargo.toml", "crates/pagewell-bench/Cargo.toml"] {
        cargo(&format!("fmt --all --check --manifest-path {manifest}")).run()?;
        cargo(&format!("clippy --locked --workspace --all-targets --all-features --manifest-path {manifest} -- -D warnings")).run()?;
    }
    // Clippy would need burn, or a CUDA toolkit, for all of these but the hook's test program.
    for folder in [
        "cubecl",
        "candle/tests/program",
        "bench/frameworks/burn",
        "bench/frameworks/candle",
        "bench/frameworks/no-llvm",
    ] {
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
    let test = "test --locked --workspace --exclude pagewell-wgpu-29";
    cargo(test).run()?;
    if cfg!(target_os = "linux") {
        mock::run_on(&mut cargo(&format!("{test} --test check --test card")))?;
    }
    Ok(())
}

/// The loom models, and a short run of each fuzz target.
fn models() -> Result<()> {
    let mut loom = cargo("test -p pagewell --test loom --target-dir");
    loom.arg(target().join("loom")).env("RUSTFLAGS", "--cfg loom").run()?;
    setup::compilers()?;
    fuzz::run(&fuzz::Args { seconds: fuzz::SHORT_RUN, targets: Vec::new() })
}
