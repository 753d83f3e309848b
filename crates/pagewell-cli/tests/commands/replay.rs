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
