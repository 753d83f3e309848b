//! Builds the published crates with the oldest Rust that they state.

use anyhow::Result;

use crate::shell::{Run, command, target};

const OLDEST: &str = env!("CARGO_PKG_RUST_VERSION");

pub fn check() -> Result<()> {
    command("rustup", &format!("toolchain install {OLDEST} --profile minimal --no-self-update"))
        .run()?;
    let check = "check --locked --workspace --all-features --exclude xtask --exclude pagewell-docs";
    command("rustup", &format!("run {OLDEST} cargo {check} --target-dir"))
        .arg(target().join("msrv"))
        .run()
}
