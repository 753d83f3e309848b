//! A thread that ends with work on its per-thread stream.
//!
//! This has a process to itself. In one that has done much other work, driver 580 can hang in its own
//! clean-up at the end of such a thread, even one that makes no call to pagewell.

#[macro_use]
#[path = "cuda/gpu.rs"]
#[expect(dead_code, reason = "the other tests use the rest")]
mod gpu;

use pagewell::{MemoryConfiguration, Preset, Request};

use crate::gpu::{MIB, address, launch};

const SIZE: u64 = 8 * MIB;
const DELAY: u32 = 60;

#[test]
fn another_threads_per_thread_stream_is_fenced_even_after_the_thread_has_ended() {
    let gpu = gpu!();
    for &preset in Preset::ALL {
        let (memory, second) =
            (gpu.memory(MemoryConfiguration::from(preset).limit(SIZE)), gpu.stream());
        let (context, kernel, on_second) = (
            gpu.context.clone(),
            gpu.kernel.clone(),
            memory.register_stream(second.clone().into()).unwrap(),
        );
        let work = || {
            let stream = context.per_thread_stream();
            let old = memory
                .reserve_with(
                    Request::new(SIZE).on(memory.register_stream(stream.clone().into()).unwrap()),
                )
                .unwrap();
            launch(&kernel, &stream, (address(&old), 0), SIZE, 7, DELAY);
        };
        std::thread::scope(|scope| scope.spawn(work).join().unwrap());
        let new = memory.reserve_with(Request::new(SIZE).on(on_second)).unwrap();
        gpu.fill(&second, address(&new), SIZE, 9, 0);
        assert!(gpu.holds(&memory, &new, 9), "{preset}");
    }
}
