//! Runs the fuzz targets, on a stable toolchain.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::shell::{Run, cargo, root};

/// Each target, and its longest input.
const TARGETS: [(&str, u32); 5] =
    [("pools", 1500), ("manager", 1500), ("config", 1024), ("trace", 4096), ("profiler", 600)];
/// The targets whose inputs are sequences of operations.
const SEQUENCES: [&str; 2] = ["pools", "manager"];
/// Sanitizers need a nightly compiler. Overflow checks and the shadow model do not.
const BUILD: &str = "--sanitizer none --codegen-units 16";

/// Takes the seconds for each target, ten by default, and then the targets, all by default.
pub fn run(args: &[String]) -> Result<()> {
    let seconds: u32 = args.first().map_or(Ok(10), |text| text.parse()).context("SECONDS")?;
    ensure!(seconds > 0, "SECONDS must be above zero");
    let names = args.get(1..).unwrap_or_default();
    for name in names {
        ensure!(TARGETS.iter().any(|(target, _)| target == name), "there is no target {name:?}");
    }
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
