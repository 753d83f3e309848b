//! A hit costs no heap allocation, and no storage or fence call.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use pagewell::config::Period;
use pagewell::{Lifetime, MemoryKind, Request};

use crate::support::*;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call goes on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Runs a mixed workload, and checks each reserve that the manager counts as a hit.
fn check_hits<const STREAMS: usize>(config: pagewell::MemoryConfiguration) {
    let (device, memory) = sim(config.clone().cleanup(Period::Never));
    let (streams, mut random) = (streams::<STREAMS>(&memory), Random(1));
    let (mut live, mut hits) = (Vec::with_capacity(64), 0);
    for turn in 0..1500 {
        let request = Request::new(random.size(23)).on(streams[turn % STREAMS].0);
        let request = match turn % 7 {
            0 => request.label("scores"),
            1 => request.align(4096),
            2 => request.lifetime(Lifetime::Persistent),
            3 => request.kind(MemoryKind::new(3)),
            _ => request,
        };
        let (counted, calls) = (memory.usage().total.hits, device.stats());
        let before = ALLOCATIONS.get();
        let handle = memory.reserve_with(request).unwrap();
        let reserving = ALLOCATIONS.get() - before;
        if memory.usage().total.hits > counted {
            assert_eq!((reserving, device.stats()), (0, calls), "{config:?}: {request:?}");
            hits += 1;
        }
        let (before, calls) = (ALLOCATIONS.get(), device.stats());
        drop((handle.clone(), handle.bind(), handle.slice(..).unwrap()));
        live.push(handle);
        if live.len() > 40 {
            drop(random.take(&mut live));
        }
        assert_eq!((ALLOCATIONS.get(), device.stats()), (before, calls), "{config:?}");
    }
    assert!(hits > 300, "{config:?} had only {hits} hits");
}

#[test]
fn a_hit_and_a_free_touch_neither_the_heap_nor_the_device() {
    for preset in POOLING {
        check_hits::<1>(config(preset));
        check_hits::<2>(config(preset));
    }
    check_hits::<1>(config(pagewell::Preset::Exclusive).max_cached(GIB));
}

#[test]
fn the_allocator_counts() {
    let before = ALLOCATIONS.get();
    drop(std::hint::black_box(Box::new(1)));
    assert_eq!(ALLOCATIONS.get(), before + 1);
}
