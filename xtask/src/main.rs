//! The project's chores.

mod browser;
mod burn;
mod fuzz;
mod gpu;
mod header;
mod mock;
mod msrv;
mod mutants;
mod package;
mod python;
mod setup;
mod shell;
mod test;

use std::path::PathBuf;

use anyhow::Result;
use clap::Parser;

use crate::shell::{Run, cargo};

/// The project's chores
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Verb {
    /// Install what is missing, and run every check that needs no GPU
    Test {
        /// Run only these
        stages: Vec<test::Stage>,
    },
    /// Install Chromium, and run the wgpu backend on WebGPU
    Browser {
        /// The backend's crate
        #[arg(default_value = "pagewell-wgpu")]
        package: String,
    },
    /// Run the fuzz targets
    Fuzz(fuzz::Args),
    /// Run the tests on one shard of the mutants that cargo-mutants makes
    Mutants(mutants::Args),
    /// Replay traces and scenarios beside the peers; see `cargo xtask bench --help`
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        options: Vec<String>,
    },
    /// Compare burn with and without pagewell, or prepare cubecl for a project
    Burn(burn::Args),
    /// Put all that runs on a GPU in a folder, for a machine with no Rust
    Gpu { folder: PathBuf },
    /// Compile PyTorch's adapter against 2.10 and the current release
    Adapter {
        /// Other versions of PyTorch, in place of those
        versions: Vec<String>,
    },
    /// Write the C header
    Header,
    /// Fetch the oldest Rust that the crates state, and build them with it
    Msrv,
    /// Package the crates and the wheel, and use them from outside the checkout
    Package,
}

fn main() -> Result<()> {
    match Verb::parse() {
        Verb::Test { stages } => test::run(&stages),
        Verb::Browser { package } => browser::run(&package),
        Verb::Fuzz(args) => fuzz::run(&args),
        Verb::Mutants(args) => mutants::run(&args),
        Verb::Bench { options } => {
            cargo("run --release --manifest-path crates/pagewell-bench/Cargo.toml --")
                .args(options)
                .run()
        }
        Verb::Burn(args) => burn::run(&args),
        Verb::Gpu { folder } => gpu::assemble(&folder),
        Verb::Adapter { versions } => python::adapter(&versions),
        Verb::Header => header::write(),
        Verb::Msrv => msrv::check(),
        Verb::Package => package::run(),
    }
}
