//! The temporaries of encoders and captures, and what is evicted during a capture.

use pagewell::storage::{SimStorage, SimStream};
use pagewell::{MemoryConfiguration, PoolConfiguration, Preset, Request, Scope, StreamId};

use crate::support::*;

/// Each phase holds 540 MiB, in a different number of pieces.
const PHASES: [u64; 5] = [1, 3, 9, 27, 5];

fn run_phases(device: &Device, memory: &Memory, phases: &[u64], scope: Option<&Scope>) {
    for pieces in phases {
        let request = Request::new(540 * MIB / pieces);
        let request = scope.map_or(request, |scope| request.within(scope));
        let live: Vec<_> = (0..*pieces).map(|_| memory.reserve_with(request).unwrap()).collect();
        live.iter().for_each(|handle| device.fill(&handle.bind(), handle.id()));
        assert!(live.iter().all(|handle| device.holds(&handle.bind(), handle.id())));
        memory.validate().unwrap();
    }
}

#[test]
fn a_capture_splits_and_joins_its_temporaries() {
    for preset in [Preset::Virtual, Preset::Sliced] {
        let (device, memory) = sim(preset);
        let capture = memory.begin_capture(&[StreamId::DEFAULT]).unwrap();
        run_phases(&device, &memory, &PHASES, None);
        assert!(device.held() < 600 * MIB, "{preset}: {} MiB", device.held() / MIB);
        drop(capture);
        memory.trim().unwrap();
        assert_eq!(device.held(), 0, "{preset}");
    }
}

#[test]
fn an_encoder_splits_and_joins_its_temporaries() {
    for preset in [Preset::Virtual, Preset::Sliced] {
        let ((device, memory), scope) = (sim(preset), Scope::new());
        run_phases(&device, &memory, &PHASES, Some(&scope));
        assert!(device.held() < 600 * MIB, "{preset}: {} MiB", device.held() / MIB);
    }
}

#[test]
fn small_temporaries_of_a_virtual_pool_join_to_serve_a_large_one() {
    let ((device, memory), scope) = (sim(Preset::Virtual), Scope::new());
    run_phases(&device, &memory, &[27, 9, 5, 3, 1], Some(&scope));
    assert!(device.held() < 600 * MIB, "{} MiB", device.held() / MIB);
}

#[test]
fn a_stitched_temporary_is_split_and_joined_too() {
    let ((device, memory), scope) = (sim(Preset::Virtual), Scope::new());
    let _teeth: Vec<_> = reserve_many(&memory, 18, 64 * MIB).into_iter().step_by(2).collect();
    let held = device.held();
    run_phases(&device, &memory, &[1, 27, 3, 1], Some(&scope));
    assert_eq!((device.held(), memory.usage().activity.stitches), (held, 1));
}

#[test]
fn what_outlives_its_scope_does_not_keep_the_temporary_that_it_was_cut_from() {
    let ((device, memory), scope) = (sim(Preset::Virtual), Scope::new());
    drop(memory.reserve_with(Request::new(GIB).within(&scope)).unwrap());
    let _output = memory.reserve_with(Request::new(2 * MIB).within(&scope)).unwrap();
    scope.end();
    memory.trim().unwrap();
    assert_eq!((memory.usage().total.pages, device.held() / MIB), (1, 16), "one frame is left");
}

#[test]
fn a_sweep_or_a_cap_during_a_capture_strands_no_page() {
    let evictions: [fn(&Memory); 3] = [
        |memory| (0..2).for_each(|_| memory.cleanup()),
        |memory| memory.set_max_cached(Some(0)).unwrap(),
        |memory| [MIB, GIB].into_iter().for_each(|limit| memory.set_limit(Some(limit)).unwrap()),
    ];
    for (preset, evict) in POOLING.into_iter().flat_map(|preset| evictions.map(|it| (preset, it))) {
        let (device, memory) = sim(config(preset).limit(GIB));
        device.launch(SimStream::DEFAULT, &memory.reserve(800 * MIB).unwrap().bind());
        device.step();
        let capture = memory.begin_capture(&[StreamId::DEFAULT]).unwrap();
        evict(&memory);
        assert!(memory.reserve(800 * MIB).is_ok(), "{preset}");
        memory.validate().unwrap();
        drop(capture);
        memory.trim().unwrap();
        assert_eq!(device.held(), 0, "{preset}");
    }
}

fn reserve_in(memory: &Memory, scope: &Scope, size: u64) -> pagewell::Handle<SimStorage> {
    memory.reserve_with(Request::new(size).within(scope)).unwrap()
}

/// A sliced pool with one empty page of 64 MiB.
fn one_page() -> (Device, Memory) {
    sim(MemoryConfiguration::new().pool(PoolConfiguration::sliced().preallocate(64 * MIB)))
}

#[test]
fn a_request_spans_its_scopes_temporaries_and_the_holes_between_them() {
    let ((device, memory), scope) = (one_page(), Scope::new());
    // From the page's start: a hole, a temporary, a hole, a temporary, and 32 MiB of hole.
    let pieces = [false, true, false, true].map(|temporary| match temporary {
        true => reserve_in(&memory, &scope, 8 * MIB),
        false => memory.reserve(8 * MIB).unwrap(),
    });
    drop(pieces);
    let wide = reserve_in(&memory, &scope, 40 * MIB);
    assert_eq!((place(&wide).1, device.held()), (0, 64 * MIB));
    memory.validate().unwrap();

    // It took no more of the last hole than it needed, and all that it took now waits for the scope.
    drop(wide);
    assert_eq!(memory.usage().total.bytes_pending, 40 * MIB);
    assert_eq!(place(&memory.reserve(24 * MIB).unwrap()).1, 40 * MIB);
    scope.end();
    assert_eq!((place(&memory.reserve(64 * MIB).unwrap()).1, device.held()), (0, 64 * MIB));
}

#[test]
fn a_run_stops_at_another_scopes_temporary() {
    let ((device, memory), mine, other) = (one_page(), Scope::new(), Scope::new());
    drop([&mine, &other, &mine].map(|scope| reserve_in(&memory, scope, 16 * MIB)));
    assert_eq!(place(&reserve_in(&memory, &mine, 32 * MIB)).1, 32 * MIB);
    let _too_wide = reserve_in(&memory, &mine, 33 * MIB);
    assert!(device.held() > 64 * MIB);
}

#[test]
fn a_request_takes_the_tighter_of_a_temporary_and_a_hole() {
    for (temporary, hole, expected) in [(16, 8, 17), (8, 16, 0)] {
        let ((_device, memory), scope) = (one_page(), Scope::new());
        let first = reserve_in(&memory, &scope, temporary * MIB);
        let [_wall, second, _rest] = [1, hole, 39].map(|mib| memory.reserve(mib * MIB).unwrap());
        drop((first, second));
        assert_eq!(place(&reserve_in(&memory, &scope, 4 * MIB)).1, expected * MIB);
    }
}

#[test]
fn what_an_ended_scope_held_is_offered_before_a_looser_hole() {
    let ((_device, memory), first) = (one_page(), Scope::new());
    let temporary = reserve_in(&memory, &first, 4 * MIB);
    let _wall = reserve_in(&memory, &first, MIB);
    drop(temporary);
    first.end();
    assert_eq!(place(&reserve_in(&memory, &Scope::new(), 4 * MIB)).1, 0);
}

#[test]
fn a_small_request_pins_a_large_temporary_only_when_there_is_no_room_beside_it() {
    for (headroom, pins) in [(2.0, false), (1.0, true)] {
        let pool = PoolConfiguration::sliced().headroom(headroom);
        let ((_device, memory), scope) = (sim(MemoryConfiguration::new().pool(pool)), Scope::new());
        let large = place(&reserve_in(&memory, &scope, 64 * MIB));
        assert_eq!(place(&reserve_in(&memory, &scope, 4 * MIB)) == large, pins);
    }
}

#[test]
fn a_scope_that_outlives_the_manager_releases_its_memory_wherever_it_ends() {
    for preset in PRESETS {
        for joins_after_the_drop in [false, true] {
            let (device, memory) = sim(preset);
            let (scope, handle) = (Scope::new(), memory.reserve(500 * MIB).unwrap());
            if !joins_after_the_drop {
                handle.use_in(&scope).unwrap();
            }
            drop(memory);
            if joins_after_the_drop {
                handle.use_in(&scope).unwrap();
            }
            device.launch(SimStream::DEFAULT, &handle.bind());
            drop(handle);
            assert!(device.held() >= 500 * MIB, "{preset}");
            std::thread::spawn(move || drop(scope)).join().unwrap();
            assert_eq!(
                (device.stats().pages, device.stats().bytes_of_addresses),
                (0, 0),
                "{preset}"
            );
        }
    }
}
