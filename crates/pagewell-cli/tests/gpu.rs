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

#[test]
#[cfg(target_os = "linux")]
fn what_wgpu_holds_is_shown_beside_what_is_counted() {
    let replay = |more: &str| {
        let arguments =
            format!("replay bert_serve gnn_train --backend wgpu --scale 0.1 --passes 0 {more}");
        let mut command = Command::new(env!("CARGO_BIN_EXE_pagewell"));
        String::from_utf8(command.args(arguments.split(' ')).output().unwrap().stdout).unwrap()
    };
    let lines = replay("--json");
    assert_eq!(lines.lines().count(), 10);
    for row in lines.lines().map(|line| line.parse::<serde_json::Value>().unwrap()) {
        let [counted, held] =
            ["peak_reserved_bytes", "peak_held_bytes"].map(|key| row[key].as_u64().unwrap());
        assert!(counted < held && held < 2 * counted + (32 << 20), "{row}");
    }
    let table = replay("--preset auto");
    let headings: Vec<&str> = table.lines().next().unwrap().split_whitespace().collect();
    assert_eq!(headings[4..8], ["reserved", "efficiency", "held", "true"], "{table}");
}

#[test]
fn report_and_tune_run_the_auto_that_replay_runs() {
    let run = |command: &str| {
        let arguments =
            format!("{command} resnet50_train --backend wgpu --preset auto --scale 0.1");
        let mut command = Command::new(env!("CARGO_BIN_EXE_pagewell"));
        let output = command.args(arguments.split(' ')).output().unwrap();
        [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap())
    };
    let row: serde_json::Value = run("replay --passes 0 --json")[0].parse().unwrap();
    let reserved = row["peak_reserved_bytes"].as_u64().unwrap();

    let [page, _] = run("report -o -");
    let data = page.split_once("id=\"data\">").unwrap().1.split_once("</script>").unwrap().0;
    let report: serde_json::Value = data.parse().unwrap();
    let samples = report["runs"][0]["reserved"].as_array().unwrap();
    assert_eq!(report["runs"][0]["name"], "auto");
    assert_eq!(samples.iter().filter_map(serde_json::Value::as_u64).max(), Some(reserved));

    let [_, summary] = run("tune");
    let baseline = summary.lines().find(|line| line.starts_with("resnet50_train")).unwrap();
    let size = pagewell::ByteSize(reserved).to_string();
    assert!(baseline.contains("auto") && baseline.contains(&size), "{size}: {summary}");
    assert!(!summary.contains("more memory"), "{summary}");
}
