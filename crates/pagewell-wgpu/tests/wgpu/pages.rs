//! Limits, kinds, failures and moving memory.

use pagewell::storage::StorageError;
use pagewell::{ComputeStorage, Error, MemoryConfiguration, MemoryKind, Preset, Request};
use pagewell_wgpu::wgpu::{BufferUsages, MapMode};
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

#[test]
fn case_47_a_read_buffer_comes_back_unmapped() {
    let request = Request::new(64).kind(kind(BufferUsages::MAP_READ | BufferUsages::COPY_DST));
    for (preset, completes) in PRESETS.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let gpu = Gpu::new(preset);
        let old = gpu.memory.reserve_with(request).unwrap().bind();
        old.resource().map_async(MapMode::Read, .., drop);
        if completes {
            gpu.finish();
        }
        let page = old.page_id();
        drop(old);
        let new = gpu.memory.reserve_with(request).unwrap().bind();
        assert_eq!(new.page_id() == page, preset != Preset::Direct);
        let (sender, mapped) = std::sync::mpsc::channel();
        let error = gpu.error_of(|| {
            gpu.queue.write_buffer(new.resource(), 0, &[1; 64]);
            gpu.queue.submit([]);
            new.resource().map_async(MapMode::Read, .., move |it| sender.send(it).unwrap());
            gpu.finish();
        });
        assert_eq!((error, mapped.try_recv()), (None, Ok(Ok(()))), "{preset}");
    }
}

#[test]
fn a_view_that_outlives_its_allocation_costs_one_error_and_its_page() {
    let gpu = Gpu::new(Preset::Auto);
    let request = Request::new(64).kind(kind(BufferUsages::MAP_READ | BufferUsages::COPY_DST));
    let buffer = gpu.memory.reserve_with(request).unwrap().bind().resource().clone();
    buffer.map_async(MapMode::Read, .., drop);
    gpu.finish();
    let view = buffer.get_mapped_range(..);
    assert!(gpu.memory.reserve_with(request).unwrap_err().to_string().contains("view"));
    assert_ne!(gpu.memory.reserve_with(request).unwrap().bind().resource(), &buffer);
    // wgpu forgot the view when it refused to unmap, and would panic again at its drop.
    std::mem::forget(view);
}

#[test]
fn case_49_a_storage_binding_names_its_limit() {
    let gpu = Gpu::new(Preset::Auto);
    let (storage, limit) =
        (gpu.memory.storage(), gpu.device.limits().max_storage_buffer_binding_size);
    let (handle, (_encoder, scope)) = (gpu.memory.reserve(limit + 1).unwrap(), gpu.encoder());
    let error = scope.bind(&handle).unwrap().storage_binding(storage).unwrap_err();
    assert!(matches!(error, Error::OverDeviceLimit { limit: named, .. } if named == limit));
    assert!(error.to_string().contains("max_storage_buffer_binding_size"), "{error}");
    assert!(
        scope.bind_slice(&handle.slice(..limit).unwrap()).unwrap().storage_binding(storage).is_ok()
    );

    let uniform =
        gpu.memory.reserve_with(Request::new(16).kind(kind(BufferUsages::UNIFORM))).unwrap();
    assert!(matches!(
        scope.bind(&uniform).unwrap().storage_binding(storage),
        Err(Error::InvalidState(_))
    ));
}

#[test]
fn case_49_query_results_are_aligned_for_a_resolve() {
    let gpu = Gpu::new(Preset::Sliced);
    let request = Request::new(8).kind(kind(BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC));
    let results = [(); 3].map(|()| gpu.memory.reserve_with(request).unwrap().bind());
    assert_eq!(results.map(|binding| binding.offset()), [0, 256, 512]);
}

#[test]
fn a_kind_has_the_same_number_on_every_version() {
    assert_eq!(kind(BufferUsages::STORAGE | BufferUsages::QUERY_RESOLVE).bits(), 0x280);
    assert_eq!(kind(BufferUsages::BLAS_INPUT | BufferUsages::TLAS_INPUT).bits(), 0x3_0000);
}

#[test]
fn an_empty_allocation_binds_even_when_there_is_no_room() {
    let gpu = Gpu::new(MemoryConfiguration::new().limit(0));
    let (empty, (mut encoder, scope)) = (gpu.memory.reserve(0).unwrap(), gpu.encoder());
    let shader = "@group(0) @binding(0) var<storage, read_write> a: array<u32>;
        @compute @workgroup_size(1) fn main() { a[0] = 1u; }";
    let error = gpu.error_of(|| {
        gpu.dispatch(&mut encoder, shader, &[scope.bind(&empty).unwrap().binding_resource()]);
        gpu.queue.submit([encoder.finish()]);
    });
    assert_eq!((error, gpu.memory.totals().bytes_reserved), (None, 0));
}

#[test]
fn with_the_hints_wgpu_holds_little_more_than_is_counted() {
    let gpu = Gpu::new(Preset::Auto);
    // Only Vulkan and DX12 have the report.
    let Some(before) = gpu.memory.storage().bytes_held() else { return };
    let mut handles: Vec<_> = (0..100).map(|_| gpu.memory.reserve(2 * MIB).unwrap()).collect();
    assert!(gpu.memory.storage().bytes_held().unwrap() >= 200 * MIB);
    handles.retain(|handle| handle.id() % 50 == 0);
    gpu.memory.trim().unwrap();
    gpu.finish();
    let held = gpu.memory.storage().bytes_held().unwrap() - before;
    assert!(held <= 48 * MIB, "two buffers keep {held} bytes");
}

/// Cuts each request from the end of what is left of its newest page.
#[derive(Default)]
struct Cutter(Option<pagewell::pool::Page>);

impl pagewell::MemoryPool for Cutter {
    fn reserve(&mut self, size: u64) -> Option<pagewell::pool::Block> {
        let rest = self.0.as_mut().filter(|rest| rest.size >= size)?;
        rest.size -= size;
        Some(pagewell::pool::Block::new(rest.key, rest.size, size))
    }
    fn need(&self, size: u64) -> pagewell::pool::Need {
        pagewell::pool::Need::page(size.max(MIB))
    }
    fn free(&mut self, _: pagewell::pool::Block) {}
    fn add_page(&mut self, page: pagewell::pool::Page) {
        self.0 = Some(page);
    }
    fn remove_page(&mut self, page: pagewell::pool::Page) {
        self.0.take_if(|rest| rest.key == page.key);
    }
}

#[test]
fn a_custom_pool_may_share_pages_and_is_told_where_it_may_not() {
    let config = pagewell::MemoryConfiguration::from_toml("[[pool]]\ntype = 'cutter'").unwrap();
    let gpu = Gpu::new(config.register("cutter", |_| Ok(Cutter::default())));
    let (first, second) = (gpu.filled(64, 1), gpu.filled(64, 2));
    assert_eq!((gpu.bytes(&first), gpu.bytes(&second)), (vec![1; 64], vec![2; 64]));
    let mappable = Request::new(64).kind(kind(BufferUsages::MAP_READ | BufferUsages::COPY_DST));
    let why = gpu.memory.reserve_with(mappable).unwrap_err().to_string();
    assert!(why.contains("shares a page") && why.contains("mappable"), "{why}");
}
