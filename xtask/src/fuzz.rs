//! Runs the fuzz targets, on a stable toolchain.

use std::fs;
use std::path::Path;

use anyhow::Result;

use crate::shell::{Run, cargo, root};

/// Each target, and its longest input.
const TARGETS: [(&str, u32); 5] =
    [("pools", 1500), ("manager", 1500), ("config", 1024), ("trace", 4096), ("profiler", 600)];
/// The targets whose inputs are sequences of operations.
const SEQUENCES: [&str; 2] = ["pools", "manager"];
/// Sanitizers need a nightly compiler. Overflow checks and the shadow model do not.
const BUILD: &str = "--sanitizer none --codegen-units 16";

/// The seconds for each target, unless others are asked for.
pub const SHORT_RUN: u32 = 10;

#[derive(clap::Args)]
pub struct Args {
    /// How long to run each target
    #[arg(default_value_t = SHORT_RUN, value_parser = clap::value_parser!(u32).range(1..))]
    pub seconds: u32,
    /// Run only these
    #[arg(value_parser = TARGETS.map(|(name, _)| name))]
    pub targets: Vec<String>,
}

pub fn run(Args { seconds, targets: names }: &Args) -> Result<()> {
    if !cargo("fuzz --version").works() {
        cargo("install --locked cargo-fuzz").run()?;
    }
    for (target, longest) in TARGETS {
        if !names.is_empty() && !names.iter().any(|name| name == target) {
            continue;
        }
        // New inputs go to the first folder, so the seeds stay as they are.
        let (corpus, seeds) = (format!("fuzz/corpus/{target}"), format!("fuzz/seeds/{target}"));
        fs::create_dir_all(root().join(&corpus))?;
        let seeds = if root().join(&seeds).exists() { &seeds } else { "" };
        if SEQUENCES.contains(&target) {
            sow(&root().join(&corpus), longest)?;
        }
        cargo(&format!(
            "fuzz run {BUILD} {target} {corpus} {seeds} -- -max_total_time={seconds} \
             -max_len={longest} -len_control=0 -timeout=60 -verbosity=0 -print_final_stats=1"
        ))
        .run()?;
    }
    Ok(())
}

/// Starts a corpus of sequences with random bytes. From nothing, the fuzzer takes minutes to make
/// one that is long enough to stitch or sweep.
fn sow(corpus: &Path, len: u32) -> Result<()> {
    let mut state = 1u64;
    let mut byte = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 56) as u8
    };
    for number in 0..64 {
        let bytes: Vec<u8> = (0..len).map(|_| byte()).collect();
        fs::write(corpus.join(format!("random-{number}")), bytes)?;
    }
    Ok(())
}
