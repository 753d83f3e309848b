//! What earlier releases wrote or promised. The files under compat/ are never edited: a new
//! version of a format gets a new folder.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use pagewell::MemoryConfiguration;
use pagewell_trace::{Contents, ReadOptions, Trace};
use serde_json::Value;

fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/compat/v1").join(name)
}

fn text(name: &str) -> String {
    fs::read_to_string(stored(name)).unwrap()
}

fn pagewell(args: &[&str]) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pagewell"));
    let output = command.args(args).current_dir(stored("")).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Whether `new` has all that `old` has. Objects may have gained keys.
fn keeps(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => {
            old.iter().all(|(key, old)| new.get(key).is_some_and(|new| keeps(new, old)))
        }
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| keeps(new, old))
        }
        _ => new == old,
    }
}

#[test]
fn the_configuration_opens_whole() {
    let written = MemoryConfiguration::from_file(stored("config.toml")).unwrap().to_toml();
    for line in text("config.toml").lines() {
        let setting = line.trim_start_matches("cleanup = { ").trim_end_matches(" }");
        assert!(written.contains(setting), "{setting} is not in {written}");
    }
    pagewell(&["replay", "trace.csv", "--config", "config.toml", "--verify"]);
}

#[test]
fn the_trace_opens_whole() {
    let trace = Trace::read(text("trace.csv").as_bytes()).unwrap();
    assert_eq!((trace.events().len(), trace.peak_live_bytes()), (9, 72_109_864));
    assert_eq!(trace.details(2).label.as_deref(), Some("=scores, \"raw\""));
    let converted = pagewell(&["convert", "trace.csv"]);
    assert_eq!(converted.lines().count(), 10);
    for (new, old) in converted.lines().zip(text("trace.csv").lines()) {
        assert!(new.starts_with(old), "{new} was {old}");
    }
}

#[test]
fn the_snapshot_opens_whole() {
    let Ok(Contents::Snapshot(snapshot)) = ReadOptions::new().open(stored("snapshot.json")) else {
        panic!("the snapshot does not open");
    };
    let old = serde_json::from_str(&text("snapshot.json")).unwrap();
    assert!(keeps(&serde_json::to_value(snapshot).unwrap(), &old));
    assert!(pagewell(&["report", "snapshot.json", "-o", "-"]).contains("\"weights\""));
}

#[test]
fn the_keys_of_replay_only_grow() {
    let line = pagewell(&["replay", "trace.csv", "--preset", "auto", "--json"]);
    let row: Value = serde_json::from_str(&line).unwrap();
    for key in text("replay_keys.txt").lines() {
        assert!(row.get(key).is_some(), "`{key}` is gone from {row}");
    }
}
