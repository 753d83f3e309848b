//! Every feature beside every other, on real threads, while storage calls fail.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::{Mutex, RwLock};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use pagewell::config::Period;
use pagewell::storage::{SimStorage, SimStream, StorageError};
use pagewell::{
    Error, GrowableBuffer, Handle, Lifetime, MemoryConfiguration, MemoryManagement, Preset,
    Recorder, Request, Scope, StreamId,
};
use pagewell_testkit::{Fault, FaultyStorage};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

const MIB: u64 = 1 << 20;
const THREADS: u8 = 4;
const TURNS: usize = 500;

type Storage = FaultyStorage<SimStorage>;

/// What the threads share.
struct Program {
    device: SimStorage,
    storage: Storage,
    memory: MemoryManagement<Storage>,
    /// A thread holds this for writing while it moves memory that others would touch, or counts it.
    moving: RwLock<()>,
    passed_round: Mutex<Vec<Handle<Storage>>>,
    /// How often each feature has succeeded.
    successes: Mutex<BTreeMap<&'static str, u64>>,
}

type Feature = fn(&mut Thread<'_>) -> Result<(), Error>;

const FEATURES: [(&str, Feature); 15] = [
    ("reserve", |it| it.reserve()),
    ("pass round", |it| it.pass_round()),
    ("scope", |it| it.encode()),
    ("graph", |it| it.capture()),
    ("growable", |it| it.resize()),
    ("lock", |it| it.lock()),
    ("share", |it| it.share()),
    ("new stream", |it| it.change_stream()),
    ("upkeep", |it| it.upkeep()),
    ("compact", |it| it.compact()),
    ("observe", |it| it.observe()),
    ("count", |it| it.count()),
    ("sleep", |it| it.sleep()),
    ("offload", |it| it.offload()),
    ("fault", |it| it.inject()),
];

struct Thread<'a> {
    program: &'a Program,
    random: TestRng,
    stream: (StreamId, SimStream),
    /// Each holds its own id as a tag.
    live: Vec<Handle<Storage>>,
    growable: Option<GrowableBuffer<Storage>>,
}

impl Thread<'_> {
    fn run(mut self) {
        for _ in 0..TURNS {
            let at = self.below(2 * FEATURES.len() as u64) as usize;
            let (name, feature) = FEATURES.get(at).unwrap_or(&FEATURES[0]);
            let moving = &self.program.moving;
            let moves = matches!(*name, "sleep" | "offload" | "compact" | "count");
            let _guards =
                (moves.then(|| moving.write().unwrap()), (!moves).then(|| moving.read().unwrap()));
            match feature(&mut self) {
                Ok(()) => *self.program.successes.lock().unwrap().entry(name).or_default() += 1,
                // The last is for a call that a capture or a holder stands in the way of.
                Err(Error::Storage(_) | Error::OutOfMemory(_) | Error::InvalidState(_)) => {}
                Err(error) => panic!("{name}: {error}"),
            }
            while self.live.len() > 6 {
                let at = self.below(self.live.len() as u64) as usize;
                let handle = self.live.swap_remove(at);
                assert!(self.program.device.holds(&handle.bind(), handle.id()), "bytes were lost");
            }
            std::thread::yield_now();
        }
    }

    fn below(&mut self, bound: u64) -> u64 {
        self.random.next_u64() % bound
    }

    fn request(&mut self) -> Request<'static> {
        let bits = 8 + self.below(18);
        Request::new(self.below(1 << bits)).on(self.stream.0)
    }

    fn work_on(&self, handle: Handle<Storage>) -> Handle<Storage> {
        self.program.device.fill(&handle.bind(), handle.id());
        self.program.device.launch(self.stream.1, &handle.bind());
        handle
    }

    fn reserve(&mut self) -> Result<(), Error> {
        let (memory, request) = (&self.program.memory, self.request());
        let handle = match self.below(8) {
            0 => memory.try_reserve(request),
            1 => self.drive(memory.reserve_async(request)),
            2 => memory.reserve_with(request.lifetime(Lifetime::Persistent)),
            3 => memory.reserve_with(request.label("state").align(4096)),
            4 => memory.reserve_with(request.unpooled()),
            _ => memory.reserve_with(request),
        };
        self.live.push(self.work_on(handle?));
        Ok(())
    }

    fn drive<T>(&self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        loop {
            match future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(value) => return value,
                Poll::Pending => self.program.device.step(),
            }
        }
    }

    fn pass_round(&mut self) -> Result<(), Error> {
        let Program { device, passed_round, .. } = self.program;
        let theirs = passed_round.lock().unwrap().pop();
        passed_round.lock().unwrap().extend(self.live.pop());
        if let Some(handle) = theirs {
            // The host waits for the giver's work.
            device.step();
            handle.use_on(self.stream.0)?;
            device.launch(self.stream.1, &handle.bind());
            self.live.push(handle);
        }
        Ok(())
    }

    fn encode(&mut self) -> Result<(), Error> {
        let scope = Scope::new();
        for _ in 0..3 {
            let request = self.request().within(&scope);
            self.work_on(self.program.memory.reserve_with(request)?);
        }
        self.live.iter().try_for_each(|handle| handle.use_in(&scope))
    }

    fn capture(&mut self) -> Result<(), Error> {
        let memory = &self.program.memory;
        let capture = memory.begin_capture(&[self.stream.0])?;
        drop(memory.reserve_with(self.request())?);
        let output = memory.reserve_with(self.request())?;
        let _graph = capture.finish();
        self.live.push(self.work_on(output));
        Ok(())
    }

    fn resize(&mut self) -> Result<(), Error> {
        let mut buffer = match self.growable.take() {
            Some(buffer) => buffer,
            None => {
                let most = Request::new(16 * MIB).on(self.stream.0);
                let mut buffer = self.program.memory.reserve_growable(most)?;
                buffer.resize(256).and_then(|()| buffer.write(0, b"kept"))?;
                buffer
            }
        };
        let (resized, mut first) = (buffer.resize(256 + self.below(15 * MIB)), [0; 4]);
        buffer.read(0, &mut first)?;
        assert_eq!(&first, b"kept");
        self.program.device.launch(self.stream.1, &buffer.bind());
        self.growable = Some(buffer);
        resized
    }

    fn lock(&mut self) -> Result<(), Error> {
        let mut lock = self.program.memory.lock();
        self.live.pop().iter().try_for_each(|handle| lock.add(handle))?;
        self.reserve()
    }

    #[cfg(unix)]
    fn share(&mut self) -> Result<(), Error> {
        let (memory, request) = (&self.program.memory, self.request().shareable());
        let handle = self.work_on(memory.reserve_with(request)?);
        let _share = memory.share(&handle)?;
        self.reserve()
    }

    #[cfg(not(unix))]
    fn share(&mut self) -> Result<(), Error> {
        Ok(())
    }

    /// The retired stream's work ends first, so that its memory may go on to the new one.
    fn change_stream(&mut self) -> Result<(), Error> {
        let (memory, (old, queue)) = (&self.program.memory, self.stream);
        self.growable = None;
        self.program.device.step();
        let new = memory.register_stream(queue)?;
        self.stream.0 = new;
        let declared = self.live.iter().try_for_each(|handle| handle.use_on(new));
        declared.and(memory.retire_stream(old))
    }

    fn upkeep(&mut self) -> Result<(), Error> {
        let memory = &self.program.memory;
        match self.below(5) {
            0 => memory.trim(),
            1 => self.drive(memory.trim_async()),
            2 => memory.set_limit(Some((40 + self.below(200)) * MIB)),
            3 => memory.set_max_cached(Some(self.below(200 * MIB))),
            _ => {
                memory.cleanup();
                // Gives the idle thread a chance.
                std::thread::sleep(Duration::from_millis(2));
                Ok(())
            }
        }
    }

    fn compact(&mut self) -> Result<(), Error> {
        self.program.memory.compact(8 * MIB).map(drop)
    }

    fn observe(&mut self) -> Result<(), Error> {
        let memory = &self.program.memory;
        drop(memory.snapshot());
        memory.record_step();
        if memory.is_checking() { memory.check().map(drop) } else { Ok(()) }
    }

    fn count(&mut self) -> Result<(), Error> {
        let total = self.program.memory.totals();
        assert!(total.bytes_in_use <= total.bytes_reserved + total.bytes_spilled, "{total:?}");
        Ok(())
    }

    fn sleep(&mut self) -> Result<(), Error> {
        // SAFETY: the simulated device has no real memory, and notices any touch.
        let slept = unsafe { self.program.memory.sleep(|_, _| true) };
        self.wake();
        slept.map(drop)
    }

    fn offload(&mut self) -> Result<(), Error> {
        let memory = &self.program.memory;
        let sends = self.below(2) == 0;
        // SAFETY: as in `sleep`.
        let moved =
            unsafe { if sends { memory.offload(|_, it| it.is_some()) } else { memory.restore() } };
        self.wake();
        moved.map(drop)
    }

    /// The first try may meet a fault or a limit that has been lowered.
    fn wake(&self) {
        let Program { memory, storage, .. } = self.program;
        if memory.is_asleep() && memory.wake().is_err() {
            storage.heal();
            memory.set_limit(None).and_then(|()| memory.wake()).unwrap();
        }
    }

    fn inject(&mut self) -> Result<(), Error> {
        let fault = Fault::after(self.below(40));
        self.program.storage.inject(match self.below(2) {
            0 => fault,
            _ => fault.only_creations().error(StorageError::OutOfMemory),
        });
        Ok(())
    }
}

fn run(preset: Preset, checks: bool, seed: u8) -> BTreeMap<&'static str, u64> {
    let device = SimStorage::with_size(512 * MIB);
    let storage = FaultyStorage::new(device.clone());
    let config = MemoryConfiguration::from(preset).spill(64 * MIB).check(checks);
    let config = config.cleanup(Period::Reserves(50)).cleanup_idle(Some(Duration::from_millis(1)));
    let memory = MemoryManagement::new(storage.clone(), config).unwrap();
    let (sender, findings) = std::sync::mpsc::channel();
    memory.on_finding(move |finding| _ = sender.send(finding.to_string()));
    memory.on_pressure(|_| std::thread::yield_now());
    memory.on_release(|_| std::thread::yield_now());
    memory.start_recording(Recorder::new(std::io::sink()));
    let (moving, passed_round, successes) = Default::default();
    let program = Program { device, storage, memory, moving, passed_round, successes };
    let threads: Vec<_> = (1..=THREADS)
        .map(|number| {
            let queue = SimStream::new(number.into());
            Thread {
                program: &program,
                random: TestRng::from_seed(RngAlgorithm::ChaCha, &[[seed, number]; 16].concat()),
                stream: (program.memory.register_stream(queue).unwrap(), queue),
                live: Vec::new(),
                growable: None,
            }
        })
        .collect();
    std::thread::scope(|scope| threads.into_iter().for_each(|it| _ = scope.spawn(|| it.run())));

    let Program { device, storage, memory, passed_round, successes, .. } = program;
    let case = format!("{preset}, checks {checks}, seed {seed}");
    storage.heal();
    assert!(storage.faults() > 0, "{case}");
    assert_eq!(memory.validate(), Ok(()), "{case}");
    drop((passed_round, memory));
    assert_eq!(device.violations(), [""; 0], "{case}");
    assert_eq!(findings.try_iter().collect::<Vec<_>>(), [""; 0], "{case}");
    let stats = device.stats();
    assert_eq!((stats.pages, stats.bytes_on_host, stats.bytes_of_addresses), (0, 0, 0), "{case}");
    successes.into_inner().unwrap()
}

/// `PAGEWELL_SEEDS` asks for a longer run.
#[test]
fn every_feature_beside_every_other_loses_and_leaks_nothing() {
    let seeds = std::env::var("PAGEWELL_SEEDS").map_or(1, |text| text.parse().unwrap());
    for seed in 0..seeds {
        for &preset in Preset::ALL {
            for checks in [false, true] {
                assert_eq!(run(preset, checks, seed).len(), FEATURES.len(), "{preset}");
            }
        }
    }
}
