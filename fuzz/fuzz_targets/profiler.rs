//! The reader of profiler traces, past the JSON: any sequence of memory events gives a trace that
//! replays. The target `trace` changes the JSON itself.

#![no_main]

use pagewell::Preset;
use pagewell_trace::{ReadOptions, Replay, SimDevice, TraceErrorKind};
use serde_json::{Value, json};

/// Few addresses and times, so that events meet, and sizes up to the ends of their range.
fn event(&[kind, time, address, bytes, allocated, reserved]: &[u8; 6]) -> Value {
    let size = |byte: u8| u64::from(byte & 3) << (byte >> 2);
    let sign = if kind & 1 == 0 { 1 } else { -1 };
    json!({"name": if kind > 240 { "[OutOfMemory]" } else { "[memory]" }, "ts": time, "args": {
        "Device Type": u8::from(kind & 14 > 0), "Device Id": u8::from(kind & 48 == 48),
        "Addr": size(address), "Bytes": (size(bytes) as i64).wrapping_mul(sign),
        "Total Allocated": size(allocated), "Total Reserved": size(reserved),
    }})
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let events: Vec<Value> = bytes.as_chunks().0.iter().map(event).collect();
    match ReadOptions::new().device(0).read(json!({"traceEvents": events}).to_string().as_bytes()) {
        Ok(trace) => {
            let replay = Replay::new(&trace).timed_passes(0);
            let outcome = replay.run(&mut SimDevice::new(), Preset::Sliced).unwrap();
            assert!(outcome.peak_live_bytes <= trace.peak_live_bytes());
            let served = replay.serves_failure(&mut SimDevice::new(), Preset::Sliced).unwrap();
            assert_eq!(served.is_some(), trace.recorded_failure().is_some());
        }
        Err(error) => {
            assert!(matches!(error.kind, TraceErrorKind::UnknownFormat | TraceErrorKind::Device));
        }
    }
});
