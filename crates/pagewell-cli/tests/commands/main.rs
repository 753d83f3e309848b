//! The program, run as a user runs it, on the backends that need no GPU.

mod browser;
mod convert;
mod replay;
mod report;
mod tune;

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

/// Its live peak is 3 MiB and 4,096 bytes.
const SMALL: &str = "op,id,bytes,stream,label\nalloc,1,4096,0,bias\nalloc,2,3145728,1,weights\n\
                     use,2,,0,\nfree,1,,,\nstep,,,,\nalloc,3,100,0,\nfree,2,,,\n";

/// A PyTorch snapshot in which devices 0 and 1 take a segment of 4,096 bytes and allocate 10 and 20.
fn two_devices() -> Vec<u8> {
    two_devices_annotated("forward")
}

fn two_devices_annotated(name: &str) -> Vec<u8> {
    let text = |text: &str| [&[0x8c, text.len() as u8], text.as_bytes()].concat();
    let number = |key, value: u16| [text(key), vec![b'M'], value.to_le_bytes().into()].concat();
    let dict = |pairs: &[Vec<u8>]| [b"}(", &pairs.concat()[..], b"u"].concat();
    let list = |items: &[Vec<u8>]| [b"](", &items.concat()[..], b"e"].concat();
    let entry = |action, size| {
        dict(&[text("action"), text(action), number("addr", 0), number("size", size)])
    };
    let history = |size| list(&[entry("segment_alloc", 4096), entry("alloc", size)]);
    let segment =
        |at| dict(&[number("device", at), number("address", 0), number("total_size", 4096)]);
    let (segments, histories) = (list(&[0, 1].map(segment)), list(&[10, 20].map(history)));
    let notes = [text("external_annotations"), list(&[dict(&[text("name"), text(name)])])].concat();
    let root = dict(&[text("segments"), segments, text("device_traces"), histories, notes]);
    [b"\x80\x04", &root[..], b"."].concat()
}

/// Steps whose sizes vary, with two streams.
fn varied(events: u64) -> String {
    let (mut text, mut live, mut state) = ("op,id,bytes,stream\n".to_string(), Vec::new(), 1u64);
    for id in 0..events {
        state =
            state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        let random = state >> 33;
        text += &if id % 200 == 199 {
            "step,,,\n".into()
        } else if random % 48 < live.len() as u64 {
            format!("free,{},,\n", live.swap_remove((random >> 8) as usize % live.len()))
        } else {
            live.push(id);
            format!(
                "alloc,{id},{},{}\n",
                (1000 + (random >> 6) % 7 * 130) << ((random >> 12) % 15),
                id % 2
            )
        };
    }
    text
}

struct Folder(TempDir);

#[derive(Debug)]
struct Ran {
    status: i32,
    stdout: String,
    stderr: String,
}

impl Folder {
    /// A folder that holds `small.csv`.
    fn new() -> Self {
        Self(TempDir::new().unwrap()).with("small.csv", SMALL)
    }

    fn with(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        fs::write(self.path(name), contents).unwrap();
        self
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Runs the program here. `line` is split at spaces, and may end with `< FILE`.
    fn run(&self, line: &str) -> Ran {
        let (line, stdin) = match line.split_once(" < ") {
            Some((line, file)) => (line, fs::File::open(self.path(file)).unwrap().into()),
            None => (line, Stdio::null()),
        };
        let mut command = Command::new(env!("CARGO_BIN_EXE_pagewell"));
        let output =
            command.args(line.split(' ')).current_dir(&self.0).stdin(stdin).output().unwrap();
        Ran {
            status: output.status.code().unwrap(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    #[track_caller]
    fn ok(&self, line: &str) -> Ran {
        let ran = self.run(line);
        assert_eq!(ran.status, 0, "{line}: {ran:?}");
        ran
    }

    /// Expects status 2, no output, and `message`.
    #[track_caller]
    fn refused(&self, line: &str, message: &str) {
        let ran = self.run(line);
        assert!(
            ran.status == 2 && ran.stdout.is_empty() && ran.stderr.contains(message),
            "{line}: {ran:?}"
        );
    }
}

impl Ran {
    fn json(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

#[test]
fn every_command_names_a_bad_file_and_writes_nothing() {
    let folder =
        Folder::new().with("bad.csv", "op,id,bytes\nalloc,1,8\nfree,2,\n").with("out", "old");
    for command in ["replay", "report -o out", "tune -o out", "convert -o out"] {
        folder.refused(&format!("{command} bad.csv"), "\"bad.csv\": line 3: `id`: 2 is freed");
        folder.refused(&format!("{command} absent.csv"), "\"absent.csv\"");
        folder.refused(&format!("{command} small.csv --nonsense"), "--nonsense");
    }
    assert_eq!(folder.read("out"), "old");
}

#[test]
fn every_command_picks_a_device() {
    let folder = Folder::new().with("two.pickle", two_devices());
    for command in ["replay", "report -o out", "tune", "convert"] {
        folder.refused(
            &format!("{command} two.pickle"),
            "devices 0, 1, and one must be picked with --device",
        );
        folder.refused(&format!("{command} two.pickle --device 2"), "nothing for device 2");
        folder.ok(&format!("{command} two.pickle --device cuda:1"));
    }
    assert!(folder.ok("convert two.pickle --device 1").stdout.ends_with("alloc,0,20,0\n"));
}

#[test]
fn no_command_overwrites_its_input() {
    let folder = Folder::new().with("c.toml", "preset = \"sliced\"\n");
    fs::hard_link(folder.path("small.csv"), folder.path("link.csv")).unwrap();
    for command in ["report", "tune", "convert"] {
        for rest in
            ["small.csv -o ./small.csv", "small.csv -o link.csv", "- -o small.csv < small.csv"]
        {
            folder.refused(&format!("{command} {rest}"), "would overwrite the input");
        }
        folder.refused(&format!("{command} small.csv -o no/out"), "there is no folder");
    }
    folder.refused("report small.csv --config c.toml -o c.toml", "would overwrite the input");
    assert_eq!(folder.read("small.csv"), SMALL);
}
