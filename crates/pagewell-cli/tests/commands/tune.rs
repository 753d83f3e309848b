//! `pagewell tune`.

use serde_json::Value;

use crate::{Folder, varied};

fn figure(row: &Value, key: &str) -> u64 {
    row[key].as_u64().unwrap()
}

#[test]
fn the_result_is_no_worse_than_the_best_preset_and_keeps_to_its_calls() {
    let folder = Folder::new().with("t.csv", varied(600));
    for backend in ["sim", "host"] {
        let ran = folder.ok(&format!("tune t.csv --backend {backend}"));
        assert!(
            ran.stderr.contains("memory, and") && ran.stderr.contains("driver calls"),
            "{ran:?}"
        );
        std::fs::write(folder.path("tuned.toml"), ran.stdout).unwrap();
        let replay = format!("replay t.csv --json --backend {backend}");
        let tuned = &folder.ok(&format!("{replay} --config tuned.toml")).json()[0];
        let presets = folder.ok(&replay).json();
        let pooling = presets.iter().filter(|row| row["preset"] != "direct");
        let best = pooling.min_by_key(|row| figure(row, "peak_reserved_bytes")).unwrap();
        assert!(figure(tuned, "peak_reserved_bytes") <= figure(best, "peak_reserved_bytes"));
        let budget = (2 * figure(best, "storage_calls")).max(figure(best, "allocs") / 4);
        assert!(figure(tuned, "storage_calls") <= budget, "{tuned} against {best}");
    }
}

#[test]
fn a_limit_that_the_preset_misses_is_met() {
    // Just over a power of two, where the preset's classes waste the most.
    let allocs: String = (0..8).map(|id| format!("alloc,{id},1049600\n")).collect();
    let folder = Folder::new().with("t.csv", format!("op,id,bytes\n{allocs}"));
    let preset = &folder.ok("replay t.csv --preset size-class --json").json()[0];
    assert!(figure(preset, "peak_reserved_bytes") > 9 << 20);
    assert_eq!(folder.ok("tune t.csv --preset size-class --limit 9MiB -o c.toml").stdout, "");
    let toml = folder.read("c.toml");
    assert!(toml.contains("limit = \"9MiB\"") && !toml.contains("sliced"), "{toml}");
    let tuned = &folder.ok("replay t.csv --config c.toml --json").json()[0];
    assert!(figure(tuned, "peak_reserved_bytes") <= 9 << 20);
}

#[test]
fn calls_can_be_capped_and_the_search_repeats() {
    let folder = Folder::new().with("t.csv", varied(1500));
    let line = "tune t.csv small.csv --preset sliced --max-calls 3%";
    let toml = folder.ok(line).stdout;
    assert_eq!(folder.ok(line).stdout, toml);
    let folder = folder.with("c.toml", toml);
    let share = |options| {
        let rows = folder.ok(&format!("replay t.csv small.csv --json {options}")).json();
        let total = |key| rows.iter().map(|row| figure(row, key)).sum::<u64>() as f64;
        total("storage_calls") / total("allocs")
    };
    assert!(share("--config c.toml") <= 0.03 && share("--preset sliced") > 0.03);
}

#[test]
fn a_limit_below_the_live_peak_gives_status_1() {
    let ran = Folder::new().run("tune small.csv --limit 1MiB");
    assert!(ran.status == 1 && ran.stderr.contains("Failed requests: 1;"), "{ran:?}");
}
