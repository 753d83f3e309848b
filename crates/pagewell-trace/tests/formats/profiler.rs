//! Traces of PyTorch's profiler.

use std::io::{Read, repeat};

use pagewell_trace::TraceErrorKind::{Damaged, Device, Invalid, Limit};
use pagewell_trace::{ReadOptions, Trace};
use serde_json::{Value, json};

use crate::{gzip, read, refuse, rows};

fn memory(time: u32, address: u64, bytes: i64, allocated: u64, reserved: u64) -> Value {
    json!({"ph": "i", "name": "[memory]", "ts": f64::from(time) / 8.0, "args": {
        "Device Type": 1, "Device Id": 0, "Addr": address, "Bytes": bytes,
        "Total Allocated": allocated, "Total Reserved": reserved,
    }})
}

fn with(mut event: Value, key: &str, value: impl Into<Value>) -> Value {
    event["args"][key] = value.into();
    event
}

fn file(events: &[Value]) -> String {
    json!({"schemaVersion": 1, "traceEvents": events, "traceName": "run.json"}).to_string()
}

#[test]
fn case_62_the_gpus_memory_events_are_read_in_the_order_of_time() {
    let events = [
        json!({"ph": "X", "name": "aten::mm", "ts": "later", "args": {"Bytes": [], "Addr": "x"}}),
        memory(3, 0, -512, 1024, 4096),
        with(with(memory(2, 0, 77, 77, 0), "Device Type", 0), "Device Id", -1),
        memory(1, 0, 512, 512, 2048),
        memory(2, 512, 1024, 1536, 4096),
        memory(4, 0, 512, 1536, 2048),
        json!({}),
    ];
    let trace = read(file(&events));
    assert_eq!(rows(&trace), "alloc,0,512,0 alloc,1,1024,0 free,0,, trim,,, alloc,2,512,0");
    assert_eq!((trace.recorded_peak_reserved_bytes(), trace.warnings()), (Some(4096), &[][..]));
    assert_eq!(read(gzip(file(&events))), trace);
    assert_eq!(read(format!("\u{feff}\r\n{:#}", json!(events))), trace);
    assert_eq!(read(file(&events).replace("512,", "512.0,")), trace);
    // The profiler does not escape names.
    assert_eq!(read(file(&events).replace("aten::mm", "a\tb")), trace);
}

#[test]
fn what_was_live_before_the_profile_counts() {
    let trace = read(file(&[memory(1, 0, 100, 1100, 2000), memory(2, 700, -300, 800, 2000)]));
    assert_eq!((trace.peak_live_bytes(), trace.recorded_peak_reserved_bytes()), (1100, Some(2000)));
    assert!(rows(&trace).starts_with("alloc,0,700,0,\"(live before the recording)\""));
    assert!(trace.warnings()[0].cause.starts_with("700 B was live before"));
}

#[test]
fn missing_events_get_a_warning_and_no_comparison() {
    let trace = read(file(&[
        memory(1, 0, 100, 100, 2000),
        memory(2, 0, 200, 900, 2000),
        memory(3, 0, -200, 700, 2000),
        memory(4, 0, -50, 700, 2000),
    ]));
    assert_eq!(rows(&trace), "alloc,0,100,0 free,0,, alloc,1,200,0 free,1,,");
    assert_eq!((trace.recorded_peak_reserved_bytes(), trace.warnings().len()), (None, 2));
}

#[test]
fn a_request_that_failed_is_kept_apart() {
    let mut failure = with(memory(2, 0, 5000, 100, 2000), "Addr", Value::Null);
    failure["name"] = json!("[OutOfMemory]");
    let trace = read(file(&[memory(1, 0, 100, 100, 2000), failure]));
    let failure = trace.recorded_failure().unwrap();
    assert_eq!((trace.peak_live_bytes(), failure.bytes, failure.room), (100, 5000, 2000));
}

#[test]
fn one_of_several_devices_must_be_picked() {
    let two = file(&[memory(1, 0, 10, 10, 10), with(memory(1, 0, 30, 30, 30), "Device Id", 3)]);
    assert_eq!(ReadOptions::new().device(3).read(two.as_bytes()).unwrap().peak_live_bytes(), 30);
    assert_eq!(refuse(two).kind, Device);
}

#[test]
fn a_profile_that_cannot_be_used_says_why() {
    let event = memory(1, 0, 10, 10, 10);
    assert!(refuse(file(&[json!({"name": "mm"})])).cause.contains("profile_memory=True"));
    assert!(
        refuse(file(&[with(event.clone(), "Device Type", 0)])).cause.contains("only for the CPU")
    );
    let error = refuse(file(&[event.clone(), with(event.clone(), "Addr", Value::Null)]));
    assert_eq!(error.to_string(), "line 1: `traceEvents[1].args.Addr`: the key is missing");
    assert_eq!(refuse(file(&[with(event.clone(), "Bytes", 0.5)])).kind, Invalid);
    assert_eq!(refuse(file(&[json!(7)])).kind, Invalid);
    let whole = file(&[event]);
    for end in 1..whole.len() {
        assert_eq!(refuse(&whole[..end]).kind, Damaged, "{}", &whole[..end]);
    }
    assert_eq!(refuse(format!("{whole}{whole}")).kind, Invalid);
}

#[test]
fn an_endless_event_is_refused() {
    for (start, byte) in [(r#"{"traceEvents":[{"name":""#, b'x'), (r#"[{"other":"#, b'[')] {
        assert_eq!(Trace::read(start.as_bytes().chain(repeat(byte))).unwrap_err().kind, Limit);
    }
}
