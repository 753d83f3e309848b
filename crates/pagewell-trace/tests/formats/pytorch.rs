//! PyTorch memory snapshots.

use pagewell_trace::TraceErrorKind::{Damaged, Device, Inconsistent, UnknownFormat};
use pagewell_trace::{ReadOptions, Trace};
use serde_json::{Value, json};

use crate::{csv, gzip, read, refuse, rows};

const REAL: &[u8] = include_bytes!("../data/gnn_two_steps.pickle");

/// Protocol 2, with no memo.
fn pickle(value: &Value) -> Vec<u8> {
    fn body(value: &Value) -> Vec<u8> {
        match value {
            Value::Number(n) => {
                [b"\x8a\x09", &n.as_u64().unwrap().to_le_bytes()[..], &[0]].concat()
            }
            Value::String(s) => [b"X", &(s.len() as u32).to_le_bytes()[..], s.as_bytes()].concat(),
            Value::Array(items) => {
                [b"](".to_vec(), items.iter().flat_map(body).collect(), b"e".to_vec()].concat()
            }
            Value::Object(entries) => {
                let pairs = entries.iter().flat_map(|(k, v)| [body(&json!(k)), body(v)].concat());
                [b"}(".to_vec(), pairs.collect(), b"u".to_vec()].concat()
            }
            _ => b"N".into(),
        }
    }
    [b"\x80\x02", &body(value)[..], b"."].concat()
}

fn entry(action: &str, addr: u64, size: u64) -> Value {
    json!({"action": action, "addr": addr, "size": size, "stream": 0, "frames": []})
}

#[test]
fn a_real_snapshot_has_its_live_peak_and_call_sites() {
    let trace = read(REAL);
    assert_eq!((trace.peak_live_bytes(), trace.warnings()), (6_312_828_600, &[][..]));
    assert_eq!(trace.recorded_peak_reserved_bytes(), Some(11_303_649_280));
    assert!(csv(&trace).contains("\"gnn_train (workloads.py:103)\""));
    assert_eq!(read(csv(&trace)), trace);
    assert_eq!(read(gzip(REAL)), trace);
}

#[test]
fn what_was_live_before_the_recording_counts() {
    let block =
        |size: u64, state| json!({"size": size, "requested_size": size - 1, "state": state});
    let trace = read(pickle(&json!({
        "segments": [{"device": 0, "address": 1000, "total_size": 4000, "stream": 9, "blocks": [
            block(500, "inactive"),
            block(500, "active_allocated"),
            block(1000, "active_allocated"),
            block(2000, "active_awaiting_free"),
        ]}],
        "device_traces": [[
            entry("free_completed", 9000, 7),
            entry("free_requested", 2000, 30),
            entry("free_completed", 2000, 30),
            entry("segment_map", 1000, 4000),
            entry("segment_free", 9000, 600),
            entry("alloc", 2000, 999),
            {"action": "oom", "size": 1u64 << 40},
        ]],
    })));
    assert_eq!(rows(&trace), "alloc,0,499,1 alloc,1,30,0 free,1,, alloc,2,999,0");
    assert_eq!(trace.recorded_peak_reserved_bytes(), Some(4600));
    assert!(trace.warnings()[0].cause.contains("out of memory"));
}

#[test]
fn a_snapshot_with_no_history_gives_its_final_state() {
    let segments = json!([{"device": 2, "address": 0, "total_size": 512,
        "blocks": [{"size": 512, "state": "active_allocated"}]}]);
    for file in [json!({"segments": segments, "device_traces": [[], [], []]}), segments] {
        let trace = read(pickle(&file));
        assert_eq!(rows(&trace), "alloc,0,512,0");
        assert!(trace.warnings()[0].cause.contains("no history"));
    }
}

#[test]
fn the_call_site_is_the_innermost_frame_of_the_users_code() {
    let frame = |file, name| json!({"filename": file, "name": name, "line": 3});
    let mut alloc = entry("alloc", 1, 8);
    alloc["frames"] = json!([
        frame("CUDACachingAllocator.cpp", "malloc"),
        frame("/env/site-packages/torch/nn/linear.py", "forward"),
        frame("/env/site-packages/model/layers.py", "attend"),
        frame("train.py", "main"),
    ]);
    let trace = read(pickle(&json!({"device_traces": [[alloc]]})));
    assert_eq!(trace.details(1).label.as_deref(), Some("attend (model/layers.py:3)"));
}

#[test]
fn one_of_several_devices_must_be_picked() {
    let history = |size| json!([entry("alloc", 1, size)]);
    let one = pickle(&json!({"device_traces": [[], history(20)]}));
    assert_eq!(read(one).peak_live_bytes(), 20);
    let two = pickle(&json!({"device_traces": [history(10), [], history(30)]}));
    let pick = |device| ReadOptions::new().device(device).read(&two[..]);
    assert_eq!([0, 2].map(|device| pick(device).unwrap().peak_live_bytes()), [10, 30]);
    for error in [refuse(&two), pick(1).unwrap_err()] {
        assert!(error.kind == Device && error.cause.contains("0, 2"), "{error}");
    }
}

#[test]
fn a_wrong_entry_is_named_by_its_path() {
    let error = |second: Value| {
        refuse(pickle(&json!({"device_traces": [[entry("alloc", 16, 8), second]]})))
    };
    let twice = error(entry("alloc", 16, 8));
    assert_eq!(
        (twice.kind, twice.key.as_deref()),
        (Inconsistent, Some("device_traces[0][1].addr"))
    );
    let sizeless = error(json!({"action": "alloc", "addr": 32}));
    assert_eq!(sizeless.to_string(), "`device_traces[0][1].size`: the key is missing");
    assert_eq!(refuse(pickle(&json!({"weights": [1]}))).kind, UnknownFormat);
}

#[test]
fn a_pickle_that_calls_a_function_is_refused() {
    for file in
        [&b"\x80\x02cbuiltins\nprint\n)R."[..], b"\x80\x04\x8c\x08builtins\x8c\x05print\x93)R."]
    {
        assert!(refuse(file).cause.contains("none is ever run"));
    }
}

#[test]
fn a_damaged_pickle_is_an_error() {
    for end in (2..REAL.len()).step_by(4999) {
        assert_eq!(refuse(&REAL[..end]).cause, "the pickle is cut off");
    }
    for body in [&b"h\x07."[..], b"a.", b"e.", b"}(Nu.", b"K\x01Na.", b"](a.", b"\xff"] {
        assert_eq!(refuse([b"\x80\x04", body].concat()).kind, Damaged, "{body:?}");
    }
}

#[test]
fn no_changed_byte_causes_a_panic() {
    let file = pickle(&json!({"device_traces": [[entry("alloc", 16, 8)]], "segments": []}));
    let mut refused = 0;
    for (at, byte) in (0..file.len()).flat_map(|at| b"(0]}aeu12\x85\xff".map(|byte| (at, byte))) {
        let mut changed = file.clone();
        changed[at] = byte;
        refused += usize::from(Trace::read(&changed[..]).is_err());
    }
    assert!(refused > file.len());
}
