//! The hook, in a program that is linked with a mock of the driver. It needs a C compiler, and no toolkit.

#![cfg(target_os = "linux")]

use std::path::Path;
use std::process::Command;

#[test]
fn a_program_that_loads_the_driver_at_run_time_is_told_so() {
    let error = pagewell_candle::install().unwrap_err().to_string();
    assert!(error.contains("dynamic-linking"), "{error}");
}

fn succeed(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn a_program_on_cudarc_runs_on_pagewell() {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests");
    let built = Path::new(env!("CARGO_TARGET_TMPDIR")).join("hooked");
    let library = built.join("lib64");
    std::fs::create_dir_all(&library).unwrap();
    for name in ["libcuda.so", "libcuda.so.1"] {
        let flags = ["-shared", "-fPIC", "-O1", "-D_GNU_SOURCE", "-Wl,-soname,libcuda.so.1", "-o"];
        succeed(
            Command::new("cc").args(flags).arg(library.join(name)).arg(tests.join("mock_driver.c")),
        );
    }
    let mut build = Command::new(env!("CARGO"));
    build
        .args(["build", "--locked", "--target-dir"])
        .arg(&built)
        .current_dir(tests.join("program"));
    succeed(build.env("CUDA_HOME", &built));

    let program = || {
        let mut program = Command::new(built.join("debug/hooked"));
        program.env("LD_LIBRARY_PATH", &library);
        program
    };
    let trace = built.join("trace.csv");
    let _ = std::fs::remove_file(&trace);
    assert_eq!(succeed(program().env("PAGEWELL_RECORD", &trace)), "every check passed\n");
    let rows = std::fs::read_to_string(trace).unwrap();
    assert!(rows.matches("\nalloc,").count() > 5000);
    assert_eq!(rows.matches("\nalloc,").count(), rows.matches("\nfree,").count());

    let refused = program().env("PAGEWELL_PRESET", "slicd").output().unwrap();
    assert!(String::from_utf8_lossy(&refused.stderr).contains("PAGEWELL_PRESET"));
}
