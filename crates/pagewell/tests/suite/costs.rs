//! No call does much more than its own request needs.

use pagewell::storage::{Costs, Limits, SimStorage, SimStream};
use pagewell::{MemoryKind, Preset, Request};

use crate::support::*;

#[test]
fn a_sweep_after_a_burst_is_spread_over_many_requests() {
    for preset in POOLING {
        let (device, memory) = sim(preset);
        drop(reserve_many(&memory, 4096, 10 * MIB));
        let calls = |_| {
            let before = device.stats().storage_calls;
            drop(memory.try_reserve(4096).unwrap());
            device.stats().storage_calls - before
        };
        assert!((0..70_000).map(calls).max() <= Some(256), "{preset}");
        assert!(device.held() <= 10 * MIB, "{preset}: {} MiB", device.held() / MIB);
    }
}

#[test]
fn stray_requests_in_a_quiet_life_do_not_make_a_later_spike_stay() {
    let (device, memory) = sim(Preset::Auto);
    for _ in 0..3 {
        drop(memory.reserve(200 * MIB));
        while device.held() > 2 * MIB {
            churn(&memory, 1000);
        }
    }
    drop(memory.reserve(200 * MIB));
    drop(memory.reserve(40 * GIB));
    churn(&memory, 100_000);
    assert_eq!(device.held(), 2 * MIB);
}

#[test]
fn a_drop_polls_few_fences_however_many_streams_are_busy() {
    let (device, memory) = sim(Preset::Auto);
    let (streams, handles) = (streams::<65>(&memory), reserve_many(&memory, 256, 4 * MIB));
    for (handle, &(id, stream)) in handles.into_iter().zip(streams[1..].iter().cycle()) {
        handle.use_on(id).unwrap();
        device.launch(stream, &handle.bind());
        let before = device.stats().fence_calls;
        drop(handle);
        assert!(device.stats().fence_calls - before <= 4);
    }
}

#[test]
fn each_of_many_kinds_keeps_to_its_own_pool() {
    let (_device, memory) = sim(Preset::Exclusive);
    let page_of = |kind| {
        place(&memory.reserve_with(Request::new(256).kind(MemoryKind::new(kind))).unwrap()).0
    };
    let [first, again] = [(); 2].map(|()| (0..500).map(page_of).collect::<Vec<_>>());
    assert_eq!((first, memory.totals().pages), (again, 500));
}

#[test]
fn a_growable_buffer_gets_the_frames_of_the_one_before_it() {
    let (device, memory) = sim(Preset::Auto);
    let serve = || {
        let mut cache = memory.reserve_growable(GIB).unwrap();
        (1..=32).for_each(|step| cache.resize(step * 5 * MIB).unwrap());
        device.launch(SimStream::DEFAULT, &cache.bind());
        drop(cache);
        device.step();
        memory.usage().activity.pages_created
    };
    assert_eq!(serve(), serve());
    (0..2).for_each(|_| memory.cleanup());
    assert_eq!(device.held(), 0);
}

#[test]
fn a_growable_buffer_that_copies_can_be_resized_after_its_stream_is_retired() {
    let (_device, memory) = sim_on(SimStorage::new().with_addresses(0), Preset::Auto);
    let [_, (stream, _)] = streams(&memory);
    let mut buffer = memory.reserve_growable(Request::new(GIB).on(stream)).unwrap();
    buffer.resize(4).unwrap();
    buffer.write(0, b"kept").unwrap();
    memory.retire_stream(stream).unwrap();
    [MIB, 64 * MIB].into_iter().for_each(|len| buffer.resize(len).unwrap());
    let mut bytes = [0; 4];
    buffer.read(0, &mut bytes).unwrap();
    assert_eq!(&bytes, b"kept");
}

#[test]
fn spare_frames_that_a_growable_buffer_cannot_use_make_room_for_those_it_can() {
    let (device, memory) = sim(Preset::Auto);
    memory.reserve_growable(8 * GIB).unwrap().resize(4 * GIB).unwrap();
    device.step();
    let mut buffers: Vec<_> = (0..32).map(|_| memory.reserve_growable(GIB).unwrap()).collect();
    buffers.iter_mut().for_each(|buffer| buffer.resize(64 * MIB).unwrap());
    let peak = memory.usage().total.peak_bytes_reserved;
    assert!(peak <= 4 * GIB + 512 * MIB, "{} MiB", peak / MIB);
}

#[test]
fn a_storage_whose_pages_cost_nothing_earns_no_slack() {
    let peak = |page| {
        let mut costs = Costs::CUDA;
        costs.page = page;
        let storage = SimStorage::with_limits(Limits::new(256, GIB).with_costs(costs));
        let (_device, memory) = sim_on(storage, toml("[[pool]]\ntype = 'exclusive'\nheadroom = 1"));
        for (count, mib) in [(10, 100), (40, 10)].repeat(20) {
            drop(reserve_many(&memory, count, mib * MIB));
        }
        memory.totals().peak_bytes_reserved / MIB
    };
    assert_eq!([0, Costs::CUDA.page].map(peak), [1000, 1400]);
}
