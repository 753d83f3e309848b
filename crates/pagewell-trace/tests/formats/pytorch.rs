//! PyTorch memory snapshots.

use pagewell::{MemoryConfiguration, PoolConfiguration, Preset};
use pagewell_trace::TraceErrorKind::{Damaged, Device, Inconsistent, UnknownFormat};
use pagewell_trace::{ReadOptions, Replay, SimDevice, Trace};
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

const MIB: u64 = 1 << 20;

/// A snapshot that ends with one segment of `reserved` bytes.
fn snapshot(reserved: u64, history: &[Value]) -> Value {
    json!({"segments": [{"address": 0, "total_size": reserved}], "device_traces": [history]})
}

fn warns(trace: &Trace, text: &str) -> bool {
    trace.warnings().iter().any(|warning| warning.cause.contains(text))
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
    assert_eq!(rows(&trace), "alloc,0,499,1 alloc,1,30,0 free,1,, trim,,, alloc,2,999,0");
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

#[test]
fn a_run_of_one_or_more_releases_is_one_trim() {
    for action in ["segment_free", "segment_unmap"] {
        let release = || entry(action, 0, 512);
        let (first, second) = (entry("alloc", 1, 8), entry("alloc", 9, 8));
        let history = [first, release(), release(), release(), second, release()];
        let trace = read(pickle(&snapshot(512, &history)));
        assert_eq!(rows(&trace), "alloc,0,8,0 trim,,, alloc,1,8,0 trim,,,");
        assert_eq!(trace.recorded_driver_calls(), Some(4));
        assert_eq!(trace.recorded_peak_reserved_bytes(), Some(2560));
    }
}

#[test]
fn case_57_a_final_state_is_not_compared_with_pytorch() {
    let (marker, alloc) = (entry("snapshot", 0, 0), entry("alloc", 0, 8));
    for history in [&[][..], &[marker.clone(), marker.clone()], &[alloc, marker]] {
        let trace = read(pickle(&snapshot(4096, history)));
        assert!(warns(&trace, "only its final state is known"));
        assert_eq!(trace.recorded_peak_reserved_bytes(), None);
    }
}

#[test]
fn a_late_history_is_compared_only_if_it_uses_what_pytorch_held() {
    let late = |second_address| {
        let one = |address| ["alloc", "free_requested"].map(|it| entry(it, address, 480 * MIB));
        read(pickle(&snapshot(1000 * MIB, &[one(0), one(second_address)].concat())))
    };
    assert_eq!(late(500 * MIB).recorded_peak_reserved_bytes(), Some(1000 * MIB));
    let narrow = late(20 * MIB);
    assert!(warns(&narrow, "held 500.00 MiB for work before the recording"));
    assert_eq!(narrow.recorded_peak_reserved_bytes(), None);
}

#[test]
fn case_58_a_device_with_only_markers_is_not_at_work() {
    let marker = entry("snapshot", 0, 0);
    let mut file = snapshot(512, &[]);
    file["device_traces"] = json!([[marker, marker], [entry("alloc", 1, 20), marker]]);
    assert_eq!(read(pickle(&file)).peak_live_bytes(), 20);
    file["device_traces"] = json!([[marker], [marker]]);
    assert_eq!(read(pickle(&file)).peak_live_bytes(), 0);
}

#[test]
fn case_59_a_failed_request_is_tried_in_the_room_that_pytorch_had() {
    // Two holes of 100 MiB lie on either side of a live block.
    let failing = |bytes: u64, free: u64| {
        let history = [
            entry("alloc", 0, 300 * MIB),
            entry("free_requested", 0, 300 * MIB),
            entry("alloc", 0, 100 * MIB),
            entry("alloc", 100 * MIB, 100 * MIB),
            entry("free_requested", 0, 100 * MIB),
            json!({"action": "oom", "size": bytes * MIB, "device_free": free * MIB}),
            entry("free_requested", 100 * MIB, 100 * MIB),
        ];
        read(pickle(&snapshot(300 * MIB, &history)))
    };
    let serves = |trace: &Trace, preset| {
        Replay::new(trace).serves_failure(&mut SimDevice::new(), preset).unwrap()
    };
    let mut trace = failing(200, 10);
    let failure = trace.recorded_failure().unwrap();
    assert_eq!((failure.bytes, failure.room), (200 * MIB, 310 * MIB));
    assert_eq!(serves(&trace, Preset::Auto), Some(true));
    assert_eq!(serves(&failing(212, 10), Preset::Auto), Some(false));
    let preallocating =
        MemoryConfiguration::new().pool(PoolConfiguration::sliced().preallocate(1024 * MIB));
    let too_large = failing(212, 10);
    let served = Replay::new(&too_large).serves_failure(&mut SimDevice::new(), preallocating);
    assert_eq!(served, Ok(Some(false)));
    // A memory fraction refused this one, so what the device had free does not count.
    assert_eq!(failing(212, 5000).recorded_failure().unwrap().room, 300 * MIB);
    trace.scale(0.5);
    assert_eq!(serves(&trace, Preset::Auto), None);
}

#[test]
fn case_60_frees_count_when_only_their_completion_is_recorded() {
    let history =
        [entry("alloc", 0, 10), entry("free_completed", 512, 30), entry("free_completed", 0, 10)];
    let trace = read(pickle(&snapshot(1024, &history)));
    assert_eq!(rows(&trace), "alloc,0,30,0 alloc,1,10,0 free,0,, free,1,,");
}

#[test]
fn case_60_private_pools_get_a_warning_and_no_comparison() {
    let plain = snapshot(1024, &[entry("alloc", 0, 10), entry("alloc", 512, 10)]);
    for (object, key) in [("/segments/0", "segment_pool_id"), ("/device_traces/0/1", "pool_id")] {
        for (pool, is_private) in [([0, 0], false), ([0, 1], true), ([2, 0], true)] {
            let mut file = plain.clone();
            file.pointer_mut(object).unwrap()[key] = json!(pool);
            let trace = read(pickle(&file));
            assert_eq!(warns(&trace, "pools of CUDA graphs"), is_private);
            assert_eq!(trace.recorded_peak_reserved_bytes().is_none(), is_private);
        }
    }
}
