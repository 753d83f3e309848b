//! A job fits in barely more than is live, and a request that cannot fit costs little.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use pagewell::storage::{SimStorage, SimStream};
use pagewell::{Error, Lifetime, MemoryConfiguration, Preset, Request, StreamId};

use crate::support::*;

fn advice<T: std::fmt::Debug>(outcome: Result<T, Error>) -> &'static str {
    let Err(Error::OutOfMemory(report)) = outcome else { panic!("{outcome:?}") };
    report.advice()
}

#[test]
fn a_request_that_cannot_fit_fails_at_once_and_keeps_the_cache() {
    for preset in POOLING {
        for (limit, neighbour, size, cause) in [
            (None, 0, 76 * GIB, "exceed the device"),
            (None, 40 * GIB, 36 * GIB, "outside this manager"),
            (Some(40 * GIB), 0, 36 * GIB, "exceed the limit"),
        ] {
            let (device, memory) = sim(preset);
            let _live = memory.reserve(5 * GIB).unwrap();
            device.launch(SimStream::DEFAULT, &memory.reserve(2 * GIB).unwrap().bind());
            memory.set_limit(limit).unwrap();
            device.set_neighbour(neighbour);
            let before = device.stats();
            assert!(advice(memory.reserve(size)).contains(cause), "{preset}: {cause}");
            assert_eq!(device.stats(), before, "{preset}: {cause}");
            assert_eq!(memory.totals().bytes_cached, 2 * GIB, "{preset}: {cause}");
        }
    }
}

#[test]
fn a_manager_that_fills_the_device_itself_does_not_blame_others() {
    let (device, memory) = sim(Preset::Auto);
    device.set_neighbour(600 * MIB);
    let _live = memory.reserve(79 * GIB + 300 * MIB).unwrap();
    let text = memory.reserve(200 * MIB).unwrap_err().to_string();
    assert!(text.contains("124.00 MiB free, and 600.00 MiB held outside"), "{text}");
    assert!(text.contains("full, mostly of this manager's live allocations"), "{text}");
}

#[test]
fn a_pressure_callback_can_make_room_for_a_request_that_could_not_fit() {
    let (_device, memory) = sim(Preset::Auto);
    let spill = Mutex::new(Some(memory.reserve(5 * GIB).unwrap()));
    memory.on_pressure(move |_| drop(spill.lock().unwrap().take()));
    assert!(memory.reserve(76 * GIB).is_ok());
}

#[test]
fn small_results_that_are_made_in_a_warm_pool_pin_at_most_twice_themselves() {
    for kept in
        [3, 6, 10, 16, 17, 20, 32, 36, 40, 48, 64, 65, 66, 80, 130].map(|halves| halves * MIB / 2)
    {
        let (device, memory) = sim(Preset::Auto);
        drop(memory.reserve(20 * GIB));
        let pair = |_| (memory.reserve(190 * MIB).unwrap(), memory.reserve(kept).unwrap());
        let (temporaries, _results): (Vec<_>, Vec<_>) = (0..120).map(pair).unzip();
        drop(temporaries);
        memory.trim().unwrap();
        assert!(device.held() <= 2 * 120 * kept + 64 * MIB, "{kept}: {} MiB", device.held() / MIB);
        assert!(memory.reserve(79 * GIB - 2 * 120 * kept).is_ok());
    }
}

/// How many of 6,000 random requests fail, while up to 95% of 8 GiB is live.
fn failures_when_nearly_full(memory: &Memory) -> usize {
    let (mut random, mut live, mut bytes) = (Random(1), Vec::<pagewell::Handle<_>>::new(), 0);
    let fails = |_: &u32| {
        let octave = MIB << random.below(8);
        let size = octave + random.below(octave);
        while bytes + size > 8 * GIB / 100 * 95 {
            bytes -= random.take(&mut live).len();
        }
        let served = memory.reserve(size).map(|handle| live.push(handle));
        bytes += if served.is_ok() { size } else { 0 };
        served.is_err()
    };
    (0..6000).filter(fails).count()
}

#[test]
fn room_that_a_neighbour_or_weights_leave_serves_as_well_as_room_under_a_limit() {
    let (_device, limited) = sim(MemoryConfiguration::new().limit(8 * GIB));
    let (device, crowded) = sim(Preset::Auto);
    device.set_neighbour(72 * GIB);
    let (_device, weighted) = sim(Preset::Auto);
    let _weights = weighted.reserve_with(Request::new(72 * GIB).lifetime(Lifetime::Persistent));
    assert_eq!([&limited, &crowded, &weighted].map(failures_when_nearly_full), [0; 3]);
}

#[test]
fn a_device_that_does_not_tell_its_room_is_learnt_from_its_refusals() {
    let (device, memory) = sim_on(SimStorage::new().without_free_memory(), Preset::Auto);
    device.set_neighbour(72 * GIB);
    let [first, second] = [(); 2].map(|()| failures_when_nearly_full(&memory));
    assert!(first <= 60 && second <= first / 3, "{first} and {second}");
}

#[test]
fn auto_maps_again_after_the_device_was_too_full_for_a_frame() {
    let (device, memory) = sim(Preset::Auto);
    device.set_neighbour(80 * GIB - 7 * MIB / 2);
    let _plain = memory.reserve(3 * MIB).unwrap();
    assert!(memory.usage().mapping_refusal.is_some());
    device.set_neighbour(0);
    let _mapped = memory.reserve(GIB).unwrap();
    assert_eq!(memory.usage().mapping_refusal, None);
    // SAFETY: no work is launched.
    assert_eq!(unsafe { memory.sleep(|_, _| false) }.unwrap().bytes_released, GIB);
}

#[test]
fn any_number_of_streams_can_each_leave_an_allocation_behind() {
    let (device, memory) = sim(Preset::Sliced);
    let serve = |number: u32| {
        let stream = memory.register_stream(SimStream::new(1)).unwrap();
        let kept = memory.reserve_with(Request::new(700).on(stream)).unwrap();
        memory.write(&kept, 0, &number.to_le_bytes()).unwrap();
        memory.retire_stream(stream).unwrap();
        device.step();
        kept
    };
    let kept: Vec<_> = (0..5000).map(serve).collect();
    // The allocations that a stream finds in its lane are still written through the default stream.
    let _heir = memory.register_stream(SimStream::new(2)).unwrap();
    for (number, handle) in (0u32..).zip(&kept) {
        assert_eq!(read_all(&memory, handle)[..4], number.to_le_bytes());
        memory.write(handle, 0, b"new").unwrap();
    }
    device.finish(&pagewell::ComputeStorage::record_fence(&*device, &SimStream::DEFAULT).unwrap());
    assert!(kept.iter().all(|handle| !device.is_in_use(&handle.bind())));
}

#[test]
fn room_to_align_is_not_held_where_it_is_not_needed() {
    for preset in PRESETS {
        let (device, memory) = sim(preset);
        let request = Request::new(2 * MIB).align(2 * MIB);
        let all: Vec<_> = (0..100).map(|_| memory.reserve_with(request).unwrap()).collect();
        assert!(all.iter().all(|handle| place(handle).1.is_multiple_of(2 * MIB)), "{preset}");
        assert!(device.held() <= 202 * MIB, "{preset}: {} MiB", device.held() / MIB);
    }
}

#[test]
fn the_gaps_between_aligned_buffers_serve_other_requests() {
    for preset in [Preset::Virtual, Preset::Sliced] {
        let (device, memory) = sim(preset);
        let request = Request::new(4 * KIB).align(64 * KIB);
        let _aligned: Vec<_> = (0..1000).map(|_| memory.reserve_with(request).unwrap()).collect();
        let before = device.held();
        let _others = reserve_many(&memory, 14_000, 4 * KIB);
        assert_eq!(device.held(), before, "{preset}");
    }
}

#[test]
fn a_small_request_that_would_fail_takes_a_hole_in_another_pool() {
    for pool in ["'virtual'", "'sliced'"] {
        let small = "[[pool]]\ntype = 'sliced'\nup_to = '1MiB'";
        let (_device, memory) = sim(toml(&format!(
            "limit = '64MiB'\n{small}\n[[pool]]\ntype = {pool}\npage_size = '64MiB'"
        )));
        let _large = memory.reserve(62 * MIB).unwrap();
        assert!(memory.reserve(256).is_ok(), "{pool}");
    }
}

#[test]
fn a_small_request_leaves_another_pools_hole_alone_while_a_trim_can_make_room() {
    let small = "[[pool]]\ntype = 'sliced'\nup_to = '1MiB'";
    let large = "[[pool]]\ntype = 'sliced'\npage_size = '32MiB'";
    // Only a refusal tells the manager that this device is full.
    let card = SimStorage::with_size(GIB).without_free_memory();
    card.set_neighbour(GIB - 64 * MIB);
    let (device, memory) = sim_on(card, toml(&format!("{small}\nheadroom = 99\n{large}")));
    let [kept, freed] = [30, 32].map(|size| memory.reserve(size * MIB).unwrap());
    drop(freed);
    let small = memory.reserve(256).unwrap();
    assert_ne!(place(&small).0, place(&kept).0);
    assert!(device.held() < 64 * MIB);
}

#[test]
fn the_pressure_callback_is_asked_again_for_as_long_as_it_frees_something() {
    let (_device, memory) = sim(MemoryConfiguration::new().limit(256 * MIB));
    let cache = Arc::new(Mutex::new(VecDeque::new()));
    let oldest = cache.clone();
    memory.on_pressure(move |_| {
        let entry = oldest.lock().unwrap().pop_front();
        drop(entry);
    });
    std::thread::scope(|threads| {
        for seed in 0..4 {
            let (memory, cache, mut random) = (&memory, &cache, Random(seed));
            threads.spawn(move || {
                for _ in 0..1000 {
                    let entry = memory.reserve(MIB + random.below(15 * MIB)).unwrap();
                    cache.lock().unwrap().push_back(entry);
                }
            });
        }
    });
    cache.lock().unwrap().clear();
}

#[test]
fn a_callback_that_spills_into_a_second_manager_has_that_ones_callback_called() {
    let [(_first_device, first), (_second_device, second)] =
        [(); 2].map(|()| sim(MemoryConfiguration::new().limit(64 * MIB)));
    let calls = Arc::new(AtomicU64::new(0));
    let (counter, old) = (calls.clone(), Mutex::new(second.reserve(48 * MIB).ok()));
    second.on_pressure(move |_| {
        counter.fetch_add(1, Ordering::Relaxed);
        old.lock().unwrap().take();
    });
    let entry = Mutex::new(first.reserve(48 * MIB).ok());
    first.on_pressure(move |_| *entry.lock().unwrap() = Some(second.reserve(48 * MIB).unwrap()));
    assert!(first.reserve(48 * MIB).is_ok());
    assert_eq!(calls.load(Ordering::Relaxed), 1);
}

#[test]
fn running_out_during_a_capture_names_the_capture() {
    let (device, memory) = sim(MemoryConfiguration::new().limit(100 * MIB));
    let [_, (second, busy), (third, _)] = streams(&memory);
    let _capture = memory.begin_capture(&[StreamId::DEFAULT]).unwrap();
    let request = Request::new(60 * MIB).on(third);
    let temporary = memory.reserve_with(request).unwrap();
    temporary.use_on(second).unwrap();
    device.launch(busy, &temporary.bind());
    drop(temporary);
    assert!(advice(memory.reserve_with(request)).contains("being captured"));
    assert!(memory.retire_stream(third).unwrap_err().to_string().contains("during a capture"));
}
