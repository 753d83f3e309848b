//! Sleep and wake.

use std::panic::{AssertUnwindSafe, catch_unwind};

use pagewell::storage::{HostStorage, Limits, SimStorage, SimStream, StorageError};
use pagewell::{
    ComputeStorage, Error, Handle, Lifetime, MemoryManagement, Preset, Request, Scope, Sleep,
    StreamId,
};

use crate::support::*;

fn sleep<S: ComputeStorage>(
    memory: &MemoryManagement<S>,
    keep: impl FnMut(Lifetime, Option<&str>) -> bool,
) -> Result<Sleep, Error> {
    // SAFETY: these tests touch memory only through the manager, or on the simulated device.
    unsafe { memory.sleep(keep) }
}

fn filled(
    device: &Device,
    memory: &Memory,
    request: impl Into<Request<'static>>,
) -> Handle<SimStorage> {
    let handle = memory.reserve_with(request.into()).unwrap();
    device.fill(&handle.bind(), handle.id());
    device.launch(SimStream::DEFAULT, &handle.bind());
    handle
}

fn is_intact(device: &Device, handle: &Handle<SimStorage>) -> bool {
    device.holds(&handle.bind(), handle.id())
}

#[test]
fn what_is_chosen_comes_back_and_the_rest_keeps_its_address() {
    let (device, memory) = sim(Preset::Auto);
    let requests = [
        Request::new(9 * GIB).lifetime(Lifetime::Persistent),
        Request::new(3 * MIB + 256).label("table"),
        Request::new(7 * GIB).label("cache"),
        Request::new(KIB),
    ];
    let handles = requests.map(|request| filled(&device, &memory, request));
    drop(memory.reserve(GIB).unwrap());
    let (places, held) = (handles.each_ref().map(place), device.held());

    let done = sleep(&memory, |lifetime, label| {
        lifetime == Lifetime::Persistent || label == Some("table")
    })
    .unwrap();
    assert_eq!((done.bytes_resident, device.held(), done.bytes_released), (0, 0, held));
    assert_eq!(done.bytes_saved, 9 * GIB + 3 * MIB + 256 + KIB);
    // Whole frames are kept, and all that is discarded shares a little more.
    assert!(device.stats().bytes_on_host < done.bytes_saved + 128 * MIB);
    let usage = memory.totals();
    assert_eq!(usage.bytes_reserved, 0);
    memory.validate().unwrap();

    memory.wake().unwrap();
    assert_eq!((device.held(), memory.totals().bytes_asleep), (usage.bytes_asleep, 0));
    assert_eq!(handles.each_ref().map(place), places);
    assert_eq!(handles.each_ref().map(|it| is_intact(&device, it)), [true, true, false, true]);
}

#[test]
fn real_bytes_come_back_in_stitches_and_growable_buffers() {
    let storage = HostStorage::new().with_capacity(GIB).with_granularity(Some(64 * KIB));
    if !Preset::Virtual.is_supported(&storage.limits(Default::default()).unwrap()) {
        return;
    }
    let memory = MemoryManagement::new(storage.clone(), Preset::Virtual).unwrap();
    let mut all: Vec<_> = reserve_many(&memory, 16, 1200 * KIB).into_iter().step_by(2).collect();
    all.push(memory.reserve(4200 * KIB).unwrap());
    assert_eq!(memory.usage().activity.stitches, 1);
    let mut buffer =
        memory.reserve_growable(Request::new(GIB).lifetime(Lifetime::Persistent)).unwrap();
    buffer.resize(MIB).unwrap();
    buffer.write(0, &pattern(0, MIB)).unwrap();
    all.iter().for_each(|it| memory.write(it, 0, &pattern(it.id(), it.len())).unwrap());
    for round in 0..3 {
        sleep(&memory, |lifetime, _| round < 2 || lifetime == Lifetime::Persistent).unwrap();
        assert_eq!(storage.bytes_reserved(), 0);
        memory.wake().unwrap();
        let mut bytes = vec![0; MIB as usize];
        buffer.read(0, &mut bytes).unwrap();
        assert!(bytes == pattern(0, MIB));
        assert!(
            all.iter()
                .all(|it| (read_all(&memory, it) == pattern(it.id(), it.len())) == (round < 2))
        );
    }
}

#[test]
fn asleep_every_call_that_needs_memory_says_so() {
    let (_device, memory) = sim(Preset::Auto);
    let (small, mut buffer) = (memory.reserve(KIB).unwrap(), memory.reserve_growable(GIB).unwrap());
    sleep(&memory, |_, _| true).unwrap();
    let late = memory.register_stream(SimStream::new(1)).unwrap();
    let errors = [
        memory.reserve(KIB).map(drop),
        memory.reserve(0).map(drop),
        memory.try_reserve(GIB).map(drop),
        memory.reserve_with(Request::new(KIB).on(late)).map(drop),
        memory.reserve_growable(GIB).map(drop),
        buffer.resize(MIB),
        memory.write(&small, 0, b"x"),
        memory.compact(GIB).map(drop),
        memory.begin_capture(&[]).map(drop),
        sleep(&memory, |_, _| true).map(drop),
    ];
    assert_eq!(errors, [const { Err(Error::Asleep) }; 10]);
    (0..2).for_each(|_| memory.wake().unwrap());
    assert!(!memory.is_asleep() && memory.reserve(KIB).is_ok());
}

#[test]
fn a_wake_that_finds_no_room_takes_none_and_can_be_tried_again() {
    let (device, memory) = sim(Preset::Auto);
    let [weights, cache] = [30, 30].map(|gib| filled(&device, &memory, gib * GIB));
    sleep(&memory, |_, _| true).unwrap();
    let other_program = MemoryManagement::new(device.0.clone(), Preset::Sliced).unwrap();
    let _taken = other_program.reserve(40 * GIB).unwrap();
    let Err(Error::OutOfMemory(report)) = memory.wake() else { panic!("it woke") };
    assert!(report.requested >= 60 * GIB && report.advice().contains("still asleep"), "{report}");
    assert_eq!((memory.is_asleep(), device.held()), (true, 40 * GIB));
    drop(cache);
    memory.wake().unwrap();
    assert!(is_intact(&device, &weights));
    memory.validate().unwrap();
}

#[test]
fn what_only_a_graph_or_an_encoder_holds_is_kept() {
    let ((device, memory), encoder) = (sim(Preset::Auto), Scope::new());
    filled(&device, &memory, 8 * MIB).use_in(&encoder).unwrap();
    let constants = filled(&device, &memory, Request::new(16 * MIB).label("constants"));
    let capture = memory.begin_capture(&[StreamId::DEFAULT]).unwrap();
    drop((constants, memory.reserve_with(Request::new(64 * MIB).label("scratch")).unwrap()));
    assert!(matches!(sleep(&memory, |_, _| true), Err(Error::InvalidState(_))));
    let _graph = capture.finish();
    let held = device.held();
    assert_eq!(sleep(&memory, |_, label| label.is_some()).unwrap().bytes_saved, 88 * MIB);
    memory.wake().unwrap();
    assert_eq!(device.held(), held);
}

#[test]
fn the_hosts_memory_serves_the_next_sleep_until_a_trim() {
    let (device, memory) = sim(Preset::Auto);
    let weights = filled(&device, &memory, 3 * GIB);
    for _ in 0..2 {
        sleep(&memory, |_, _| true).unwrap();
        memory.trim().unwrap();
        memory.wake().unwrap();
        assert_eq!(
            (device.stats().bytes_on_host, memory.usage().bytes_on_host),
            (3 * GIB, 3 * GIB)
        );
    }
    memory.trim().unwrap();
    assert!(device.stats().bytes_on_host == 0 && is_intact(&device, &weights));
}

#[test]
fn a_manager_that_ends_asleep_leaves_nothing() {
    let (device, memory) = sim(Preset::Auto);
    let weights = filled(&device, &memory, GIB);
    sleep(&memory, |_, _| true).unwrap();
    drop((memory, weights));
    assert_eq!((device.stats().pages, device.stats().bytes_of_addresses), (0, 0));
}

#[test]
fn a_choice_that_panics_leaves_the_manager_awake() {
    let (device, memory) = sim(Preset::Auto);
    let weights = filled(&device, &memory, GIB);
    assert!(catch_unwind(AssertUnwindSafe(|| sleep(&memory, |_, _| panic!("undecided")))).is_err());
    assert!(memory.reserve(GIB).is_ok() && is_intact(&device, &weights));
}

#[test]
fn pages_that_are_not_mapped_stay_and_a_storage_that_cannot_map_cannot_sleep() {
    let (device, memory) = sim(Preset::Sliced);
    let weights = filled(&device, &memory, GIB);
    assert_eq!(sleep(&memory, |_, _| false).unwrap().bytes_resident, GIB);
    assert!(is_intact(&device, &weights));
    let (_device, memory) = sim_on(SimStorage::with_limits(Limits::new(256, GIB)), Preset::Auto);
    assert!(matches!(
        sleep(&memory, |_, _| true),
        Err(Error::Storage(StorageError::Unsupported(_)))
    ));
}

#[test]
fn the_frames_that_a_sleep_releases_and_a_wake_creates_are_counted() {
    let (_device, memory) = sim(toml("[[pool]]\ntype = 'virtual'\npage_size = '2MiB'"));
    let _live = memory.reserve(6 * MIB).unwrap();
    let counts = || (memory.usage().activity.pages_created, memory.usage().activity.pages_released);
    // SAFETY: the simulated device has no real memory.
    unsafe { memory.sleep(|_, _| false) }.unwrap();
    assert_eq!((counts(), memory.is_asleep()), ((3, 3), true));
    memory.wake().unwrap();
    assert_eq!((counts(), memory.is_asleep()), ((6, 3), false));
}

#[test]
fn a_result_that_one_graph_passes_to_the_next_survives_after_its_handle_is_dropped() {
    let (device, memory) = sim(Preset::Auto);
    let capture =
        memory.begin_capture_in(&pagewell::GraphPool::new(), &[StreamId::DEFAULT]).unwrap();
    let result = memory.reserve(64 * MIB).unwrap();
    let (_graph, (range, offset)) = (capture.finish(), result.export());
    device.fill(&result.bind(), 7);
    drop(result);
    // SAFETY: the simulated device has no real memory.
    let byte = unsafe {
        memory.sleep(|_, _| false).unwrap();
        memory.wake().unwrap();
        let mut byte = [0];
        pagewell::ComputeStorage::read(&*device, &SimStream::DEFAULT, &range, offset, &mut byte)
            .unwrap();
        byte
    };
    assert_eq!(byte, [7]);
}

#[test]
fn small_allocations_leave_the_device_and_keep_their_contents_whatever_is_chosen() {
    let (device, memory) = sim(Preset::Auto);
    let small = [1, 4096, MIB].map(|size| memory.reserve(size).unwrap());
    small.iter().for_each(|handle| device.fill(&handle.bind(), handle.id()));
    // SAFETY: the simulated device has no real memory.
    assert_eq!(unsafe { memory.sleep(|_, _| false) }.unwrap().bytes_resident, 0);
    memory.wake().unwrap();
    assert!(small.iter().all(|handle| device.holds(&handle.bind(), handle.id())));
}

#[test]
fn work_during_a_sleep_reaches_what_is_kept_and_does_no_harm_to_the_rest() {
    let (device, memory) = sim(Preset::Auto);
    let [cache, weights] = [Request::new(20 * GIB + 6 * MIB).label("cache"), Request::new(GIB)]
        .map(|request| filled(&device, &memory, request));
    sleep(&memory, |_, label| label.is_none()).unwrap();
    assert!(is_intact(&device, &weights));
    for handle in [&weights, &cache] {
        device.fill(&handle.bind(), 7);
        device.launch(SimStream::DEFAULT, &handle.bind());
    }
    assert_eq!(device.held(), 0);
    memory.wake().unwrap();
    assert!(device.holds(&weights.bind(), 7) && device.bytes_on_host(&weights.bind()) == 0);
}

#[test]
fn a_storage_without_host_frames_saves_in_plain_pages() {
    let limits = Limits::new(256, GIB).with_mapping(2 * MIB).with_copy();
    let (device, memory) = sim_on(SimStorage::with_limits(limits), Preset::Auto);
    let [weights, _cache] = [Request::new(70 * MIB), Request::new(GIB).label("cache")]
        .map(|request| filled(&device, &memory, request));
    sleep(&memory, |_, label| label.is_none()).unwrap();
    assert_eq!((device.held(), device.stats().mappings), (0, 0));
    memory.wake().unwrap();
    assert!(is_intact(&device, &weights));
}
