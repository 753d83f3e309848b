//! pagewell's CSV: what its rows mean, what is wrong with them, and recordings.

use pagewell::storage::{SimStorage, SimStream};
use pagewell::{Lifetime, MemoryKind, MemoryManagement, Preset, Request};
use pagewell_trace::TraceErrorKind::{Damaged, Inconsistent, Invalid, UnknownFormat};
use pagewell_trace::{Event, Recorder, Replay, SimDevice, Trace};

use crate::{csv, gzip, read, refuse, rows};

const LABELS: [&str; 11] = [
    "plain",
    "a,b;c",
    "say \"hi\"",
    "two\nlines",
    "=1+1",
    "-x",
    "@y",
    "'quoted'",
    " lead",
    "trail ",
    "größe 大",
];

fn labels(trace: &Trace) -> Vec<&str> {
    let label = |event: &Event| match *event {
        Event::Alloc { details, .. } => trace.details(details).label.as_deref(),
        _ => None,
    };
    trace.events().iter().filter_map(label).collect()
}

/// A recording with every kind of row and column, and the manager's own live peak.
fn recording() -> (Vec<u8>, u64) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let memory = MemoryManagement::new(SimStorage::new(), Preset::Auto).unwrap();
    let side = memory.register_stream(SimStream::new(1)).unwrap();
    let mut held = vec![memory.reserve(12_345).unwrap()];
    memory.start_recording(Recorder::create(file.path()).unwrap());
    for (at, label) in (1..).zip(LABELS) {
        let request = Request::new(at * 300_001).label(label).align(512);
        held.push(memory.reserve_with(request.lifetime(Lifetime::Persistent)).unwrap());
        memory.reserve(5_000_000 / at).unwrap().use_on(side).unwrap();
        if at % 3 == 0 {
            held.remove(0);
            memory.record_step();
        }
    }
    held.clear();
    memory.trim().unwrap();
    memory.stop_recording().unwrap();
    (std::fs::read(file.path()).unwrap(), memory.usage().total.peak_bytes_in_use)
}

#[test]
fn a_recorded_run_replays_to_the_same_live_peak() {
    let (file, peak) = recording();
    let trace = read(file);
    assert_eq!((labels(&trace), trace.warnings()), (LABELS.to_vec(), &[][..]));
    for &preset in Preset::ALL {
        let replay = Replay::new(&trace).timed_passes(0);
        let outcome = replay.run(&mut SimDevice::new(), preset).unwrap();
        assert_eq!(outcome.peak_live_bytes, peak, "{preset}");
    }
}

#[test]
fn a_recording_cut_at_any_byte_gives_its_whole_rows() {
    let (file, _) = recording();
    let whole = read(&file);
    for end in file.iter().position(|&byte| byte == b'\n').unwrap() + 1..file.len() {
        let trace = read(&file[..end]);
        let count = trace.events().len();
        let sizes = |events: &[Event]| {
            let bare = |event: &Event| match *event {
                Event::Alloc { slot, bytes, stream, .. } => format!("{slot} {bytes} {stream}"),
                other => format!("{other:?}"),
            };
            events.iter().map(bare).collect::<Vec<_>>()
        };
        assert_eq!(sizes(trace.events()), sizes(&whole.events()[..count]), "cut at {end}");
        let warned = trace.warnings().iter().any(|warning| warning.cause.contains("unfinished"));
        let has_all_cells =
            file[end - 1..=end].contains(&b'\n') || file[end..].starts_with(b"pers");
        assert!(warned || has_all_cells, "cut at {end}");
    }
}

#[test]
fn a_last_row_needs_no_line_break_unless_it_may_be_cut() {
    let start = "op,id,bytes,stream\nalloc,1,64,0\nalloc,12,64,0\n";
    for (end, events, warnings) in
        [("free,1,,", 3, 0), ("step\nfree,1", 4, 0), ("free,1", 2, 1), ("alloc,2,40", 2, 1)]
    {
        let trace = read(format!("{start}{end}"));
        assert_eq!((trace.events().len(), trace.warnings().len()), (events, warnings), "{end}");
    }
    let warning = read(format!("{start}fr")).warnings()[0].to_string();
    assert_eq!(warning, "line 4: the last line is unfinished, and is dropped");
}

#[test]
fn what_is_written_reads_back_equal_and_holds_no_formula() {
    let trace = read(recording().0);
    let text = csv(&trace);
    assert_eq!(read(&text), trace);
    assert!(text.contains(",\"'=1+1\",") && text.contains(",\"'@y\","), "{text}");
}

#[test]
fn ids_and_streams_are_made_dense() {
    let trace = read(
        "op,id,bytes,stream\nalloc,x,1,94000000000000\nalloc,18446744073709551615,2,0\n\
         use,x,,0x7\nfree,x,,\nalloc,x,3,7\nstep,,,\ntrim,,,\n",
    );
    let expected = "alloc,0,1,1 alloc,1,2,0 use,0,,2 free,0,, alloc,2,3,2 step,,, trim,,,";
    assert_eq!(rows(&trace), expected);
    assert_eq!((trace.slots(), trace.streams(), trace.peak_live_bytes()), (2, 3, 5));
}

#[test]
fn optional_columns_are_read() {
    let trace = read("lifetime,align,kind,label,bytes,id,op\nPersistent,4KiB,3,'tis,8,1,alloc\n");
    let details = trace.details(1);
    assert_eq!(details.label.as_deref(), Some("'tis"));
    assert_eq!((details.kind, details.align), (MemoryKind::new(3), 4096));
    assert_eq!(details.lifetime, Lifetime::Persistent);
}

#[test]
fn a_wrong_row_is_named_by_line_key_and_cause() {
    for (row, kind, key, cause) in [
        ("free,2,,", Inconsistent, "id", "2 is freed but is not live"),
        ("use,2,,1", Inconsistent, "id", "2 is used but is not live"),
        ("alloc,1,8,0", Inconsistent, "id", "still live"),
        ("malloc,2,8,0", Invalid, "op", "\"malloc\" is not alloc"),
        ("\x1b[2J,2,8,0", Invalid, "op", "\"\\u{1b}[2J\""),
        ("alloc,,8,0", Invalid, "id", "missing"),
        ("alloc,2,,0", Invalid, "bytes", "missing"),
        ("alloc,2,-8,0", Invalid, "bytes", "negative"),
        ("alloc,2,1.5,0", Invalid, "bytes", "not a whole number"),
        ("alloc,2,0.125,0", Invalid, "bytes", "not a whole number"),
        ("alloc,2,12.000,0", Invalid, "bytes", "ambiguous"),
        ("alloc,2,1.07E+09,0", Invalid, "bytes", "rounded"),
        ("alloc,2,18446744073709551616,0", Invalid, "bytes", "64 bits"),
        ("alloc,2,8,main", Invalid, "stream", "not a whole number"),
        ("use,1,,", Invalid, "stream", "missing"),
        ("alloc,2,8,0,48", Invalid, "align", "power of two"),
        ("alloc,2,8,0,8GiB", Invalid, "align", "at most 4 GiB"),
        ("alloc,2,8,0,,4294967296", Invalid, "kind", "32 bits"),
        ("alloc,2,8,0,,,long", Invalid, "lifetime", "transient or persistent"),
        ("alloc,2,4,096,0,,,1", Invalid, "", "8 cells and the header 7"),
        ("alloc,\"2\"x,8,0", Invalid, "", "follows a closing quote"),
        ("alloc,\"2,8,0", Damaged, "", "never closed"),
    ] {
        let header = "op,id,bytes,stream,align,kind,lifetime";
        let error = refuse(format!("{header}\r\n\r\nalloc,1,8,0\r\n{row}\r\nstep\r\n"));
        let found = (error.kind, error.line, error.key.as_deref().unwrap_or(""));
        assert_eq!(found, (kind, Some(4), key), "{row}");
        assert!(error.cause.contains(cause), "{row}: {error}");
    }
}

#[test]
fn a_file_that_is_no_trace_says_what_it_is() {
    for (file, kind, message) in [
        (&b""[..], UnknownFormat, "the file is empty"),
        (b"hello\n", UnknownFormat, "line 1: this is not a trace"),
        (
            b"[ 71][09:30:00:000001][info  ] ----- RMM LOG BEGIN [PTDS DISABLED] -----\n",
            UnknownFormat,
            "this is RMM's debug log, which has no allocations; record those with its `logging_",
        ),
        (b"PK\x03\x04", UnknownFormat, "this is a zip archive"),
        (b"{\"a\": 1}", Invalid, "line 1: this JSON is not a pagewell snapshot"),
        (b"op,id,size\n", Invalid, "line 1: `bytes`: the header lacks this column"),
        (b"\nop,id,bytes,ID\n", Invalid, "line 2: `id`: the header has this column twice"),
    ] {
        let error = refuse(file);
        assert!(error.kind == kind && error.to_string().starts_with(message), "{error:?}");
    }
}

#[test]
fn damaged_gzip_is_never_taken_for_a_shorter_trace() {
    let mut packed = gzip(recording().0);
    for end in 2..packed.len() {
        let error = refuse(&packed[..end]);
        assert_eq!((error.kind, &*error.cause), (Damaged, "the gzip data is cut off"), "{end}");
    }
    assert!(refuse(&packed[..packed.len() - 9]).line > Some(1));
    let checksum = packed.len() - 8;
    packed[checksum] ^= 1;
    assert!(refuse(packed).cause.starts_with("the gzip data is damaged"));
}
