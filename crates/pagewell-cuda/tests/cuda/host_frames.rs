//! Kernels and graphs on memory that lies on the host.

use pagewell::{MemoryConfiguration, Preset, Request};

use crate::gpu::{MIB, address};

#[test]
fn kernels_during_a_sleep_reach_what_is_kept_and_do_no_harm_to_the_rest() {
    let gpu = gpu!();
    let (memory, stream) = (gpu.memory(Preset::Auto), gpu.context.default_stream());
    let [from, to] = [(); 2].map(|()| memory.reserve(100 * MIB).unwrap());
    let cache = memory.reserve_with(Request::new(2054 * MIB).label("cache")).unwrap();
    gpu.fill(&stream, address(&from), from.len(), 5, 0);
    // SAFETY: nothing is launched during the sleep or the wake themselves.
    unsafe { memory.sleep(|_, label| label.is_none()) }.unwrap();
    gpu.fill(&stream, address(&cache), cache.len(), 9, 0);
    gpu.copy(&stream, address(&to), address(&from), to.len(), 50);
    memory.wake().unwrap();
    assert!(gpu.holds(&memory, &from, 5) && gpu.holds(&memory, &to, 5));
}

#[test]
fn whole_card_a_request_beyond_it_spills_and_a_kernel_can_still_be_loaded() {
    let gpu = gpu!();
    let (memory, stream) =
        (gpu.memory(MemoryConfiguration::new().spill(2 << 30)), gpu.context.default_stream());
    let most = memory.reserve(gpu.free_bytes() - (1 << 30)).unwrap();
    let over = memory.reserve(1200 * MIB).unwrap();
    let spilled = memory.totals().bytes_spilled;
    assert!((176 * MIB..800 * MIB).contains(&spilled), "{spilled}");
    crate::gpu::load_kernel(&gpu.context);
    gpu.fill(&stream, address(&over), over.len(), 3, 50);
    drop(most);
    // SAFETY: nothing is launched during the call.
    assert_eq!(unsafe { memory.restore() }, Ok(spilled));
    assert!(gpu.holds(&memory, &over, 3));
}

#[test]
fn a_graph_runs_wherever_its_memory_lies() {
    let gpu = gpu!();
    let pool = gpu.pool(MemoryConfiguration::new().limit(128 * MIB).spill(128 * MIB));
    let (on, words) = (pool.on(&gpu.stream()).unwrap(), 12 << 20);
    let constants = on.alloc_from(&vec![5u32; words]).unwrap();
    let mut output = on.alloc_zeros::<u32>(words).unwrap();
    let capture = on.begin_capture().unwrap();
    let mut temporary = on.alloc_zeros::<u32>(words).unwrap();
    gpu.work(on.stream(), &mut temporary, Some(&constants), 0, 0);
    on.stream().memcpy_dtod(&temporary, &mut output).unwrap();
    let (graph, memory) = (capture.finish().unwrap(), pool.memory());
    assert_eq!(memory.totals().bytes_spilled, 16 * MIB);
    memory.set_limit(None).unwrap();
    // SAFETY: the graph uses only the pool's memory, and nothing is launched during a move.
    unsafe {
        for round in 0..3 {
            on.stream().memset_zeros(&mut output).unwrap();
            graph.launch().unwrap();
            assert!(on.stream().clone_dtoh(&output).unwrap() == vec![5; words]);
            let moved = if round == 0 { memory.offload(|_, _| true) } else { memory.restore() };
            assert_eq!(moved, Ok([128 * MIB, 144 * MIB, 0][round]));
        }
    }
}
