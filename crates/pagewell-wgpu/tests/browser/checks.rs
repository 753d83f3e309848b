//! The checks, each of which gets a page of its own in the browser.

use std::sync::Arc;

use pagewell::{Error, Preset, Request};
use pagewell_wgpu::wgpu::{self, BufferUsages};
use pagewell_wgpu::{
    Contents, EncoderScope, PooledBuffer, Staging, WgpuHandle, WgpuMemory, WgpuPool, WgpuStorage,
    kind,
};

use crate::kernels::Rig;
use crate::pool;
use crate::runtime::Runtime;
use crate::training::train;

const MIB: u64 = 1 << 20;
const PRESETS: [Preset; 5] =
    [Preset::Auto, Preset::Sliced, Preset::Exclusive, Preset::SizeClass, Preset::Direct];

pub async fn open() -> WgpuStorage {
    let adapter = wgpu::Instance::default().request_adapter(&Default::default()).await;
    let adapter = adapter.expect("wgpu found no adapter");
    let in_browser = adapter.get_info().backend == wgpu::Backend::BrowserWebGpu;
    assert_eq!(in_browser, cfg!(target_family = "wasm"));
    let descriptor = wgpu::DeviceDescriptor {
        required_limits: adapter.limits(),
        memory_hints: pagewell_wgpu::memory_hints(),
        ..Default::default()
    };
    let (device, queue) = adapter.request_device(&descriptor).await.unwrap();
    device.on_uncaptured_error(Arc::new(|error| panic!("{error}")));
    WgpuStorage::new(&device, &queue)
}

struct Gpu {
    memory: WgpuMemory,
    staging: Staging,
    preset: Preset,
}

impl Gpu {
    fn encoder(&self) -> (wgpu::CommandEncoder, EncoderScope) {
        let encoder = self.memory.storage().device().create_command_encoder(&Default::default());
        let scope = EncoderScope::new(&encoder);
        (encoder, scope)
    }

    fn submit(&self, encoder: wgpu::CommandEncoder) {
        self.memory.storage().queue().submit([encoder.finish()]);
    }

    /// Gives the device work on an allocation, and drops it.
    fn touch(&self, handle: WgpuHandle) {
        self.memory.write(&handle, 0, &[1; 4]).unwrap();
        self.submit(self.encoder().0);
    }

    async fn bytes(&self, handle: &WgpuHandle) -> Vec<u8> {
        let mut bytes = vec![0; handle.len() as usize];
        self.staging.read_async(handle, 0, &mut bytes).await.unwrap();
        bytes
    }
}

macro_rules! checks {
    (pool: $($of_pool:ident,)*; manager: $($(#[$only:meta])* $check:ident,)*) => {
        pub const NAMES: &[&str] =
            &["training", $(stringify!($of_pool),)* $($(#[$only])* stringify!($check)),*];

        pub async fn run(name: &str, storage: &WgpuStorage, native_losses: &[f32]) {
            for preset in PRESETS {
                let memory = WgpuMemory::new(storage.clone(), preset).unwrap();
                let gpu = Gpu { memory, staging: Staging::new(storage, 256 << 10).unwrap(), preset };
                match name {
                    "training" => training(&gpu, native_losses).await,
                    $(stringify!($of_pool) => pool::$of_pool(&Rig::new(storage, preset), preset).await,)*
                    $($(#[$only])* stringify!($check) => $check(&gpu).await,)*
                    _ => panic!("there is no check {name}"),
                }
                gpu.memory.trim_async().await.unwrap();
                assert_eq!(gpu.memory.totals().bytes_reserved, 0, "{preset}");
            }
        }
    };
}

checks! {
    pool:
    a_reused_buffer_starts_as_zeros,
    copies_work_between_any_two_buffers,
    overlapping_slices_are_copied_as_if_through_a_third,
    an_input_can_be_written_after_its_commands_are_recorded,
    a_temporary_is_for_its_own_encoder_until_the_submit,
    a_thousand_constants_share_one_buffer_and_one_bind_group,
    a_step_that_repeats_creates_nothing,
    the_cache_keeps_no_memory_and_forgets_released_pages,
    a_conflict_of_bindings_names_both_labels,
    a_binding_that_the_device_cannot_make_is_an_error,
    a_read_gives_the_bytes_as_of_the_call,
    ;
    manager:
    case_43_transfers,
    case_44_a_dropped_buffer_makes_room,
    case_45_the_footprint_is_bounded,
    case_47_a_read_buffer_comes_back_unmapped,
    encoder_scopes,
    pooled_buffers,
    trimming,
    running_out_under_a_limit,
    #[cfg(target_family = "wasm")]
    running_out_of_the_devices_memory,
    #[cfg(target_family = "wasm")]
    what_would_block_is_an_error,
}

async fn case_43_transfers(gpu: &Gpu) {
    let data: Vec<u8> = (0..MIB + 3).map(|at| (at % 251) as u8).collect();
    let handle = gpu.memory.reserve(MIB + 3).unwrap();
    gpu.staging.write_async(&handle, 0, &data).await.unwrap();
    assert!(gpu.bytes(&handle).await == data);
    gpu.memory.write(&handle, 8, &[9; 4]).unwrap();
    let mut part = [0; 6];
    gpu.staging.read_async(&handle, 7, &mut part).await.unwrap();
    assert_eq!(part, [7, 9, 9, 9, 9, 12]);
    assert!(gpu.staging.usage().total.peak_bytes_reserved <= 256 << 10);
}

async fn case_44_a_dropped_buffer_makes_room(gpu: &Gpu) {
    gpu.memory.set_limit(Some(64 * MIB)).unwrap();
    gpu.touch(gpu.memory.reserve(40 * MIB).unwrap());
    gpu.touch(gpu.memory.reserve(48 * MIB).unwrap());
    let last = gpu.memory.reserve_async(56 * MIB).await.unwrap();
    gpu.memory.write(&last, 56 * MIB - 4, b"last").unwrap();
    let mut word = [0; 4];
    gpu.staging.read_async(&last, 56 * MIB - 4, &mut word).await.unwrap();
    assert_eq!(&word, b"last");
}

async fn case_45_the_footprint_is_bounded(gpu: &Gpu) {
    for awaits in [false, true] {
        for size in (1..=60).map(|mib| mib * MIB) {
            drop(match awaits {
                true => gpu.memory.reserve_async(size).await.unwrap(),
                false => gpu.memory.reserve(size).unwrap(),
            });
        }
        let peak = gpu.memory.totals().peak_bytes_reserved;
        assert!(peak <= 160 * MIB, "{}: {peak} bytes", gpu.preset);
        gpu.memory.trim_async().await.unwrap();
    }
}

async fn case_47_a_read_buffer_comes_back_unmapped(gpu: &Gpu) {
    let request = Request::new(64).kind(kind(BufferUsages::MAP_READ | BufferUsages::COPY_DST));
    let source = PooledBuffer::new(&gpu.memory, 64).unwrap();
    for completes in [true, false, true] {
        let (target, (mut encoder, _)) =
            (gpu.memory.reserve_with(request).unwrap().bind(), gpu.encoder());
        encoder.copy_buffer_to_buffer(source.buffer(), source.offset(), target.resource(), 0, 64);
        gpu.submit(encoder);
        target.resource().map_async(wgpu::MapMode::Read, .., drop);
        if completes {
            assert_eq!(gpu.bytes(source.handle()).await, [0; 64]);
        }
    }
}

async fn encoder_scopes(gpu: &Gpu) {
    let old = gpu.memory.reserve(4096).unwrap();
    gpu.memory.write(&old, 0, &[7; 4096]).unwrap();
    let (mut encoder, scope) = gpu.encoder();
    let sevens = gpu.staging.read_back(&mut encoder, &scope, &old, 0, 4096).unwrap();
    drop(old);
    // This write overtakes the encoder, so it must not land in what the encoder reads.
    let new = gpu.memory.reserve(4096).unwrap();
    gpu.memory.write(&new, 0, &[9; 4096]).unwrap();
    let temporary = scope.reserve_zeroed(&gpu.memory, &mut encoder, 4096).unwrap();
    gpu.staging.upload(&mut encoder, &scope, &temporary, 4092, &[5; 4]).unwrap();
    assert!(gpu.staging.upload(&mut gpu.encoder().0, &scope, &new, 0, &[0; 4]).is_err());
    assert!(gpu.staging.read_async(&temporary, 0, &mut [0; 4]).await.is_err());
    gpu.submit(encoder);
    // Nothing has told the scope of that submit.
    assert_eq!(gpu.bytes(&temporary).await[4088..], [0, 0, 0, 0, 5, 5, 5, 5]);
    assert_eq!((sevens.await.unwrap(), gpu.bytes(&new).await), (vec![7; 4096], vec![9; 4096]));
    assert!(scope.bind(&new).is_err());
}

async fn pooled_buffers(gpu: &Gpu) {
    // A buffer cannot be copied to itself, which two slices of one page would be.
    let other_kind = kind(BufferUsages::COPY_SRC | BufferUsages::COPY_DST);
    let from = PooledBuffer::new_async(&gpu.memory, 64).await.unwrap();
    let to = PooledBuffer::new(&gpu.memory, Request::new(64).kind(other_kind)).unwrap();
    gpu.memory.write(from.handle(), 0, &[3; 64]).unwrap();
    let (mut encoder, _) = gpu.encoder();
    encoder.copy_buffer_to_buffer(from.buffer(), from.offset(), to.buffer(), to.offset(), 64);
    drop(from);
    gpu.memory.trim_async().await.unwrap();
    gpu.submit(encoder);
    let used =
        PooledBuffer::recycled_async(&gpu.memory, 64, Contents::Uninitialised).await.unwrap();
    gpu.memory.write(used.handle(), 0, &[5; 64]).unwrap();
    drop(used);
    let zeros = PooledBuffer::recycled(&gpu.memory, 64, Contents::Zeros).unwrap();
    assert_eq!(
        (gpu.bytes(to.handle()).await, gpu.bytes(zeros.handle()).await),
        (vec![3; 64], vec![0; 64])
    );
}

async fn trimming(gpu: &Gpu) {
    gpu.touch(gpu.memory.reserve(8 * MIB).unwrap());
    gpu.memory.trim().unwrap();
    assert_eq!(gpu.memory.totals().bytes_reserved, 0);

    let (mut encoder, scope) = gpu.encoder();
    drop(scope.reserve_zeroed(&gpu.memory, &mut encoder, 8 * MIB).unwrap());
    gpu.memory.trim_async().await.unwrap();
    assert!(gpu.memory.totals().bytes_pending >= 8 * MIB);
    gpu.submit(encoder);
    gpu.memory.trim_async().await.unwrap();
    assert_eq!(gpu.memory.totals().bytes_reserved, 0);
}

async fn running_out_under_a_limit(gpu: &Gpu) {
    gpu.memory.set_limit(Some(64 * MIB)).unwrap();
    let (mut encoder, scope) = gpu.encoder();
    drop(scope.reserve_zeroed(&gpu.memory, &mut encoder, 40 * MIB).unwrap());
    for refused in [gpu.memory.reserve(40 * MIB), gpu.memory.reserve_async(40 * MIB).await] {
        assert!(
            matches!(refused, Err(Error::OutOfMemory(report)) if report.bytes_pending >= 40 * MIB)
        );
    }
    assert!(matches!(gpu.memory.reserve_async(65 * MIB).await, Err(Error::TooLarge { .. })));
    gpu.submit(encoder);
    gpu.memory.reserve_async(40 * MIB).await.unwrap();
}

/// `cargo xtask browser` limits the memory of the browser's software device.
#[cfg(target_family = "wasm")]
async fn running_out_of_the_devices_memory(gpu: &Gpu) {
    let (survivor, mut handles) = (gpu.memory.reserve(4).unwrap(), Vec::new());
    gpu.memory.write(&survivor, 0, b"kept").unwrap();
    let size = gpu.memory.largest_request(Default::default()).unwrap();
    let error = loop {
        assert!(gpu.memory.totals().bytes_reserved < 8 << 30, "the device has no limit");
        match gpu.memory.reserve_async(size).await {
            Ok(handle) => handles.push(handle),
            Err(error) => break error,
        }
    };
    assert!(matches!(&error, Error::OutOfMemory(report) if report.refused_by_storage), "{error}");
    assert_eq!(gpu.memory.totals().bytes_cached, 0);
    drop(handles);
    assert_eq!(gpu.bytes(&survivor).await, b"kept");
}

#[cfg(target_family = "wasm")]
async fn what_would_block_is_an_error(gpu: &Gpu) {
    let handle = gpu.memory.reserve(8).unwrap();
    let outcomes = [
        gpu.memory.read(&handle, 0, &mut [0; 4]),
        gpu.memory.write(&handle, 1, &[0; 2]),
        gpu.staging.read(&handle, 0, &mut [0; 4]),
    ];
    assert!(
        outcomes.iter().all(|it| it.as_ref().is_err_and(|it| it.to_string().contains("browser")))
    );
}

pub async fn losses(storage: &WgpuStorage, preset: Preset) -> Vec<f32> {
    let pool = WgpuPool::new(storage.device(), storage.queue(), preset).unwrap();
    train(&Runtime::new(storage.device(), pool).unwrap()).await.unwrap()
}

/// Two shader compilers may round differently.
async fn training(gpu: &Gpu, native: &[f32]) {
    let losses = losses(gpu.memory.storage(), gpu.preset).await;
    let close = losses.iter().zip(native).all(|(ours, native)| (ours / native - 1.0).abs() < 1e-4);
    assert!(close && losses.len() == native.len(), "{}: {losses:?} for {native:?}", gpu.preset);
    assert!(losses[losses.len() - 1] < losses[0] / 4.0);
}
