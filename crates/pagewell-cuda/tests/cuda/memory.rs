//! What the driver really holds: releasing, stitching, growing and compacting. The tests named
//! `whole_card` need a GPU that nothing else is using.

use pagewell::{Error, Preset, Request};

use crate::gpu::{MIB, address};

#[test]
fn whole_card_case_28_a_thread_that_never_touched_cuda_can_release() {
    let gpu = gpu!();
    for &preset in Preset::ALL {
        let memory = gpu.memory(preset);
        let handle = memory.reserve(500 * MIB).unwrap();
        let (held, elsewhere) = (gpu.free_bytes(), memory.clone());
        let release = move || {
            drop(handle);
            elsewhere.trim().unwrap();
        };
        std::thread::spawn(release).join().unwrap();
        assert!(gpu.free_bytes() >= held + 500 * MIB, "{preset}");
    }
}

#[test]
fn whole_card_reserved_bytes_agree_with_the_drivers_free_memory() {
    let gpu = gpu!();
    for &preset in Preset::ALL {
        let (memory, before) = (gpu.memory(preset), gpu.free_bytes());
        let mut handles: Vec<_> =
            (1..=100).map(|at| memory.reserve(at * at * 20_011).unwrap()).collect();
        handles.retain(|handle| handle.id() % 2 == 0);
        handles.extend((1..=10).map(|at| memory.reserve(at * 100 * MIB).unwrap()));
        let usage = memory.usage();
        let (ours, drivers) = (usage.total.bytes_reserved, before - gpu.free_bytes());
        println!(
            "{preset}: we report {} MiB, and the driver lost {} MiB",
            ours / MIB,
            drivers / MIB
        );
        // The driver rounds each plain page up to 2 MiB.
        let pages = usage.activity.pages_created - usage.activity.pages_released;
        let slack = if matches!(preset, Preset::Auto | Preset::Virtual) {
            8 * MIB
        } else {
            pages * 2 * MIB
        };
        assert!(ours.abs_diff(drivers) <= slack, "{preset}");
    }
}

#[test]
fn whole_card_with_every_other_buffer_freed_has_room_for_45_percent() {
    let gpu = gpu!();
    let (memory, stream, size) =
        (gpu.memory(Preset::Auto), gpu.context.default_stream(), 256 * MIB);
    let mut buffers = Vec::new();
    let error = loop {
        match memory.reserve(size) {
            Ok(handle) => buffers.push((buffers.len() as u32, handle)),
            Err(error) => break error,
        }
    };
    assert!(matches!(&error, Error::OutOfMemory(report) if report.refused_by_storage), "{error}");
    let filled = buffers.len();
    buffers.iter().for_each(|(tag, handle)| gpu.fill(&stream, address(handle), size, *tag, 0));
    buffers.retain(|(tag, _)| tag % 2 == 0);
    let large = memory.reserve(gpu.context.total_mem().unwrap() as u64 / 100 * 45).unwrap();
    gpu.fill(&stream, address(&large), large.len(), u32::MAX, 0);
    println!(
        "{filled} buffers filled the card; then {} MiB fitted among {} survivors",
        large.len() / MIB,
        buffers.len()
    );
    let mut bytes = vec![0; size as usize];
    for (tag, handle) in &buffers {
        memory.read(handle, 0, &mut bytes).unwrap();
        assert!(bytes.as_chunks().0.iter().all(|word| *word == tag.to_le_bytes()), "buffer {tag}");
    }
}

#[test]
fn a_stitch_is_not_unmapped_under_a_running_kernel() {
    let gpu = gpu!();
    let (memory, stream) = (gpu.memory(Preset::Virtual), gpu.context.default_stream());
    let mut kept: Vec<_> = (0..8).map(|_| memory.reserve(32 * MIB).unwrap()).collect();
    kept.retain(|handle| handle.id() % 2 == 0);
    let stitched = memory.reserve(128 * MIB).unwrap();
    assert_eq!(memory.usage().activity.stitches, 1);
    gpu.fill(&stream, address(&stitched), 128 * MIB, 7, 0);
    gpu.copy(&stream, address(&kept[0]), address(&stitched) + 80 * MIB, 32 * MIB, 60);
    drop(stitched);
    memory.trim().unwrap();
    assert!(gpu.holds(&memory, &kept[0], 7));
    assert_eq!(memory.usage().total.bytes_reserved, 128 * MIB);
}

#[test]
fn a_growable_buffer_keeps_its_address_and_pays_for_its_length() {
    let gpu = gpu!();
    let (memory, stream) = (gpu.memory(Preset::Auto), gpu.context.default_stream());
    let mut cache = memory.reserve_growable(Request::new(1 << 40)).unwrap();
    let base = cache.bind().resource().address();
    for part in 0..32 {
        cache.resize((part + 1) * 3 * MIB).unwrap();
        gpu.fill(
            &stream,
            base + part * 3 * MIB,
            3 * MIB,
            part as u32,
            if part == 31 { 60 } else { 0 },
        );
    }
    cache.resize(30 * MIB).unwrap();
    memory.trim().unwrap();
    assert_eq!(
        (cache.bind().resource().address(), memory.usage().total.bytes_reserved),
        (base, 30 * MIB)
    );
    let mut bytes = vec![0; 30 * MIB as usize];
    cache.read(0, &mut bytes).unwrap();
    assert!(
        (0u32..)
            .zip(bytes.chunks(3 * MIB as usize))
            .all(|(part, bytes)| bytes == part.to_le_bytes().repeat(bytes.len() / 4))
    );
}

#[test]
fn compaction_copies_in_stream_order() {
    let gpu = gpu!();
    let (memory, stream) = (gpu.memory(Preset::Sliced), gpu.context.default_stream());
    let mut handles: Vec<_> = (0..1000).map(|_| memory.reserve(64 << 10).unwrap()).collect();
    handles.retain(|handle| handle.id() % 10 == 0);
    gpu.fill(&stream, 0, 0, 0, 60);
    handles
        .iter()
        .for_each(|handle| gpu.fill(&stream, address(handle), handle.len(), handle.id() as u32, 0));
    assert!(memory.compact(u64::MAX).unwrap().bytes_released > 50 * MIB);
    assert!(handles.iter().all(|handle| gpu.holds(&memory, handle, handle.id() as u32)));
}
