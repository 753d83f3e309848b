//! Host memory while the manager is awake: spills, offloads and restores.

use pagewell::storage::{HostStorage, Limits, SimStorage, SimStream, StorageError};
use pagewell::{ComputeStorage, Error, Handle, Lifetime, MemoryManagement, Preset, Request};

use crate::support::*;

fn filled(device: &Device, memory: &Memory, request: Request<'_>) -> Handle<SimStorage> {
    let handle = memory.reserve_with(request).unwrap();
    device.fill(&handle.bind(), handle.id());
    device.launch(SimStream::DEFAULT, &handle.bind());
    handle
}

fn on_host(device: &Device, handle: &Handle<SimStorage>) -> u64 {
    assert!(device.holds(&handle.bind(), handle.id()));
    device.bytes_on_host(&handle.bind())
}

fn offload<S: ComputeStorage>(memory: &MemoryManagement<S>, label: &str) -> Result<u64, Error> {
    // SAFETY: these tests touch memory only between calls.
    unsafe { memory.offload(|_, it| it == Some(label)) }
}

fn restore<S: ComputeStorage>(memory: &MemoryManagement<S>) -> u64 {
    // SAFETY: as in `offload`.
    unsafe { memory.restore() }.unwrap()
}

#[test]
fn only_what_is_missing_goes_to_the_host_under_every_preset() {
    for preset in PRESETS {
        let (device, memory) = sim(config(preset).limit(8 * GIB).spill(4 * GIB));
        let weights = filled(&device, &memory, Request::new(4 * GIB));
        drop(reserve_many(&memory, 3, GIB));
        let batch = filled(&device, &memory, Request::new(5 * GIB));
        assert_eq!((on_host(&device, &weights), on_host(&device, &batch)), (0, GIB), "{preset}");
        let usage = memory.usage();
        assert_eq!((usage.total.bytes_reserved, usage.total.bytes_spilled), (8 * GIB, GIB));
        assert_eq!((usage.activity.spills, usage.total.peak_bytes_in_use), (1, 9 * GIB));
        assert!(usage.to_string().contains("spilled 1.00 GiB"), "{usage}");
        memory.validate().unwrap();
    }
}

#[test]
fn spilled_memory_waits_for_the_next_spill_and_no_other_request_gets_it() {
    let (device, memory) = sim(config(Preset::Auto).limit(GIB).spill(GIB));
    for _ in 0..3 {
        let long = filled(&device, &memory, Request::new(GIB + 256 * MIB));
        assert_eq!(on_host(&device, &long), 256 * MIB);
        drop(long);
        assert_eq!((memory.totals().bytes_spilled, memory.usage().bytes_on_host), (0, 256 * MIB));
        for size in [KIB, 3 * MIB, 200 * MIB, 256 * MIB] {
            let usual = [(); 3].map(|()| filled(&device, &memory, Request::new(size)));
            assert!(usual.iter().all(|it| on_host(&device, it) == 0));
        }
    }
    memory.trim().unwrap();
    assert_eq!(device.stats().pages, 0);
}

#[test]
fn small_requests_share_host_frames() {
    let (device, memory) = sim(config(Preset::Auto).limit(64 * MIB).spill(8 * MIB));
    let _all = memory.reserve(64 * MIB).unwrap();
    let small = reserve_many(&memory, 2048, 4 * KIB);
    assert_eq!(device.stats().bytes_on_host, 8 * MIB);
    let Err(Error::OutOfMemory(report)) = memory.reserve(4 * KIB) else { panic!("it fits") };
    assert!(report.to_string().contains("spilled to host memory: 8.00 MiB"), "{report}");
    drop(small);
    memory.validate().unwrap();
}

#[test]
fn a_request_larger_than_the_device_spills_and_leaves_the_driver_a_margin() {
    let (device, memory) = sim(config(Preset::Auto).spill(32 * GIB));
    let huge = filled(&device, &memory, Request::new(100 * GIB));
    assert_eq!((device.held(), on_host(&device, &huge)), (79 * GIB + GIB / 2, 20 * GIB + GIB / 2));
    // The margin is given up once the host has no more to give.
    let _rest = memory.reserve(12 * GIB - GIB / 2).unwrap();
    let _margin = memory.reserve(GIB / 2).unwrap();
    assert!(matches!(memory.reserve(4 * MIB), Err(Error::OutOfMemory(_))));
    assert!(matches!(memory.reserve(113 * GIB), Err(Error::TooLarge { .. })));
}

#[test]
fn the_cache_and_the_pressure_callbacks_come_before_the_host() {
    let (device, memory) = sim(config(Preset::Auto).limit(GIB).spill(GIB));
    drop(memory.reserve_with(Request::new(GIB / 2).lifetime(Lifetime::Persistent)).unwrap());
    let spare = std::sync::Mutex::new(memory.reserve(GIB / 2).ok());
    memory.on_pressure(move |_| drop(spare.lock().unwrap().take()));
    assert_eq!(on_host(&device, &filled(&device, &memory, Request::new(GIB))), 0);
}

#[test]
fn a_program_that_fits_makes_the_same_calls_with_spill_set() {
    let calls = [0, GIB].map(|spill| {
        let (device, memory) = sim(config(Preset::Auto).spill(spill));
        let (mut random, mut live) = (Random(1), Vec::new());
        for _ in 0..2000 {
            live.push(memory.reserve(random.size(28)).unwrap());
            (live.len() > 100).then(|| random.take(&mut live));
        }
        (device.held(), device.stats().storage_calls, device.stats().fence_calls)
    });
    assert_eq!(calls[0], calls[1]);
}

#[test]
fn where_the_storage_has_no_host_frames_the_key_and_the_call_are_errors() {
    let limits = Limits::new(256, GIB).with_mapping(2 * MIB).with_copy();
    let refused = MemoryManagement::new(SimStorage::with_limits(limits), toml("spill = '1GiB'"));
    let message = refused.unwrap_err().to_string();
    assert!(message.contains("spill") && message.contains("cannot map host memory"), "{message}");
    let (_device, memory) = sim_on(SimStorage::with_limits(limits), Preset::Auto);
    assert!(matches!(offload(&memory, ""), Err(Error::Storage(StorageError::Unsupported(_)))));
}

#[test]
fn an_offload_moves_what_is_chosen_and_a_restore_brings_back_what_fits() {
    let (device, memory) = sim(config(Preset::Auto).limit(4 * GIB).spill(GIB));
    let [weights, state] = [Request::new(GIB), Request::new(2 * GIB).label("state")]
        .map(|request| filled(&device, &memory, request));
    assert_eq!(offload(&memory, "state"), Ok(2 * GIB));
    assert_eq!((device.held(), on_host(&device, &state)), (GIB, 2 * GIB));
    let [early, late] = [2, 2].map(|gib| filled(&device, &memory, Request::new(gib * GIB)));
    assert_eq!((on_host(&device, &late), restore(&memory)), (GIB, 0));
    drop(early);
    assert_eq!(restore(&memory), 2 * GIB);
    assert_eq!([&weights, &late, &state].map(|it| on_host(&device, it)), [0, 0, GIB]);
    memory.validate().unwrap();
}

#[test]
fn what_an_offload_has_moved_is_not_reused_after_its_free() {
    let (device, memory) = sim(Preset::Auto);
    let mut state: Vec<_> =
        (0..64).map(|_| filled(&device, &memory, Request::new(5 * MIB).label("state"))).collect();
    let other = filled(&device, &memory, Request::new(5 * MIB));
    assert!(offload(&memory, "state").unwrap() >= 300 * MIB && on_host(&device, &other) == 0);
    state.retain(|it| it.id() % 3 == 0);
    let new: Vec<_> = (0..64).map(|_| filled(&device, &memory, Request::new(3 * MIB))).collect();
    assert!(new.iter().all(|it| on_host(&device, it) == 0));
    restore(&memory);
    assert!(state.iter().all(|it| on_host(&device, it) == 0));
    memory.validate().unwrap();
}

#[test]
fn real_bytes_survive_a_spill_an_offload_a_sleep_and_a_restore() {
    let storage = HostStorage::new().with_granularity(Some(64 * KIB));
    if !Preset::Virtual.is_supported(&storage.limits(Default::default()).unwrap()) {
        return;
    }
    let config = config(Preset::Virtual).limit(8 * MIB).spill(8 * MIB);
    let memory = MemoryManagement::new(storage, config).unwrap();
    let reserve = |label| memory.reserve_with(Request::new(3 * MIB + 100).label(label)).unwrap();
    let all = ["a", "b", "a", "b"].map(reserve);
    all.iter().for_each(|it| memory.write(it, 0, &pattern(it.id(), it.len())).unwrap());
    assert!(memory.totals().bytes_spilled > 4 * MIB && offload(&memory, "a").unwrap() > 0);
    // SAFETY: nothing touches the memory before the wake.
    unsafe { memory.sleep(|_, _| true) }.and_then(|_| memory.wake()).unwrap();
    memory.set_limit(None).unwrap();
    assert!(restore(&memory) > 0 && memory.totals().bytes_spilled == 0);
    assert!(all.iter().all(|it| read_all(&memory, it) == pattern(it.id(), it.len())));
}
