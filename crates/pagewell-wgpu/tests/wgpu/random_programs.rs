//! Random programs give the same bytes on `PooledBuffer` as on `wgpu::Buffer`. They count on a new buffer's
//! zeros, submit encoders in any order or never, and keep bind groups whose buffers they have dropped.

use pagewell_wgpu::PooledBuffer;
use pagewell_wgpu::wgpu::{self, BufferUsages};

use crate::gpu::{Gpu, PRESETS};

const PROGRAMS: u64 = 60;
const STEPS: usize = 120;
const SLOTS: usize = 5;
const SIZES: [u64; 4] = [16, 256, 4096, 1 << 20];
/// The bytes at the start of each buffer that the programs work on.
const SAMPLE: u64 = 16;

const ACCUMULATE: &str = "@group(0) @binding(0) var<storage, read_write> source: array<u32>;
    @group(0) @binding(1) var<storage, read_write> sum: array<u32>;
    @compute @workgroup_size(4) fn main(@builtin(local_invocation_index) at: u32) {
        sum[at] = sum[at] * 3u + source[at] + arrayLength(&source);
    }";

/// A buffer of either type.
trait Buffer {
    fn new(gpu: &Gpu, size: u64) -> Self;
    fn place(&self) -> (&wgpu::Buffer, u64);
    fn whole(&self) -> wgpu::BindingResource<'_>;
}

impl Buffer for wgpu::Buffer {
    fn new(gpu: &Gpu, size: u64) -> Self {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        gpu.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size,
            usage,
            mapped_at_creation: false,
        })
    }
    fn place(&self) -> (&wgpu::Buffer, u64) {
        (self, 0)
    }
    fn whole(&self) -> wgpu::BindingResource<'_> {
        self.as_entire_binding()
    }
}

impl Buffer for PooledBuffer {
    fn new(gpu: &Gpu, size: u64) -> Self {
        Self::new(&gpu.memory, size).unwrap()
    }
    fn place(&self) -> (&wgpu::Buffer, u64) {
        (self.buffer(), self.offset())
    }
    fn whole(&self) -> wgpu::BindingResource<'_> {
        self.binding_resource()
    }
}

fn copy(encoder: &mut wgpu::CommandEncoder, from: (&wgpu::Buffer, u64), to: (&wgpu::Buffer, u64)) {
    encoder.copy_buffer_to_buffer(from.0, from.1, to.0, to.1, SAMPLE);
}

/// Returns what the program has copied to its log.
fn run<B: Buffer>(gpu: &Gpu, pipeline: &wgpu::ComputePipeline, seed: u64) -> Vec<u8> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut below = move |bound: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % bound
    };
    let new_encoder = || gpu.device.create_command_encoder(&Default::default());
    let log = <wgpu::Buffer as Buffer>::new(gpu, STEPS as u64 * SAMPLE);
    let mut buffers = [(); SLOTS].map(|()| B::new(gpu, SIZES[0]));
    let (mut encoders, mut groups) = ([(); 3].map(|()| new_encoder()), Vec::new());
    for step in 0..STEPS as u64 {
        let (slot, encoder) = (below(SLOTS), &mut encoders[below(3)]);
        let [buffer, other] =
            buffers.get_disjoint_mut([slot, (slot + 1 + below(SLOTS - 1)) % SLOTS]).unwrap();
        match below(20) {
            0..5 => *buffer = B::new(gpu, SIZES[below(SIZES.len())]),
            5..8 => {
                let (to, offset) = buffer.place();
                gpu.queue.write_buffer(to, offset, &[below(256) as u8; SAMPLE as usize]);
            }
            8..10 => {
                let entry = |(binding, resource)| wgpu::BindGroupEntry { binding, resource };
                groups.push(gpu.device.create_bind_group(&wgpu::BindGroupDescriptor {
                    label: None,
                    layout: &pipeline.get_bind_group_layout(0),
                    entries: &[(0, other.whole()), (1, buffer.whole())].map(entry),
                }));
            }
            10..13 if !groups.is_empty() => {
                let mut pass = encoder.begin_compute_pass(&Default::default());
                pass.set_pipeline(pipeline);
                pass.set_bind_group(0, &groups[below(groups.len())], &[]);
                pass.dispatch_workgroups(1, 1, 1);
            }
            13 => copy(encoder, other.place(), buffer.place()),
            14..16 => _ = gpu.queue.submit([std::mem::replace(encoder, new_encoder()).finish()]),
            16 => match below(4) {
                0 => *encoder = new_encoder(),
                1 => gpu.finish(),
                2 => gpu.memory.trim().unwrap(),
                _ => groups.truncate(groups.len() / 2),
            },
            _ => copy(encoder, buffer.place(), (&log, step * SAMPLE)),
        }
    }
    let result = gpu.memory.reserve(log.size()).unwrap();
    let (mut last, scope) = gpu.encoder();
    let to = scope.bind(&result).unwrap();
    last.copy_buffer_to_buffer(&log, 0, to.buffer(), to.offset(), log.size());
    gpu.queue.submit(encoders.into_iter().chain([last]).map(wgpu::CommandEncoder::finish));
    gpu.bytes(&result)
}

#[test]
fn random_programs_agree_with_wgpus_buffers() {
    let mut differing = Vec::new();
    for (first, preset) in (0..).zip(PRESETS) {
        let gpu = Gpu::new(preset);
        let pipeline = gpu.pipeline(ACCUMULATE);
        for seed in (first..PROGRAMS).step_by(PRESETS.len()) {
            let (expected, mut seen) = (run::<wgpu::Buffer>(&gpu, &pipeline, seed), Vec::new());
            assert!(expected.iter().any(|&byte| byte != 0), "program {seed} shows nothing");
            let error = gpu.error_of(|| seen = run::<PooledBuffer>(&gpu, &pipeline, seed));
            if error.is_some() || seen != expected {
                differing.push((seed, if error.is_some() { "an error" } else { "other bytes" }));
            }
        }
    }
    assert!(differing.is_empty(), "{} of {PROGRAMS} differ: {differing:?}", differing.len());
}
