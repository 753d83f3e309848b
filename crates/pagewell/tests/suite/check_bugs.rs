//! The check mode on programs with a bug, in host memory.

use std::process::{Command, Output};

use pagewell::check::{Fault, Finding};
use pagewell::config::Check;
use pagewell::storage::HostStorage;
use pagewell::{
    Error, Handle, MemoryConfiguration, MemoryManagement, Preset, Request, Scope, StreamId,
};

use crate::support::{KIB, MIB, PRESETS, config, findings, read_all, toml};

type Memory = MemoryManagement<HostStorage>;

fn checked(check: impl Into<Check>) -> Memory {
    Memory::new(HostStorage::new(), MemoryConfiguration::new().check(check)).unwrap()
}

/// Runs `program` under every preset and for several sizes, and passes it the findings.
fn everywhere(program: impl Fn(Memory, u64, &dyn Fn() -> Vec<Finding>)) {
    for preset in
        PRESETS.into_iter().filter(|&it| it != Preset::Virtual || cfg!(target_os = "linux"))
    {
        for size in [1, 1000, 4 * KIB, 2 * MIB, 3 * MIB + 1] {
            let memory = Memory::new(HostStorage::new(), config(preset).check(true)).unwrap();
            let found = findings(&memory);
            program(memory, size, &found);
            assert_eq!(found(), [], "{preset}, {size} bytes");
        }
    }
}

fn start(handle: &Handle<HostStorage>) -> *mut u8 {
    let (page, offset) = handle.export();
    page.as_ptr().wrapping_add(offset as usize)
}

fn write(start: *mut u8, offset: i64) {
    // SAFETY: the tests pass offsets that lie in a margin, or in memory that is held back.
    unsafe { start.offset(offset as isize).write_volatile(0) };
}

fn brief(findings: Vec<Finding>) -> Vec<(Fault, Option<i64>, u64)> {
    findings.into_iter().map(|it| (it.fault, it.offset, it.size)).collect()
}

#[test]
fn a_write_just_outside_is_found_once_at_the_free_at_a_trim_and_on_demand() {
    everywhere(|memory, size, found| {
        for (fault, offset) in [(Fault::Overrun, size as i64), (Fault::Underrun, -1)] {
            let mut handle = Some(memory.reserve(size).unwrap());
            let start = start(handle.as_ref().unwrap());
            for way in 0..3 {
                write(start, offset);
                match way {
                    0 => _ = memory.check().unwrap(),
                    1 => memory.trim().unwrap(),
                    _ => drop(handle.take()),
                }
                assert_eq!(brief(found()), [(fault, Some(offset), size)], "way {way}");
            }
        }
        assert_eq!(memory.check(), Ok(6));
    });
}

#[test]
fn an_aligned_allocation_stays_aligned_and_has_margins() {
    everywhere(|memory, size, found| {
        let handle = memory.reserve_with(Request::new(size).align(64 * KIB)).unwrap();
        assert!(start(&handle).addr().is_multiple_of(64 << 10));
        [-200, size as i64 + 255].into_iter().for_each(|offset| write(start(&handle), offset));
        drop(handle);
        let expected =
            [(Fault::Underrun, Some(-200), size), (Fault::Overrun, Some(size as i64 + 255), size)];
        assert_eq!(brief(found()), expected);
    });
}

#[test]
fn memory_that_was_never_written_or_is_freed_reads_as_nan() {
    everywhere(|memory, size, _| {
        for _ in 0..3 {
            let handle = memory.reserve(size + 8).unwrap();
            assert!(read_all(&memory, &handle) == vec![0xff; size as usize + 8]);
            memory.write(&handle, 0, &1f64.to_le_bytes()).unwrap();
            let start = start(&handle).cast::<f64>();
            drop(handle);
            // SAFETY: the memory is held back.
            assert!(unsafe { start.read_volatile() }.is_nan());
        }
    });
}

#[test]
fn a_write_after_the_free_is_found_and_reaches_no_other_allocation() {
    everywhere(|memory, size, found| {
        let stale = start(&memory.reserve(size).unwrap());
        let next = memory.reserve(size).unwrap();
        memory.write(&next, size - 1, &[7]).unwrap();
        write(stale, size as i64 - 1);
        assert_eq!(read_all(&memory, &next).last(), Some(&7));
        memory.trim().unwrap();
        assert_eq!(brief(found()), [(Fault::WriteAfterFree, Some(size as i64 - 1), size)]);
    });
}

#[test]
fn a_write_after_the_free_is_found_when_newer_frees_push_the_memory_out() {
    let memory = checked(Check::new().hold_back(MIB));
    let found = findings(&memory);
    let stale = start(&memory.reserve(100).unwrap());
    write(stale, 5);
    let pending = (0..40).map(|_| {
        drop(memory.reserve(100 * KIB).unwrap());
        memory.totals().bytes_pending
    });
    assert!((MIB / 2..=MIB).contains(&pending.max().unwrap()));
    assert_eq!(brief(found()), [(Fault::WriteAfterFree, Some(5), 100)]);
}

#[inline(never)]
fn make_scores(memory: &Memory) -> Handle<HostStorage> {
    memory.reserve_with(Request::new(40).label("scores")).unwrap()
}

#[inline(never)]
fn finish_with(handle: Handle<HostStorage>) {
    drop(handle);
    std::hint::black_box(());
}

#[test]
fn a_finding_names_the_label_and_where_the_memory_was_made_and_freed() {
    let memory = checked(true);
    let (found, scores) = (findings(&memory), make_scores(&memory));
    write(start(&scores), 40);
    finish_with(scores);
    let text = found()[0].to_string();
    let lines: Vec<_> = text.lines().collect();
    let after = |heading| lines[lines.iter().position(|line| *line == heading).unwrap() + 1];
    assert_eq!(
        lines[0],
        r#"a write past the end: at offset 40 of an allocation of 40 bytes, labelled "scores""#
    );
    assert!(after("  made at").ends_with("make_scores"), "{text}");
    assert!(after("  freed at").ends_with("finish_with"), "{text}");
}

#[test]
fn leaks_are_listed_by_place_with_what_an_encoder_or_a_graph_still_holds() {
    let memory = checked(true);
    let (found, encoder) = (findings(&memory), Scope::new());
    let _leaked: Vec<_> = (0..3).map(|_| make_scores(&memory)).collect();
    let _other = memory.reserve(1000).unwrap();
    memory.reserve(300).unwrap().use_in(&encoder).unwrap();
    let capture = memory.begin_capture(&[StreamId::DEFAULT]).unwrap();
    drop(memory.reserve_with(Request::new(200).label("temporary")).unwrap());
    let _graph = capture.finish();
    drop((memory.reserve(7).unwrap(), memory));
    let found = found();
    let listed: Vec<_> = found.iter().map(|it| (it.fault, it.size, it.number_allocs)).collect();
    let held = Fault::HeldByScope;
    assert_eq!(
        listed,
        [(Fault::Leak, 1000, 1), (Fault::Leak, 120, 3), (held, 300, 1), (held, 200, 1)]
    );
    assert!(
        found[1].made_at.contains("make_scores") && found[2].made_at.contains("leaks_are_listed")
    );
}

#[test]
fn an_overrun_of_a_graphs_temporary_is_found_while_the_graph_lives() {
    everywhere(|memory, size, found| {
        let capture = memory.begin_capture(&[StreamId::DEFAULT]).unwrap();
        let [first, _] = [(); 2].map(|()| start(&memory.reserve(size).unwrap()));
        let _graph = capture.finish();
        write(first, 0);
        assert_eq!(memory.check(), Ok(0), "a graph may write its temporaries");
        write(first, size as i64);
        memory.check().unwrap();
        assert_eq!(brief(found()), [(Fault::Overrun, Some(size as i64), size)]);
    });
}

#[test]
fn running_out_lists_sizes_and_in_the_check_mode_places() {
    for is_on in [false, true] {
        let memory =
            Memory::new(HostStorage::new(), config(Preset::Direct).limit(8 * MIB).check(is_on))
                .unwrap();
        let _live = [MIB, 3 * MIB, MIB, 100].map(|size| memory.reserve(size).unwrap());
        let _scores = make_scores(&memory);
        let Err(Error::OutOfMemory(report)) = memory.reserve(4 * MIB) else { panic!() };
        assert_eq!(report.requested, 4 * MIB);
        assert_eq!(report.unlabelled_sizes, [(3 * MIB, 1), (MIB, 2), (100, 1)]);
        let text = report.to_string();
        assert!(text.contains("\n    2 of 1048576 bytes"), "{text}");
        assert_eq!([text.contains("make_scores"), !text.contains("PAGEWELL_CHECK=1")], [is_on; 2]);
    }
}

#[test]
fn wrong_settings_are_errors_that_name_the_key() {
    for (text, why) in [
        ("check = 'yes'", "`check`: expected true, false or a table"),
        ("[check]\nfatel = true", "line 2: `check.fatel`: unknown key; did you mean `fatal`?"),
        ("check.delay_streams = true", "a whole number, as a seed"),
    ] {
        let error = MemoryConfiguration::from_toml(text).unwrap_err().to_string();
        assert!(error.contains(why), "{error}");
    }
    let unmappable = HostStorage::new().with_granularity(None);
    let error = Memory::new(unmappable, toml("check.guard_pages = true")).unwrap_err();
    assert!(error.to_string().contains("cannot map"), "{error}");
}

/// Runs `program` in a process of its own, with `PAGEWELL_CHECK` set to `value`. It returns `None` in
/// that process.
fn in_second_process(value: &str, program: impl FnOnce()) -> Option<(Output, String)> {
    if std::env::var_os("PAGEWELL_SECOND_PROCESS").is_some() {
        program();
        return None;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
    let output =
        command.env("PAGEWELL_SECOND_PROCESS", "1").env("PAGEWELL_CHECK", value).output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr).into_owned();
    Some((output, errors))
}

#[test]
fn the_environment_turns_the_mode_on_and_the_end_of_the_process_reports() {
    let program = || {
        let memory = Memory::new(HostStorage::new(), Preset::Auto).unwrap();
        let scores = make_scores(&memory);
        write(start(&scores), 41);
        assert!(!checked(false).is_checking());
        std::mem::forget((scores, memory));
    };
    let Some((output, errors)) = in_second_process("1", program) else { return };
    assert!(output.status.success(), "{errors}");
    assert!(errors.contains("pagewell: never freed: 40 B in 1 allocation"), "{errors}");
    assert!(errors.contains("pagewell: a write past the end: at offset 41"), "{errors}");
    let (_, errors) = in_second_process("yes", program).unwrap();
    assert!(errors.contains("PAGEWELL_CHECK must be 1 or 0"), "{errors}");
}

#[test]
fn a_fatal_finding_ends_the_process() {
    let program = || {
        let memory = checked(Check::new().fatal());
        let scores = make_scores(&memory);
        memory.report_leaks();
        write(start(&scores), -3);
        drop(scores);
        eprintln!("it went on");
    };
    let Some((output, errors)) = in_second_process("", program) else { return };
    assert!(!output.status.success() && !errors.contains("it went on"), "{errors}");
    assert!(errors.contains("a write before the start: at offset -3"), "{errors}");
}

#[cfg(target_os = "linux")]
#[test]
fn a_read_past_the_end_faults_on_a_guard_page() {
    use std::os::unix::process::ExitStatusExt;

    let program = || {
        let memory = checked(Check::new().guard_pages());
        let found = findings(&memory);
        let handles = [1000, 0, 100 * MIB, 4096].map(|size| memory.reserve(size).unwrap());
        memory.validate().unwrap();
        write(start(&handles[0]), 1000);
        write(start(&handles[2]), 100 * MIB as i64 - 1);
        memory.check().unwrap();
        assert_eq!(brief(found()), [(Fault::Overrun, Some(1000), 1000)]);
        eprintln!("it reads");
        // SAFETY: it is not safe; the read is meant to fault.
        unsafe { start(&handles[3]).add(4096).read_volatile() };
    };
    let Some((output, errors)) = in_second_process("", program) else { return };
    assert!(errors.contains("it reads"), "{errors}");
    assert_eq!(output.status.signal(), Some(11));
}

#[test]
#[cfg(target_os = "linux")]
fn an_overrun_is_found_before_and_after_an_offload_and_a_restore() {
    let memory = checked(true);
    let found = findings(&memory);
    let handles = [3, 4, 5].map(|mib| memory.reserve(mib * MIB).unwrap());
    for (step, handle) in handles.iter().enumerate() {
        write(start(handle), handle.len() as i64);
        // SAFETY: nothing touches the memory during these calls.
        unsafe { if step == 0 { memory.offload(|_, _| true) } else { memory.restore() } }.unwrap();
        assert_eq!(brief(found()), [(Fault::Overrun, Some(handle.len() as i64), handle.len())]);
    }
}
