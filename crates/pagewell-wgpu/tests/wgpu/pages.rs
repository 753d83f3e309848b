//! Limits, kinds, failures and moving memory.

use pagewell::storage::StorageError;
use pagewell::{ComputeStorage, Error, MemoryKind, Preset, Request};
use pagewell_wgpu::wgpu::BufferUsages;
use pagewell_wgpu::{WgpuMemory, kind};

use crate::gpu::{Gpu, MIB, PRESETS, storage};

#[test]
fn the_devices_real_limits_apply() {
    let gpu = Gpu::new(Preset::SizeClass);
    let largest = gpu.device.limits().max_buffer_size;
    assert_eq!(gpu.memory.largest_request(MemoryKind::DEFAULT), Ok(largest));
    assert!(gpu.memory.reserve(largest - MIB).is_ok());
    assert!(matches!(gpu.memory.reserve(largest + 1), Err(Error::TooLarge { .. })));
    assert!(matches!(
        gpu.memory.storage().create(MemoryKind::DEFAULT, 2 * largest),
        Err(StorageError::Failed(_))
    ));
    assert!(matches!(WgpuMemory::new(storage(), Preset::Virtual), Err(Error::Config(_))));
}

#[test]
fn kinds_are_usage_flags_and_mappable_buffers_are_never_shared() {
    let gpu = Gpu::new(Preset::Sliced);
    let reserve = |usage| gpu.memory.reserve_with(Request::new(64).kind(kind(usage)));
    for (usage, shared) in [
        (BufferUsages::UNIFORM | BufferUsages::COPY_DST, true),
        (BufferUsages::MAP_READ | BufferUsages::COPY_DST, false),
    ] {
        let (a, b) = (reserve(usage).unwrap().bind(), reserve(usage).unwrap().bind());
        assert_eq!((a.resource().usage(), a.page_id() == b.page_id()), (usage, shared));
    }
    assert!(matches!(
        reserve(BufferUsages::MAP_READ | BufferUsages::STORAGE),
        Err(Error::Storage(_))
    ));
    assert!(matches!(
        gpu.memory.reserve_with(Request::new(64).kind(MemoryKind::new(1 << 31))),
        Err(Error::Storage(_))
    ));
}

#[test]
fn a_lost_device_is_a_typed_error() {
    for preset in PRESETS {
        let gpu = Gpu::new(preset);
        let handle = gpu.filled(4096, 1);
        gpu.staging.write(&handle, 0, &[2; 4096]).unwrap();
        gpu.finish();
        gpu.device.destroy();
        let lost = |error: Error| {
            assert!(matches!(error, Error::Storage(StorageError::DeviceLost(_))), "{error}")
        };
        lost(gpu.memory.reserve(8 * MIB).unwrap_err());
        lost(gpu.memory.read(&handle, 0, &mut [0; 4]).unwrap_err());
        lost(gpu.staging.write(&handle, 0, &[2; 4096]).unwrap_err());
        lost(gpu.staging.read(&handle, 0, &mut [0; 4]).unwrap_err());
        drop(handle);
        gpu.memory.trim().unwrap();
        assert_eq!(gpu.memory.usage().total.bytes_reserved, 0);
    }
}

#[test]
#[ignore = "fills the memory of a discrete GPU"]
fn running_out_of_memory_is_a_typed_error() {
    let gpu = Gpu::new(Preset::Auto);
    let (survivor, mut handles) = (gpu.filled(4096, 8), Vec::new());
    let error = loop {
        match gpu.memory.reserve(256 * MIB) {
            Ok(handle) => handles.push(handle),
            Err(error) => break error,
        }
    };
    assert!(matches!(&error, Error::OutOfMemory(report) if report.refused_by_storage), "{error}");
    drop(handles);
    gpu.memory.trim().unwrap();
    assert_eq!(gpu.bytes(&survivor), [8; 4096]);
}

#[test]
fn writes_at_odd_offsets_keep_the_bytes_beside_them() {
    let gpu = Gpu::new(Preset::Auto);
    let handle = gpu.filled(11, 1);
    gpu.memory.write(&handle, 3, &[2; 6]).unwrap();
    assert_eq!(gpu.bytes(&handle), [1, 1, 1, 2, 2, 2, 2, 2, 2, 1, 1]);
}

#[test]
fn compaction_frees_sparse_pages_and_keeps_every_byte() {
    let gpu = Gpu::new(Preset::Sliced);
    let mix = |at: u64| {
        (at + 1)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            .rotate_left(29)
            .wrapping_mul(0xbf58_476d_1ce4_e5b9)
            >> 20
    };
    let bytes = |at: u64| at.to_le_bytes().repeat(128 + (mix(at) % 4096) as usize);
    let mut handles: Vec<_> =
        (0..10_000).map(|at| (at, gpu.memory.reserve(bytes(at).len() as u64).unwrap())).collect();
    handles.retain(|(at, _)| mix(at + 10_000) % 10 == 0);
    handles.iter().for_each(|(at, handle)| gpu.memory.write(handle, 0, &bytes(*at)).unwrap());
    gpu.memory.trim().unwrap();
    let before = gpu.memory.usage().total;
    gpu.memory.compact(u64::MAX).unwrap();
    let after = gpu.memory.usage().total;
    let ratio = |usage: &pagewell::Usage| usage.bytes_reserved as f64 / usage.bytes_in_use as f64;
    println!("reserved over live: {:.2} before, {:.2} after", ratio(&before), ratio(&after));
    assert!(ratio(&before) > 5.0 && ratio(&after) <= 1.25);
    assert!(handles.iter().all(|(at, handle)| gpu.bytes(handle) == bytes(*at)));
}

#[test]
fn a_growable_buffer_copies_and_keeps_its_bytes() {
    for preset in PRESETS {
        let gpu = Gpu::new(preset);
        let mut buffer = gpu.memory.reserve_growable(Request::new(MIB)).unwrap();
        assert!(!buffer.grows_in_place());
        for part in 0..40 {
            buffer.resize((part + 1) * 1000).unwrap();
            buffer.write(part * 1000, &[part as u8; 1000]).unwrap();
        }
        let (encoder, scope) = gpu.encoder();
        assert_eq!(scope.bind_growable(&buffer).unwrap().size(), 40_000);
        assert!(matches!(buffer.resize(MIB), Err(Error::InvalidState(_))));
        drop(encoder);
        buffer.resize(MIB).unwrap();
        let mut bytes = vec![0; 40_000];
        buffer.read(0, &mut bytes).unwrap();
        assert!(
            bytes.iter().enumerate().all(|(at, &byte)| usize::from(byte) == at / 1000),
            "{preset}"
        );
    }
}
