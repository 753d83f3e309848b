//! Every reader, through `Trace::read`.

mod limits;
mod native;
mod others;
mod profiler;
mod pytorch;
mod saved;

use std::io::Write;

use flate2::write::GzEncoder;
use pagewell_trace::{Trace, TraceError};

#[track_caller]
fn read(file: impl AsRef<[u8]>) -> Trace {
    Trace::read(file.as_ref()).unwrap()
}

#[track_caller]
fn refuse(file: impl AsRef<[u8]>) -> TraceError {
    Trace::read(file.as_ref()).unwrap_err()
}

fn csv(trace: &Trace) -> String {
    let mut text = Vec::new();
    trace.write(&mut text).unwrap();
    String::from_utf8(text).unwrap()
}

/// The rows below the header, on one line.
fn rows(trace: &Trace) -> String {
    csv(trace).lines().skip(1).collect::<Vec<_>>().join(" ")
}

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut packed = GzEncoder::new(Vec::new(), flate2::Compression::default());
    packed.write_all(bytes.as_ref()).unwrap();
    packed.finish().unwrap()
}
