//! The mock of the CUDA driver, for tests that launch no kernel of their own.

use std::fs;
use std::process::Command;

use anyhow::Result;

use crate::shell::{Run, command, target};

/// Runs `test` on the mock, first as a device that cannot map pages and then as one that can.
pub fn run_on(test: &mut Command) -> Result<()> {
    let library = target().join("mock");
    let _ = fs::remove_dir_all(&library);
    fs::create_dir_all(&library)?;
    let driver = library.join("libcuda.so.1");
    let mut compile = command("cc", "-shared -fPIC -D_GNU_SOURCE -Wl,-soname,libcuda.so.1 -o");
    compile.arg(&driver).arg("crates/pagewell-candle/tests/mock_driver.c").run()?;
    // Both names must lead to one file, or a program may load two drivers.
    fs::hard_link(driver, library.join("libcuda.so"))?;
    test.env("LD_LIBRARY_PATH", &library).env("PAGEWELL_REQUIRE_GPU", "1").run()?;
    test.env("MOCK_CAN_MAP", "1").run()
}
