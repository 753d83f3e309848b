//! What a runtime that had a `wgpu::Buffer` for each tensor needs, and the mistakes that it can make.

use pagewell::{Error, MemoryConfiguration, Preset, Request};
use pagewell_wgpu::wgpu::BufferUsages;
use pagewell_wgpu::{Contents, PooledBuffer, kind, reserve_zeroed};

use crate::gpu::{Gpu, MIB, PRESETS};

const INCREMENT: &str = "@group(0) @binding(0) var<storage, read_write> a: array<u32>;
    @group(0) @binding(1) var<storage, read_write> b: array<u32>;
    @compute @workgroup_size(1) fn main() { b[0] += a[0] + 1u; }";

#[test]
fn a_recycled_buffer_may_be_dropped_between_recording_and_submitting() {
    let uncached = MemoryConfiguration::new().max_cached(0);
    for config in PRESETS.map(MemoryConfiguration::from).into_iter().chain([uncached]) {
        let gpu = Gpu::new(config);
        let mut value = PooledBuffer::recycled(&gpu.memory, 4, Contents::Zeros).unwrap();
        for _ in 0..20 {
            let next = PooledBuffer::recycled(&gpu.memory, 4, Contents::Zeros).unwrap();
            let mut encoder = gpu.device.create_command_encoder(&Default::default());
            gpu.dispatch(
                &mut encoder,
                INCREMENT,
                &[value.binding_resource(), next.binding_resource()],
            );
            gpu.finish();
            value = next;
            // With the device idle, these would release whatever they could.
            gpu.finish();
            gpu.staging.write(value.handle(), 0, &[0; 4]).unwrap();
            gpu.memory.set_max_cached(Some(0)).unwrap();
            gpu.queue.submit([encoder.finish()]);
        }
        assert_eq!(gpu.bytes(value.clone().handle()), 20u32.to_le_bytes());
        drop(value);
        gpu.memory.trim().unwrap();
        assert_eq!(gpu.memory.totals().bytes_reserved, 0);
    }
}

#[test]
fn a_recycled_buffer_is_reused_at_the_next_reserve_and_never_moved() {
    let gpu = Gpu::new(Preset::Auto);
    let page =
        PooledBuffer::recycled(&gpu.memory, 64 * MIB, Contents::Uninitialised).unwrap().page_id();
    let again =
        pollster::block_on(PooledBuffer::recycled_async(&gpu.memory, 64 * MIB, Contents::Zeros))
            .unwrap();
    assert_eq!((again.page_id(), again.size()), (page, 64 * MIB));
    assert_eq!(gpu.memory.usage().activity.host_waits, 0);

    let gpu = Gpu::new(Preset::Sliced);
    let all = (0..400)
        .map(|_| PooledBuffer::recycled(&gpu.memory, 64 << 10, Contents::Uninitialised).unwrap());
    let kept: Vec<_> = all.collect::<Vec<_>>().into_iter().step_by(20).collect();
    gpu.memory.trim().unwrap();
    gpu.memory.compact(u64::MAX).unwrap();
    assert!(kept.iter().all(|buffer| buffer.page_id() == buffer.handle().bind().page_id()));
}

#[test]
fn a_new_buffer_of_any_kind_is_counted_and_limited_and_goes_back_at_its_drop() {
    let gpu = Gpu::new(MemoryConfiguration::new().limit(8 * MIB));
    for usage in [BufferUsages::STORAGE, BufferUsages::UNIFORM | BufferUsages::COPY_DST] {
        let request = Request::new(6 * MIB).kind(kind(usage));
        let buffer = PooledBuffer::new(&gpu.memory, request).unwrap();
        assert_eq!((buffer.offset(), gpu.memory.totals().bytes_reserved), (0, 6 * MIB));
        assert!(matches!(PooledBuffer::new(&gpu.memory, request), Err(Error::OutOfMemory(_))));
    }
    gpu.memory.trim().unwrap();
    assert_eq!(gpu.memory.totals().bytes_reserved, 0);
}

/// A software adapter has the process's memory, so a limit on that makes it run out.
#[test]
#[cfg(target_os = "linux")]
fn running_out_inside_a_write_is_the_loss_of_the_device() {
    use std::process::Command;

    const ALONE: &str = "PAGEWELL_SECOND_PROCESS";
    if std::env::var_os(ALONE).is_none() {
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.args(["--exact", std::thread::current().name().unwrap()]).env(ALONE, "1");
        return assert!(again.status().unwrap().success());
    }
    let gpu = Gpu::new(Preset::Auto);
    if gpu.device.adapter_info().device_type != pagewell_wgpu::wgpu::DeviceType::Cpu {
        return eprintln!("skipped: needs a software adapter");
    }
    let (target, data) = (gpu.memory.reserve(200 * MIB).unwrap(), vec![1; 200 << 20]);
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let mapped = status.split_once("VmSize:").and_then(|(_, rest)| rest.split_whitespace().next());
    let limit = mapped.unwrap().parse::<u64>().unwrap() * 1024 + 100 * MIB;
    let arguments = [format!("--pid={}", std::process::id()), format!("--as={limit}")];
    assert!(Command::new("prlimit").args(arguments).status().unwrap().success());
    // A write is staged in pieces of 8 MiB, so leave less than that.
    let _rest: Vec<_> = std::iter::from_fn(|| gpu.memory.reserve(8 * MIB).ok()).collect();

    let outcome = gpu.memory.write(&target, 0, &data);
    assert!(
        matches!(outcome, Err(Error::Storage(pagewell::storage::StorageError::DeviceLost(_)))),
        "{outcome:?}"
    );
}

#[test]
fn a_zeroed_reserve_clears_what_was_there_and_no_neighbour() {
    for (preset, size) in PRESETS.into_iter().flat_map(|it| [(it, 0), (it, 5), (it, 4096)]) {
        let gpu = Gpu::new(preset);
        let (old, neighbour) = (gpu.filled(size, 7), gpu.filled(size, 7));
        drop(old);
        assert_eq!(gpu.bytes(&reserve_zeroed(&gpu.memory, size).unwrap()), vec![0; size as usize]);

        let (mut encoder, scope) = gpu.encoder();
        let old = scope.reserve(&gpu.memory, size).unwrap();
        gpu.staging.upload(&mut encoder, &scope, &old, 0, &vec![9; size as usize]).unwrap();
        drop(old);
        let new = scope.reserve_zeroed(&gpu.memory, &mut encoder, size).unwrap();
        gpu.queue.submit([encoder.finish()]);
        assert_eq!(
            (gpu.bytes(&new), gpu.bytes(&neighbour)),
            (vec![0; size as usize], vec![7; size as usize])
        );
    }
    let sealed = Request::new(16).kind(kind(BufferUsages::STORAGE));
    let refused = reserve_zeroed(&Gpu::new(Preset::Auto).memory, sealed);
    assert!(matches!(refused, Err(Error::InvalidState(why)) if why.contains("COPY_DST")));
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, Error>, words: &str) {
    assert!(matches!(outcome, Err(Error::InvalidState(why)) if why.contains(words)), "{outcome:?}");
}

#[test]
fn a_scope_refuses_another_encoder() {
    let gpu = Gpu::new(Preset::Auto);
    let (handle, (own, scope), (mut other, _)) = (gpu.filled(16, 1), gpu.encoder(), gpu.encoder());
    assert_refused(gpu.staging.upload(&mut other, &scope, &handle, 0, &[2; 16]), "another encoder");
    assert_refused(gpu.staging.read_back(&mut other, &scope, &handle, 0, 16), "another encoder");
    assert_refused(scope.reserve_zeroed(&gpu.memory, &mut other, 16), "another encoder");
    let mut moved = Box::new(own);
    gpu.staging.upload(&mut moved, &scope, &handle, 0, &[3; 16]).unwrap();
    gpu.queue.submit([moved.finish(), other.finish()]);
    assert_eq!(gpu.bytes(&handle), [3; 16]);
}

#[test]
fn a_scope_refuses_every_use_once_its_submit_is_known() {
    for announced in [true, false] {
        let gpu = Gpu::new(Preset::Auto);
        let (handle, (encoder, scope)) = (gpu.filled(16, 1), gpu.encoder());
        gpu.queue.submit([encoder.finish()]);
        if announced {
            scope.clone().submitted()
        } else {
            gpu.finish()
        }
        assert_refused(scope.bind(&handle), "submitted");
        assert_refused(scope.reserve(&gpu.memory, 16), "submitted");
        assert_refused(
            gpu.staging.upload(&mut gpu.encoder().0, &scope, &handle, 0, &[2; 16]),
            "submitted",
        );
    }
}

#[test]
fn under_direct_wgpu_names_a_buffer_by_its_label() {
    for (preset, named) in [(Preset::Direct, true), (Preset::Auto, false)] {
        let gpu = Gpu::new(preset);
        let request = Request::new(16).kind(kind(BufferUsages::STORAGE)).label("attention mask");
        let mask = gpu.memory.reserve_with(request).unwrap().bind();
        let error = gpu.error_of(|| gpu.queue.write_buffer(mask.resource(), 0, &[0; 16])).unwrap();
        assert_eq!(error.contains("'attention mask'"), named, "{error}");
    }
}

#[test]
fn case_46_a_submit_that_is_not_announced_needs_no_word_before_a_read_and_no_wait_in_a_loop() {
    for preset in PRESETS {
        let gpu = Gpu::new(preset);
        let step = |byte: u8| {
            let (input, (mut encoder, scope)) = (gpu.filled(4096, byte), gpu.encoder());
            let binding = scope.bind(&input).unwrap();
            encoder.clear_buffer(binding.buffer(), binding.offset(), Some(4));
            gpu.queue.submit([encoder.finish()]);
            input
        };
        (0..300).for_each(|_| drop(step(1)));
        assert_eq!(gpu.memory.usage().activity.host_waits, 0, "{preset}");
        let mut bytes = [9; 8];
        gpu.memory.read(&step(2), 0, &mut bytes).unwrap();
        assert_eq!(bytes, [0, 0, 0, 0, 2, 2, 2, 2]);
        assert_eq!(gpu.bytes(&step(3))[..8], [0, 0, 0, 0, 3, 3, 3, 3]);
    }
}

#[test]
fn the_async_calls_can_be_spawned_and_need_nobody_to_poll() {
    fn block_on<T>(future: impl Future<Output = T> + Send) -> T {
        pollster::block_on(future)
    }
    let gpu = Gpu::new(MemoryConfiguration::new().limit(64 * MIB));
    drop(gpu.filled(40 * MIB, 1));
    drop(block_on(gpu.memory.reserve_async(48 * MIB)).unwrap());
    block_on(gpu.memory.trim_async()).unwrap();
    assert_eq!(gpu.memory.totals().bytes_reserved, 0);
}
