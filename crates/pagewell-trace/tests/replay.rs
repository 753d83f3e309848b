//! What a replay measures, and that its checks can fail.

use pagewell::storage::{HostStorage, SimStorage, StorageError};
use pagewell::{Binding, ComputeStorage, Error, MemoryConfiguration, Preset};
use pagewell_trace::{Counted, Device, HostDevice, Player, Replay, SimDevice, Trace};

fn trace(rows: &str) -> Trace {
    Trace::read(format!("op,id,bytes,stream\n{}\n", rows.replace(' ', "\n")).as_bytes()).unwrap()
}

fn two_steps() -> Trace {
    trace(
        "alloc,1,4096,0 alloc,2,8192,1 use,2,,0 free,1 free,2 step \
         alloc,1,4096,0 alloc,2,8192,1 free,1 free,2 step trim",
    )
}

#[test]
fn the_figures_describe_the_first_pass() {
    let outcome = Replay::new(&two_steps()).run(&mut SimDevice::new(), Preset::Exclusive).unwrap();
    assert_eq!((outcome.allocs, outcome.failed_allocs), (4, 0));
    assert_eq!((outcome.peak_live_bytes, outcome.peak_reserved_bytes), (12_288, 12_288));
    assert_eq!((outcome.efficiency, outcome.final_reserved_bytes), (1.0, 0));
    assert_eq!((outcome.storage_calls, outcome.storage_calls_by_step), (4, vec![2, 0]));
    assert!(outcome.ns_per_event > 0.0);
}

#[test]
fn a_refused_request_is_counted_and_its_later_rows_are_skipped() {
    let trace = trace("alloc,1,3MiB,0 alloc,2,3MiB,0 use,2,,1 free,2 alloc,3,1TiB,0 free,1");
    let config = MemoryConfiguration::from(Preset::Exclusive).limit(4 << 20);
    let outcome = Replay::new(&trace).verify(true).run(&mut SimDevice::new(), config).unwrap();
    assert_eq!((outcome.allocs, outcome.failed_allocs, outcome.peak_live_bytes), (3, 2, 3 << 20));
    assert!(matches!(outcome.first_failure, Some(Error::OutOfMemory(_))));
}

#[test]
fn a_player_stops_at_any_event_and_ends_with_the_same_figures() {
    let (trace, mut device) = (two_steps(), SimDevice::new());
    let mut whole = Replay::new(&trace).timed_passes(0).run(&mut device, Preset::Auto).unwrap();
    let mut player = Player::new(&trace, &mut device, Preset::Auto).unwrap();
    for (end, live) in [(1, 4096), (3, 12_288), (4, 8192), (2, 8192)] {
        player.play_to(end).unwrap();
        assert_eq!((player.live_bytes(), player.memory().usage().total.bytes_in_use), (live, live));
    }
    whole.cold_ms = None;
    assert_eq!(player.finish().unwrap(), whole);
}

#[test]
fn scaling_rounds_up() {
    let mut trace = trace("alloc,1,1000,0 alloc,2,1,0 alloc,3,0,0");
    trace.scale(1.0 / 64.0);
    assert_eq!(trace.peak_live_bytes(), 16 + 1);
}

#[test]
fn a_bundled_trace_verifies_on_every_preset() {
    let (_, file) = pagewell_trace::bundled().find(|(name, _)| *name == "resnet50_train").unwrap();
    let mut trace = Trace::read(file).unwrap();
    trace.scale(1.0 / 16384.0);
    let replay = Replay::new(&trace).verify(true).timed_passes(0);
    for &preset in Preset::ALL {
        let sim = replay.run(&mut SimDevice::new(), preset).unwrap();
        assert_eq!((sim.failed_checks, sim.peak_live_bytes), (0, trace.peak_live_bytes()));
    }
    let host = replay.run(&mut HostDevice::new(), Preset::Sliced).unwrap();
    assert_eq!((host.failed_checks, host.peak_live_bytes), (0, trace.peak_live_bytes()));
}

#[test]
fn every_bundled_trace_fits_under_a_limit_just_above_its_live_peak() {
    for (name, file) in pagewell_trace::bundled() {
        let trace = Trace::read(file).unwrap();
        let limit = trace.peak_live_bytes() * 103 / 100 + (32 << 20);
        let config = MemoryConfiguration::from(Preset::Virtual).limit(limit);
        let outcome = Replay::new(&trace).timed_passes(0).run(&mut SimDevice::new(), config);
        assert_eq!(outcome.unwrap().failed_allocs, 0, "{name}");
    }
}

/// A device on which one byte of the second allocation changes after it is filled.
struct Faulty<D: Device> {
    device: D,
    storage: Option<D::Storage>,
    fills: u32,
}

type Bound<D> = Binding<Counted<<D as Device>::Storage>>;
type Stream<D> = <<D as Device>::Storage as ComputeStorage>::Stream;

impl<D: Device<Storage: Clone>> Device for Faulty<D> {
    type Storage = D::Storage;

    fn storage(&mut self) -> Result<D::Storage, StorageError> {
        Ok(self.storage.insert(self.device.storage()?).clone())
    }

    fn stream(&mut self, number: u16) -> Result<Option<Stream<D>>, StorageError> {
        self.device.stream(number)
    }

    fn finish(&mut self) -> Result<(), StorageError> {
        self.device.finish()
    }

    fn fill(&mut self, stream: u16, binding: &Bound<D>, tag: u64) -> Result<(), StorageError> {
        self.device.fill(stream, binding, tag)?;
        self.fills += 1;
        if let Some(storage) = self.storage.as_ref().filter(|_| self.fills == 2) {
            let (stream, last) = (storage.default_stream(), binding.offset() + binding.size() - 1);
            let mut byte = [0];
            // SAFETY: the byte lies in the binding.
            unsafe {
                storage.read(&stream, binding.resource(), last, &mut byte)?;
                storage.write(&stream, binding.resource(), last, &[!byte[0]])?;
            }
        }
        Ok(())
    }

    fn check(
        &mut self,
        on: u16,
        after: u16,
        binding: &Bound<D>,
        tag: u64,
    ) -> Result<(), StorageError> {
        self.device.check(on, after, binding, tag)
    }

    fn failed_checks(&mut self) -> Result<u64, StorageError> {
        self.device.failed_checks()
    }
}

fn failed_checks<S: ComputeStorage + Clone>(device: impl Device<Storage = S>, rows: &str) -> u64 {
    let mut faulty = Faulty { device, storage: None, fills: 0 };
    let trace = trace(rows);
    Replay::new(&trace).verify(true).run(&mut faulty, Preset::Sliced).unwrap().failed_checks
}

#[test]
fn verify_finds_one_changed_byte_at_the_free_or_at_the_end() {
    for rows in ["alloc,1,100,0 alloc,2,70001,0 free,2 free,1", "alloc,1,100,0 alloc,2,70001,0"] {
        assert_eq!(failed_checks::<HostStorage>(HostDevice::new(), rows), 1);
        assert_eq!(failed_checks::<SimStorage>(SimDevice::new(), rows), 1);
    }
}
