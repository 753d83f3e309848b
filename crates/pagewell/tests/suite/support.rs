//! What the tests share.

use pagewell::storage::{SimStorage, SimStream};
use pagewell::{
    ComputeStorage, Handle, MemoryConfiguration, MemoryManagement, PageId, Preset, StreamId,
};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

pub const POOLING: [Preset; 4] =
    [Preset::Virtual, Preset::Sliced, Preset::Exclusive, Preset::SizeClass];
pub const PRESETS: [Preset; 5] =
    [Preset::Virtual, Preset::Sliced, Preset::Exclusive, Preset::SizeClass, Preset::Direct];

pub type Memory = MemoryManagement<SimStorage>;

/// A simulated device, which must have no violation to report when it is dropped.
pub struct Device(pub SimStorage);

impl std::ops::Deref for Device {
    type Target = SimStorage;

    fn deref(&self) -> &SimStorage {
        &self.0
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.violations(), [""; 0]);
        }
    }
}

impl Device {
    pub fn held(&self) -> u64 {
        self.stats().bytes_reserved
    }
}

pub fn sim(config: impl Into<MemoryConfiguration>) -> (Device, Memory) {
    sim_on(SimStorage::new(), config)
}

pub fn sim_on(device: SimStorage, config: impl Into<MemoryConfiguration>) -> (Device, Memory) {
    (Device(device.clone()), MemoryManagement::new(device, config).unwrap())
}

pub fn config(preset: Preset) -> MemoryConfiguration {
    preset.into()
}

pub fn toml(text: &str) -> MemoryConfiguration {
    MemoryConfiguration::from_toml(text).unwrap()
}

/// The default stream, and as many more as make `N`.
pub fn streams<const N: usize>(memory: &Memory) -> [(StreamId, SimStream); N] {
    std::array::from_fn(|number| {
        let stream = SimStream::new(number as u16);
        let registered = (number > 0).then(|| memory.register_stream(stream).unwrap());
        (registered.unwrap_or(StreamId::DEFAULT), stream)
    })
}

/// Makes `later` wait on the device for the work that `earlier` has now.
pub fn order(device: &SimStorage, earlier: SimStream, later: SimStream) {
    device.wait_on_device(&later, &device.record_fence(&earlier).unwrap()).unwrap();
}

pub fn place<S: ComputeStorage>(handle: &Handle<S>) -> (PageId, u64) {
    let binding = handle.bind();
    (binding.page_id(), binding.offset())
}

pub fn reserve_many<S: ComputeStorage>(
    memory: &MemoryManagement<S>,
    count: usize,
    size: u64,
) -> Vec<Handle<S>> {
    (0..count).map(|_| memory.reserve(size).unwrap()).collect()
}

/// Makes and drops small allocations, which brings the next cleanup pass nearer.
pub fn churn(memory: &Memory, reserves: u64) {
    (0..reserves).for_each(|_| drop(memory.reserve(256).unwrap()));
}

/// A linear congruential generator.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: u64) -> u64 {
        self.0 =
            self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 24) % bound
    }

    /// A size below `1 << bits`, as likely to have few digits as many.
    pub fn size(&mut self, bits: u64) -> u64 {
        let top = self.below(bits - 7) + 8;
        self.below(1 << top)
    }

    pub fn take<T>(&mut self, items: &mut Vec<T>) -> T {
        items.swap_remove(self.below(items.len() as u64) as usize)
    }
}

pub fn pattern(seed: u64, len: u64) -> Vec<u8> {
    let period: Vec<u8> =
        (0..251).scan(Random(seed), |random, _| Some(random.below(256) as u8)).collect();
    let mut bytes = period.repeat(len as usize / period.len() + 1);
    bytes.truncate(len as usize);
    bytes
}

pub fn read_all<S: ComputeStorage>(memory: &MemoryManagement<S>, handle: &Handle<S>) -> Vec<u8> {
    let mut bytes = vec![0; handle.len() as usize];
    memory.read(handle, 0, &mut bytes).unwrap();
    bytes
}

/// Collects what the check mode finds. The result takes the findings so far.
pub fn findings<S: ComputeStorage>(
    memory: &MemoryManagement<S>,
) -> impl Fn() -> Vec<pagewell::check::Finding> + use<S> {
    let (sender, receiver) = std::sync::mpsc::channel();
    memory.on_finding(move |finding| _ = sender.send(finding.clone()));
    move || receiver.try_iter().collect()
}

/// Waits until another thread has made `condition` true.
#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let began = std::time::Instant::now();
    while !condition() {
        assert!(began.elapsed().as_secs() < 30, "it never happened");
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}
