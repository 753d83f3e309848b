//! Faults with work in flight that other pools have shipped. A `Scope` stands for a wgpu encoder.

use pagewell::storage::SimStream;
use pagewell::{Error, Preset, Request, Scope, StreamId};

use crate::support::*;

#[test]
fn case_22_another_streams_read_sees_the_old_bytes() {
    for preset in PRESETS {
        let (device, memory) = sim(preset);
        let [(_, a), (reader, b)] = streams(&memory);
        let old = memory.reserve(8 * MIB).unwrap();
        old.use_on(reader).unwrap();
        device.launch(b, &old.bind());
        drop(old);
        device.launch(a, &memory.reserve(8 * MIB).unwrap().bind());
        assert_eq!(device.violations(), [""; 0], "{preset}");
    }
}

/// The same without `use_on`, to show that the test above can fail.
#[test]
fn case_22_is_a_race_if_the_manager_is_not_told() {
    let device = pagewell::storage::SimStorage::new();
    let memory = Memory::new(device.clone(), Preset::Sliced).unwrap();
    device.launch(SimStream::new(1), &memory.reserve(8 * MIB).unwrap().bind());
    device.launch(SimStream::DEFAULT, &memory.reserve(8 * MIB).unwrap().bind());
    assert_eq!(device.violations().len(), 1);
}

#[test]
fn case_23_temporaries_fit_though_the_device_is_far_behind() {
    for preset in PRESETS {
        let (device, memory) = sim(config(preset).limit(200 * MIB));
        let [(_, a), (second, b)] = streams(&memory);
        for _ in 0..50 {
            let temporary = memory.reserve(40 * MIB).unwrap();
            device.launch(a, &temporary.bind());
            temporary.use_on(second).unwrap();
            order(&device, a, b);
            device.launch(b, &temporary.bind());
        }
        assert!(memory.usage().total.peak_bytes_reserved <= 200 * MIB, "{preset}");
    }
}

#[test]
fn two_hundred_temporaries_on_three_streams_fit_in_160_mib() {
    for preset in PRESETS {
        let (device, memory) = sim(config(preset).limit(160 * MIB));
        let (streams, mut random) = (streams::<3>(&memory), Random(3));
        for turn in 0..200 {
            let (own, other) = (streams[turn % 3], streams[(turn + 1 + turn / 3 % 2) % 3]);
            let request = Request::new(30 * MIB + random.below(6 * MIB + 1)).on(own.0);
            let temporary = memory.reserve_with(request).unwrap();
            device.launch(own.1, &temporary.bind());
            temporary.use_on(other.0).unwrap();
            order(&device, own.1, other.1);
            device.launch(other.1, &temporary.bind());
            assert!(device.held() <= 160 * MIB, "{preset}");
        }
        device.step();
        memory.trim().unwrap();
        assert_eq!((device.held(), device.stats().bytes_of_addresses), (0, 0), "{preset}");
    }
}

#[test]
fn case_24_an_upload_does_not_overtake_a_recorded_read() {
    for preset in PRESETS {
        let (device, memory) = sim(preset);
        let encoder = Scope::new();
        let old = memory.reserve(4096).unwrap();
        memory.write(&old, 0, &[7; 4096]).unwrap();
        old.use_in(&encoder).unwrap();
        assert!(old.is_in_open_scope());
        assert!(matches!(memory.write(&old, 0, &[8]), Err(Error::InvalidState(_))));
        let (resource, offset) = (*old.bind().resource(), old.bind().offset());
        drop(old);

        let new = memory.reserve(4096).unwrap();
        memory.write(&new, 0, &[9; 4096]).unwrap();
        let mut seen = [0; 4096];
        // SAFETY: the simulated device has no real memory.
        unsafe {
            pagewell::ComputeStorage::read(
                &*device,
                &SimStream::DEFAULT,
                &resource,
                offset,
                &mut seen,
            )
        }
        .unwrap();
        encoder.end();
        assert_eq!(seen, [7; 4096], "{preset}");
        assert_eq!(read_all(&memory, &new), [9; 4096], "{preset}");
    }
}

#[test]
fn case_27_a_dropped_encoder_frees_its_memory() {
    for preset in PRESETS {
        let (device, memory) = sim(preset);
        let encoder = Scope::new();
        memory.reserve(4 * MIB).unwrap().use_in(&encoder).unwrap();
        drop(memory.reserve_with(Request::new(16 * MIB).within(&encoder)).unwrap());
        memory.trim().unwrap();
        assert_eq!(memory.usage().total.bytes_pending, 20 * MIB, "{preset}");
        drop(encoder);
        memory.trim().unwrap();
        assert_eq!(device.held(), 0, "{preset}");
    }
}

#[test]
fn case_29_a_graphs_memory_is_untouched_until_it_is_released() {
    for preset in PRESETS {
        let (device, memory) = sim(preset);
        let capture = memory.begin_capture(&[StreamId::DEFAULT]).unwrap();
        let used = place(&memory.reserve(16 * MIB).unwrap());
        let graph = capture.finish();
        assert_ne!(place(&memory.reserve(16 * MIB).unwrap()), used, "{preset}");
        memory.trim().unwrap();
        assert_eq!(device.held(), 16 * MIB, "{preset}");
        drop(graph);
        memory.trim().unwrap();
        assert_eq!(device.held(), 0, "{preset}");
    }
}

#[test]
fn case_30_a_capture_survives_a_request_at_the_limit() {
    for preset in POOLING {
        let (device, memory) = sim(config(preset).limit(100 * MIB));
        device.launch(SimStream::DEFAULT, &memory.reserve(60 * MIB).unwrap().bind());
        let capture = memory.begin_capture(&[StreamId::DEFAULT]).unwrap();
        let before = device.stats();
        let outcome = memory.reserve(70 * MIB).map(drop);
        assert!(matches!(outcome, Ok(()) | Err(Error::OutOfMemory(_))), "{preset}");
        assert_eq!(device.stats().fence_calls, before.fence_calls, "{preset}");
        assert_eq!(memory.usage().activity.pages_released, 0, "{preset}");
        drop(capture);
        assert!(memory.reserve(70 * MIB).is_ok(), "{preset}");
    }
}

#[test]
fn case_32_encoders_may_be_submitted_in_any_order() {
    for preset in PRESETS {
        let (_device, memory) = sim(preset);
        let (a, b) = (Scope::new(), Scope::new());
        let read = memory.reserve(MIB).unwrap();
        read.use_in(&a).unwrap();
        let old = place(&read);
        drop(read);
        let written = memory.reserve_with(Request::new(MIB).within(&b)).unwrap();
        assert_ne!(place(&written), old, "{preset}");
        assert!(matches!(written.use_in(&a), Err(Error::InvalidState(_))), "{preset}");
        let own = memory.reserve_with(Request::new(MIB).within(&a)).unwrap();
        assert_eq!(place(&own) == old, preset != Preset::Direct, "{preset}");
        b.end();
        assert!(written.use_in(&b).is_err() && written.use_in(&a).is_ok(), "{preset}");
    }
}

#[test]
fn a_capture_reuses_its_own_temporaries_and_nothing_older() {
    for preset in POOLING {
        let (_device, memory) = sim(preset);
        let input = memory.reserve(4 * MIB).unwrap();
        let capture = memory.begin_capture(&[StreamId::DEFAULT]).unwrap();
        assert!(memory.begin_capture(&[StreamId::DEFAULT]).is_err());
        let older = place(&input);
        drop(input);
        let first = place(&memory.reserve(4 * MIB).unwrap());
        assert_ne!(first, older, "{preset}");
        assert_eq!(place(&memory.reserve(4 * MIB).unwrap()), first, "{preset}");
        let splits = matches!(preset, Preset::Virtual | Preset::Sliced);
        assert_eq!(place(&memory.reserve(3 * MIB / 2).unwrap()) == first, splits, "{preset}");
        drop(capture);
    }
}

#[test]
fn try_reserve_fails_where_reserve_waits() {
    for preset in PRESETS {
        let (device, memory) = sim(config(preset).limit(64 * MIB));
        let persistent = Request::new(48 * MIB).lifetime(pagewell::Lifetime::Persistent);
        device.launch(SimStream::DEFAULT, &memory.reserve_with(persistent).unwrap().bind());
        assert!(matches!(memory.try_reserve(48 * MIB), Err(Error::OutOfMemory(_))), "{preset}");
        assert_eq!(device.stats().host_waits, 0, "{preset}");
        assert!(memory.reserve(48 * MIB).is_ok(), "{preset}");
        assert_eq!((device.stats().host_waits, memory.usage().activity.host_waits), (1, 1));
    }
}

#[test]
fn a_capture_keeps_the_cache_since_nothing_could_be_released() {
    let (_device, memory) = sim(Preset::Exclusive);
    drop(memory.reserve(60 * MIB));
    let _capture = memory.begin_capture(&[StreamId::DEFAULT]).unwrap();
    let _larger = memory.reserve(70 * MIB).unwrap();
    assert_eq!(memory.usage().total.bytes_cached, 60 * MIB);
}
