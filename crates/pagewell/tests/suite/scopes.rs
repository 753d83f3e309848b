//! The temporaries of encoders and captures, and what is evicted during a capture.

use pagewell::storage::SimStream;
use pagewell::{Preset, Request, Scope, StreamId};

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
    assert!(device.held() <= 16 * MIB, "{} MiB", device.held() / MIB);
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
        let capture = memory.begin_capture(&[StreamId::DEFAULT]).unwrap();
        evict(&memory);
        assert!(memory.reserve(800 * MIB).is_ok(), "{preset}");
        memory.validate().unwrap();
        drop(capture);
        memory.trim().unwrap();
        assert_eq!(device.held(), 0, "{preset}");
    }
}
