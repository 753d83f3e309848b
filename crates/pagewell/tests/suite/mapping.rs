//! The virtual pool: stitches, their cache, and real bytes through real remapping.

use pagewell::storage::{Limits, SimStorage};
use pagewell::{Handle, MemoryConfiguration, MemoryManagement, PoolConfiguration, Preset};

use crate::support::*;

/// Frees every other of `count` buffers.
fn comb(memory: &Memory, count: usize, size: u64) -> Vec<Handle<SimStorage>> {
    reserve_many(memory, count, size).into_iter().step_by(2).collect()
}

#[test]
fn a_full_card_with_every_other_buffer_freed_serves_45_percent_of_itself() {
    let (device, memory) = sim(Preset::Virtual);
    let survivors = comb(&memory, 320, 256 * MIB);
    survivors.iter().for_each(|handle| device.fill(&handle.bind(), handle.id()));
    let large = memory.reserve(36 * GIB).unwrap();
    device.fill(&large.bind(), large.id());
    assert!(
        survivors.iter().chain([&large]).all(|handle| device.holds(&handle.bind(), handle.id()))
    );
    assert_eq!(memory.usage().activity.pages_released, 0);
}

#[test]
fn a_freed_stitch_serves_again_with_no_driver_call() {
    let pool = PoolConfiguration::virtual_range().page_size(2 * MIB);
    let (device, memory) = sim(MemoryConfiguration::new().pool(pool));
    let _survivors = comb(&memory, 16, 4 * MIB);
    drop(memory.reserve(32 * MIB).unwrap());
    let calls = device.stats().storage_calls;
    for size in [32 * MIB, 20 * MIB, 5 * MIB] {
        drop(memory.reserve(size).unwrap());
    }
    let activity = memory.usage().activity;
    assert_eq!((activity.stitches, activity.stitches_reused), (1, 3));
    assert_eq!((device.stats().storage_calls, device.held()), (calls, 64 * MIB));
    memory.trim().unwrap();
    assert_eq!((device.held(), device.stats().mappings), (32 * MIB, 16));
}

#[test]
fn a_small_pool_grows_by_what_it_needs_and_a_large_one_by_whole_frames() {
    let (device, memory) = sim(Preset::Virtual);
    let grow = |size| (memory.reserve(size).unwrap(), (device.stats().pages, device.held() / MIB));
    let steps = [9 * MIB, 247 * MIB, 17 * MIB].map(grow);
    assert_eq!(steps.map(|(_, held)| held), [(1, 10), (17, 256), (19, 288)]);
}

#[test]
fn frames_shrink_as_the_limit_or_the_device_runs_out_but_not_for_a_large_request() {
    let frames = |device: SimStorage, config, size| {
        let (device, memory) = sim_on(device, config);
        let _live = memory.reserve(size).unwrap();
        device.stats().pages
    };
    let crowded = || {
        let device = SimStorage::new();
        device.set_neighbour(76 * GIB);
        device
    };
    let plain = || config(Preset::Virtual);
    assert_eq!(frames(SimStorage::new(), plain(), 64 * MIB), 4);
    assert_eq!(frames(SimStorage::new(), plain().limit(4 * GIB), 64 * MIB), 16);
    assert_eq!(frames(SimStorage::with_size(4 * GIB), plain(), 64 * MIB), 16);
    assert_eq!(frames(crowded(), plain(), 64 * MIB), 16);
    assert_eq!(frames(crowded(), plain(), 2 * GIB), 128);
}

#[test]
fn a_plain_hole_is_worth_a_frame_more_than_a_stitch() {
    // Frames have 16 MiB here. A stitch would save as much as the hole has.
    for (hole, stitches) in [(16, 0), (32, 1)] {
        let (_device, memory) = sim(Preset::Virtual);
        let mut live = Vec::from([512, hole, 16].map(|size| memory.reserve(size * MIB).unwrap()));
        live.remove(1);
        let _large = memory.reserve(48 * MIB).unwrap();
        assert_eq!(memory.usage().activity.stitches, stitches);
    }
}

#[test]
fn a_full_device_stitches_where_a_plain_hole_would_not_fit() {
    let limits = Limits::new(256, 8 * GIB).with_capacity(8 * GIB + 570 * MIB).with_mapping(2 * MIB);
    let device = SimStorage::with_limits(limits);
    let other_process = MemoryManagement::new(device.clone(), Preset::Direct).unwrap();
    let _taken = other_process.reserve(8 * GIB).unwrap();
    let memory = MemoryManagement::new(device, Preset::Virtual).unwrap();
    let mut live = Vec::from([512, 8, 16].map(|size| memory.reserve(size * MIB).unwrap()));
    live.remove(1);
    let _large = memory.reserve(42 * MIB).unwrap();
    let usage = memory.usage();
    assert_eq!((usage.total.bytes_reserved, usage.activity.stitches), (570 * MIB, 1));
}

#[test]
fn a_stitch_creates_only_the_frames_that_are_missing() {
    let (device, memory) = sim(Preset::Virtual);
    let _survivors = comb(&memory, 7, 16 * MIB);
    let _large = memory.reserve(80 * MIB).unwrap();
    assert_eq!(device.held(), 144 * MIB);
}

#[test]
fn a_stitch_starts_and_ends_in_frames_that_are_partly_used() {
    let config = MemoryConfiguration::new().pool(PoolConfiguration::virtual_range());
    let (device, memory) = sim(config);
    let mut parts = Vec::from([1, 3, 2, 3, 1].map(|size| memory.reserve(size * MIB).unwrap()));
    parts.retain(|part| part.len() != 3 * MIB);
    parts.push(memory.reserve(6 * MIB).unwrap());
    parts.iter().for_each(|part| device.fill(&part.bind(), part.id()));
    assert!(parts.iter().all(|part| device.holds(&part.bind(), part.id())));
    assert_eq!(device.held(), 10 * MIB);
}

#[test]
fn the_cache_of_stitches_is_bounded_and_addresses_are_used_again() {
    let limits = Limits::new(256, MIB).with_capacity(64 * MIB).with_mapping(4 * KIB);
    let pool = PoolConfiguration::virtual_range().page_size(4 * KIB);
    // With room to grow, the pool would soon stop stitching.
    let config = MemoryConfiguration::new().pool(pool).limit(2 * MIB);
    let (device, memory) = sim_on(SimStorage::with_limits(limits), config);
    let (mut live, mut random) = (reserve_many(&memory, 512, 4 * KIB), Random(2));
    for _ in 0..2500 {
        (0..3).for_each(|_| drop(random.take(&mut live)));
        drop(memory.reserve(12 * KIB).unwrap());
        live.extend(reserve_many(&memory, 3, 4 * KIB));
    }
    assert!(memory.usage().activity.stitches > 2000);
    assert!(device.stats().mappings <= 512 + 1025 * 3);
    assert_eq!(device.held(), 2 * MIB);
}

#[cfg(target_os = "linux")]
#[test]
fn real_bytes_survive_real_remapping() {
    use pagewell::storage::HostStorage;

    let storage = HostStorage::new().with_granularity(Some(16 * KIB));
    let memory = pagewell::MemoryManagement::new(storage.clone(), Preset::Virtual).unwrap();
    let (mut live, mut random) = (Vec::new(), Random(4));
    for turn in 0..1500 {
        let handle = memory.reserve(8 * KIB + random.below(600 * KIB)).unwrap();
        memory.write(&handle, 0, &pattern(handle.id(), handle.len())).unwrap();
        live.push(handle);
        while live.len() as u64 > 6 + random.below(30) {
            let handle = random.take(&mut live);
            assert!(read_all(&memory, &handle) == pattern(handle.id(), handle.len()));
        }
        if turn % 100 == 0 {
            memory.trim().unwrap();
        }
    }
    let activity = memory.usage().activity;
    assert!(activity.stitches > 20 && activity.pages_released > 0, "{activity:?}");
    drop((live, memory));
    assert_eq!(storage.bytes_reserved(), 0);
}

#[test]
fn a_virtual_pool_reports_its_holes_splits_and_merges() {
    let (_device, memory) = sim(config(Preset::Virtual).limit(4 * MIB));
    let _live = memory.reserve(3 * MIB).unwrap();
    let Err(pagewell::Error::OutOfMemory(report)) = memory.reserve(2 * MIB) else { panic!() };
    assert_eq!(report.largest_free_range, MIB);

    let (_device, memory) = sim(Preset::Virtual);
    drop(memory.reserve(8 * MIB));
    let before = memory.usage().activity;
    drop(reserve_many(&memory, 4, 2 * MIB));
    let after = memory.usage().activity;
    assert_eq!((after.splits - before.splits, after.merges - before.merges), (3, 3));
}

#[test]
fn a_trim_unmaps_a_stitch_that_nothing_uses_even_if_its_frames_stay() {
    let pool = PoolConfiguration::virtual_range().page_size(2 * MIB);
    let (device, memory) = sim(MemoryConfiguration::new().pool(pool));
    let _survivors = comb(&memory, 5, 2 * MIB);
    drop(memory.reserve(4 * MIB).unwrap());
    let _refilled = reserve_many(&memory, 2, 2 * MIB);
    assert_eq!(device.stats().mappings, 7);
    memory.trim().unwrap();
    assert_eq!((device.stats().mappings, device.held()), (5, 10 * MIB));
}

#[test]
fn a_quarter_of_the_stitches_go_when_addresses_run_out() {
    let limits = Limits::new(256, MIB).with_capacity(2 * MIB).with_mapping(4 * KIB);
    let pool = PoolConfiguration::virtual_range().page_size(4 * KIB);
    let device = SimStorage::with_limits(limits).with_addresses(4 * MIB);
    let (device, memory) = sim_on(device, MemoryConfiguration::new().pool(pool));
    let (mut live, mut random) = (reserve_many(&memory, 512, 4 * KIB), Random(2));
    let stitch = |_| {
        (0..2).for_each(|_| drop(random.take(&mut live)));
        drop(memory.reserve(8 * KIB).unwrap());
        live.extend(reserve_many(&memory, 2, 4 * KIB));
        (device.stats().mappings - 512) / 2
    };
    let counts: Vec<u64> = (0..400).map(stitch).collect();
    let fall = counts.windows(2).find(|pair| pair[1] < pair[0]);
    assert_eq!(fall, Some(&[256, 192][..]));
}
