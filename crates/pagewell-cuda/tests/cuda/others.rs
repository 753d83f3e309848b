//! Other processes, other contexts, and a driver that refuses or fails.

use pagewell::storage::StorageError;
use pagewell::{ComputeStorage, Error, MemoryKind, MemoryManagement, Preset};
use pagewell_cuda::cudarc::driver::{CudaContext, sys};
use pagewell_cuda::{CudaStorage, Stream};

use crate::gpu::{MIB, address, is_second_process, launch, load_kernel, second_process};

#[test]
#[cfg(unix)]
fn a_second_process_reads_and_writes_what_is_shareable() {
    use std::io::{Read, Write};
    use std::os::fd::{AsFd, OwnedFd};
    use std::os::unix::net::UnixStream;

    const WORDS: [usize; 5] = [0, 100, 50_000, 3 << 20, 40 << 20];
    let gpu = gpu!();
    if is_second_process() {
        let mut socket: UnixStream = std::io::stdin().as_fd().try_clone_to_owned().unwrap().into();
        let on = gpu.pool(Preset::Auto).on(&gpu.stream()).unwrap();
        for words in WORDS.repeat(2) {
            // SAFETY: the first process keeps its share until it reads the byte below.
            let mut opened = unsafe { on.open_shared::<u32>(&socket) }.unwrap();
            assert!(on.stream().clone_dtoh(&opened).unwrap() == vec![7; words]);
            if words > 0 {
                on.stream().memcpy_htod(&vec![8; words], &mut opened).unwrap();
            }
            drop(opened);
            on.pool().memory().trim().unwrap();
            socket.write_all(b".").unwrap();
        }
        return;
    }
    let (mut near, far) = UnixStream::pair().unwrap();
    let mut second = second_process().stdin(OwnedFd::from(far)).spawn().unwrap();
    for preset in [Preset::Auto, Preset::Sliced] {
        let on = gpu.pool(preset).on(&gpu.stream()).unwrap();
        let mut neighbours = vec![on.alloc_from(&vec![1u32; 9 << 20]).unwrap()];
        for words in WORDS {
            neighbours.push(on.alloc_from(&[1; 300]).unwrap());
            assert!(matches!(neighbours[0].share(), Err(Error::InvalidState(_))));
            let mut buffer = on.alloc_shareable::<u32>(words).unwrap();
            assert!(on.stream().clone_dtoh(&buffer).unwrap() == vec![0; words]);
            if words > 0 {
                on.stream().memcpy_htod(&vec![7; words], &mut buffer).unwrap();
            }
            let share = buffer.share().unwrap();
            share.send(&near).unwrap();
            near.read_exact(&mut [0]).unwrap();
            assert!(
                on.stream().clone_dtoh(&buffer).unwrap() == vec![8; words],
                "{preset}: {words}"
            );
        }
        assert!(
            neighbours.iter().all(|it| on.stream().clone_dtoh(it).unwrap() == vec![1; it.len()])
        );
    }
    assert!(second.wait().unwrap().success());
}

#[test]
#[cfg(unix)]
fn whole_card_memory_that_was_sent_goes_back_to_the_driver() {
    let gpu = gpu!();
    let memory = gpu.memory(Preset::Auto);
    let handle = memory.reserve_with(pagewell::Request::new(64 * MIB).shareable()).unwrap();
    let (near, far) = std::os::unix::net::UnixStream::pair().unwrap();
    memory.share(&handle).unwrap().send(&near).unwrap();
    let held = gpu.free_bytes();
    drop((near, far, handle));
    memory.trim().unwrap();
    assert!(gpu.free_bytes() >= held + 64 * MIB);
}

/// NCCL asks the same before it registers a buffer.
#[test]
#[cfg(unix)]
fn mapped_memory_can_be_exported_by_its_address_alone() {
    let gpu = gpu!();
    let handle = gpu.memory(Preset::Auto).reserve(8 * MIB).unwrap();
    gpu.context.bind_to_thread().unwrap();
    // SAFETY: the pointers are to locals, zero is valid for every field, and the address is mapped.
    let properties = unsafe {
        let (mut frame, mut properties) = (0, std::mem::zeroed());
        sys::cuMemRetainAllocationHandle(&mut frame, address(&handle) as _).result().unwrap();
        sys::cuMemGetAllocationPropertiesFromHandle(&mut properties, frame).result().unwrap();
        sys::cuMemRelease(frame).result().unwrap();
        properties
    };
    let descriptor = sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    assert_eq!(properties.requestedHandleTypes, descriptor);
}

#[test]
fn access_is_granted_to_every_device_that_can_have_it() {
    let gpu = gpu!();
    let (memory, count) = (gpu.memory(Preset::Auto), CudaContext::device_count().unwrap() as usize);
    assert!(matches!(memory.grant_peer_access(count as u32), Err(Error::Storage(_))));
    let before = [4096, 8 * MIB].map(|size| memory.reserve(size).unwrap());
    for peer in 0..count {
        match memory.grant_peer_access(peer as u32) {
            Err(Error::Storage(StorageError::Unsupported(_))) if peer > 0 => continue,
            outcome => outcome.unwrap(),
        }
        let after = [MIB, 64 * MIB].map(|size| memory.reserve(size).unwrap());
        let context = pagewell_cuda::context(peer).unwrap();
        let (kernel, stream) = (load_kernel(&context), context.new_stream().unwrap());
        for handle in before.iter().chain(&after) {
            launch(&kernel, &stream, (address(handle), 0), handle.len(), peer as u32 + 1, 0);
            stream.synchronize().unwrap();
            assert!(gpu.holds(&memory, handle, peer as u32 + 1));
        }
    }
}

/// A second context on the same GPU stands for another device: neither takes the other's events.
#[test]
fn memory_is_not_reused_under_a_stream_of_another_context() {
    let gpu = gpu!();
    let other = CudaContext::new_non_primary(0, 0).unwrap();
    let (kernel, stream) = (load_kernel(&other), other.new_stream().unwrap());
    // SAFETY: the stream and its context outlive the managers.
    let raw = unsafe { Stream::from_raw(stream.cu_stream().cast()) };
    let legacy = other.default_stream();
    for (theirs, named) in
        [(&stream, stream.clone().into()), (&stream, raw), (&legacy, legacy.clone().into())]
    {
        gpu.context.bind_to_thread().unwrap();
        let (memory, own) = (gpu.memory(Preset::Auto), gpu.context.default_stream());
        let id = memory.register_stream(named).unwrap();
        let [old, seen] = [(); 2].map(|()| memory.reserve(8 * MIB).unwrap());
        gpu.fill(&own, address(&old), 8 * MIB, 7, 0);
        own.synchronize().unwrap();
        launch(&kernel, theirs, (address(&seen), address(&old)), 8 * MIB, 0, 200);
        old.use_on(id).unwrap();
        let place = address(&old);
        drop(old);
        memory.set_limit(Some(16 * MIB)).unwrap();
        let new = memory.reserve(8 * MIB).unwrap();
        gpu.fill(&own, address(&new), 8 * MIB, 9, 0);
        theirs.synchronize().unwrap();
        assert!(address(&new) == place && gpu.holds(&memory, &seen, 7));
    }
    drop((kernel, stream, legacy, other));
    gpu.context.bind_to_thread().unwrap();
}

/// cudarc names only the source's own stream, even when that is the default one of another context.
#[test]
fn the_source_of_a_copy_to_another_context_is_not_reused_under_it() {
    let gpu = gpu!();
    let other = CudaContext::new_non_primary(0, 0).unwrap();
    let (kernel, theirs) = (load_kernel(&other), other.new_stream().unwrap());
    let mut seen = theirs.alloc_zeros::<u32>(1 << 20).unwrap();
    // The driver copies mapped memory only between peers.
    let on = gpu.pool(Preset::Sliced).on(&gpu.context.default_stream()).unwrap();
    let old = on.alloc_from(&vec![7u32; 1 << 20]).unwrap();
    launch(&kernel, &theirs, (0, 0), 0, 0, 200);
    theirs.memcpy_dtod(&old, &mut seen).unwrap();
    drop(old);
    let new = on.alloc_zeros::<u32>(1 << 20).unwrap();
    assert!(theirs.clone_dtoh(&seen).unwrap() == vec![7; 1 << 20]);

    let mut source = on.alloc_zeros::<u32>(1 << 20).unwrap();
    gpu.fill(on.stream(), 0, 0, 0, 200);
    on.stream().memcpy_dtod(&new, &mut source).unwrap();
    let legacy = other.default_stream();
    drop(pagewell_cuda::cudarc::driver::DevicePtr::device_ptr(&source, &legacy));
    gpu.context.bind_to_thread().unwrap();
    // SAFETY: the stream is alive. The other context's default stream has waited for it.
    assert_eq!(unsafe { sys::cuStreamQuery(on.stream().cu_stream()) }, sys::CUresult::CUDA_SUCCESS);
    drop((new, source, seen, kernel, theirs, legacy, other));
    gpu.context.bind_to_thread().unwrap();
}

#[test]
fn whole_card_case_52_auto_goes_on_when_the_driver_has_no_more_addresses() {
    let gpu = gpu!();
    if !is_second_process() {
        return assert!(second_process().status().unwrap().success());
    }
    let storage = CudaStorage::new(&gpu.context).unwrap();
    let take = |size: u64| storage.reserve_range(MemoryKind::DEFAULT, size).ok();
    let spare = take(16 << 30).unwrap();
    for bits in [42, 39, 36] {
        while take(1 << bits).is_some() {}
    }
    storage.release(spare);
    let memory = gpu.memory(Preset::Auto);
    let live = [(); 6].map(|()| memory.reserve(500 * MIB).unwrap());
    gpu.fill(&gpu.context.default_stream(), address(&live[5]), 500 * MIB, 4, 0);
    assert!(gpu.holds(&memory, &live[5], 4) && memory.usage().mapping_refusal.is_some());
}

#[test]
fn a_manager_opens_no_context_until_it_needs_memory() {
    if !is_second_process() {
        let _gpu = gpu!();
        return assert!(second_process().status().unwrap().success());
    }
    let is_open = || {
        let (mut flags, mut active) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { sys::cuDevicePrimaryCtxGetState(0, &mut flags, &mut active) }.result().unwrap();
        active != 0
    };
    let memory = MemoryManagement::new(CudaStorage::for_device(0).unwrap(), Preset::Auto).unwrap();
    memory.set_limit(Some(1 << 30)).and(memory.trim()).unwrap();
    assert_eq!((memory.usage().pools[1].name.as_str(), is_open()), ("virtual", false));
    assert!(memory.reserve(8 * MIB).is_ok() && is_open());
}
