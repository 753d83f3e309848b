//! Files as people save them give the same trace as a clean file.

use std::io::{self, Read};

use pagewell_trace::{Trace, TraceErrorKind};

use crate::{gzip, read};

const CLEAN: [&str; 3] = [
    "op,id,bytes,stream\nalloc,1,4096,0\nalloc,2,70,3\nuse,2,,0\nstep,,,\nfree,1,,\n",
    "Thread,Time,Action,Pointer,Size,Stream\n7,1:00,allocate,0xa0,4096,0x0\n7,1:01,free,0xa0,4096,0xf\n",
    "id,lower,upper,size\n1,0,5,4096\n2,4,9,70\n",
];

fn each_row(text: &str, change: impl Fn(Vec<&str>) -> String) -> String {
    text.lines().map(|line| change(line.split(',').collect()) + "\n").collect()
}

fn variants(clean: &str) -> Vec<(&'static str, Vec<u8>)> {
    let marked = format!("\u{feff}{clean}");
    let (header, _) = clean.split_once('\n').unwrap();
    let texts = [
        ("byte-order mark", marked.clone()),
        ("CRLF", clean.replace('\n', "\r\n")),
        ("CR", clean.replace('\n', "\r")),
        ("no last line break", clean.trim_end().into()),
        ("semicolons", format!("sep=;\n{}", clean.replace(',', ";"))),
        ("tabs", clean.replace(',', "\t")),
        ("capitals", clean.to_uppercase()),
        ("spaces", clean.replace(',', " \u{a0}, ")),
        ("quotes", each_row(clean, |cells| format!(" \"{}\" ", cells.join("\", \"")))),
        ("empty rows", clean.replace('\n', "\n\n,,,\n  \n")),
        ("title", format!("My \"run, 3\n\nid,date\n{clean}")),
        ("comments", format!("```csv\n{}```\n", clean.replace('\n', "\n# a, b, c, d, e, f\n"))),
        ("header again", format!("{clean}\u{feff}{header}\n")),
        ("reordered", each_row(clean, |row| row.into_iter().rev().collect::<Vec<_>>().join(","))),
        ("added columns", each_row(clean, |cells| format!("\"x,y\",{},,", cells.join(",")))),
    ];
    let mut files: Vec<_> = texts.into_iter().map(|(name, text)| (name, text.into())).collect();
    for size in ["4096.0", "\"4,096\"", "4 096", "4.096,00", "0x1000", "4.096e3", "4 KiB"] {
        files.push((size, clean.replace(',', ";").replace("4096", size).into()));
    }
    files.extend([
        ("UTF-16LE", marked.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("UTF-16BE", marked.encode_utf16().flat_map(u16::to_be_bytes).collect()),
        ("gzip", gzip(&marked)),
        ("joined gzip", [gzip(&clean[..30]), gzip(&clean[30..])].concat()),
    ]);
    files
}

/// Gives one byte at a time, as a slow pipe may.
struct Trickle<'a>(&'a [u8]);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&mut self.0).take(1).read(buffer)
    }
}

#[test]
fn every_way_of_saving_gives_the_same_trace() {
    for clean in CLEAN {
        let expected = read(clean);
        assert!(expected.peak_live_bytes() >= 4096);
        for (name, file) in variants(clean) {
            for trace in [Trace::read(&file[..]), Trace::read(Trickle(&file))] {
                let trace = trace.unwrap_or_else(|error| panic!("{name}: {error}\n{clean}"));
                assert_eq!((&trace, trace.warnings()), (&expected, &[][..]), "{name}");
            }
        }
    }
}

#[test]
fn text_that_is_not_valid_is_refused_with_its_line() {
    let unmarked = |order: fn(u16) -> [u8; 2]| CLEAN[0].encode_utf16().flat_map(order).collect();
    let files: [(Vec<u8>, u64); 5] = [
        (b"op,id,bytes,label\nalloc,1,8,caf\xe9\n".into(), 2),
        (b"op,id,bytes,label\nalloc,1,8,a\nalloc,2,8,caf\xe9".into(), 3),
        (b"{\n\"caf\xe9\": 1}".into(), 2),
        (unmarked(u16::to_le_bytes), 1),
        (unmarked(u16::to_be_bytes), 1),
    ];
    for (file, line) in files {
        let error = Trace::read(&file[..]).unwrap_err();
        assert!(
            error.line == Some(line) && error.cause.ends_with("save the file as UTF-8"),
            "{error}"
        );
    }
}

#[test]
fn a_failing_disk_is_not_blamed_on_the_file() {
    struct Failing;
    impl Read for Failing {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::Error::other("bad sector"))
        }
    }
    let error = Trace::read(gzip(CLEAN[0])[..40].chain(Failing)).unwrap_err();
    assert_eq!((error.kind, &*error.cause), (TraceErrorKind::Io, "bad sector"));
}

#[test]
fn a_recording_that_is_cut_within_a_character_gives_its_whole_rows() {
    for label in [&b"caf\xc3"[..], b"one\ncaf\xc3"] {
        let trace = read([b"op,id,bytes,label\nalloc,1,8,\nalloc,2,8,\"", label].concat());
        assert_eq!((trace.peak_live_bytes(), trace.warnings()[0].line), (8, Some(3)));
    }
}
