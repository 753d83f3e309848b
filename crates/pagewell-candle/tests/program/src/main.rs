//! Uses cudarc as candle does, and panics at the first thing that is wrong.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, result};

const MIB: usize = 1 << 20;

fn live() -> u64 {
    pagewell_candle::memory(0).unwrap().totals().number_allocs
}

fn address(slice: &CudaSlice<u8>) -> u64 {
    slice.device_ptr(slice.stream()).0
}

fn filled(stream: &Arc<CudaStream>, size: usize, byte: u8) -> CudaSlice<u8> {
    // SAFETY: every byte is written, in the stream's order.
    unsafe {
        let slice = stream.alloc(size).unwrap();
        result::memset_d8_async(address(&slice), byte, size, stream.cu_stream()).unwrap();
        slice
    }
}

fn holds(slice: &CudaSlice<u8>, byte: u8) -> bool {
    let bytes = slice.stream().clone_dtoh(slice).unwrap();
    slice.stream().synchronize().unwrap();
    bytes == vec![byte; slice.len()]
}

fn every_stream_is_served(context: &Arc<CudaContext>) {
    for stream in
        [context.default_stream(), context.per_thread_stream(), context.new_stream().unwrap()]
    {
        let first = filled(&stream, 3 * MIB, 1);
        let place = address(&first);
        assert!(live() == 1 && holds(&first, 1));
        drop(first);
        assert_eq!((live(), address(&filled(&stream, 3 * MIB, 2))), (0, place));
        drop(stream.null::<u8>().unwrap());
        // SAFETY: the work on it is done, and the slice no longer owns it.
        unsafe {
            let leaked = filled(&stream, MIB, 3).leak();
            stream.synchronize().unwrap();
            result::free_sync(leaked).unwrap();
        }
        assert_eq!(live(), 0);
    }
}

/// Each round, a new thread queues writes and frees the memory, which the first then asks for again.
fn a_free_on_another_thread_waits_for_that_threads_work(context: &Arc<CudaContext>) {
    let stream = context.per_thread_stream();
    for round in 0..80 {
        let old = filled(&stream, 16 * MIB, 0);
        stream.synchronize().unwrap();
        let (ready, freed) = std::sync::mpsc::channel();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                context.bind_to_thread().unwrap();
                for _ in 0..if round < 4 { 200 } else { 1 } {
                    // SAFETY: the slice owns the memory.
                    unsafe {
                        result::memset_d8_async(address(&old), 7, old.len(), stream.cu_stream())
                    }
                    .unwrap();
                }
                drop((old, filled(&stream, 256, 1)));
                ready.send(()).unwrap();
                stream.synchronize().unwrap();
            });
            freed.recv().unwrap();
            let new = filled(&stream, 16 * MIB, 9);
            context.synchronize().unwrap();
            assert!(holds(&new, 9));
        });
    }
    let unbound = filled(&stream, MIB, 0);
    std::thread::spawn(move || drop(unbound)).join().unwrap();
    assert_eq!((live(), context.check_err()), (0, Ok(())));
}

fn streams_come_and_go(context: &Arc<CudaContext>) {
    for _ in 0..50 {
        (0..100).for_each(|_| drop(filled(&context.new_stream().unwrap(), 1024, 1)));
        context.synchronize().unwrap();
    }
    // The manager has the last reference to this stream, and destroying it calls the manager again.
    let (memory, stream) = (pagewell_candle::memory(0).unwrap(), context.new_stream().unwrap());
    drop(filled(&stream, 1024, 1));
    memory.retire_stream(memory.register_stream(stream.into()).unwrap()).unwrap();
    memory.trim().unwrap();
    assert_eq!(memory.totals().bytes_reserved, 0);
}

fn a_graph_keeps_its_memory(context: &Arc<CudaContext>) {
    for (stream, ours) in [(context.new_stream().unwrap(), 1), (context.per_thread_stream(), 0)] {
        let (mut output, other) = (filled(&stream, MIB, 0), context.new_stream().unwrap());
        drop(filled(&other, 8 * MIB, 0));
        context.synchronize().unwrap();
        stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL).unwrap();
        let temporary = filled(&stream, MIB, 5);
        assert_eq!(live(), 1 + ours);
        stream.memcpy_dtod(&temporary, &mut output).unwrap();
        drop((temporary, other));
        let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_AUTO_FREE_ON_LAUNCH;
        let graph = stream.end_capture(flags).unwrap().unwrap();
        let bystanders = [(); 8].map(|()| filled(&stream, MIB, 6));
        pagewell_candle::memory(0).unwrap().trim().unwrap();
        graph.launch().unwrap();
        assert!(holds(&output, 5) && bystanders.iter().all(|slice| holds(slice, 6)));
    }
}

fn running_out_is_the_drivers_error(context: &Arc<CudaContext>) {
    let (memory, stream) = (pagewell_candle::memory(0).unwrap(), context.per_thread_stream());
    memory.set_limit(Some(64 << 20)).unwrap();
    let kept = filled(&stream, 40 * MIB, 4);
    for size in [40 * MIB, 65 * MIB] {
        assert_eq!(
            stream.alloc_zeros::<u8>(size).unwrap_err().0,
            CUresult::CUDA_ERROR_OUT_OF_MEMORY
        );
    }
    assert!(holds(&kept, 4));
}

fn main() {
    let context = CudaContext::new(0).unwrap();
    // SAFETY: each slice is used in the order of one stream at a time.
    unsafe { context.disable_event_tracking() };
    let early_stream = context.new_stream().unwrap();
    let early = filled(&early_stream, MIB, 8);
    pagewell_candle::install().and_then(|()| pagewell_candle::install()).unwrap();
    let late = filled(&early_stream, MIB, 9);
    assert!(live() == 1 && holds(&early, 8) && holds(&late, 9));
    drop((early, late));

    every_stream_is_served(&context);
    a_free_on_another_thread_waits_for_that_threads_work(&context);
    streams_come_and_go(&context);
    a_graph_keeps_its_memory(&context);
    running_out_is_the_drivers_error(&context);
    context.check_err().unwrap();
    println!("every check passed");
}
