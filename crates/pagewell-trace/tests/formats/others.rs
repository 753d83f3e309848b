//! RMM logs, minimalloc files and our own snapshots.

use pagewell::storage::SimStorage;
use pagewell::{MemoryManagement, Preset};
use pagewell_trace::{Contents, ReadOptions};

use crate::{gzip, read, refuse, rows};

const RMM: &str = "Thread,Time,Action,Pointer,Size,Stream\n";
const MINIMALLOC: &str = "id,lower,upper,size\n";

#[test]
fn an_rmm_log_is_read_in_row_order() {
    let trace = read(format!(
        "{RMM}1,9:00,allocate,0x7f00,100,0x0\n2,8:00,allocate,0x7f80,50,55aa\n\
         1,9:01,allocate failure,(nil),999,0x0\n1,9:02,free,0x7F00,100,0x55aa\n\
         1,9:03,allocate,(nil),0,0\n1,9:03,allocate,(nil),0,0\n1,9:04,free,(nil),0,0\n\
         1,9:05,allocate,0x7f00,70,(nil)\n"
    ));
    assert_eq!(
        rows(&trace),
        "alloc,0,100,0 alloc,1,50,1 use,0,,1 free,0,, alloc,2,0,0 free,2,, alloc,3,0,0 free,3,, alloc,4,70,0"
    );
    assert_eq!(trace.warnings()[0].line, Some(4));
}

#[test]
fn a_wrong_rmm_row_is_named() {
    let error = |row| refuse(format!("{RMM}{row}\n")).to_string();
    assert!(error("1,0,free,0xa0,8,0").starts_with("line 2: `Pointer`: 0xa0 is freed but"));
    assert_eq!(error(",0,allocate,0xa0,8,0x2"), "line 2: `Thread`: the value is missing");
    assert!(error("1,0,allocate,0xg,8,0").starts_with("line 2: `Pointer`: \"0xg\" is not"));
}

#[test]
fn minimalloc_lifetimes_are_half_open() {
    let trace =
        read(format!("{MINIMALLOC}late,5,9,100\nearly,-2,5,60\nall,0,9,1\nnever,5,5,999\n"));
    assert_eq!(rows(&trace), "alloc,0,60,0 alloc,1,1,0 free,0,, alloc,2,100,0 free,2,, free,1,,");
    assert_eq!((trace.peak_live_bytes(), trace.warnings()[0].line), (101, Some(5)));
    assert_eq!(read("id,lower,upper,size,alignment\na,0,1,8,1024\n").details(1).align, 1024);
}

#[test]
fn a_wrong_minimalloc_row_is_named() {
    let error = |row| refuse(format!("{MINIMALLOC}a,0,4,8\nb,1,2,8\n{row}\n")).to_string();
    assert!(error("c,3,2,8").starts_with("line 4: `upper`: the buffer ends at 2"));
    assert!(error("a,3,6,8").starts_with("line 4: `id`: \"a\" is allocated again"));
    assert!(error("Total,1,6,16").starts_with("line 4: `id`: this is a row of totals"));
}

#[test]
fn a_snapshot_is_told_from_a_trace() {
    let memory = MemoryManagement::new(SimStorage::new(), Preset::Auto).unwrap();
    let _held = memory.reserve(1000).unwrap();
    let json = serde_json::to_string_pretty(&memory.snapshot()).unwrap();
    let contents = ReadOptions::new().read_any(&gzip(format!("\u{feff}{json}"))[..]).unwrap();
    assert!(matches!(contents, Contents::Snapshot(snapshot) if *snapshot == memory.snapshot()));
    assert!(refuse(&json).cause.contains("not a trace"));
    let newer = json.replace("\"pagewell_snapshot\": 1", "\"pagewell_snapshot\": 99");
    assert!(refuse(newer).cause.contains("version 99 is unknown"));
}

#[test]
fn case_63_rmm_has_one_default_stream_and_one_for_each_thread() {
    let trace = read(format!(
        "{RMM}7,0,allocate,0xa,1,0x0\n8,0,allocate,0xb,2,0x1\n7,0,allocate,0xc,3,0x2\n\
         8,0,allocate,0xd,4,0x2\n7,0,deallocate,0xc,3,0x2\n7,0,deallocate,0xd,4,0x2\n\
         7,0,deallocate,0xb,2,0x0\n"
    ));
    assert_eq!(
        rows(&trace),
        "alloc,0,1,0 alloc,1,2,0 alloc,2,3,1 alloc,3,4,2 free,2,, use,3,,1 free,3,, free,1,,"
    );
}

#[test]
fn case_64_lifetimes_have_other_names_and_end_is_inclusive() {
    let half_open = read(format!("{MINIMALLOC}a,0,4,8\nb,3,4,16\nc,4,6,32\n"));
    for header in ["buffer,begin,end,size", "Buffer_ID,start,end,size", "id,lower,end,size"] {
        let trace = read(format!("{header}\na,0,3,8\nb,3,3,16\nc,4,5,32\n"));
        assert_eq!((&trace, trace.warnings()), (&half_open, &[][..]), "{header}");
    }
    let both = read("id,lower,upper,size,start,end\na,0,1,8,x,y\nb,1,2,8,x,y\n");
    assert_eq!(both.peak_live_bytes(), 8);
    let error = refuse("buffer,begin,start,end,size\n").to_string();
    assert_eq!(error, "line 1: `begin`: `start` names the same column; remove one");
}
