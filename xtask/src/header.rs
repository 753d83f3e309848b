//! The C header, and the C example that uses it.

use std::fs;

use anyhow::{Result, anyhow, ensure};

use crate::setup;
use crate::shell::{Run, cargo, command, root, target};

pub const HEADER: &str = "crates/pagewell-ffi/include/pagewell.h";

fn generate() -> Result<String> {
    let folder = root().join("crates/pagewell-ffi");
    let config = cbindgen::Config::from_file(folder.join("cbindgen.toml"))
        .map_err(|error| anyhow!(error))?;
    let mut text = Vec::new();
    cbindgen::Builder::new()
        .with_config(config)
        .with_src(folder.join("src/lib.rs"))
        .generate()?
        .write(&mut text);
    Ok(String::from_utf8(text)?)
}

pub fn write() -> Result<()> {
    Ok(fs::write(root().join(HEADER), generate()?)?)
}

pub fn check() -> Result<()> {
    ensure!(
        fs::read_to_string(root().join(HEADER))? == generate()?,
        "{HEADER} is out of date: run `cargo xtask header`"
    );
    setup::compilers()?;
    cargo("build -p pagewell-ffi").run()?;
    let (libraries, program) = (target().join("debug"), target().join("c-example"));
    let source = "-std=c99 -Wall -Wextra -Werror -Icrates/pagewell-ffi/include crates/pagewell-ffi/examples/host.c";
    command("cc", source)
        .arg("-L")
        .arg(&libraries)
        .args(["-lpagewell_ffi", "-o"])
        .arg(&program)
        .run()?;
    command(program, "")
        .env("LD_LIBRARY_PATH", &libraries)
        .env("DYLD_LIBRARY_PATH", &libraries)
        .run()
}
