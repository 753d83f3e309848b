//! Mark and sweep, its periods, and the caps on the cache.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use pagewell::config::Period;
use pagewell::storage::SimStream;
use pagewell::{MemoryConfiguration, Preset, Request};

use crate::support::*;

fn passes(memory: &Memory) -> u64 {
    memory.usage().activity.cleanup_passes
}

/// Sets a period of 30 seconds, on a clock that the test winds.
fn timed(config: MemoryConfiguration) -> (MemoryConfiguration, impl Fn(u64)) {
    let seconds = Arc::new(AtomicU64::new(0));
    let hand = seconds.clone();
    let config = config
        .cleanup(Period::Time(Duration::from_secs(30)))
        .clock(move || Duration::from_secs(seconds.load(Ordering::Relaxed)));
    (config, move |now| hand.store(now, Ordering::Relaxed))
}

#[test]
fn a_page_goes_at_the_second_pass_unless_it_was_used() {
    for preset in POOLING {
        let (device, memory) = sim(preset);
        drop(reserve_many(&memory, 3, 8 * MIB));
        memory.cleanup();
        assert_eq!(device.held(), 24 * MIB, "{preset}");
        drop(memory.reserve(8 * MIB));
        memory.cleanup();
        assert_eq!(device.held(), 8 * MIB, "{preset}");
        memory.cleanup();
        let activity = memory.usage().activity;
        assert_eq!((device.held(), activity.cleanup_passes), (0, 3), "{preset}");
        assert_eq!(activity.pages_swept, activity.pages_created, "{preset}");
    }
}

#[test]
fn a_sweep_never_waits_and_releases_only_after_the_device() {
    for preset in POOLING {
        let (device, memory) = sim(preset);
        device.launch(SimStream::DEFAULT, &memory.reserve(8 * MIB).unwrap().bind());
        (0..3).for_each(|_| memory.cleanup());
        assert_eq!((device.held(), device.stats().host_waits), (8 * MIB, 0), "{preset}");
        device.step();
        memory.cleanup();
        assert_eq!(device.held(), 0, "{preset}");
    }
}

#[test]
fn passes_come_every_so_many_reserves() {
    let (_device, memory) = sim(config(Preset::Sliced).cleanup(Period::Reserves(100)));
    churn(&memory, 100);
    assert_eq!(passes(&memory), 0);
    churn(&memory, 901);
    assert_eq!(passes(&memory), 10);
}

#[test]
fn passes_count_the_reserves_of_all_streams() {
    let (_device, memory) = sim(config(Preset::Sliced).cleanup(Period::Reserves(20_000)));
    let streams = streams::<3>(&memory);
    for turn in 0..33_000 {
        drop(memory.reserve_with(Request::new(256).on(streams[turn % 3].0)).unwrap());
    }
    assert_eq!(passes(&memory), 1);
}

#[test]
fn streams_that_come_and_go_do_not_put_passes_off() {
    let (_device, memory) = sim(config(Preset::Sliced).cleanup(Period::Reserves(1000)));
    for _ in 0..100 {
        memory.retire_stream(memory.register_stream(SimStream::new(1)).unwrap()).unwrap();
        churn(&memory, 100);
    }
    assert_eq!(passes(&memory), 9);
}

#[test]
fn a_pool_keeps_its_own_period() {
    let (device, memory) = sim(toml(
        "cleanup = { every = 10 }
         pool = [{ type = 'exclusive', up_to = '1MiB', cleanup = { every = 'never' } }, { type = 'exclusive' }]",
    ));
    drop((memory.reserve(MIB), memory.reserve(8 * MIB), memory.reserve(256)));
    churn(&memory, 50);
    assert_eq!(device.held(), MIB + 256);
}

#[test]
fn timed_passes_follow_the_clock() {
    for preset in POOLING {
        let (config, set_time) = timed(config(preset));
        let (device, memory) = sim(config);
        drop((memory.reserve(8 * MIB), memory.reserve(256)));
        for (now, expected) in [(29, 0), (30, 1), (59, 1), (60, 2)] {
            assert!(device.held() >= 8 * MIB, "{preset}");
            set_time(now);
            churn(&memory, 40);
            assert_eq!(passes(&memory), expected, "{preset} at {now}");
        }
        assert!(device.held() <= 2 * MIB, "{preset}");
    }
}

#[test]
fn locks_and_caps_do_not_put_timed_passes_off() {
    let (config, set_time) = timed(config(Preset::Sliced));
    let (_device, memory) = sim(config);
    churn(&memory, 1);
    set_time(30);
    for _ in 0..40 {
        let handle = memory.reserve(256).unwrap();
        memory.lock().add(&handle).unwrap();
        memory.set_max_cached(Some(GIB)).unwrap();
    }
    assert_eq!(passes(&memory), 1);
}

#[test]
fn the_automatic_period_backs_off_when_what_it_released_is_wanted_again() {
    let (device, memory) = sim(Preset::Exclusive);
    let epoch = || {
        drop((memory.reserve(64 * MIB), memory.reserve(256)));
        churn(&memory, 70_000);
    };
    (0..2).for_each(|_| epoch());
    let calls = device.stats().storage_calls;
    assert_eq!(calls, 4);
    (0..4).for_each(|_| epoch());
    assert_eq!(device.stats().storage_calls, calls);
}

#[test]
fn a_resize_or_a_stitch_that_takes_no_new_memory_leaves_the_automatic_period_short() {
    let (device, memory) = sim(Preset::Auto);
    let growable = || {
        let mut buffer = memory.reserve_growable(Request::new(GIB)).unwrap();
        buffer.resize(64 * MIB).unwrap();
        buffer
    };
    let (mut buffer, mut row) = (growable(), reserve_many(&memory, 4, 256 * MIB));
    drop((growable(), row.pop()));
    churn(&memory, 100_000);
    assert_eq!(device.held(), (64 + 3 * 256 + 2) * MIB);

    buffer.resize(64 * MIB).unwrap();
    let middle = row.remove(1);
    drop(row);
    // With no room to grow, the two holes are stitched.
    memory.set_limit(Some(device.held())).unwrap();
    drop((memory.reserve(512 * MIB).unwrap(), middle, buffer));
    assert_eq!(memory.usage().activity.stitches, 1);
    churn(&memory, 100_000);
    assert_eq!(device.held(), 2 * MIB);
}

#[test]
fn a_cap_of_zero_turns_reuse_off() {
    for preset in POOLING {
        let (device, memory) = sim(config(preset).max_cached(0));
        for size in [256, 8 * MIB] {
            drop(memory.reserve(size).unwrap());
            assert_eq!(device.held(), 0, "{preset}");
        }
        memory.set_max_cached(None).unwrap();
        drop(memory.reserve(8 * MIB).unwrap());
        assert_eq!(device.held(), 8 * MIB, "{preset}");
    }
}

#[test]
fn the_cap_covers_all_streams() {
    for preset in POOLING {
        let (_device, memory) = sim(config(preset).max_cached(40 * MIB));
        let streams = streams::<3>(&memory);
        let on = |turn: usize| memory.reserve_with(Request::new(4 * MIB).on(streams[turn % 3].0));
        for (freed, handle) in (1..).zip((0..30).map(on).collect::<Vec<_>>()) {
            drop(handle);
            assert_eq!(memory.usage().total.bytes_cached, (4 * freed).min(40) * MIB, "{preset}");
        }
    }
}

#[test]
fn a_lowered_limit_takes_the_excess_from_the_cache_and_nothing_live() {
    for preset in POOLING {
        let (device, memory) = sim(preset);
        let live = reserve_many(&memory, 10, 4 * MIB).split_off(6);
        memory.set_limit(Some(32 * MIB)).unwrap();
        assert_eq!(device.held(), 32 * MIB, "{preset}");
        memory.set_limit(Some(8 * MIB)).unwrap();
        assert_eq!((device.held(), memory.usage().limit), (16 * MIB, Some(8 * MIB)), "{preset}");
        assert!(memory.reserve(4 * MIB).is_err(), "{preset}");
        drop(live);
    }
}

#[test]
fn a_page_that_cannot_be_cached_goes_at_the_drop_or_with_its_lock() {
    let (device, memory) = sim(Preset::Direct);
    drop(memory.reserve(MIB));
    assert_eq!(device.held(), 0);
    let mut lock = memory.lock();
    lock.add(&memory.reserve(MIB).unwrap()).unwrap();
    assert_eq!(device.held(), MIB);
    drop(lock);
    assert_eq!(device.held(), 0);
}

#[test]
fn a_locked_page_is_not_marked() {
    let (device, memory) = sim(Preset::Exclusive);
    let mut lock = memory.lock();
    lock.add(&memory.reserve(MIB).unwrap()).unwrap();
    memory.cleanup();
    drop(lock);
    memory.cleanup();
    assert_eq!(device.held(), MIB);
}

#[test]
fn a_virtual_pool_gives_up_its_oldest_frames_first() {
    let (_device, memory) = sim(Preset::Virtual);
    let mut handles = reserve_many(&memory, 4, 16 * MIB);
    let (_, second) = place(&handles[1]);
    handles.remove(0);
    drop(handles);
    memory.set_max_cached(Some(48 * MIB)).unwrap();
    let runs: Vec<_> = memory.snapshot().pages.iter().map(|run| (run.offset, run.size)).collect();
    assert_eq!(runs, [(second, 48 * MIB)]);
}

#[test]
fn a_lower_limit_evicts_only_its_excess_where_nothing_can_be_released_yet() {
    let (_device, memory) = sim(Preset::Exclusive);
    drop(reserve_many(&memory, 100, MIB));
    let _capture = memory.begin_capture(&[]).unwrap();
    (0..2).for_each(|_| memory.set_limit(Some(99 * MIB)).unwrap());
    assert_eq!(memory.totals().bytes_cached, 99 * MIB);
}

#[test]
fn a_cap_that_evicts_nothing_does_not_wait() {
    let (device, memory) = sim(Preset::Direct);
    device.launch(SimStream::DEFAULT, &memory.reserve(MIB).unwrap().bind());
    memory.set_max_cached(Some(0)).unwrap();
    assert_eq!((device.held(), device.stats().host_waits), (MIB, 0));
}

#[test]
fn the_cap_holds_with_more_streams_than_it_is_split_among() {
    let (device, memory) = sim(config(Preset::Exclusive).max_cached(90 * KIB));
    let streams = streams::<150>(&memory);
    let reserve = |(stream, _)| memory.reserve_with(Request::new(KIB).on(stream)).unwrap();
    for (dropped, handle) in (1..).zip(streams.map(reserve)) {
        drop(handle);
        assert_eq!(device.held(), (150 - dropped + dropped.min(90)) * KIB);
    }
}

#[test]
fn only_a_pass_that_releases_something_lowers_the_target() {
    for (cached, released) in [(0, 0), (1, 2)] {
        let (_device, memory) = sim(Preset::Exclusive);
        drop(memory.reserve(GIB));
        memory.set_max_cached(Some(0)).unwrap();
        memory.set_max_cached(None).unwrap();
        for _ in 0..2 {
            drop(reserve_many(&memory, cached, KIB));
            (0..2).for_each(|_| memory.cleanup());
        }
        let before = memory.usage().activity.pages_released;
        [20, 50, 120].into_iter().for_each(|size| drop(memory.reserve(size * MIB)));
        assert_eq!(memory.usage().activity.pages_released - before, released);
    }
}

#[test]
fn periodic_passes_go_on_while_a_trace_is_recorded() {
    let (_device, memory) = sim(config(Preset::Exclusive).cleanup(Period::Reserves(10)));
    memory.start_recording(pagewell::Recorder::new(std::io::sink()));
    churn(&memory, 55);
    assert_eq!(passes(&memory), 5);
}
