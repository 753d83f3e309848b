//! What wgpu really holds, and what the manager knows of the device.

use pagewell::{ComputeStorage, Error, MemoryConfiguration, MemoryKind, Preset};
use pagewell_wgpu::wgpu::{self, BufferUsages};
use pagewell_wgpu::{PooledBuffer, WgpuMemory, WgpuStorage, kind};

use crate::gpu::{Gpu, MIB, open, storage};

const BLOCK: u64 = 16 * MIB;

fn held(storage: &WgpuStorage) -> u64 {
    storage.bytes_held().expect("these tests need Vulkan or DX12")
}

#[test]
fn no_size_of_buffer_holds_much_more_than_under_wgpus_default_hints() {
    let (ours, default) = (storage(), open(wgpu::MemoryHints::default()));
    for tenths in [3, 11, 14, 17, 21, 27, 33, 41, 45, 54, 65, 81, 90, 130, 161, 330] {
        let size = (tenths * MIB / 10).next_multiple_of(4);
        let count = 1024 * MIB / size;
        let usage = BufferUsages::STORAGE;
        let descriptor =
            wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        let plain: Vec<_> =
            (0..count).map(|_| default.device().create_buffer(&descriptor)).collect();
        let most = held(&default) / 100 * 115;
        drop(plain);
        let memory = WgpuMemory::new(ours.clone(), Preset::Auto).unwrap();
        let _all: Vec<_> = (0..count).map(|_| memory.reserve(size).unwrap()).collect();
        assert!(held(&ours) <= most, "{size}: {} MiB, {} allowed", held(&ours) / MIB, most / MIB);
    }
}

#[test]
fn a_new_pooled_buffer_outside_the_blocks_holds_zeros() {
    let gpu = Gpu::new(Preset::Direct);
    for size in [9 * MIB / 2, 9 * MIB] {
        drop(gpu.filled(size, 7));
        gpu.memory.trim().unwrap();
        let buffer = PooledBuffer::new(&gpu.memory, size).unwrap();
        assert!(gpu.bytes(buffer.handle()).iter().all(|&byte| byte == 0));
    }
}

#[test]
fn a_limit_bounds_what_wgpu_holds_while_every_buffer_is_written() {
    for size in [MIB, 9 * MIB / 2, 9 * MIB, 128 * MIB] {
        let gpu = Gpu::new(MemoryConfiguration::new().limit(256 * MIB));
        let (storage, data) = (gpu.memory.storage(), vec![7; size as usize]);
        let most = held(storage) + 256 * MIB + 2 * BLOCK;
        let all: Vec<_> = std::iter::from_fn(|| gpu.memory.reserve(size).ok()).collect();
        assert!(all.len() as u64 * size > 230 * MIB, "{size}: {}", all.len());
        for handle in &all {
            gpu.memory.write(handle, 0, &data).unwrap();
            assert!(held(storage) <= most, "{size}: {} MiB", held(storage) / MIB);
        }
        assert!(gpu.bytes(&all[0]) == data);
    }
}

#[test]
fn gaps_in_wgpus_blocks_count_against_the_limit() {
    let gpu = Gpu::new(MemoryConfiguration::new().limit(256 * MIB));
    let (memory, storage) = (&gpu.memory, gpu.memory.storage());
    let most = held(storage) + 256 * MIB + 2 * BLOCK;
    let mut small: Vec<_> = std::iter::from_fn(|| memory.reserve(MIB / 4).ok()).collect();
    // One buffer in four stays, so every block does.
    small = small.into_iter().step_by(4).collect();
    memory.trim().unwrap();
    let Err(Error::OutOfMemory(report)) = memory.reserve(128 * MIB) else { panic!("it fits") };
    assert!(report.bytes_overhead > 128 * MIB && report.advice().contains("gaps"), "{report}");
    assert!(held(storage) <= most);
    assert!(memory.reserve(MIB / 4).is_ok(), "a buffer that fits in a gap adds nothing");
    drop(small);
    assert!(memory.reserve(128 * MIB).is_ok());
}

#[test]
fn a_limit_can_be_a_percentage_of_the_device() {
    let storage = storage();
    let capacity =
        storage.limits(MemoryKind::DEFAULT).unwrap().nominal_capacity.expect("it is Vulkan");
    let config = MemoryConfiguration::from_toml("limit = '50%'").unwrap();
    assert_eq!(WgpuMemory::new(storage, config).unwrap().limit(), Some(capacity / 2));
}

#[test]
fn a_device_that_hands_out_more_than_it_has_is_not_second_guessed() {
    let gpu = Gpu::new(Preset::Auto);
    if gpu.device.adapter_info().device_type != wgpu::DeviceType::Cpu {
        return eprintln!("skipped: needs a software adapter");
    }
    let limits = gpu.memory.storage().limits(MemoryKind::DEFAULT).unwrap();
    // A newer software adapter states all of the machine's memory.
    let count = limits.nominal_capacity.unwrap().min(2048 * MIB) / (256 * MIB) + 2;
    let all: Result<Vec<_>, _> = (0..count).map(|_| gpu.memory.reserve(256 * MIB)).collect();
    assert!(all.is_ok(), "{all:?}");
}

#[test]
#[ignore = "it needs a GPU to itself"]
fn the_manager_sees_what_others_hold() {
    let (ours, other) = (storage(), Gpu::new(Preset::Auto));
    let free = || ours.free_memory(MemoryKind::DEFAULT).expect("it has VK_EXT_memory_budget");
    let before = free();
    let _taken = [(); 8].map(|()| other.memory.reserve(128 * MIB).unwrap());
    std::thread::sleep(std::time::Duration::from_millis(300));
    assert!((before - free()).abs_diff(1024 * MIB) <= 64 * MIB, "{before} and then {}", free());
}

#[test]
fn a_kind_is_known_by_its_flags() {
    let spelt_out = kind(BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST);
    let uniform = kind(BufferUsages::UNIFORM | BufferUsages::COPY_DST);
    let with_kind = |name: &str| {
        let text = format!("[[pool]]\ntype='size-class'\nkind={name}\n[[pool]]\ntype='exclusive'");
        WgpuMemory::new(storage(), MemoryConfiguration::from_toml(&text).unwrap())
    };
    let pools = |name| {
        let memory = with_kind(name).unwrap();
        for kind in [MemoryKind::DEFAULT, spelt_out, uniform] {
            memory.reserve_with(pagewell::Request::new(4).kind(kind)).unwrap();
        }
        memory.usage().pools.iter().map(ToString::to_string).collect::<Vec<_>>()
    };
    assert_eq!(pools("'copy_dst|UNIFORM'"), ["exclusive", "size-class, UNIFORM | COPY_DST"]);
    for default in ["'STORAGE | COPY_SRC | COPY_DST'", "140", "0"] {
        assert_eq!(pools(default), ["size-class", "exclusive, UNIFORM | COPY_DST"]);
    }
    let error = with_kind("'STORAGE | COPY_SCR'").unwrap_err().to_string();
    assert!(error.contains("line 3") && error.contains("COPY_SRC"), "{error}");
}
