//! Every interleaving of two threads, over the shipped code:
//! `RUSTFLAGS="--cfg loom" cargo test -p pagewell --test loom --target-dir target/loom`.

#![cfg(loom)]

use pagewell::storage::{SimStorage, SimStream};
use pagewell::{Handle, MemoryConfiguration, MemoryManagement, Preset, Request, Scope, StreamId};

const SIZE: u64 = 4 << 20;

type Memory = MemoryManagement<SimStorage>;

/// Explores `model`. Afterwards the device must hold nothing, and have seen no violation.
fn explore(config: impl Into<MemoryConfiguration>, model: fn(&SimStorage, Memory)) {
    let config = config.into();
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.max_branches = 100_000;
    builder.check(move || {
        let config = config.clone();
        // Loom's first thread has a small stack, which a build without optimisation overflows.
        let run = spawn(move || {
            let device = SimStorage::new();
            model(&device, Memory::new(device.clone(), config).unwrap());
            assert_eq!(device.violations(), [""; 0]);
            assert_eq!(device.stats().bytes_reserved, 0);
        });
        run.join().unwrap();
    });
}

fn on_each_kind_of_pool(model: fn(&SimStorage, Memory)) {
    [Preset::Virtual, Preset::Sliced, Preset::Direct].into_iter().for_each(|p| explore(p, model));
}

fn spawn(work: impl FnOnce() + Send + 'static) -> loom::thread::JoinHandle<()> {
    loom::thread::Builder::new().stack_size(1 << 16).spawn(work).unwrap()
}

/// An allocation with work in flight on the default stream.
fn busy(device: &SimStorage, memory: &Memory) -> Handle<SimStorage> {
    let handle = memory.reserve(SIZE).unwrap();
    device.launch(SimStream::DEFAULT, &handle.bind());
    handle
}

#[test]
fn drop_against_reserve() {
    on_each_kind_of_pool(|device, memory| {
        let old = busy(device, &memory);
        let dropper = spawn(move || drop(old));
        let new = busy(device, &memory);
        dropper.join().unwrap();
        assert_eq!(memory.usage().total.bytes_in_use, new.len());
        memory.validate().unwrap();
    });
}

#[test]
fn drop_against_a_reserve_on_another_stream() {
    on_each_kind_of_pool(|device, memory| {
        let second = memory.register_stream(SimStream::new(1)).unwrap();
        let old = busy(device, &memory);
        let dropper = spawn(move || drop(old));
        let new = memory.reserve_with(Request::new(SIZE).on(second)).unwrap();
        device.launch(SimStream::new(1), &new.bind());
        dropper.join().unwrap();
        memory.validate().unwrap();
    });
}

#[test]
fn drop_and_reserve_against_cleanup() {
    on_each_kind_of_pool(|device, memory| {
        drop(busy(device, &memory));
        device.step();
        memory.cleanup();
        let cleaner = memory.clone();
        let cleaner = spawn(move || cleaner.cleanup());
        drop(busy(device, &memory));
        cleaner.join().unwrap();
        memory.validate().unwrap();
    });
}

#[test]
fn drop_against_the_managers_drop() {
    on_each_kind_of_pool(|device, memory| {
        let handle = busy(device, &memory);
        let dropper = spawn(move || drop(handle));
        drop(memory);
        dropper.join().unwrap();
    });
}

#[test]
fn the_last_clone_against_the_last_binding_after_the_manager() {
    on_each_kind_of_pool(|device, memory| {
        let handle = busy(device, &memory);
        let others = (handle.clone(), handle.bind());
        drop(memory);
        let dropper = spawn(move || drop(others));
        drop(handle);
        dropper.join().unwrap();
    });
}

#[test]
fn a_write_against_compaction() {
    let pool = pagewell::PoolConfiguration::sliced().page_size(2 * SIZE);
    explore(MemoryConfiguration::new().pool(pool), |_, memory| {
        let all: Vec<_> = (0..4).map(|_| memory.reserve(SIZE).unwrap()).collect();
        let kept: Vec<_> = all.into_iter().step_by(2).collect();
        let compactor = memory.clone();
        let compactor = spawn(move || assert!(compactor.compact(u64::MAX).is_ok()));
        memory.write(&kept[0], 0, &[7]).unwrap();
        compactor.join().unwrap();
        let mut byte = [0];
        memory.read(&kept[0], 0, &mut byte).unwrap();
        assert_eq!(byte, [7]);
        memory.validate().unwrap();
    });
}

#[test]
fn the_end_of_a_scope_against_the_use_and_drop_of_its_temporary() {
    on_each_kind_of_pool(|_, memory| {
        let scope = Scope::new();
        let temporary = memory.reserve_with(Request::new(SIZE).within(&scope)).unwrap();
        let ender = spawn(move || scope.end());
        // It is refused while the first scope is open.
        let _ = temporary.use_in(&Scope::new());
        drop(temporary);
        ender.join().unwrap();
        memory.validate().unwrap();
    });
}

#[test]
fn the_end_of_a_scope_against_a_drop_during_a_capture() {
    on_each_kind_of_pool(|_, memory| {
        let scope = Scope::new();
        let temporary = memory.reserve_with(Request::new(SIZE).within(&scope)).unwrap();
        let capture = memory.begin_capture(&[StreamId::DEFAULT]).unwrap();
        let ender = spawn(move || scope.end());
        drop(temporary);
        ender.join().unwrap();
        drop(capture);
        memory.validate().unwrap();
    });
}

#[test]
fn a_hit_against_another_stream_taking_its_memory() {
    on_each_kind_of_pool(|device, memory| {
        let second = memory.register_stream(SimStream::new(1)).unwrap();
        drop(memory.reserve(4 * SIZE).unwrap());
        let (own_device, own) = (device.clone(), memory.clone());
        let hitter = spawn(move || drop(busy(&own_device, &own)));
        let new = memory.reserve_with(Request::new(3 * SIZE).on(second)).unwrap();
        device.launch(SimStream::new(1), &new.bind());
        hitter.join().unwrap();
        memory.validate().unwrap();
    });
}
