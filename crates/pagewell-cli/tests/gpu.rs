//! `pagewell replay` on a real wgpu adapter.
#![cfg(feature = "wgpu")]

use std::process::Command;

#[test]
fn every_preset_keeps_its_bytes_on_wgpu() {
    let arguments = "replay resnet50_train --backend wgpu --scale 0.001 --verify --json";
    let output =
        Command::new(env!("CARGO_BIN_EXE_pagewell")).args(arguments.split(' ')).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let lines = String::from_utf8(output.stdout).unwrap();
    assert_eq!(
        lines.matches(r#""allocs":8133,"failed_allocs":0,"failed_checks":0"#).count(),
        5,
        "{lines}"
    );
}
