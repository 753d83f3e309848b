//! Races between streams. Each is slowed down so that it would be lost, and the tests named
//! `unprotected` show that it is.

use pagewell::{ComputeStorage, MemoryConfiguration, Preset, Request};
use pagewell_cuda::cudarc::driver::result;
use pagewell_cuda::{CudaStorage, Stream};

use crate::gpu::{Gpu, MIB, address};

const SIZE: u64 = 8 * MIB;
const DELAY: u32 = 60;

/// Whether stream B's slow read sees the old bytes, although A drops them and writes new ones.
fn slow_reader_sees_old_bytes(gpu: &Gpu, preset: Preset, protected: bool) -> bool {
    let (memory, a, b) = (gpu.memory(preset), gpu.stream(), gpu.stream());
    let [on_a, on_b] =
        [&a, &b].map(|stream| memory.register_stream(stream.clone().into()).unwrap());
    let seen = memory.reserve_with(Request::new(SIZE).on(on_b)).unwrap();
    let old = memory.reserve_with(Request::new(SIZE).on(on_a)).unwrap();
    gpu.fill(&a, address(&old), SIZE, 7, 0);
    b.join(&a).unwrap();
    gpu.copy(&b, address(&seen), address(&old), SIZE, DELAY);
    if protected {
        old.use_on(on_b).unwrap();
    }
    drop(old);
    let new = memory.reserve_with(Request::new(SIZE).on(on_a)).unwrap();
    gpu.fill(&a, address(&new), SIZE, 9, 0);
    assert!(gpu.holds(&memory, &new, 9));
    gpu.holds(&memory, &seen, 7)
}

#[test]
fn case_22_a_second_streams_read_is_not_overwritten() {
    let gpu = gpu!();
    Preset::ALL
        .iter()
        .for_each(|&preset| assert!(slow_reader_sees_old_bytes(&gpu, preset, true), "{preset}"));
}

#[test]
fn case_22_unprotected() {
    assert!(!slow_reader_sees_old_bytes(&gpu!(), Preset::Auto, false));
}

/// Whether memory that moves to another stream under a tight limit keeps what that stream writes,
/// although its first stream has a slow write in flight. `first` makes that stream and the write.
fn moved_memory_is_safe(
    gpu: &Gpu,
    preset: Preset,
    first: impl FnOnce(&dyn Fn(Stream) -> u64),
) -> bool {
    let (memory, second) =
        (gpu.memory(MemoryConfiguration::from(preset).limit(SIZE)), gpu.stream());
    let on_second = memory.register_stream(second.clone().into()).unwrap();
    let old = std::cell::OnceCell::new();
    first(&|stream| {
        address(old.get_or_init(|| {
            memory
                .reserve_with(Request::new(SIZE).on(memory.register_stream(stream).unwrap()))
                .unwrap()
        }))
    });
    drop(old);
    let new = memory.reserve_with(Request::new(SIZE).on(on_second)).unwrap();
    gpu.fill(&second, address(&new), SIZE, 9, 0);
    gpu.holds(&memory, &new, 9)
}

#[test]
fn memory_moves_safely_from_plain_default_and_destroyed_streams() {
    let gpu = gpu!();
    for &preset in Preset::ALL {
        for stream in [gpu.stream(), gpu.context.default_stream(), gpu.context.per_thread_stream()]
        {
            assert!(
                moved_memory_is_safe(&gpu, preset, |reserve| gpu.fill(
                    &stream,
                    reserve(stream.clone().into()),
                    SIZE,
                    7,
                    DELAY
                )),
                "{preset}"
            );
        }
        let destroyed = |reserve: &dyn Fn(Stream) -> u64| {
            let stream = gpu.stream();
            gpu.fill(&stream, reserve(Stream::transient()), SIZE, 7, DELAY);
        };
        assert!(moved_memory_is_safe(&gpu, preset, destroyed), "{preset}");
    }
}

#[test]
fn memory_moves_unprotected() {
    let (gpu, stream) = (gpu!(), std::cell::OnceCell::new());
    // The manager is told of another stream than the one that has the work.
    assert!(!moved_memory_is_safe(&gpu, Preset::Auto, |reserve| gpu.fill(
        stream.get_or_init(|| gpu.stream()),
        reserve(Stream::host()),
        SIZE,
        7,
        DELAY
    )));
}

#[test]
fn a_runtime_with_only_raw_handles_can_retire_and_destroy_its_stream() {
    let gpu = gpu!();
    // SAFETY: the test's context outlives the manager.
    let storage = unsafe { CudaStorage::from_raw(gpu.context.cu_ctx().cast()) }.unwrap();
    let memory =
        pagewell::MemoryManagement::new(storage, MemoryConfiguration::new().limit(SIZE)).unwrap();
    let raw = result::stream::create(result::stream::StreamKind::NonBlocking).unwrap();
    // SAFETY: the stream is retired, and no longer used, before it is destroyed.
    unsafe {
        let id = memory.register_stream(Stream::from_raw(raw.cast())).unwrap();
        let old = memory.reserve_with(Request::new(SIZE).on(id)).unwrap();
        gpu.fill(&gpu.context.wrap_borrowed_stream(raw), address(&old), SIZE, 7, DELAY);
        memory.retire_stream(id).unwrap();
        result::stream::destroy(raw).unwrap();
    }
    let new = memory.reserve(SIZE).unwrap();
    gpu.fill(&gpu.context.default_stream(), address(&new), SIZE, 9, 0);
    assert!(gpu.holds(&memory, &new, 9));
}

/// Makes `count` temporaries in turn on three streams, each read slowly by the next stream.
fn temporaries(gpu: &Gpu, limit: u64, count: u64, size: impl Fn(u64) -> u64) {
    for &preset in Preset::ALL {
        let (memory, results) =
            (gpu.memory(MemoryConfiguration::from(preset).limit(limit)), gpu.memory(Preset::Auto));
        let seen = results.reserve(4 * count).unwrap();
        let streams = [(); 3]
            .map(|()| gpu.stream())
            .map(|stream| (memory.register_stream(stream.clone().into()).unwrap(), stream));
        for at in 0..count {
            let ((id, own), (other_id, other)) =
                (&streams[at as usize % 3], &streams[(at as usize + 1) % 3]);
            let temporary = memory.reserve_with(Request::new(size(at)).on(*id)).unwrap();
            gpu.fill(own, address(&temporary), size(at), at as u32, 0);
            other.join(own).unwrap();
            temporary.use_on(*other_id).unwrap();
            gpu.copy(other, address(&seen) + 4 * at, address(&temporary) + size(at) - 4, 4, 2);
        }
        gpu.context.synchronize().unwrap();
        let mut bytes = vec![0; 4 * count as usize];
        results.read(&seen, 0, &mut bytes).unwrap();
        assert!(bytes.into_iter().eq((0..count as u32).flat_map(u32::to_le_bytes)), "{preset}");
        memory.trim().unwrap();
        assert_eq!(memory.usage().total.bytes_reserved, 0, "{preset}");
    }
}

#[test]
fn case_23_temporaries_succeed_with_the_gpu_far_behind() {
    temporaries(&gpu!(), 200 * MIB, 50, |_| 40 * MIB);
}

#[test]
fn two_hundred_temporaries_on_three_streams_fit_in_160_mib() {
    temporaries(&gpu!(), 160 * MIB, 200, |at| 30 * MIB + at * 7919 % 1537 * 4096);
}

#[test]
fn events_are_recycled_and_a_fence_passes_only_after_its_work() {
    let gpu = gpu!();
    let (memory, stream) = (gpu.memory(Preset::Auto), gpu.stream());
    let (storage, handle) = (memory.storage(), memory.reserve(4).unwrap());
    let events = [(); 2].map(|()| {
        gpu.fill(&stream, address(&handle), 4, 1, DELAY);
        let fence = storage.record_fence(&stream.clone().into()).unwrap();
        assert_eq!(storage.poll_fence(&fence), Ok(false));
        storage.wait_fence(&fence).unwrap();
        assert_eq!(storage.poll_fence(&fence), Ok(true));
        format!("{fence:?}")
    });
    assert_eq!(events[0], events[1]);
}
