//! Idle cleanup beside work on the device, and beside captures that nobody announces.

use std::thread::sleep;
use std::time::{Duration, Instant};

use pagewell::{MemoryConfiguration, Request, StreamId};
use pagewell_cuda::Stream;
use pagewell_cuda::cudarc::driver::sys::{self, CUstreamCaptureMode};

use crate::gpu::{MIB, address, is_second_process, second_process};

fn restless() -> MemoryConfiguration {
    MemoryConfiguration::new().cleanup_idle(Some(Duration::from_millis(1)))
}

/// Other tests announce their captures, so these run in a process of their own.
fn is_alone() -> bool {
    is_second_process() || {
        assert!(second_process().status().unwrap().success());
        false
    }
}

#[test]
fn memory_goes_back_after_the_work_of_its_stream_and_no_sooner() {
    let gpu = gpu!();
    if !is_alone() {
        return;
    }
    let (memory, own) = (gpu.memory(restless()), gpu.stream());
    let id = memory.register_stream(own.clone().into()).unwrap();
    let announcing = gpu.stream();
    let announcing_id =
        memory.register_stream(Stream::from(announcing.clone()).announcing_captures()).unwrap();
    // A stream that can be captured is fenced only under its own promise, or that of the process.
    for (id, stream, all_are_announced) in [
        (StreamId::DEFAULT, gpu.context.default_stream(), false),
        (announcing_id, announcing, false),
        (id, own, true),
    ] {
        pagewell_cuda::captures_are_announced(all_are_announced);
        let handle = memory.reserve_with(Request::new(64 * MIB).on(id)).unwrap();
        let began = Instant::now();
        gpu.fill(&stream, address(&handle), handle.len(), 1, 400);
        drop(handle);
        while memory.totals().bytes_reserved > 0 {
            assert!(began.elapsed().as_secs() < 20, "it never went back");
            sleep(Duration::from_millis(1));
        }
        assert!(began.elapsed().as_millis() >= 400);
        gpu.context.synchronize().unwrap();
    }
}

#[test]
fn captures_that_begin_at_any_moment_survive() {
    let gpu = gpu!();
    if !is_alone() {
        return;
    }
    let (mut blocking, mut graph) = (std::ptr::null_mut(), std::ptr::null_mut());
    // SAFETY: the pointers are to locals, and the stream is never destroyed.
    unsafe {
        gpu.context.bind_to_thread().unwrap();
        sys::cuStreamCreate(&mut blocking, 0).result().unwrap();
        let mut releases = 0;
        for _ in 0..300 {
            let memory = gpu.memory(restless());
            let id = memory.register_stream(Stream::from_raw(blocking.cast()));
            drop(
                [StreamId::DEFAULT, id.unwrap()]
                    .map(|id| memory.reserve_with(Request::new(64 * MIB).on(id))),
            );
            let began = Instant::now();
            while began.elapsed().as_millis() < 10 {
                let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
                sys::cuStreamBeginCapture_v2(blocking, mode).result().unwrap();
                sys::cuStreamEndCapture(blocking, &mut graph).result().unwrap();
                sys::cuGraphDestroy(graph).result().unwrap();
            }
            releases += memory.usage().activity.pages_released;
        }
        assert!(releases > 0, "the thread never got between two captures");
    }
}
