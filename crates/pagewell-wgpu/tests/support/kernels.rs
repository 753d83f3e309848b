//! A pool with two small kernels.

use pagewell::MemoryConfiguration;
use pagewell_wgpu::wgpu::{self, BufferBindingType};
use pagewell_wgpu::{BindGroup, Buffer, Encoder, Layout, WgpuPool, WgpuStorage};

/// Works on the first four words. `ACCESS` is replaced.
const ACCUMULATE: &str = "@group(0) @binding(0) var<uniform> addend: u32;
    @group(0) @binding(1) var<storage, ACCESS> source: array<u32>;
    @group(0) @binding(2) var<storage, read_write> sum: array<u32>;
    @compute @workgroup_size(4) fn main(@builtin(local_invocation_index) at: u32) {
        sum[at] = sum[at] * 3u + source[at] + addend;
    }";

pub struct Kernel {
    pub layout: Layout,
    pub pipeline: wgpu::ComputePipeline,
}

impl Kernel {
    /// With `is_derived`, wgpu works the layout out from the shader.
    pub fn new(pool: &WgpuPool, read_only: bool, is_derived: bool) -> Self {
        let device = pool.memory().storage().device();
        let storage = |read_only| BufferBindingType::Storage { read_only };
        let types = [BufferBindingType::Uniform, storage(read_only), storage(false)];
        let entries = (0..).zip(types).map(|(binding, ty)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty,
                has_dynamic_offset: binding == 0,
                min_binding_size: None,
            },
            count: None,
        });
        let layout = pool.layout(&entries.collect::<Vec<_>>()).unwrap();
        let of_pipeline = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            bind_group_layouts: &[Some(&layout)],
            ..Default::default()
        });
        let source = ACCUMULATE.replace("ACCESS", if read_only { "read" } else { "read_write" });
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: (!is_derived).then_some(&of_pipeline),
            module: &device.create_shader_module(wgpu::ShaderModuleDescriptor {
                label: None,
                source: wgpu::ShaderSource::Wgsl(source.into()),
            }),
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        });
        let layout = if is_derived { pipeline.get_bind_group_layout(0).into() } else { layout };
        Self { layout, pipeline }
    }

    pub fn group(&self, addend: u32, source: &Buffer, sum: &Buffer) -> BindGroup {
        let group = BindGroup::new(&self.layout).buffer(2, sum).buffer(1, source);
        group.constants(0, &addend.to_le_bytes())
    }

    pub fn record(&self, encoder: &mut Encoder, group: &BindGroup) -> Result<(), pagewell::Error> {
        encoder.dispatch(&self.pipeline, &[group], [1, 1, 1])
    }
}

pub struct Rig {
    pub pool: WgpuPool,
    /// Binds its source writable, so it works under every preset.
    pub kernel: Kernel,
}

impl Rig {
    pub fn new(storage: &WgpuStorage, config: impl Into<MemoryConfiguration>) -> Self {
        let pool = WgpuPool::new(storage.device(), storage.queue(), config).unwrap();
        Self { kernel: Kernel::new(&pool, false, false), pool }
    }

    pub fn filled(&self, data: &[u8]) -> Buffer {
        let buffer = self.pool.buffer(data.len() as u64).unwrap();
        self.pool.write(&buffer, data).unwrap();
        buffer
    }

    pub fn accumulate(&self, encoder: &mut Encoder, addend: u32, source: &Buffer, sum: &Buffer) {
        self.kernel.record(encoder, &self.kernel.group(addend, source, sum)).unwrap();
    }

    pub async fn bytes(&self, buffer: &Buffer) -> Vec<u8> {
        self.pool.read_async(buffer).await.unwrap()
    }

    pub async fn first_word(&self, buffer: &Buffer) -> u32 {
        bytemuck::pod_read_unaligned(&self.bytes(&buffer.slice(..4).unwrap()).await)
    }
}
