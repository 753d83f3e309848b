//! Eight threads, real bytes.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use pagewell::config::Period;
use pagewell::storage::{HostStorage, SimStream};
use pagewell::{Error, MemoryManagement, Preset, Request, StreamId};

use crate::support::*;

const THREADS: u64 = 8;

#[test]
fn eight_threads_keep_their_bytes() {
    for preset in PRESETS.into_iter().filter(|&p| p != Preset::Virtual || cfg!(target_os = "linux"))
    {
        let storage = HostStorage::new().with_granularity(Some(16 * KIB));
        let config = config(preset).limit(6 * MIB).cleanup(Period::Reserves(200));
        let memory = MemoryManagement::new(storage.clone(), config).unwrap();
        let (passed_round, checked) = (Mutex::new(Vec::new()), AtomicU64::new(0));
        let work = |thread: u64| {
            let own = if thread.is_multiple_of(4) {
                StreamId::DEFAULT
            } else {
                memory.register_stream(()).unwrap()
            };
            let (mut random, mut live) = (Random(thread), Vec::new());
            for _ in 0..1200 {
                match memory.reserve_with(Request::new(random.size(17)).on(own)) {
                    Ok(handle) => {
                        memory.write(&handle, 0, &pattern(handle.id(), handle.len())).unwrap();
                        live.push(handle);
                    }
                    Err(error) => assert!(matches!(error, Error::OutOfMemory(_)), "{error}"),
                }
                match random.below(200) {
                    0 => memory.trim().unwrap(),
                    1 => drop(memory.compact(MIB).unwrap()),
                    2 => memory.set_max_cached(Some(random.below(4 * MIB))).unwrap(),
                    3 => assert!(memory.snapshot().usage.total.bytes_reserved <= 6 * MIB),
                    4..24 => passed_round.lock().unwrap().extend(live.last().cloned()),
                    24..50 => {
                        let theirs = passed_round.lock().unwrap().pop();
                        live.extend(theirs.inspect(|handle| handle.use_on(own).unwrap()));
                    }
                    _ => {}
                }
                while live.len() > 16 {
                    let handle = random.take(&mut live);
                    assert!(
                        read_all(&memory, &handle) == pattern(handle.id(), handle.len()),
                        "{preset}"
                    );
                    checked.fetch_add(1, Ordering::Relaxed);
                }
            }
        };
        std::thread::scope(|scope| {
            (0..THREADS).for_each(|thread| drop(scope.spawn(move || work(thread))))
        });
        assert!(checked.into_inner() > THREADS * 1000, "{preset}");
        memory.validate().unwrap();
        drop((memory, passed_round));
        assert_eq!(storage.bytes_reserved(), 0, "{preset}");
    }
}

#[test]
fn eight_threads_never_reuse_or_release_under_work_in_flight() {
    for preset in PRESETS {
        let (device, memory) = sim(config(preset).limit(256 * MIB).cleanup(Period::Reserves(100)));
        let streams = streams::<{ THREADS as usize }>(&memory);
        let work = |thread: u64| {
            let ((own, queue), mut random, mut live) =
                (streams[thread as usize], Random(thread), Vec::new());
            for _ in 0..400 {
                let Ok(handle) = memory.reserve_with(Request::new(random.size(24)).on(own)) else {
                    continue;
                };
                device.launch(queue, &handle.bind());
                let (other, other_queue): (_, SimStream) = streams[random.below(THREADS) as usize];
                if random.below(4) == 0 {
                    handle.use_on(other).unwrap();
                    order(&device, queue, other_queue);
                    device.launch(other_queue, &handle.bind());
                }
                live.push(handle);
                if live.len() > 6 {
                    drop(random.take(&mut live));
                }
                std::thread::yield_now();
            }
        };
        std::thread::scope(|scope| {
            (0..THREADS).for_each(|thread| drop(scope.spawn(move || work(thread))))
        });
        assert!(memory.usage().total.returns > THREADS * 350, "{preset}");
        memory.trim().unwrap();
        assert_eq!(device.held(), 0, "{preset}");
    }
}

#[test]
fn what_other_threads_cache_meanwhile_does_not_fail_a_request_that_fits() {
    for preset in PRESETS {
        // Each thread holds one allocation, which takes at most 36 MiB under any preset.
        let (device, memory) = sim(config(preset).limit(4 * 36 * MIB));
        // Gives the other threads a turn whenever the manager drops its lock.
        memory.on_release(|_| std::thread::yield_now());
        let streams = streams::<4>(&memory);
        let work = |thread: usize| {
            let ((own, queue), mut random) = (streams[thread], Random(thread as u64));
            for turn in 0..300 {
                let request = Request::new(16 * MIB + random.below(16 * MIB)).on(own);
                let kind = pagewell::MemoryKind::new(turn % 8);
                device.launch(queue, &memory.reserve_with(request.kind(kind)).unwrap().bind());
            }
        };
        std::thread::scope(|scope| {
            (0..4).for_each(|thread| drop(scope.spawn(move || work(thread))))
        });
    }
}
