//! Runs cargo-mutants on a shard. `.cargo/mutants.toml` says what it mutates, and which tests judge.

use anyhow::Result;

use crate::shell::{Run, cargo, target};

#[derive(clap::Args)]
pub struct Args {
    /// Which of how many shards. Each mutant is built by itself, so all of them would take days
    #[arg(default_value = "0/200")]
    shard: String,
    /// Further options for cargo-mutants, such as `--re NAME`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    options: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    if !cargo("mutants --version").works() {
        cargo("install --locked cargo-mutants").run()?;
    }
    let mut mutants = cargo("mutants -p pagewell --sharding round-robin --shard");
    mutants.arg(&args.shard).arg("--output").arg(target()).args(&args.options).run()
}
