//! While there is room, `auto` makes no stream wait for another, and does not wait itself.

use pagewell::config::Period;
use pagewell::storage::{Limits, SimStorage};
use pagewell::{MemoryConfiguration, Preset, Request};

use crate::support::*;

/// Devices on which, as on CUDA, freeing a plain page waits: one that maps, one that says that it does
/// and then has no addresses, and one that cannot.
fn devices() -> [SimStorage; 3] {
    let plain = Limits::new(512, 80 * GIB).with_capacity(80 * GIB).with_blocking_release();
    let mapping = || SimStorage::with_limits(plain.with_mapping(2 * MIB));
    [mapping(), mapping().with_addresses(0), SimStorage::with_limits(plain)]
}

fn waits(device: &Device, memory: &Memory) -> (u64, u64) {
    (device.stats().host_waits, memory.usage().activity.device_waits)
}

/// Four streams, which never finish, make buffers of all sizes and pass some of them on.
fn churn(device: &Device, memory: &Memory) {
    let (all, mut random, mut live) = (streams::<4>(memory), Random(5), Vec::new());
    for _ in 0..3000 {
        let [(id, stream), (other_id, other)] = [(); 2].map(|()| all[random.below(4) as usize]);
        let handle = memory.reserve_with(Request::new(random.size(26)).on(id)).unwrap();
        device.launch(stream, &handle.bind());
        if random.below(8) == 0 {
            order(device, stream, other);
            handle.use_on(other_id).unwrap();
            device.launch(other, &handle.bind());
        }
        live.push(handle);
        if live.len() > 20 {
            random.take(&mut live);
        }
    }
}

#[test]
fn streams_that_never_finish_hold_nothing_up() {
    for device in devices() {
        let (device, memory) =
            sim_on(device, MemoryConfiguration::new().cleanup(Period::Reserves(100)));
        churn(&device, &memory);
        assert_eq!(waits(&device, &memory), (0, 0));
    }
}

#[test]
fn with_no_ceiling_no_pool_waits() {
    for preset in [Preset::Sliced, Preset::Exclusive, Preset::SizeClass, Preset::Direct] {
        for device in devices() {
            let (device, memory) = sim_on(device, config(preset).no_ceiling());
            churn(&device, &memory);
            assert_eq!(waits(&device, &memory), (0, 0), "{preset}");
        }
    }
}

#[test]
fn a_ceiling_or_a_limit_brings_the_waits_back() {
    for config in
        [MemoryConfiguration::new().ceiling(1.45), MemoryConfiguration::new().limit(512 * MIB)]
    {
        let (device, memory) = sim(config);
        churn(&device, &memory);
        assert!(waits(&device, &memory).1 > 0 && memory.totals().peak_bytes_reserved <= 512 * MIB);
    }
}

#[test]
fn a_cleanup_releases_only_what_it_can_without_waiting() {
    for (device, released) in devices().into_iter().zip([true, false, false]) {
        let (device, memory) = sim_on(device, Preset::Auto);
        drop([100, MIB, 64 * MIB].map(|size| memory.reserve(size).unwrap()));
        (0..3).for_each(|_| memory.cleanup());
        assert_eq!((device.held() == 0, waits(&device, &memory)), (released, (0, 0)));
        memory.trim().unwrap();
        assert_eq!(device.held(), 0);
    }
}

#[test]
fn running_out_of_addresses_for_stitches_adds_no_wait() {
    let (device, memory) = sim_on(SimStorage::new().with_addresses(320 * GIB), Preset::Auto);
    let [(_, stream)] = streams(&memory);
    device.keep_busy(stream);
    let (mut random, mut live) = (Random(3), Vec::new());
    for _ in 0..3000 {
        live.push(memory.reserve(GIB / 4 + random.below(GIB)).unwrap());
        if live.len() > 12 {
            random.take(&mut live);
        }
    }
    assert_eq!(waits(&device, &memory), (0, 0));
}

#[test]
fn a_capture_gets_no_memory_that_earlier_work_still_uses_and_waits_for_none() {
    for preset in PRESETS {
        for (size, is_finished) in [(64 * KIB, false), (64 * MIB, false), (64 * MIB, true)] {
            let (device, memory) = sim(preset);
            let [(id, stream)] = streams(&memory);
            device.launch(stream, &memory.reserve(size).unwrap().bind());
            if is_finished {
                device.step();
            }
            let capture = memory.begin_capture(&[id]).unwrap();
            let output = memory.reserve(size).unwrap();
            assert!(!device.is_in_use(&output.bind()), "{preset}");
            assert!(!is_finished || device.held() == size, "{preset}: finished memory is reused");
            assert_eq!(waits(&device, &memory), (0, 0));
            drop((capture.finish(), output));
            memory.trim().unwrap();
            assert_eq!(device.held(), 0, "{preset}");
        }
    }
}

#[test]
fn an_aligned_request_in_a_capture_holds_little_more_than_itself() {
    for preset in PRESETS {
        for (size, align) in [(32 * MIB, 4 * KIB), (3 * MIB, 2 * MIB), (64 * KIB, 64 * KIB)] {
            let (device, memory) = sim(config(preset).limit(GIB));
            let [(id, stream)] = streams(&memory);
            let kept = memory.reserve(16 * MIB).unwrap();
            device.launch(stream, &kept.bind());
            device.launch(stream, &memory.reserve(2 * MIB).unwrap().bind());
            let capture = memory.begin_capture(&[id]).unwrap();
            let pair = |_| [Request::new(size / 2 + 512), Request::new(size).align(align)];
            let reserve = |request| memory.reserve_with(request).unwrap();
            let handles: Vec<_> = (0..4).flat_map(pair).map(reserve).collect();
            assert!(handles.iter().all(|handle| !device.is_in_use(&handle.bind())), "{preset}");
            assert!(device.held() <= 8 * size + 64 * MIB, "{preset}: {}", device.held() / MIB);
            drop(capture.finish());
        }
    }
}
