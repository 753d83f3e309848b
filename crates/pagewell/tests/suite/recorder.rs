//! Recording a trace.

use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use pagewell::{Lifetime, MemoryKind, Preset, Recorder, Request};

use crate::support::*;

/// Takes `room` bytes, and then fails or panics.
#[derive(Clone)]
struct Sink {
    bytes: Arc<Mutex<Vec<u8>>>,
    room: usize,
    panics: bool,
}

impl Sink {
    fn new(room: usize) -> Self {
        Self { bytes: Arc::default(), room, panics: false }
    }

    fn text(&self) -> String {
        String::from_utf8(self.bytes.lock().unwrap().clone()).unwrap()
    }
}

impl Write for Sink {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        if self.text().len() + data.len() > self.room {
            assert!(!self.panics, "a sink's own bug");
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.bytes.lock().unwrap().write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_trace_starts_with_what_is_live_and_has_every_kind_of_row() {
    let (_device, memory) = sim(Preset::Auto);
    let [_, (second, _)] = streams(&memory);
    let early = memory.reserve(10).unwrap();
    let sink = Sink::new(usize::MAX);
    memory.start_recording(Recorder::new(sink.clone()));
    let request = Request::new(20).label("=a,\"b\"").kind(MemoryKind::new(2)).align(512);
    let late = memory.reserve_with(request.lifetime(Lifetime::Persistent)).unwrap();
    (0..2).for_each(|_| late.use_on(second).unwrap());
    drop((early, memory.reserve(30)));
    memory.record_step();
    memory.trim().unwrap();
    memory.stop_recording().unwrap();
    drop(late);
    let rows = [
        "op,id,bytes,stream,label,kind,align,lifetime",
        "alloc,1,10,0,,0,1,",
        "alloc,2,20,0,\"'=a,\"\"b\"\"\",2,512,persistent",
        "use,2,,1,,,,",
        "alloc,3,30,0,,0,1,",
        "free,1,,,,,,",
        "free,3,,,,,,",
        "step,,,,,,,",
        "trim,,,,,,,",
    ];
    assert_eq!(sink.text().lines().collect::<Vec<_>>(), rows);
}

#[test]
fn a_failing_sink_stops_the_recording_and_not_the_program() {
    for panics in [false, true] {
        let (_device, memory) = sim(Preset::Auto);
        let sink = Sink { panics, ..Sink::new(40_000) };
        memory.start_recording(Recorder::new(sink.clone()));
        (0..5000).for_each(|_| drop(memory.reserve(4096).unwrap()));
        let error = memory.stop_recording().unwrap_err();
        assert_eq!(error.kind() == io::ErrorKind::StorageFull, !panics);
        assert!(sink.text().len() > 30_000 && sink.text().ends_with('\n'));
        assert!(memory.stop_recording().is_ok());
    }
}

#[test]
fn a_configured_recording_overwrites_nothing_and_ends_with_the_last_handle() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("trace.csv");
    for (size, name) in [(1, "trace.csv"), (2, "trace.1.csv")] {
        let (_device, memory) = sim(config(Preset::Auto).record(path.to_str().unwrap()));
        let handle = memory.reserve(size).unwrap();
        drop((memory, handle));
        let text = std::fs::read_to_string(directory.path().join(name)).unwrap();
        assert!(text.ends_with(&format!("\nalloc,1,{size},0,,0,1,\nfree,1,,,,,,\n")), "{text}");
    }
    let nowhere = config(Preset::Auto).record(path.join("no/such").to_str().unwrap());
    let error = Memory::new(Default::default(), nowhere).unwrap_err();
    assert!(error.to_string().starts_with("`record`: cannot create"), "{error}");
}
