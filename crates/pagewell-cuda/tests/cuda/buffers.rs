//! Typed and pinned buffers.

use std::sync::Arc;

use pagewell::{Error, MemoryConfiguration, Preset};
use pagewell_cuda::cudarc::driver::{CudaSlice, DevicePtr, PushKernelArg};
use pagewell_cuda::{CudaBuffer, CudaPool, CudaResource};

use crate::gpu::{GRID, MIB};

#[test]
fn case_31_copies_and_views_cover_the_requested_elements() {
    let gpu = gpu!();
    for &preset in Preset::ALL {
        let stream = gpu.stream();
        let on = gpu.pool(preset).on(&stream).unwrap();
        let values: Vec<u32> = (0..1000).collect();
        let mut buffer = on.alloc_from(&values).unwrap();
        assert_eq!(
            (buffer.len(), buffer.alloc_len(), buffer.is_empty(), buffer.device_ordinal()),
            (1000, 1024, false, 0)
        );
        assert_eq!(stream.clone_dtoh(&buffer).unwrap(), values);
        assert_eq!(
            stream.clone_dtoh(&buffer.slice(990..).unwrap().slice(5..).unwrap()).unwrap(),
            values[995..]
        );
        assert!(matches!(buffer.slice(..1001), Err(Error::OutOfBounds { .. })));
        // Once as it is, and once after cudarc has begun to track it.
        for value in [7u32, 8] {
            let (source, mut part) =
                (on.alloc_from(&[value; 4]).unwrap(), buffer.slice_mut(1..3).unwrap());
            let from = source.slice(2..).unwrap();
            // SAFETY: the arguments match the kernel's.
            unsafe {
                stream
                    .launch_builder(&gpu.kernel)
                    .arg(&mut part)
                    .arg(&from)
                    .arg(&2u64)
                    .arg(&0u32)
                    .arg(&0u32)
                    .launch(GRID)
            }
            .unwrap();
            assert_eq!(stream.clone_dtoh(&part).unwrap(), [value; 2]);
            let lent: &CudaSlice<u32> = buffer.inner();
            assert_eq!(
                (lent.len(), &stream.clone_dtoh(lent).unwrap()[..4]),
                (1000, &[0, value, value, 3][..])
            );
        }
        drop(buffer);
        assert_eq!(on.pool().memory().usage().total.number_allocs, 0);
        assert!(stream.clone_dtoh(&on.alloc_zeros::<u32>(1000).unwrap()).unwrap() == [0; 1000]);
        assert!(on.alloc_zeros::<f64>(0).unwrap().is_empty());
        assert!(matches!(on.alloc_zeros::<u64>(usize::MAX / 4), Err(Error::TooLarge { .. })));
    }
}

#[test]
fn a_cuda_slice_becomes_an_unpooled_buffer() {
    let gpu = gpu!();
    let stream = gpu.stream();
    let before = Arc::strong_count(&stream);
    let buffer = CudaBuffer::from(stream.clone_htod(&[1i16, 2, 3]).unwrap());
    assert_eq!(stream.clone_dtoh(&buffer).unwrap(), [1, 2, 3]);
    assert_eq!(
        format!("{buffer:?}"),
        r#"CudaBuffer { element: "i16", len: 3, alloc_len: 3, device: 0, pooled: false }"#
    );
    drop(buffer);
    assert_eq!(Arc::strong_count(&stream), before);
}

#[test]
fn a_copy_on_another_stream_needs_no_call_of_ours() {
    let gpu = gpu!();
    for registered in [true, false] {
        let (pool, a, b) = (gpu.pool(Preset::Auto), gpu.stream(), gpu.stream());
        let (on_a, _on_b) = (pool.on(&a).unwrap(), registered.then(|| pool.on(&b).unwrap()));
        let (old, mut seen) =
            (on_a.alloc_zeros::<u32>(1 << 20).unwrap(), b.alloc_zeros::<u32>(1 << 20).unwrap());
        gpu.fill(&a, old.device_ptr(&a).0, 4 * MIB, 7, 30);
        gpu.fill(&b, 0, 0, 0, 90);
        b.memcpy_dtod(&old, &mut seen).unwrap();
        drop(old);
        let _new = on_a.alloc_zeros::<u32>(1 << 20).unwrap();
        assert!(b.clone_dtoh(&seen).unwrap() == vec![7; 1 << 20], "registered: {registered}");
    }
}

#[test]
fn launches_on_other_streams_need_no_call_of_ours() {
    let gpu = gpu!();
    for registered in [true, false] {
        let (pool, a, b) = (gpu.pool(Preset::Auto), gpu.stream(), gpu.stream());
        let (on_a, _on_b) = (pool.on(&a).unwrap(), registered.then(|| pool.on(&b).unwrap()));
        let [mut old, mut seen] = [(); 2].map(|()| on_a.alloc_zeros::<u32>(1 << 20).unwrap());
        gpu.work(&a, &mut old, None, 7, 30);
        gpu.work(&b, &mut seen, Some(&old), 0, 60);
        drop(old);
        let _new = on_a.alloc_zeros::<u32>(1 << 20).unwrap();
        assert!(a.clone_dtoh(&seen).unwrap() == vec![7; 1 << 20], "registered: {registered}");
    }
}

/// Each `CudaContext` counts its own streams, and tracks events only once it has several.
#[test]
fn launches_are_ordered_when_the_pool_was_made_from_another_wrapper_of_the_context() {
    let gpu = gpu!();
    let pool = CudaPool::new(&pagewell_cuda::context(0).unwrap(), Preset::Auto).unwrap();
    let (a, b) = (gpu.stream(), gpu.stream());
    let on_a = pool.on(&a).unwrap();
    let [mut old, mut seen] = [(); 2].map(|()| on_a.alloc_zeros::<u32>(1 << 20).unwrap());
    gpu.work(&a, &mut old, None, 7, 30);
    gpu.work(&b, &mut seen, Some(&old), 0, 60);
    drop(old);
    let _new = on_a.alloc_zeros::<u32>(1 << 20).unwrap();
    assert!(a.clone_dtoh(&seen).unwrap() == vec![7; 1 << 20]);
}

/// cudarc's own event covers only the latest read.
#[test]
fn memory_waits_for_a_slow_reader_that_was_not_the_last() {
    let gpu = gpu!();
    let pool = gpu.pool(Preset::Auto);
    let [a, b] = [(); 2].map(|()| pool.on(&gpu.stream()).unwrap());
    let [mut slow, mut quick] = [(); 2].map(|()| a.alloc_zeros::<u32>(1 << 20).unwrap());
    let old = a.alloc_from(&vec![7u32; 1 << 20]).unwrap();
    gpu.work(b.stream(), &mut slow, Some(&old), 0, 60);
    gpu.work(a.stream(), &mut quick, Some(&old), 0, 0);
    drop(old);
    let _new = a.alloc_zeros::<u32>(1 << 20).unwrap();
    assert!(a.stream().clone_dtoh(&slow).unwrap() == vec![7; 1 << 20]);
}

#[test]
fn use_on_orders_a_kernel_that_is_given_the_bare_address() {
    let gpu = gpu!();
    let pool = gpu.pool(Preset::Auto);
    let [a, b] = [(); 2].map(|()| pool.on(&gpu.stream()).unwrap());
    let (mut source, seen) =
        (a.alloc_zeros::<u32>(1024).unwrap(), b.alloc_zeros::<u32>(1024).unwrap());
    let (from, to) = (source.device_ptr(b.stream()).0, seen.device_ptr(b.stream()).0);
    for value in 1..3 {
        gpu.work(a.stream(), &mut source, None, value, 30);
        source.use_on(&b).unwrap();
        gpu.copy(b.stream(), to, from, 4096, 0);
        assert_eq!(b.stream().clone_dtoh(&seen).unwrap(), [value; 1024]);
    }
}

#[test]
fn without_event_tracking_use_on_orders_a_launch_on_another_stream() {
    let gpu = gpu!();
    let context = pagewell_cuda::context(0).unwrap();
    // SAFETY: nothing here relies on cudarc's events.
    unsafe { context.disable_event_tracking() };
    let pool = CudaPool::new(&context, Preset::Auto).unwrap();
    let [a, b] = [(); 2].map(|()| pool.on(&context.new_stream().unwrap()).unwrap());
    let (mut old, mut seen) = (a.alloc_zeros::<u32>(1024).unwrap(), b.alloc_zeros(1024).unwrap());
    gpu.work(a.stream(), &mut old, None, 7, 30);
    old.use_on(&b).unwrap();
    gpu.work(b.stream(), &mut seen, Some(&old), 0, 60);
    let stranger = CudaPool::new(&context, Preset::Auto).unwrap();
    let [_, stranger] = [&a, &b].map(|it| stranger.on(it.stream()).unwrap());
    assert_eq!(old.use_on(&stranger), Err(Error::UnknownStream));
    drop(old);
    let _new = a.alloc_zeros::<u32>(1024).unwrap();
    assert_eq!(b.stream().clone_dtoh(&seen).unwrap(), [7; 1024]);
}

#[test]
fn a_copy_from_a_slice_of_pinned_memory_reads_the_old_bytes() {
    let gpu = gpu!();
    let (pool, stream) = (gpu.pool(Preset::Auto), gpu.stream());
    let mut device = pool.on(&stream).unwrap().alloc_zeros::<u32>(4096).unwrap();
    for by_pointer in [false, true] {
        let old = pool.pinned_from(&[7u32; 4096]).unwrap();
        stream.memset_zeros(&mut device).unwrap();
        gpu.fill(&stream, 0, 0, 0, 60);
        match by_pointer {
            true => {
                gpu.copy(&stream, device.device_ptr(&stream).0, old.as_ptr() as u64, 4 * 4096, 0)
            }
            false => stream.memcpy_htod(old.as_slice().unwrap(), &mut device).unwrap(),
        }
        drop(old);
        let _new = pool.pinned_from(&[9u32; 4096]).unwrap();
        assert!(stream.clone_dtoh(&device).unwrap() == [7; 4096], "by pointer: {by_pointer}");
    }
}

#[test]
fn a_dropped_stream_is_retired_and_its_memory_moves_safely() {
    let gpu = gpu!();
    let (pool, last) = (gpu.pool(MemoryConfiguration::new().limit(8 * MIB)), gpu.stream());
    for _ in 0..5 {
        let stream = gpu.stream();
        let buffer = pool.on(&stream).unwrap().alloc_zeros::<u32>(2 << 20).unwrap();
        gpu.fill(&stream, buffer.device_ptr(&stream).0, 8 * MIB, 7, 20);
        drop(buffer);
        assert_eq!(Arc::strong_count(&stream), 1);
    }
    let buffer = pool.on(&last).unwrap().alloc_zeros::<u32>(2 << 20).unwrap();
    gpu.context.synchronize().unwrap();
    assert!(last.clone_dtoh(&buffer).unwrap() == vec![0; 2 << 20]);
}

#[test]
fn pinned_memory_is_pooled_and_never_reused_under_a_copy() {
    let gpu = gpu!();
    let (pool, stream) = (gpu.pool(Preset::Auto), gpu.stream());
    let on = pool.on(&stream).unwrap();
    let mut device = on.alloc_zeros::<u32>(4096).unwrap();
    gpu.fill(&stream, 0, 0, 0, 60);
    stream.memcpy_htod(&pool.pinned_from(&[7u32; 4096]).unwrap(), &mut device).unwrap();
    let mut back = pool.pinned_from(&[9u32; 4096]).unwrap();
    stream.memcpy_dtoh(&device, &mut back).unwrap();
    assert_eq!(back.as_slice().unwrap(), [7; 4096]);
    drop(back);
    stream.synchronize().unwrap();
    let created = pool.memory().usage().activity.pages_created;
    (0..100).for_each(|_| {
        assert_eq!(pool.pinned_zeros::<u32>(4096).unwrap().as_mut_slice().unwrap(), [0; 4096])
    });
    assert_eq!(pool.memory().usage().activity.pages_created, created);
}

#[test]
fn the_shared_pool_is_configurable_until_its_first_use() {
    let gpu = gpu!();
    CudaPool::configure_shared(0, MemoryConfiguration::new().limit(64 * MIB)).unwrap();
    let _held = CudaPool::shared(&gpu.context).unwrap().memory().reserve(MIB).unwrap();
    let usage = CudaPool::shared(&pagewell_cuda::context(0).unwrap()).unwrap().memory().usage();
    assert_eq!((usage.limit, usage.total.bytes_in_use), (Some(64 * MIB), MIB));
    let raw = pagewell_cuda::raw::RawPool::shared(0).unwrap().memory();
    assert_eq!((raw.limit(), raw.totals().bytes_in_use), (Some(64 * MIB), MIB));
    assert!(matches!(CudaPool::configure_shared(0, Preset::Direct), Err(Error::InvalidState(_))));
}

#[test]
fn foreign_memory_is_dropped_only_after_its_work() {
    let gpu = gpu!();
    let (memory, stream) = (gpu.memory(Preset::Auto), gpu.context.default_stream());
    let owner = Arc::new(stream.clone_htod(&[5u32; 256]).unwrap());
    let address = owner.device_ptr(&stream).0;
    // SAFETY: the handle keeps `owner`.
    let handle =
        unsafe { memory.adopt(CudaResource::from_raw(address, 1024), 1024, owner.clone()) }
            .unwrap();
    assert!(gpu.holds(&memory, &handle, 5));
    gpu.fill(&stream, address, 1024, 6, 60);
    drop(handle);
    assert_eq!(Arc::strong_count(&owner), 2);
    memory.trim().unwrap();
    assert_eq!((Arc::strong_count(&owner), memory.usage().total.peak_bytes_reserved), (1, 0));
}
