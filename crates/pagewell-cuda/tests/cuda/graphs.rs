//! Graph capture.

use pagewell::{Error, MemoryConfiguration, Preset};
use pagewell_cuda::cudarc::driver::{PushKernelArg, sys};
use pagewell_cuda::{CudaBuffer, PoolStream};

use crate::gpu::{GRID, Gpu, MIB, address};

const WORDS: usize = 4 << 20;

fn fill(gpu: &Gpu, on: &PoolStream, to: &mut CudaBuffer<u32>, value: u32) {
    let words = to.len() as u64;
    // SAFETY: the arguments match the kernel's.
    unsafe {
        on.stream()
            .launch_builder(&gpu.kernel)
            .arg(to)
            .arg(&0u64)
            .arg(&words)
            .arg(&value)
            .arg(&0u32)
            .launch(GRID)
    }
    .unwrap();
}

#[test]
fn case_29_a_graphs_memory_is_untouched_until_the_graph_is_released() {
    let gpu = gpu!();
    for &preset in Preset::ALL {
        let pool = gpu.pool(preset);
        let on = pool.on(&gpu.stream()).unwrap();
        let (constant, mut output) =
            (on.alloc_from(&[3u32; 64]).unwrap(), on.alloc_zeros::<u32>(WORDS).unwrap());
        let capture = on.begin_capture().unwrap();
        for value in [5, 7] {
            let mut temporary = on.alloc_zeros::<u32>(WORDS).unwrap();
            fill(&gpu, &on, &mut temporary, value);
            on.stream().memcpy_dtod(&temporary, &mut output).unwrap();
        }
        on.stream().memcpy_dtod(&constant, &mut output.slice_mut(..64).unwrap()).unwrap();
        let graph = capture.finish().unwrap();
        assert_eq!(
            pool.memory().usage().total.bytes_pending,
            if preset == Preset::Direct { 32 * MIB } else { 16 * MIB }
        );
        drop(constant);

        let (small, mut large) =
            (on.alloc_from(&[8u32; 64]).unwrap(), on.alloc_zeros::<u32>(WORDS).unwrap());
        fill(&gpu, &on, &mut large, 9);
        pool.memory().trim().unwrap();
        (0..2).for_each(|_| graph.launch().unwrap());
        let read = |buffer: &CudaBuffer<u32>| on.stream().clone_dtoh(buffer).unwrap();
        assert!(
            read(&large) == vec![9; WORDS]
                && read(&output) == [vec![3; 64], vec![7; WORDS - 64]].concat(),
            "{preset}"
        );
        drop((graph, small, large, output));
        pool.memory().trim().unwrap();
        assert_eq!(pool.memory().usage().total.bytes_reserved, 0, "{preset}");
    }
}

#[test]
fn case_29_unprotected() {
    let gpu = gpu!();
    let (memory, stream) = (gpu.memory(Preset::Auto), gpu.stream());
    stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    gpu.fill(&stream, address(&memory.reserve(16 * MIB).unwrap()), 16 * MIB, 7, 0);
    let graph = stream
        .end_capture(sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH)
        .unwrap()
        .unwrap();
    let new = memory.reserve(16 * MIB).unwrap();
    gpu.fill(&stream, address(&new), 16 * MIB, 9, 0);
    graph.launch().unwrap();
    assert!(gpu.holds(&memory, &new, 7));
}

#[test]
fn case_30_a_request_at_the_limit_leaves_the_capture_valid() {
    let gpu = gpu!();
    for &preset in Preset::ALL {
        let pool = gpu.pool(MemoryConfiguration::from(preset).limit(100 * MIB));
        let on = pool.on(&gpu.stream()).unwrap();
        let mut output = on.alloc_zeros::<u32>(16).unwrap();
        drop(on.alloc_zeros::<u8>(60 << 20).unwrap());
        let capture = on.begin_capture().unwrap();
        let large = on.alloc_zeros::<u8>(70 << 20);
        assert!(matches!(large, Ok(_) | Err(Error::OutOfMemory(_))), "{preset}: {large:?}");
        pool.memory().trim().unwrap();
        fill(&gpu, &on, &mut output, 7);
        capture.finish().unwrap().launch().unwrap();
        assert_eq!(on.stream().clone_dtoh(&output).unwrap(), [7; 16], "{preset}");
    }
}

#[test]
fn a_dropped_capture_ends_and_holds_nothing() {
    let gpu = gpu!();
    let pool = gpu.pool(Preset::Auto);
    let on = pool.on(&gpu.stream()).unwrap();
    let capture = on.begin_capture().unwrap();
    drop(on.alloc_zeros::<u32>(WORDS).unwrap());
    drop(capture);
    on.stream().synchronize().unwrap();
    pool.memory().trim().unwrap();
    assert_eq!(pool.memory().usage().total.bytes_reserved, 0);
}
