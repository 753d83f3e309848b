//! Idle cleanup: the thread that gives the cache back while the program makes no call.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{ThreadId, current, sleep};
use std::time::Duration;

use pagewell::config::Period;
use pagewell::storage::{
    Limits, SimFence, SimPage, SimResource, SimStorage, SimStream, StorageError, ThreadSafe,
};
use pagewell::{
    ComputeStorage, Handle, MemoryConfiguration, MemoryKind, MemoryManagement, Preset, Request,
    StreamId,
};

use crate::support::*;

const PERIOD: Duration = Duration::from_millis(4);

fn idling(config: impl Into<MemoryConfiguration>) -> MemoryConfiguration {
    config.into().cleanup_idle(Some(PERIOD))
}

/// Gives the thread many chances to do what it must not.
fn idle_for_long() {
    sleep(25 * PERIOD);
}

/// A simulated device that cannot map, and that lets a test see and steer the thread's steps.
#[derive(Clone)]
struct Steered {
    device: SimStorage,
    controls: Arc<Controls>,
}

#[derive(Default)]
struct Controls {
    refuses_fences: AtomicBool,
    /// The thread of a step that gets no fence.
    refused: Mutex<Option<ThreadId>>,
    steps: AtomicU64,
    /// Every release takes this lock.
    releasing: Mutex<()>,
    releases_begun: AtomicU64,
}

impl Steered {
    fn start(limits: Limits) -> (Device, Arc<Controls>, MemoryManagement<Self>) {
        let storage = Self { device: SimStorage::with_limits(limits), controls: Arc::default() };
        let memory = MemoryManagement::new(storage.clone(), idling(Preset::Exclusive)).unwrap();
        (Device(storage.device), storage.controls, memory)
    }
}

impl Controls {
    fn admit_fence(&self) -> Result<(), StorageError> {
        let is_refused = *self.refused.lock().unwrap() == Some(current().id());
        if is_refused { Err(StorageError::Unsupported("fences just now")) } else { Ok(()) }
    }

    fn await_steps(&self) {
        let steps = self.steps.load(SeqCst);
        eventually(|| self.steps.load(SeqCst) > steps + 20);
    }
}

impl ComputeStorage for Steered {
    type Page = SimPage;
    type Resource = SimResource;
    type Stream = SimStream;
    type Fence = SimFence;

    fn limits(&self, kind: MemoryKind) -> Result<Limits, StorageError> {
        self.device.limits(kind)
    }
    fn create(&self, kind: MemoryKind, size: u64) -> Result<SimPage, StorageError> {
        self.device.create(kind, size)
    }
    fn release(&self, page: SimPage) {
        self.controls.releases_begun.fetch_add(1, SeqCst);
        let _releasing = self.controls.releasing.lock();
        self.device.release(page);
    }
    fn resolve(&self, page: &SimPage) -> SimResource {
        self.device.resolve(page)
    }
    fn default_stream(&self) -> SimStream {
        SimStream::DEFAULT
    }
    fn record_fence(&self, stream: &SimStream) -> Result<SimFence, StorageError> {
        self.controls.admit_fence().and_then(|()| self.device.record_fence(stream))
    }
    fn record_device_fence(&self) -> Result<SimFence, StorageError> {
        self.controls.admit_fence().and_then(|()| self.device.record_device_fence())
    }
    fn poll_fence(&self, fence: &SimFence) -> Result<bool, StorageError> {
        self.device.poll_fence(fence)
    }
    fn wait_fence(&self, fence: &SimFence) -> Result<(), StorageError> {
        self.device.wait_fence(fence)
    }
    fn thread_safe() -> Option<ThreadSafe<Self>> {
        Some(ThreadSafe::new())
    }
    fn in_background(&self, step: &mut dyn FnMut()) {
        *self.controls.refused.lock().unwrap() =
            self.controls.refuses_fences.load(SeqCst).then(|| current().id());
        step();
        self.controls.steps.fetch_add(1, SeqCst);
    }
}

fn plain() -> Limits {
    Limits::new(256, 80 * GIB).with_device_fence()
}

fn reserve_all<S: ComputeStorage>(memory: &MemoryManagement<S>, sizes: &[u64]) -> Vec<Handle<S>> {
    sizes.iter().map(|&size| memory.reserve(size).unwrap()).collect()
}

#[test]
fn the_whole_cache_goes_back_with_no_call_under_every_preset() {
    for preset in POOLING {
        let (device, memory) = sim(idling(preset));
        let sizes: Vec<u64> = (0..400).map(|at| (1 + at % 7) * (KIB << (at % 15))).collect();
        drop(reserve_all(&memory, &sizes));
        eventually(|| device.held() == 0);
        assert_eq!(device.stats().host_waits, 0, "{preset}");
        eventually(|| memory.usage().activity.pages_swept > 0);
    }
}

#[test]
fn without_the_key_nothing_goes_back() {
    let defaulted = |config: MemoryConfiguration| config.default_cleanup_idle(PERIOD);
    let configs = [
        MemoryConfiguration::new(),
        defaulted(toml("cleanup.idle = 'never'")),
        defaulted(toml("cleanup.every = 'never'")),
        idling(toml("[[pool]]\ntype = 'sliced'\ncleanup.every = 'never'")),
    ];
    let managers = configs.map(sim);
    managers.iter().for_each(|(_, memory)| drop(memory.reserve(64 * MIB).unwrap()));
    let (witness, memory) = sim(defaulted(MemoryConfiguration::new()));
    drop(memory.reserve(64 * MIB).unwrap());
    eventually(|| witness.held() == 0);
    idle_for_long();
    managers.iter().for_each(|(device, _)| assert!(device.held() >= 64 * MIB));
}

#[test]
fn live_and_preallocated_memory_stays() {
    let (device, memory) = sim(idling(toml("[[pool]]\ntype = 'virtual'\npreallocate = '64MiB'")));
    let (spare, live) = (memory.reserve(GIB).unwrap(), memory.reserve(GIB).unwrap());
    memory.write(&live, 0, b"kept").unwrap();
    drop(spare);
    device.step();
    eventually(|| memory.usage().total.bytes_cached == 0 && device.held() < GIB + 256 * MIB);
    let mut bytes = [0; 4];
    memory.read(&live, 0, &mut bytes).unwrap();
    assert_eq!(&bytes, b"kept");
    drop(live);
    device.step();
    eventually(|| device.held() == 64 * MIB);
    idle_for_long();
    assert_eq!(device.held(), 64 * MIB);
}

#[test]
fn memory_that_work_still_touches_stays_cached_until_the_work_is_done() {
    let (device, controls, memory) = Steered::start(plain());
    let handle = memory.reserve(64 * MIB).unwrap();
    device.keep_busy(SimStream::DEFAULT);
    drop(handle);
    controls.await_steps();
    assert_eq!((device.held(), device.stats().host_waits), (64 * MIB, 0));
    assert_eq!(memory.usage().total.bytes_cached, 64 * MIB);
    device.step();
    eventually(|| device.held() == 0);
}

#[test]
fn where_it_may_record_no_fence_it_uses_those_of_the_program() {
    let (device, controls, memory) = Steered::start(plain());
    controls.refuses_fences.store(true, SeqCst);
    let [early, late] = [64, 128].map(|size| memory.reserve(size * MIB).unwrap());
    device.keep_busy(SimStream::DEFAULT);
    drop(early);
    controls.await_steps();
    assert_eq!((device.held(), device.stats().fence_calls), (192 * MIB, 0));
    // A pass records a fence for the pages that it marks.
    memory.cleanup();
    drop(late);
    device.step();
    eventually(|| device.held() == 128 * MIB);
    controls.await_steps();
    assert_eq!(device.held(), 128 * MIB);
}

#[test]
fn a_release_that_waits_for_all_work_is_made_only_when_there_is_none() {
    let (device, controls, memory) = Steered::start(plain().with_blocking_release());
    device.keep_busy(SimStream::new(9));
    drop(memory.reserve(64 * MIB).unwrap());
    controls.await_steps();
    assert_eq!(device.held(), 64 * MIB);
    device.step();
    eventually(|| device.held() == 0);
}

#[test]
fn a_trim_is_not_undone_by_the_thread() {
    let (device, controls, memory) = Steered::start(plain());
    controls.refuses_fences.store(true, SeqCst);
    for _ in 0..20 {
        device.keep_busy(SimStream::DEFAULT);
        drop(reserve_all(&memory, &[MIB; 200]));
        let steps = controls.steps.load(SeqCst);
        eventually(|| controls.steps.load(SeqCst) > steps);
        memory.trim().unwrap();
        assert_eq!(device.held(), 0);
    }
}

#[test]
fn nothing_is_touched_during_a_capture() {
    let (device, memory) = sim(idling(Preset::Auto));
    let [(other, _)] = streams::<2>(&memory)[1..] else { unreachable!() };
    let handle = memory.reserve(64 * MIB).unwrap();
    let capture = memory.begin_capture(&[other]).unwrap();
    drop(handle);
    let before = device.stats();
    idle_for_long();
    assert_eq!(device.stats(), before);
    drop(capture);
    eventually(|| device.held() == 0);
}

#[test]
fn a_hit_goes_on_while_the_thread_is_in_a_release() {
    let (_device, controls, memory) = Steered::start(plain());
    let stalled = controls.releasing.lock().unwrap();
    let [small, large] = [MIB, 64 * MIB].map(|size| memory.reserve(size).unwrap());
    drop(large);
    eventually(|| controls.releases_begun.load(SeqCst) > 0);
    drop(small);
    drop(memory.reserve(MIB).unwrap());
    drop(stalled);
}

#[test]
fn the_thread_ends_with_its_manager() {
    let storage = Steered { device: SimStorage::with_limits(plain()), controls: Arc::default() };
    let controls = storage.controls.clone();
    let memory = MemoryManagement::new(storage, idling(Preset::Exclusive)).unwrap();
    let has_ended = Arc::new(AtomicBool::new(false));
    struct SetOnDrop(Arc<AtomicBool>);
    impl Drop for SetOnDrop {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    thread_local!(static AT_END: std::cell::OnceCell<SetOnDrop> = const { std::cell::OnceCell::new() });
    let flag = has_ended.clone();
    memory.on_release(move |_| AT_END.with(|it| _ = it.get_or_init(|| SetOnDrop(flag.clone()))));
    drop(memory.reserve(MIB).unwrap());
    eventually(|| memory.usage().activity.pages_swept > 0);
    assert!(!has_ended.load(SeqCst));
    drop(memory);
    assert_eq!(Arc::strong_count(&controls), 1, "the storage has been dropped");
    eventually(|| has_ended.load(SeqCst));
}

#[test]
#[cfg(target_os = "linux")]
fn a_child_that_is_forked_during_a_release_can_use_the_manager() {
    let (_device, controls, memory) = Steered::start(plain());
    let is_stalled = AtomicBool::new(false);
    let mut status = 0;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let _stalled = controls.releasing.lock().unwrap();
            is_stalled.store(true, SeqCst);
            eventually(|| controls.releases_begun.load(SeqCst) > 0);
            sleep(Duration::from_millis(100));
        });
        eventually(|| is_stalled.load(SeqCst));
        drop(memory.reserve(MIB).unwrap());
        eventually(|| controls.releases_begun.load(SeqCst) > 0);
        // SAFETY: the child uses only the manager and the allocator, and runs no exit handler.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(20);
                libc::_exit(memory.reserve(64 * MIB).is_err().into());
            }
            libc::waitpid(child, &mut status, 0);
        }
    });
    assert_eq!(status, 0);
}

#[test]
fn threads_that_work_in_bursts_beside_it_lose_nothing() {
    for preset in POOLING {
        let (device, memory) = sim(config(preset).cleanup_idle(Some(Duration::from_micros(1))));
        let work = |seed: u64, stream: StreamId| {
            let mut random = Random(seed);
            let mut live = Vec::new();
            for round in 0..300 {
                let handle =
                    memory.reserve_with(Request::new(8 + random.size(24)).on(stream)).unwrap();
                memory.write(&handle, 0, &pattern(round, 8)).unwrap();
                live.push((round, handle));
                while live.len() as u64 > random.below(12) {
                    let (round, handle) = random.take(&mut live);
                    let mut bytes = [0; 8];
                    memory.read(&handle, 0, &mut bytes).unwrap();
                    assert_eq!(bytes[..], pattern(round, 8));
                }
                if round % 60 == 59 {
                    sleep(Duration::from_millis(round / 6));
                }
            }
        };
        std::thread::scope(|scope| {
            for (seed, (stream, _)) in (1..).zip(streams::<2>(&memory)) {
                scope.spawn(move || work(seed, stream));
            }
        });
        eventually(|| {
            device.step();
            device.held() == 0
        });
    }
}

#[test]
fn the_key_takes_a_time_or_never_at_the_top_level() {
    let error = |text| MemoryConfiguration::from_toml(text).unwrap_err().to_string();
    for value in ["10", "'10'", "'auto'", "'0s'", "true"] {
        let error = error(format!("[cleanup]\nidle = {value}").leak());
        assert!(error.starts_with("line 2: `cleanup.idle`: expected a time above zero"), "{error}");
    }
    assert!(error("[[pool]]\ntype = 'sliced'\ncleanup.idle = '1s'").contains("unknown key"));
    let both = idling(MemoryConfiguration::new()).cleanup(Period::Reserves(7));
    assert_eq!(both.to_toml(), "[cleanup]\nidle = \"0.004s\"\nevery = 7\n");
    drop(sim(MemoryConfiguration::new().cleanup_idle(Some(Duration::from_secs(1 << 62)))));
}
