//! The check mode on correct programs: it finds nothing, changes no result, and holds a bounded amount.

use std::time::Duration;

use pagewell::config::Check;
use pagewell::storage::{HostStorage, SimStorage, SimStream};
use pagewell::{
    ComputeStorage, Error, GraphPool, Handle, MemoryManagement, Preset, Request, Scope, StreamId,
};

use crate::support::{
    KIB, MIB, Memory, POOLING, PRESETS, Random, config, findings, order, pattern, read_all, sim,
    streams,
};

fn settings() -> [Check; 4] {
    let check = Check::new;
    [check(), check().hold_back(MIB), check().delay_streams(1), check().guard_pages()]
}

struct Program<'a> {
    memory: &'a Memory,
    streams: [(StreamId, SimStream); 3],
    random: Random,
    /// Each allocation holds its id as its tag, and is listed with its stream.
    live: Vec<(Handle<SimStorage>, usize)>,
}

impl Program<'_> {
    fn device(&self) -> &SimStorage {
        self.memory.storage()
    }

    fn request(&mut self, stream: usize) -> Request<'static> {
        let request = Request::new(self.random.size(23)).on(self.streams[stream].0);
        match self.random.below(10) {
            0 => request.align(1 << self.random.below(15)),
            1 => request.unchecked(),
            2 => request.unpooled(),
            _ => request,
        }
    }

    fn reserve(&mut self, stream: usize) {
        let request = self.request(stream);
        let handle = self.memory.reserve_with(request).unwrap();
        self.device().fill(&handle.bind(), handle.id());
        self.device().launch(self.streams[stream].1, &handle.bind());
        self.live.push((handle, stream));
    }

    /// Frees an allocation, after a use on `user`. Stream 2 need not declare the uses of its memory.
    fn use_and_free(&mut self, user: usize) {
        let (handle, home) = self.random.take(&mut self.live);
        assert!(self.device().holds(&handle.bind(), handle.id()), "its contents have changed");
        order(self.device(), self.streams[home].1, self.streams[user].1);
        self.device().launch(self.streams[user].1, &handle.bind());
        match home {
            2 => order(self.device(), self.streams[user].1, self.streams[home].1),
            _ => handle.use_on(self.streams[user].0).unwrap(),
        }
    }

    /// Makes a chain of temporaries, each of which writes all its bytes. The bytes of one that is
    /// dropped may be the margin of a later one.
    fn temporaries(&mut self, scope: Option<&Scope>) {
        let mut kept = Vec::new();
        for _ in 0..self.random.below(12) {
            let request = self.request(0);
            let handle = self.memory.reserve_with(scope.map_or(request, |it| request.within(it)));
            kept.push(handle.unwrap().bind());
            self.device().fill(&kept[kept.len() - 1], 1);
            if kept.len() > 2 {
                drop(self.random.take(&mut kept));
            }
        }
    }
}

#[test]
fn random_programs_keep_their_contents_and_give_no_finding() {
    for (seed, preset) in (0..40).zip(PRESETS.into_iter().cycle()) {
        let setting = seed as usize / 5 % 4;
        let (device, memory) = sim(config(preset).check(settings()[setting].clone()));
        let (found, pool, mut graphs) = (findings(&memory), GraphPool::new(), Vec::new());
        let (streams, random) = (streams(&memory), Random(seed));
        memory.allow_undeclared_uses(streams[2].0).unwrap();
        let mut program = Program { memory: &memory, streams, random, live: Vec::new() };
        for _ in 0..300 {
            let stream = program.random.below(3) as usize;
            match program.random.below(40) {
                0..14 => program.reserve(stream),
                14..28 if !program.live.is_empty() => program.use_and_free(stream),
                28 => program.temporaries(Some(&Scope::new())),
                29 => {
                    let capture = memory.begin_capture_in(&pool, &[StreamId::DEFAULT]).unwrap();
                    program.temporaries(None);
                    graphs.push(capture.finish());
                }
                30 => graphs.clear(),
                31 => memory.trim().unwrap(),
                32 => assert_eq!(memory.check(), Ok(0), "seed {seed}: {:?}", found()),
                33 if preset == Preset::Virtual => {
                    // SAFETY: nothing touches the memory until the wake.
                    unsafe { memory.sleep(|_, _| true) }.unwrap();
                    program.live.truncate(program.live.len() * 9 / 10);
                    memory.wake().unwrap();
                }
                34 => _ = memory.compact(u64::MAX).unwrap(),
                _ => device.step(),
            }
            // The simulated device never finishes by itself, so a request would wait for it in vain.
            if memory.totals().bytes_pending > MIB && setting == 1 {
                device.step();
            }
            memory.validate().unwrap();
        }
        drop((program, graphs));
        memory.trim().unwrap();
        assert_eq!(device.held(), 0, "seed {seed}");
        drop(memory);
        assert_eq!(found(), [], "seed {seed}");
    }
}

#[test]
fn threads_that_share_a_manager_get_their_own_bytes_and_no_finding() {
    let config = config(Preset::Auto).limit(24 * MIB).check(Check::new().hold_back(32 * MIB));
    let memory = MemoryManagement::new(HostStorage::new(), config).unwrap();
    std::thread::scope(|threads| {
        for seed in 0..4 {
            let (memory, mut random) = (&memory, Random(seed));
            threads.spawn(move || {
                let stream = memory.register_stream(()).unwrap();
                for step in 0..300 {
                    let data = pattern(seed, random.size(21));
                    let handle =
                        memory.reserve_with(Request::new(data.len() as u64).on(stream)).unwrap();
                    memory.write(&handle, 0, &data).unwrap();
                    match step % 150 {
                        0 => memory.trim().unwrap(),
                        25 => _ = memory.check().unwrap(),
                        _ => {}
                    }
                    assert!(read_all(memory, &handle) == data);
                }
            });
        }
    });
    assert_eq!(memory.check(), Ok(0));
}

#[test]
fn a_sleep_that_discards_memory_gives_no_finding_and_the_margins_still_work() {
    let (device, memory) = sim(config(Preset::Virtual).check(true));
    let cache = memory.reserve(64 * MIB).unwrap();
    // SAFETY: nothing touches the memory until the wake.
    unsafe { memory.sleep(|_, _| false) }.unwrap();
    memory.wake().unwrap();
    assert_eq!(memory.check(), Ok(0));
    let (page, start) = cache.export();
    memory.on_finding(|_| ());
    // SAFETY: the byte lies in the margin.
    unsafe { device.write(&SimStream::DEFAULT, &page, start - 1, &[0]) }.unwrap();
    assert_eq!(memory.check(), Ok(1));
}

#[test]
fn memory_that_is_held_back_gives_way_and_the_largest_request_still_fits() {
    for preset in PRESETS {
        let (_device, memory) = sim(config(preset).limit(64 * MIB).check(true));
        (0..10).for_each(|_| drop(memory.reserve(20 * MIB).unwrap()));
        let whole = memory.reserve(64 * MIB).unwrap();
        assert!(memory.reserve(0).unwrap().is_empty());
        assert!(matches!(memory.reserve(KIB), Err(Error::OutOfMemory(_))));
        drop(whole);
    }
}

#[test]
fn a_stream_that_never_finishes_holds_no_request_up_for_good() {
    for preset in [Preset::Auto, Preset::Sliced] {
        let (device, memory) = sim(config(preset).check(Check::new().hold_back(256 * MIB)));
        for _ in 0..8 {
            device.launch(SimStream::DEFAULT, &memory.reserve(64 * MIB).unwrap().bind());
        }
        assert_eq!(device.stats().host_waits, 0, "{preset}");
    }
}

#[test]
fn a_capture_can_use_memory_that_was_freed_just_before_it() {
    for preset in POOLING {
        let (device, memory) = sim(config(preset).limit(96 * MIB).check(true));
        device.launch(SimStream::DEFAULT, &memory.reserve(60 * MIB).unwrap().bind());
        device.step();
        let _capture = memory.begin_capture(&[StreamId::DEFAULT]).unwrap();
        assert!(memory.reserve(60 * MIB).is_ok(), "{preset}");
    }
}

#[test]
fn memory_under_a_lock_may_be_used_after_its_drop() {
    for preset in PRESETS {
        let (device, memory) = sim(config(preset).check(true));
        let (handle, mut lock) = (memory.reserve(4).unwrap(), memory.lock());
        let ((page, start), mut bytes) = (handle.export(), [0; 4]);
        memory.write(&handle, 0, &[1; 4]).unwrap();
        lock.add(&handle).unwrap();
        drop(handle);
        memory.check().unwrap();
        // SAFETY: the lock keeps the page.
        unsafe { device.read(&SimStream::DEFAULT, &page, start, &mut bytes) }.unwrap();
        assert_eq!(bytes, [1; 4], "{preset}");
    }
}

#[test]
fn a_host_that_runs_ahead_waits_for_the_device() {
    let (device, memory) = sim(config(Preset::Auto).check(Check::new().hold_back(16 * MIB)));
    let launch = |_| device.launch(SimStream::DEFAULT, &memory.reserve(4 * MIB).unwrap().bind());
    std::thread::scope(|threads| {
        let host = threads.spawn(|| (0..200).for_each(launch));
        while !host.is_finished() {
            std::thread::sleep(Duration::from_millis(20));
            device.step();
        }
    });
    assert!(memory.totals().peak_bytes_reserved <= 128 * MIB, "{}", memory.usage());
}

#[test]
fn a_graph_reuses_its_temporaries_once_it_withholds_its_share() {
    let (_device, memory) = sim(config(Preset::Auto).check(Check::new().hold_back(32 * MIB)));
    let capture = memory.begin_capture(&[StreamId::DEFAULT]).unwrap();
    (0..100).for_each(|_| drop(memory.reserve(10 * MIB).unwrap()));
    let _graph = capture.finish();
    assert!((40 * MIB..41 * MIB).contains(&memory.totals().bytes_pending));
}

#[test]
fn a_growable_buffer_that_copies_gives_no_finding() {
    let storage = HostStorage::new().with_granularity(None);
    let memory = MemoryManagement::new(storage, config(Preset::Auto).check(true)).unwrap();
    let mut buffer = memory.reserve_growable(MIB).unwrap();
    for len in [1000, 5000, 100] {
        buffer.resize(len).unwrap();
        buffer.write(0, &pattern(1, len)).unwrap();
    }
    assert_eq!(memory.check(), Ok(0));
}

/// The mode does not poison again what it knows to be poison.
#[test]
#[cfg(target_os = "linux")]
fn new_memory_is_poison_whatever_lay_there_before() {
    type Upset = fn(&MemoryManagement<HostStorage>, u64);
    fn scribble(
        memory: &MemoryManagement<HostStorage>,
        request: Request<'_>,
    ) -> Handle<HostStorage> {
        let handle = memory.reserve_with(request).unwrap();
        memory.write(&handle, 0, &vec![1; handle.len() as usize]).unwrap();
        handle
    }
    let upsets: [Upset; 5] = [
        |_, _| (),
        |memory, _| memory.trim().unwrap(),
        |memory, size| drop(scribble(memory, Request::new(size).unchecked())),
        |memory, size| memory.lock().add(&scribble(memory, Request::new(size))).unwrap(),
        // SAFETY: nothing touches the memory meanwhile.
        |memory, _| unsafe { memory.sleep(|_, _| true) }.and_then(|_| memory.wake()).unwrap(),
    ];
    for (preset, upset) in PRESETS.into_iter().flat_map(|it| upsets.map(|upset| (it, upset))) {
        let storage = HostStorage::new().with_granularity(Some(16 * KIB));
        let config = config(preset).check(Check::new().hold_back(64 * KIB));
        let memory = MemoryManagement::new(storage, config).unwrap();
        let (found, mut random, mut live) = (findings(&memory), Random(3), Vec::new());
        for turn in 1..400 {
            let handle = memory.reserve(random.size(18)).unwrap();
            assert!(read_all(&memory, &handle) == vec![0xff; handle.len() as usize], "{preset}");
            memory.write(&handle, 0, &pattern(turn, handle.len())).unwrap();
            live.push(handle);
            if live.len() > 12 {
                random.take(&mut live);
            }
            if turn % 80 == 0 {
                upset(&memory, 100 * KIB);
            }
        }
        assert_eq!((memory.check(), found()), (Ok(0), vec![]), "{preset}");
    }
}
