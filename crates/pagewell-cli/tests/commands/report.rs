//! `pagewell report`: the data in the page.

use serde_json::{Value, json};

use crate::{Folder, varied};

fn data(page: &str) -> Value {
    let (_, rest) = page.split_once("id=\"data\">").unwrap();
    serde_json::from_str(rest.split_once("</script>").unwrap().0).unwrap()
}

fn numbers(list: &Value) -> impl Iterator<Item = u64> {
    list.as_array().unwrap().iter().map(|number| number.as_u64().unwrap())
}

#[test]
fn the_page_agrees_with_replay_and_its_parts_add_up() {
    // Long enough that a sample covers several events.
    let folder = Folder::new().with("t.csv", varied(34_000));
    let report = data(&folder.ok("report t.csv -o -").stdout);
    let rows = folder.ok("replay t.csv --json").json();
    let peak = rows[0]["peak_live_bytes"].as_u64();
    assert_eq!(numbers(&report["profile"]["live"]).max(), peak);
    let labels = report["labels"].as_array().unwrap();
    assert_eq!(labels.iter().map(|label| label["bytes"].as_u64()).sum::<Option<u64>>(), peak);
    let dots = report["profile"]["dots"].as_array().unwrap();
    assert_eq!(rows[0]["allocs"], dots.iter().map(|dot| dot[3].as_u64().unwrap()).sum::<u64>());

    for row in rows.iter().filter(|row| row["preset"] != "auto") {
        let preset = row["preset"].as_str().unwrap();
        let mut runs = report["runs"].as_array().unwrap().iter();
        let run = runs.find(|run| run["name"].as_str().unwrap().starts_with(preset)).unwrap();
        let reserved = row["peak_reserved_bytes"].as_u64();
        assert_eq!(numbers(&run["reserved"]).max(), reserved, "{preset}");
        assert_eq!(run["moments"][0]["split"][0].as_u64(), peak, "{preset}");
        let held = [0, 1].map(|at| Some(numbers(&run["moments"][at]["split"]).sum()));
        assert!([peak, held[0], held[1], reserved].is_sorted(), "{preset}: {held:?}");
        for moment in run["moments"].as_array().unwrap() {
            let cells = moment["cells"].as_array().unwrap();
            let part =
                |at: usize| cells.iter().map(|cell| cell[0][at].as_u64().unwrap()).sum::<u64>();
            let split: Vec<u64> = numbers(&moment["split"]).collect();
            assert_eq!((0..5).map(part).collect::<Vec<_>>(), split, "{preset}");
        }
    }
}

#[test]
fn many_allocations_and_labels_make_a_bounded_page() {
    let allocs: String = (0..30_000).map(|id| format!("alloc,{id},1000,tensor {id}\n")).collect();
    let folder = Folder::new().with("t.csv", format!("op,id,bytes,label\n{allocs}"));
    let report = data(&folder.ok("report t.csv --preset sliced -o -").stdout);
    assert!(report["runs"][0]["moments"][0]["cells"].as_array().unwrap().len() < 9000);
    let labels = report["labels"].as_array().unwrap();
    assert_eq!((labels.len(), &labels[500]["count"]), (502, &json!(29_500)));
}

#[test]
fn a_configuration_is_shown_and_failures_give_status_1() {
    let folder = Folder::new().with("c.toml", "preset = \"exclusive\"\nlimit = \"3MiB\"\n");
    let ran = folder.run("report small.csv --config c.toml --preset sliced -o r.html");
    assert_eq!((ran.status, &*ran.stderr), (1, "config: failed requests: 1\n"));
    let runs = &data(&folder.read("r.html"))["runs"];
    assert!(runs[0]["first_failure"].as_str().unwrap().starts_with("out of memory"));
    assert!(runs[1]["name"] == "sliced" && runs[1]["failed_allocs"] == 0);
}

#[test]
fn a_snapshot_whose_figures_are_absurd_causes_no_panic() {
    let block = json!({"id": 1, "offset": u64::MAX, "size": u64::MAX, "requested": u64::MAX,
        "other_streams": [], "pending": false});
    let page = json!({"id": 1, "pool": 9, "stream": 0, "offset": 0, "size": u64::MAX,
        "blocks": [block, block]});
    let total = json!({"bytes_in_use": u64::MAX, "bytes_padding": u64::MAX});
    let snapshot =
        json!({"pagewell_snapshot": 1, "usage": {"total": total}, "pages": [page, page]});
    let folder = Folder::new().with("s.json", snapshot.to_string());
    assert_eq!(data(&folder.ok("report s.json -o -").stdout)["snapshot"]["pages"], 2);
    folder.refused("replay s.json", "`pagewell report` opens it");
}
