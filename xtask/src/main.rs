//! The project's chores.

mod browser;
mod burn;
mod fuzz;
mod gpu;
mod header;
mod msrv;
mod mutants;
mod package;
mod python;
mod setup;
mod shell;
mod test;

use anyhow::{Result, bail};

use crate::shell::{Run, cargo};

const HELP: &str = "\
cargo xtask VERB

  test [STAGE...]   install what is missing, and run every check; stages: lint rust browser c python models
  browser [CRATE]   install Chromium, and run pagewell-wgpu, or a crate for another wgpu, on WebGPU
  fuzz [SECONDS]    run each fuzz target
  mutants [N SEED]  run the tests on a random sample of mutants; further words pick mutants by name
  bench [OPTIONS]   replay traces and scenarios beside the peers; see `cargo xtask bench --help`
  burn              compare burn with and without pagewell; on a small device, add `--divisor 8`
  burn --into DIR   leave cubecl with pagewell in DIR, and print the lines for a project's manifest
  burn test         run cubecl's tests with and without pagewell
  burn build FOLDER put the comparison's programs in the folder of `gpu`
  gpu FOLDER        put all that runs on a GPU in a folder, for a machine with no Rust
  adapter [VERSION] compile PyTorch's adapter against 2.10 and the current release, or the versions named
  header            write the C header
  msrv              fetch the oldest Rust that the crates state, and build them with it
  package           package the crates and the wheel, and use them from outside the checkout";

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let (verb, rest) = args.split_first().map_or(("--help", &[][..]), |(verb, rest)| (verb, rest));
    match (verb, rest) {
        ("test", _) => test::run(rest),
        ("browser", []) => browser::run("pagewell-wgpu"),
        ("browser", [package]) => browser::run(package),
        ("fuzz", _) => fuzz::run(rest),
        ("mutants", _) => mutants::run(rest),
        ("bench", _) => cargo("run --release --manifest-path crates/pagewell-bench/Cargo.toml --")
            .args(rest)
            .run(),
        ("burn", _) => burn::run(rest),
        ("gpu", [folder]) => gpu::assemble(folder.as_ref()),
        ("adapter", _) => python::adapter(rest),
        ("header", []) => header::write(),
        ("msrv", []) => msrv::check(),
        ("package", []) => package::run(),
        ("--help" | "-h" | "help", _) => {
            println!("{HELP}");
            Ok(())
        }
        _ => bail!("unknown verb or arguments\n\n{HELP}"),
    }
}
