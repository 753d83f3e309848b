//! Graph capture.

use std::sync::Arc;

use pagewell::{Error, GraphPool, MemoryConfiguration, Preset};
use pagewell_cuda::cudarc::driver::{DriverError, sys};
use pagewell_cuda::{CudaBuffer, PoolStream, PooledGraph};

use crate::gpu::{Gpu, MIB, address};

const WORDS: usize = 4 << 20;

fn fill(gpu: &Gpu, on: &PoolStream, to: &mut CudaBuffer<u32>, value: u32) {
    gpu.work(on.stream(), to, None, value, 0);
}

fn launch(graph: &PooledGraph) {
    // SAFETY: the graphs here use only the pool's memory, and none of it is borrowed at a launch.
    unsafe { graph.launch() }.unwrap();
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
        (0..2).for_each(|_| launch(&graph));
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
        launch(&capture.finish().unwrap());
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

/// Makes the work that follows on the stream late.
fn delay(gpu: &Gpu, on: &PoolStream) {
    gpu.fill(on.stream(), 0, 0, 0, 30);
}

#[test]
fn the_host_and_other_streams_wait_for_every_launch() {
    let gpu = gpu!();
    let pool = gpu.pool(Preset::Auto);
    let (on, other) = (pool.on(&gpu.stream()).unwrap(), pool.on(&gpu.stream()).unwrap());
    let (mut input, mut result) =
        (pool.pinned_zeros::<u32>(64).unwrap(), pool.pinned_zeros(64).unwrap());
    let mut output = on.alloc_zeros::<u32>(64).unwrap();
    let capture = on.begin_capture().unwrap();
    delay(&gpu, &on);
    on.stream().memcpy_htod(&input, &mut output).unwrap();
    on.stream().memcpy_dtoh(&output, &mut result).unwrap();
    let graph = capture.finish().unwrap();
    for round in 1..4 {
        input.as_mut_slice().unwrap().fill(round);
        launch(&graph);
        assert_eq!(result.as_slice().unwrap(), [round; 64]);

        input.as_mut_slice().unwrap().fill(!round);
        launch(&graph);
        assert_eq!(other.stream().clone_dtoh(&output).unwrap(), [!round; 64]);
    }
}

#[test]
fn borrowed_data_is_never_read_after_the_call() {
    let gpu = gpu!();
    let pool = gpu.pool(Preset::Auto);
    let on = pool.on(&gpu.stream()).unwrap();
    let mut pinned = pool.pinned_from(&vec![1u32; WORDS]).unwrap();
    drop(on.alloc_zeros::<u32>(WORDS).unwrap());
    delay(&gpu, &on);
    let copy = on.alloc_from(pinned.as_slice().unwrap()).unwrap();
    pinned.as_mut_slice().unwrap().fill(2);
    assert!(on.stream().clone_dtoh(&copy).unwrap() == vec![1; WORDS]);

    let _capture = on.begin_capture().unwrap();
    assert!(matches!(on.alloc_from(&[1u32]), Err(Error::InvalidState(_))));
}

#[test]
fn a_failed_finish_ends_the_capture_and_a_stream_dropped_in_it_is_retired() {
    let gpu = gpu!();
    let (pool, side) = (gpu.pool(Preset::Auto), gpu.stream());
    let (on, on_side) = (pool.on(&gpu.stream()).unwrap(), pool.on(&side).unwrap());
    let capture = on.begin_capture().unwrap();
    drop(on_side);
    gpu.context.record_err::<()>(Err(DriverError(sys::CUresult::CUDA_ERROR_INVALID_VALUE)));
    assert!(capture.finish().is_err());
    assert_eq!(Arc::strong_count(&side), 1);
    assert_eq!(on.stream().clone_dtoh(&on.alloc_from(&[4u32]).unwrap()).unwrap(), [4]);
}

#[test]
fn a_pinned_buffer_of_one_graph_can_be_used_while_another_is_captured() {
    let gpu = gpu!();
    let pool = gpu.pool(Preset::Auto);
    let on = pool.on(&gpu.stream()).unwrap();
    let (mut input, mut output) =
        (pool.pinned_zeros::<u32>(64).unwrap(), on.alloc_zeros::<u32>(64).unwrap());
    let mut graphs = Vec::new();
    for round in 1..3 {
        let capture = on.begin_capture().unwrap();
        input.as_mut_slice().unwrap().fill(round);
        on.stream().memcpy_htod(&input, &mut output).unwrap();
        graphs.push(capture.finish().unwrap());
        launch(&graphs[graphs.len() - 1]);
        assert_eq!(on.stream().clone_dtoh(&output).unwrap(), [round; 64]);
    }
}

#[test]
fn an_included_stream_follows_each_launch() {
    let gpu = gpu!();
    let pool = gpu.pool(Preset::Auto);
    let (on, side) = (pool.on(&gpu.stream()).unwrap(), pool.on(&gpu.stream()).unwrap());
    let mut output = side.alloc_zeros::<u32>(64).unwrap();
    let capture = on.begin_capture().unwrap();
    capture.include(&side).unwrap();
    side.stream().join(on.stream()).unwrap();
    delay(&gpu, &side);
    fill(&gpu, &side, &mut output, 7);
    on.stream().join(side.stream()).unwrap();
    let graph = capture.finish().unwrap();
    launch(&graph);
    assert_eq!(side.stream().clone_dtoh(&output).unwrap(), [7; 64]);
}

#[test]
fn without_event_tracking_a_buffer_of_another_stream_can_be_captured() {
    let gpu = gpu!();
    let context = pagewell_cuda::context(0).unwrap();
    // SAFETY: nothing here relies on cudarc's events.
    unsafe { context.disable_event_tracking() };
    let pool = pagewell_cuda::CudaPool::new(&context, Preset::Auto).unwrap();
    let [loader, on] = [(); 2].map(|()| pool.on(&context.new_stream().unwrap()).unwrap());
    let (weights, mut output) =
        (loader.alloc_from(&[3u32; 64]).unwrap(), on.alloc_zeros::<u32>(64).unwrap());
    weights.use_on(&on).unwrap();
    let capture = on.begin_capture().unwrap();
    on.stream().memcpy_dtod(&weights, &mut output).unwrap();
    let graph = capture.finish().unwrap();
    drop(weights);
    let _next = loader.alloc_from(&[9u32; 64]).unwrap();
    gpu.context.synchronize().unwrap();
    launch(&graph);
    assert_eq!(on.stream().clone_dtoh(&output).unwrap(), [3; 64]);
}

#[test]
fn a_graph_is_ordered_with_other_streams_work_on_its_buffers_and_keeps_them() {
    let gpu = gpu!();
    let pool = gpu.pool(Preset::Auto);
    let [loader, on] = [(); 2].map(|()| pool.on(&gpu.stream()).unwrap());
    let [mut input, mut output] = [(); 2].map(|()| loader.alloc_zeros::<u32>(WORDS).unwrap());
    let unused = on.alloc_zeros::<u32>(WORDS).unwrap();
    let capture = on.begin_capture().unwrap();
    gpu.work(on.stream(), &mut output, Some(&input), 0, 30);
    drop(unused);
    let graph = capture.finish().unwrap();
    for round in 1..4 {
        gpu.work(loader.stream(), &mut input, None, round, 60);
        launch(&graph);
        gpu.work(loader.stream(), &mut input, None, 99, 0);
        assert!(loader.stream().clone_dtoh(&output).unwrap() == vec![round; WORDS]);
    }
    drop(input);
    let _new = loader.alloc_zeros::<u32>(WORDS).unwrap();
    launch(&graph);
    assert!(loader.stream().clone_dtoh(output.inner()).unwrap() == vec![99; WORDS]);
}

#[test]
fn the_streams_of_a_capture_are_ordered_by_their_buffers() {
    let gpu = gpu!();
    let pool = gpu.pool(Preset::Auto);
    let [on, side] = [(); 2].map(|()| pool.on(&gpu.stream()).unwrap());
    let mut output = on.alloc_zeros::<u32>(WORDS).unwrap();
    let capture = on.begin_capture().unwrap();
    capture.include(&side).unwrap();
    side.stream().join(on.stream()).unwrap();
    let mut temporary = on.alloc_zeros::<u32>(WORDS).unwrap();
    gpu.work(on.stream(), &mut temporary, None, 7, 30);
    gpu.work(side.stream(), &mut output, Some(&temporary), 0, 10);
    drop(temporary);
    fill(&gpu, &on, &mut on.alloc_zeros::<u32>(WORDS).unwrap(), 9);
    on.stream().join(side.stream()).unwrap();
    launch(&capture.finish().unwrap());
    assert!(on.stream().clone_dtoh(&output).unwrap() == vec![7; WORDS]);
}

#[test]
fn two_captures_can_read_one_buffer_and_one_may_be_of_the_per_thread_stream() {
    let gpu = gpu!();
    let pool = gpu.pool(Preset::Auto);
    let (home, on) =
        (pool.on(&gpu.stream()).unwrap(), pool.on(&gpu.context.per_thread_stream()).unwrap());
    let weights = home.alloc_from(&[3u32; 64]).unwrap();
    let [mut first, mut second] = [&home, &on].map(|it| it.alloc_zeros::<u32>(64).unwrap());
    let captures = [&home, &on].map(|it| it.begin_capture().unwrap());
    home.stream().memcpy_dtod(&weights, &mut first).unwrap();
    on.stream().memcpy_dtod(&weights, &mut second).unwrap();
    let [home_graph, graph] = captures.map(|it| it.finish().unwrap());
    launch(&home_graph);
    drop((home_graph, weights));
    let _next = home.alloc_from(&[9u32; 64]).unwrap();
    gpu.context.synchronize().unwrap();
    launch(&graph);
    assert_eq!([&first, &second].map(|it| on.stream().clone_dtoh(it).unwrap()), [[3; 64]; 2]);
}

#[test]
fn a_capture_that_the_pool_does_not_know_gets_an_error_and_no_memory() {
    let gpu = gpu!();
    let on = gpu.pool(Preset::Auto).on(&gpu.stream()).unwrap();
    on.stream().begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).unwrap();
    let error = on.alloc_zeros::<u32>(1).unwrap_err();
    let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    on.stream().end_capture(flags).unwrap();
    assert!(error.to_string().contains("`PoolStream::begin_capture`"), "{error}");
}

#[test]
fn a_capture_that_allocates_nothing_survives_another_pools_miss_on_another_thread() {
    let gpu = gpu!();
    let (on, memory) =
        (gpu.pool(Preset::Auto).on(&gpu.stream()).unwrap(), gpu.memory(Preset::Auto));
    let transient = memory.register_stream(pagewell_cuda::Stream::transient()).unwrap();
    let miss = || {
        drop(memory.reserve_with(pagewell::Request::new(64 * MIB).on(transient)).unwrap());
        memory.reserve(64 * MIB).unwrap()
    };
    let mut kept = Vec::new();
    let mut miss_elsewhere = || kept.push(std::thread::scope(|it| it.spawn(miss).join().unwrap()));

    // Nobody is told of this one.
    on.stream().begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
    miss_elsewhere();
    let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
    on.stream().end_capture(flags).unwrap();

    pagewell_cuda::captures_are_announced(true);
    let capture = on.begin_capture().unwrap();
    miss_elsewhere();
    let finished = capture.finish();
    pagewell_cuda::captures_are_announced(false);
    assert!(finished.is_ok());
}

/// Passes `value` through three temporaries of 10 MiB for each of `batch`, and returns the last words.
fn relay(gpu: &Gpu, on: &PoolStream, batch: usize, value: u32) -> CudaBuffer<u32> {
    let zeros = || on.alloc_zeros::<u32>(batch * (10 << 18)).unwrap();
    let [mut first, mut second, mut third] = [(); 3].map(|()| zeros());
    fill(gpu, on, &mut first, value);
    on.stream().memcpy_dtod(&first, &mut second).unwrap();
    on.stream().memcpy_dtod(&second, &mut third).unwrap();
    let mut output = on.alloc_zeros::<u32>(256).unwrap();
    on.stream().memcpy_dtod(&third.slice(third.len() - 256..).unwrap(), &mut output).unwrap();
    output
}

#[test]
fn case_51_sixteen_graphs_hold_what_the_largest_does_and_give_the_eager_results() {
    let gpu = gpu!();
    for preset in [Preset::Auto, Preset::Sliced] {
        let (pool, shared) = (gpu.pool(preset), GraphPool::new());
        let (on, mut held) = (pool.on(&gpu.stream()).unwrap(), Vec::new());
        let capture = |batch: usize| {
            let capture = on.begin_capture_in(&shared).unwrap();
            let output = relay(&gpu, &on, batch, batch as u32);
            held.push(pool.memory().totals().bytes_reserved);
            (batch, capture.finish().unwrap(), output)
        };
        let graphs: Vec<_> = (1..=16).rev().map(capture).collect();
        println!("{preset}: one graph holds {} MiB, and sixteen {}", held[0] / MIB, held[15] / MIB);
        assert!(held[0] >= 480 * MIB && held[15] <= held[0] + held[0] / 10, "{preset}: {held:?}");
        for (batch, graph, output) in (0..32).map(|turn| &graphs[turn * 7 % 16]) {
            launch(graph);
            let eager = relay(&gpu, &on, *batch, *batch as u32);
            let [replayed, eager] = [output, &eager].map(|it| on.stream().clone_dtoh(it).unwrap());
            assert!(replayed == eager && eager == [*batch as u32; 256], "{preset}: {batch}");
        }
        drop(graphs);
        pool.memory().trim().unwrap();
        assert_eq!(pool.memory().totals().bytes_reserved, 0, "{preset}");
    }
}
