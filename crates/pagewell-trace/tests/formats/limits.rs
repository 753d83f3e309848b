//! A file past a stated limit is refused quickly, and a small one cannot ask for much memory.

use std::io::{self, Read};

use pagewell_trace::{ReadOptions, Trace, TraceError, TraceErrorKind};

use crate::{gzip, read, refuse};

#[track_caller]
fn assert_limit(error: TraceError, cause: &str) {
    assert!(error.kind == TraceErrorKind::Limit && error.cause.contains(cause), "{error:?}");
}

fn allocs(count: u32, stream_and_kind: impl Fn(u32) -> (u32, u32)) -> String {
    let row = |id| {
        let (stream, kind) = stream_and_kind(id);
        format!("alloc,{id},8,{stream},{kind}\n")
    };
    "op,id,bytes,stream,kind\n".to_string() + &(0..count).map(row).collect::<String>()
}

#[test]
fn an_endless_line_or_quote_is_refused() {
    assert_limit(Trace::read(io::repeat(b'x')).unwrap_err(), "1 MiB");
    let quote = b"op,id,bytes\nalloc,\"".chain(io::repeat(b'\n'));
    assert_limit(Trace::read(quote).unwrap_err(), "quote");
}

#[test]
fn the_header_is_looked_for_only_near_the_top() {
    let titled = |lines| "title\n".repeat(lines) + "op,id,bytes\nstep,,\n";
    assert_eq!(read(titled(100)).events().len(), 1);
    assert_eq!(refuse(titled(101)).kind, TraceErrorKind::UnknownFormat);
}

#[test]
#[cfg(unix)]
fn a_huge_file_is_refused_unread() {
    let sparse = tempfile::NamedTempFile::new().unwrap();
    sparse.as_file().set_len((16 << 30) + 1).unwrap();
    assert_limit(ReadOptions::new().open(sparse.path()).unwrap_err(), "16 GiB");
}

#[test]
fn streams_and_kinds_are_bounded() {
    assert_eq!(read(allocs(4096, |id| (id * 1000, 0))).streams(), 4096);
    assert_limit(refuse(allocs(4097, |id| (id, 0))), "4,096 streams");
    assert_limit(refuse(allocs(257, |id| (0, id))), "256 kinds");
    assert_limit(refuse(allocs(100, |id| (id, id))), "8,192");
}

#[test]
fn a_long_label_is_cut_between_characters() {
    let trace = read(format!("op,id,bytes,label\nalloc,1,8,{}\n", "大".repeat(1000)));
    assert_eq!(trace.details(1).label, Some("大".repeat(341)));
}

#[test]
fn gzip_cannot_unpack_without_bound() {
    let start = gzip([&b"\x80\x04\x8e"[..], &u64::MAX.to_le_bytes()].concat());
    assert_limit(refuse([start, gzip(vec![0; 1 << 20]).repeat(64)].concat()), "unpack it first");
}

#[test]
fn a_pickle_cannot_nest_without_bound() {
    let lists = [b"]".repeat(66), b"a".repeat(65)].concat();
    let tuples = [vec![b'N'], vec![0x85; 65]].concat();
    for body in [b"(".repeat(65), lists, tuples] {
        assert_limit(refuse([b"\x80\x04", &body[..], b"."].concat()), "nested");
    }
}

#[test]
fn a_small_pickle_cannot_ask_for_much_memory() {
    assert_limit(refuse(b"\x80\x02]r\xff\xff\xff\xff."), "64 MiB");
    assert_eq!(
        refuse(b"\x80\x04\x8d\xff\xff\xff\xff\xff\xff\xff\x7fab").cause,
        "the pickle is cut off"
    );

    // Each list holds the one before it twice, so a copy of the last would have 2^60 items.
    let mut doubling = b"\x80\x04}(\x8c\x08segments]\x94\x8c\x01x]\x94".to_vec();
    (1..60).for_each(|at| doubling.extend([b'0', b'h', at, b'h', at, 0x86, 0x94]));
    assert_eq!(read([&doubling[..], b"u."].concat()).events(), []);
}
