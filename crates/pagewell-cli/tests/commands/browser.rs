//! `pagewell report`: the page, in headless Chromium.

use std::env;
use std::io::{self, Write};
use std::process::Command;

use pagewell::storage::SimStorage;
use pagewell::{MemoryManagement, Preset, Request};
use serde_json::Value;

use crate::{Folder, varied};

const HOSTILE: &str = "</script><!--<script><img src=x onerror=window.injected=1>";

/// Makes the report of `input`, runs probe.js in it and returns what that saw; `None` if there is
/// no browser.
fn view(folder: &Folder, input: &str) -> Option<Value> {
    let page = folder.ok(&format!("report {input} -o -")).stdout;
    let path = env::var_os("PATH").unwrap_or_default();
    let names = ["chromium", "chromium-browser", "google-chrome"];
    let mut programs = env::split_paths(&path).flat_map(|dir| names.map(|name| dir.join(name)));
    let Some(program) = programs.find(|program| program.is_file()) else {
        assert!(env::var("CI").as_deref() != Ok("true"), "CI needs chromium on PATH");
        // Not `eprintln!`, which the test harness would hide.
        io::stderr().write_all(b"skipped: chromium is not on PATH\n").unwrap();
        return None;
    };
    let file = folder.path("probed.html");
    std::fs::write(&file, format!("{page}<script>{}</script>", include_str!("probe.js"))).unwrap();
    let mut command = Command::new(program);
    command.args(["--headless", "--disable-gpu", "--disable-background-networking", "--dump-dom"]);
    command.args(["--window-size=1280,1600", "--enable-logging=stderr"]);
    command.arg(format!("--user-data-dir={}", folder.path("profile").display()));
    // Chromium's sandbox does not start for root.
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::uid(&file.metadata().unwrap()) == 0 {
        command.arg("--no-sandbox");
    }
    let output = command.arg(file).output().unwrap();
    let (dom, log) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(!log.contains("Uncaught") && !log.contains("Content Security Policy"), "{log}");
    let (_, seen) =
        dom.split_once("<body").and_then(|(_, body)| body.split_once(">SEEN ")).expect(&log);
    let seen: Value = serde_json::from_slice(&unescape(seen.split(' ').next().unwrap())).unwrap();
    assert!(seen["drawn"] == true && seen["injected"] == false && seen["requests"] == 0, "{seen}");
    Some(seen)
}

fn unescape(text: &str) -> Vec<u8> {
    let escaped = |piece: &str| {
        [&[u8::from_str_radix(&piece[..2], 16).unwrap()], &piece.as_bytes()[2..]].concat()
    };
    // JSON starts with a brace, so nothing comes before the first escape.
    text.split('%').skip(1).flat_map(escaped).collect()
}

#[track_caller]
fn assert_has(text: &Value, parts: &[&str]) {
    let text = text.as_str().unwrap();
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in {text}");
    }
    assert!(!text.contains("NaN") && !text.contains("undefined"), "{text}");
}

#[test]
fn a_trace_is_drawn_and_can_be_zoomed_and_hovered() {
    let name = if cfg!(unix) { "<img\tsrc=x>" } else { "trace" };
    let rows = varied(2000).replacen('\n', &format!(",label\nalloc,big,1GiB,0,{HOSTILE}\n"), 1);
    let Some(seen) = view(&Folder::new().with(name, rows), name) else { return };
    let name = name.replace('\t', " ");
    assert_has(&seen["text"], &[&name, HOSTILE, "2,001 events", "size-class", "padding", "holes"]);
    for (id, tips) in [
        ("timeline", &["event ", "live1.", "sliced1."][..]),
        ("map", &[HOSTILE, "live1.00 GiB", "poolvirtual"]),
        ("lifetimes", &["lifetime", "never freed"]),
    ] {
        let canvas = &seen["canvases"][id];
        assert_has(&canvas["tips"], tips);
        assert!(
            ["zooms", "moves", "resets"].iter().all(|verb| canvas[verb] == true),
            "{id}: {canvas}"
        );
    }
    assert_eq!(seen["switches"], true);
}

#[test]
fn a_snapshot_is_drawn() {
    let memory = MemoryManagement::new(SimStorage::new(), Preset::Exclusive).unwrap();
    let _held = memory.reserve_with(Request::new(3 << 20).label(HOSTILE)).unwrap();
    drop(memory.reserve(1 << 20).unwrap());
    let folder = Folder::new().with("s.json", serde_json::to_string(&memory.snapshot()).unwrap());
    let Some(seen) = view(&folder, "s.json") else { return };
    assert_has(&seen["text"], &["A snapshot of 1 allocation", "4.00 MiB", HOSTILE]);
    assert_has(&seen["canvases"]["map"]["tips"], &["live3.00 MiB", "cached1.00 MiB"]);
    assert_eq!(seen["canvases"].as_object().unwrap().len(), 1);
}

#[test]
fn an_empty_trace_is_drawn() {
    let Some(seen) = view(&Folder::new().with("t.csv", "op,id,bytes\n"), "t.csv") else { return };
    assert_has(&seen["text"], &["0 events", "the trace has no events"]);
    assert_has(&seen["canvases"]["timeline"]["tips"], &["live0 B"]);
}
