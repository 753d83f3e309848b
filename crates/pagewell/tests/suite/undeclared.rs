//! Memory that work on other streams uses with no declaration, as under PyTorch and CuPy.

use pagewell::storage::{Limits, SimStorage, SimStream};
use pagewell::{Error, MemoryConfiguration, Request, StreamId};

use crate::support::*;

/// A stream that no manager knows.
const READER: SimStream = SimStream::new(9);

/// Runs a test on every preset, on a device that can poll all its work and on one that cannot. Stream
/// `A` has just freed `size` bytes that `READER` still reads.
fn after_an_undeclared_read(
    size: u64,
    configure: impl Fn(MemoryConfiguration) -> MemoryConfiguration,
    test: impl Fn(&Device, &Memory, [(StreamId, SimStream); 2]),
) {
    for preset in PRESETS {
        for device in [SimStorage::new(), SimStorage::new().without_device_events()] {
            let (device, memory) = sim_on(device, configure(config(preset)));
            let [_, a, c] = streams(&memory);
            [a, c].iter().for_each(|(id, _)| memory.allow_undeclared_uses(*id).unwrap());
            device.launch(READER, &memory.reserve_with(Request::new(size).on(a.0)).unwrap().bind());
            test(&device, &memory, [a, c]);
            assert_eq!(device.violations(), [""; 0], "{preset}");
        }
    }
}

fn write_new(device: &Device, memory: &Memory, (id, stream): (StreamId, SimStream), size: u64) {
    device.launch(stream, &memory.reserve_with(Request::new(size).on(id)).unwrap().bind());
}

#[test]
fn a_third_stream_does_not_get_the_memory_under_the_read() {
    for size in [64 * KIB, 64 * MIB] {
        after_an_undeclared_read(
            size,
            |it| it,
            |device, memory, [_, c]| write_new(device, memory, c, size),
        );
    }
}

#[test]
fn at_the_limit_a_third_stream_gets_the_memory_after_the_read() {
    let tight = |config: MemoryConfiguration| config.limit(64 * MIB);
    after_an_undeclared_read(64 * MIB, tight, |device, memory, [_, c]| {
        write_new(device, memory, c, 64 * MIB)
    });
}

#[test]
fn nothing_is_released_under_the_read() {
    after_an_undeclared_read(
        64 * MIB,
        |it| it,
        |device, memory, [a, _]| {
            memory.retire_stream(a.0).unwrap();
            (0..3).for_each(|_| memory.cleanup());
            let _small = reserve_many(memory, 200, 512 * KIB);
            drop(_small);
            memory.trim().unwrap();
            assert_eq!(device.held(), 0);
        },
    );
}

#[test]
fn a_later_stream_does_not_inherit_the_memory_under_the_read() {
    after_an_undeclared_read(
        64 * MIB,
        |it| it,
        |device, memory, [a, _]| {
            memory.retire_stream(a.0).unwrap();
            let later = SimStream::new(5);
            write_new(device, memory, (memory.register_stream(later).unwrap(), later), 64 * MIB);
        },
    );
}

#[test]
fn a_graph_does_not_get_the_memory_under_the_read() {
    after_an_undeclared_read(
        64 * MIB,
        |it| it,
        |device, memory, [a, _]| {
            let _capture = memory.begin_capture(&[a.0]).unwrap();
            assert!(
                !device.is_in_use(
                    &memory.reserve_with(Request::new(64 * MIB).on(a.0)).unwrap().bind()
                )
            );
        },
    );
}

#[test]
fn its_own_stream_reuses_the_memory_at_once_and_others_once_the_device_has_finished() {
    let (device, memory) = sim(MemoryConfiguration::new());
    let [a, c] = streams(&memory);
    memory.allow_undeclared_uses(a.0).unwrap();
    device.keep_busy(READER);
    (0..3).for_each(|_| write_new(&device, &memory, a, 64 * MIB));
    assert_eq!(device.held(), 64 * MIB);
    device.step();
    write_new(&device, &memory, c, 64 * MIB);
    assert_eq!(device.held(), 64 * MIB);
}

#[test]
fn a_declared_use_holds_memory_only_for_the_stream_that_it_names() {
    let (device, memory) =
        sim_on(SimStorage::new().without_device_events(), MemoryConfiguration::new());
    let [a, b] = streams(&memory);
    [a, b].iter().for_each(|(id, _)| memory.allow_undeclared_uses(*id).unwrap());
    device.keep_busy(READER);
    (0..10).for_each(|_| memory.reserve(64 * MIB).unwrap().use_on(b.0).unwrap());
    assert_eq!((device.held(), device.stats().host_waits), (64 * MIB, 0));
}

#[test]
fn a_storage_that_cannot_fence_the_device_refuses_undeclared_uses() {
    let (_device, memory) =
        sim_on(SimStorage::with_limits(Limits::new(256, GIB)), MemoryConfiguration::new());
    assert!(matches!(memory.allow_undeclared_uses(StreamId::DEFAULT), Err(Error::Storage(_))));
}

#[test]
fn an_early_fence_lets_memory_move_while_later_work_runs_and_covers_no_later_free() {
    for fences_early in [false, true] {
        let (device, memory) = sim(pagewell::Preset::Auto);
        let [_, a, c] = streams(&memory);
        [a, c].iter().for_each(|(id, _)| memory.allow_undeclared_uses(*id).unwrap());
        let later = memory.reserve_with(Request::new(32 * MIB).on(a.0)).unwrap();
        write_new(&device, &memory, a, 64 * MIB);
        device.step();
        if fences_early {
            memory.fence_frees(a.0);
        }
        device.keep_busy(c.1);
        let first = memory.reserve_with(Request::new(64 * MIB).on(c.0)).unwrap();
        assert_eq!(device.held() / MIB, if fences_early { 96 } else { 160 });

        device.launch(READER, &later.bind());
        drop(later);
        write_new(&device, &memory, c, 32 * MIB);
        drop(first);
        assert_eq!(device.violations(), [""; 0]);
    }
}
