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
fn a_launch_on_another_stream_is_ordered_by_use_on() {
    let gpu = gpu!();
    let (pool, a, b) = (gpu.pool(Preset::Auto), gpu.stream(), gpu.stream());
    let (on_a, on_b) = (pool.on(&a).unwrap(), pool.on(&b).unwrap());
    let mut buffer = on_a.alloc_zeros::<u32>(1024).unwrap();
    gpu.fill(&a, buffer.device_ptr(&a).0, 4096, 7, 60);
    buffer.use_on(&on_b).unwrap();
    // SAFETY: the arguments match the kernel's.
    unsafe {
        b.launch_builder(&gpu.kernel)
            .arg(&mut buffer)
            .arg(&0u64)
            .arg(&1024u64)
            .arg(&9u32)
            .arg(&20u32)
            .launch(GRID)
    }
    .unwrap();
    assert_eq!(a.clone_dtoh(&buffer).unwrap(), [9; 1024]);
    assert_eq!(buffer.use_on(&gpu.pool(Preset::Auto).on(&b).unwrap()), Err(Error::UnknownStream));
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
