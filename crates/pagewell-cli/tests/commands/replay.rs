//! `pagewell replay`.

use crate::{Folder, SMALL, two_devices};

#[test]
fn every_preset_verifies_on_sim_and_host() {
    for backend in ["sim", "host"] {
        let rows = Folder::new()
            .ok(&format!("replay small.csv --backend {backend} --verify --json"))
            .json();
        let presets: Vec<_> = rows.iter().map(|row| row["preset"].as_str().unwrap()).collect();
        for preset in ["auto", "sliced", "exclusive", "size-class", "direct"] {
            assert!(presets.contains(&preset), "{presets:?}");
        }
        for row in rows {
            assert!(row["trace"] == "small" && row["backend"] == backend, "{row}");
            assert!(row["allocs"] == 3 && row["peak_live_bytes"] == (3 << 20) + 4096, "{row}");
            assert!(row["peak_reserved_bytes"].as_u64() >= row["peak_live_bytes"].as_u64());
        }
    }
}

#[test]
fn with_no_trace_the_bundled_ones_are_replayed() {
    let table = Folder::new().ok("replay --preset exclusive").stdout;
    assert!(pagewell_trace::bundled().all(|(name, _)| table.contains(name)), "{table}");
    assert!(table.contains("all traces"), "{table}");
}

#[test]
fn a_bundled_trace_can_be_named_unless_a_file_has_its_name() {
    let line = "replay resnet50_train --preset sliced --json";
    assert!(Folder::new().ok(line).json()[0]["allocs"].as_u64() > Some(1000));
    assert_eq!(Folder::new().with("resnet50_train", SMALL).ok(line).json()[0]["allocs"], 3);
}

#[test]
fn a_failed_request_is_explained_and_gives_status_1() {
    let folder = Folder::new();
    let ran = folder.run("replay small.csv --preset exclusive --limit 3MiB --json");
    assert!(ran.status == 1 && ran.json()[0]["failed_allocs"] == 1, "{ran:?}");
    assert!(ran.stderr.contains("out of memory") && ran.stderr.contains("\"bias\""), "{ran:?}");
    folder.ok("replay small.csv --preset exclusive --limit 3MiB --scale 1/2");
}

#[test]
fn a_configuration_is_used() {
    let folder =
        Folder::new().with("c.toml", "[[pool]]\ntype = \"sliced\"\npreallocate = \"1.5G\"\n");
    let row = &folder.ok("replay small.csv --config c.toml --json").json()[0];
    assert!(row["preset"] == "config" && row["peak_reserved_bytes"].as_u64() >= Some(3 << 29));
}

#[test]
fn a_wrong_call_gives_status_2() {
    let folder = Folder::new().with("c.toml", "\nlimt = \"1GiB\"\n");
    for (options, message) in [
        ("--config c.toml", "\"c.toml\": line 2: `limt`: unknown key; did you mean `limit`?"),
        ("--config c.toml --preset auto", "cannot be used with"),
        ("--preset slice", "did you mean `sliced`?"),
        ("--limit lots", "is not a size"),
        ("--limit 120%", "from 0% to 100%"),
        ("--scale 0", "above zero"),
    ] {
        folder.refused(&format!("replay small.csv {options}"), message);
    }
}

#[test]
fn a_pytorch_snapshot_is_compared_with_what_pytorch_held() {
    let folder = Folder::new().with("two.pickle", two_devices());
    let line = "replay two.pickle --device 0 --preset exclusive";
    let table = folder.ok(line).stdout;
    assert!(table.contains("two: PyTorch reserved 4.00 KiB at its peak; exclusive needs 3.75 KiB"));
    assert_eq!(
        folder.ok(&format!("{line} --json")).json()[0]["recorded_peak_reserved_bytes"],
        4096
    );
}

#[test]
#[cfg(unix)]
fn names_and_labels_cannot_command_the_terminal() {
    let folder = Folder::new().with("\x1b[2J.csv", SMALL.replace("bias", "\x1b]0;title\x07"));
    for command in ["replay", "tune"] {
        let ran = folder.run(&format!("{command} \x1b[2J.csv --limit 3MiB --preset exclusive"));
        let all = ran.stdout + &ran.stderr;
        assert!(all.contains("[2J") && all.contains("0;title"), "{all}");
        assert!(!all.contains(['\x1b', '\x07']), "{all:?}");
    }
}

#[test]
fn case_61_a_trace_that_is_too_large_for_the_device_says_so() {
    let allocs: String = (0..463).map(|id| format!("alloc,{id},1GiB\n")).collect();
    let folder = Folder::new().with("t.csv", format!("op,id,bytes\n{allocs}"));
    let warning = "it has 80.00 GiB, and the trace's own live peak is 463.00 GiB; try --scale 1/16";
    for command in ["replay", "report -o -", "tune"] {
        assert!(folder.run(&format!("{command} t.csv --preset direct")).stderr.contains(warning));
    }
    let line = "replay t.csv --preset auto --passes 0";
    assert!(folder.run(line).stdout.contains("80.00 GiB of 463.00 GiB"));
    assert_eq!(
        folder.run(&format!("{line} --json")).json()[0]["trace_peak_live_bytes"],
        463u64 << 30
    );
    assert_eq!(folder.ok(&format!("{line} --scale 1/16")).stderr, "");
}

#[test]
fn case_59_each_preset_says_whether_it_serves_the_request_that_failed() {
    let event = |name, bytes: u64| {
        serde_json::json!({"name": name, "ts": 0, "args": {"Device Type": 1, "Device Id": 0,
            "Addr": 0, "Bytes": bytes << 30, "Total Reserved": 130u64 << 30}})
    };
    let events = [event("[memory]", 33), event("[OutOfMemory]", 97)];
    let folder = Folder::new().with("t.json", serde_json::json!(events).to_string());
    let rows = folder.ok("replay t.json --json").json();
    let served = |preset| &rows.iter().find(|row| row["preset"] == preset).unwrap()["serves_recorded_failure"];
    assert_eq!([served("auto"), served("size-class")], [true, false]);
    for command in ["replay", "report -o -"] {
        let text = folder.ok(&format!("{command} t.json")).stdout;
        assert!(
            text.contains("97.00 GiB, with 130.00 GiB to use. Within that, it would have fitted")
        );
        assert!(text.contains("; it would not have fitted under "));
    }
}

#[test]
fn the_least_limit_is_reported_when_it_is_asked_for() {
    let command = "replay small.csv --preset exclusive --least-limit";
    let text = Folder::new().ok(command).stdout;
    assert!(text.contains("small: exclusive runs under a limit of 4 MiB"), "{text}");
    assert_eq!(
        Folder::new().ok(&format!("{command} --json")).json()[0]["least_limit_bytes"],
        4 << 20
    );
}

#[test]
fn what_a_configuration_spills_is_reported() {
    let trace = format!("op,id,bytes\nalloc,1,{}\n", 96 << 20);
    let folder = Folder::new().with("t.csv", trace).with("c.toml", "spill = '1GiB'");
    let options = "t.csv --config c.toml --limit 64MiB";
    let row = &folder.ok(&format!("replay {options} --json --verify")).json()[0];
    assert_eq!(row["peak_spilled_bytes"], 32 << 20);
    assert_eq!(
        (&row["peak_reserved_bytes"], &row["efficiency"]),
        (&(64 << 20).into(), &1.0.into())
    );
    let text = folder.ok(&format!("replay {options}")).stdout;
    assert!(text.contains("t: config spills 32.00 MiB to host memory"), "{text}");
}

#[test]
fn the_default_preset_is_the_one_compared_with_pytorch_and_its_calls_are_given() {
    let folder = Folder::new().with("two.pickle", two_devices());
    let table = folder.ok("replay two.pickle --device 0 --passes 0").stdout;
    assert!(table.contains("at its peak; auto needs "), "{table}");
    assert!(table.contains("Driver calls: 2, and at least 1 for PyTorch."), "{table}");
}

#[test]
fn a_snapshot_that_was_made_under_pagewell_is_not_taken_for_pytorchs() {
    let folder = Folder::new().with("ours.pickle", crate::two_devices_annotated("pagewell"));
    let output = folder.ok("replay ours.pickle --device 0 --passes 0");
    assert!(!output.stdout.contains("PyTorch") && output.stderr.is_empty(), "{}", output.stdout);
}

#[test]
fn the_simulated_device_is_as_large_as_the_limit_or_as_what_pytorch_held() {
    let event = |address: u64, allocated: u64| {
        let args = serde_json::json!({
            "Device Type": 1, "Device Id": 0, "Addr": address << 40, "Bytes": 70u64 << 30,
            "Total Allocated": allocated << 30, "Total Reserved": (allocated + 1) << 30,
        });
        serde_json::json!({"name": "[memory]", "ph": "i", "ts": address, "args": args})
    };
    let profile = serde_json::json!({"traceEvents": [event(1, 70), event(2, 140)]});
    let folder = Folder::new()
        .with("large.json", profile.to_string())
        .with("one.csv", "op,id,bytes\nalloc,1,100GiB\n");
    for command in ["replay --passes 0", "report -o -", "tune --preset sliced"] {
        let said = |rest| folder.ok(&format!("{command} {rest}")).stderr;
        assert!(said("large.json").contains("simulating a device of 282.00 GiB"));
        assert!(said("one.csv --limit 192GiB").contains("simulating a device of 192.00 GiB"));
    }
    let failed = folder.run("tune one.csv --preset sliced");
    assert!(failed.stderr.contains("None serves every request"), "{failed:?}");
    assert!(!failed.stderr.contains("Against") && failed.status == 1, "{failed:?}");
}
