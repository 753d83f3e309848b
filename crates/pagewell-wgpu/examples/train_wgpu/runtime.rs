//! A small tensor runtime on WGSL.

use anyhow::Result;
use pagewell::{Lifetime, Request};
use pagewell_wgpu::wgpu::{self, BufferBindingType};
use pagewell_wgpu::{BindGroup, Buffer, Layout, WgpuPool};

#[derive(Clone, Copy)]
pub enum Op {
    MatMul,
    /// The first operand is transposed.
    TransposedMatMul,
    /// The second operand is transposed.
    MatMulTransposed,
    /// The first operand where the second is positive, and zero elsewhere.
    Gate,
    Subtract,
    /// Takes a multiple of the first operand from the output.
    Descend,
}

#[derive(Clone)]
pub struct Tensor {
    pub data: Buffer,
    pub rows: u32,
    pub columns: u32,
}

/// How long a tensor is needed.
#[derive(Clone, Copy)]
pub enum Keep {
    /// By one encoder alone.
    Encoder,
    Step,
    Always,
}

pub struct Runtime {
    pub pool: WgpuPool,
    layout: Layout,
    pipeline: wgpu::ComputePipeline,
}

pub struct Encoder<'a> {
    runtime: &'a Runtime,
    commands: pagewell_wgpu::Encoder,
}

impl Runtime {
    pub fn new(device: &wgpu::Device, pool: WgpuPool) -> Result<Self> {
        // Under `sliced` tensors share wgpu's buffers, so every storage binding must be writable.
        let read_only = pool.memory().usage().pools.iter().all(|pool| pool.name != "sliced");
        let access = if read_only { "read" } else { "read_write" };
        let source = include_str!("kernels.wgsl").replace("OPERAND_ACCESS", access);
        let entry = |binding, ty| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty,
                has_dynamic_offset: ty == BufferBindingType::Uniform,
                min_binding_size: None,
            },
            count: None,
        };
        let [operand, output] =
            [read_only, false].map(|read_only| BufferBindingType::Storage { read_only });
        let uniform = entry(0, BufferBindingType::Uniform);
        let layout =
            pool.layout(&[uniform, entry(1, operand), entry(2, operand), entry(3, output)])?;
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: Some(&device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                bind_group_layouts: &[Some(&layout)],
                ..Default::default()
            })),
            module: &device.create_shader_module(wgpu::ShaderModuleDescriptor {
                label: None,
                source: wgpu::ShaderSource::Wgsl(source.into()),
            }),
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        });
        Ok(Self { pool, layout, pipeline })
    }

    pub fn encoder(&self) -> Encoder<'_> {
        Encoder { runtime: self, commands: self.pool.encoder() }
    }

    pub fn submit<const N: usize>(&self, encoders: [Encoder<'_>; N]) -> Result<()> {
        Ok(self.pool.submit(encoders.map(|encoder| encoder.commands))?)
    }

    pub async fn read_scalar(&self, tensor: &Tensor) -> Result<f32> {
        Ok(bytemuck::pod_read_unaligned(&self.pool.read_async(&tensor.data).await?))
    }
}

impl Encoder<'_> {
    fn empty(&self, rows: u32, columns: u32, keep: Keep) -> Result<Tensor> {
        let (pool, request) = (&self.runtime.pool, Request::new(4 * u64::from(rows * columns)));
        let data = match keep {
            Keep::Encoder => self.commands.temporary(request),
            Keep::Step => pool.uninitialised(request),
            Keep::Always => pool.uninitialised(request.lifetime(Lifetime::Persistent)),
        }?;
        Ok(Tensor { data, rows, columns })
    }

    pub fn upload(&mut self, values: &[f32], rows: u32, keep: Keep) -> Result<Tensor> {
        let tensor = self.empty(rows, values.len() as u32 / rows, keep)?;
        self.runtime.pool.write(&tensor.data, bytemuck::cast_slice(values))?;
        Ok(tensor)
    }

    pub fn apply(&mut self, op: Op, a: &Tensor, b: &Tensor, keep: Keep) -> Result<Tensor> {
        let (rows, columns, inner) = match op {
            Op::MatMul => (a.rows, b.columns, a.columns),
            Op::TransposedMatMul => (a.columns, b.columns, a.rows),
            Op::MatMulTransposed => (a.rows, b.rows, a.columns),
            _ => (a.rows, a.columns, 0),
        };
        let out = self.empty(rows, columns, keep)?;
        self.dispatch(op, [a, b, &out], inner, 1.0).map(|()| out)
    }

    pub fn mean_square(&mut self, a: &Tensor) -> Result<Tensor> {
        let (out, len) = (self.empty(1, 1, Keep::Always)?, a.rows * a.columns);
        self.dispatch(Op::MatMulTransposed, [a, a, &out], len, 1.0 / len as f32).map(|()| out)
    }

    pub fn descend(&mut self, weights: &Tensor, gradient: &Tensor, rate: f32) -> Result<()> {
        self.dispatch(Op::Descend, [gradient, gradient, weights], 0, rate)
    }

    fn dispatch(&mut self, op: Op, tensors: [&Tensor; 3], inner: u32, factor: f32) -> Result<()> {
        let [a, b, out] = tensors;
        // A browser refuses a range that is bound twice as writable, as sliced operands are.
        let same = std::ptr::eq(a, b);
        let b = if same { &self.empty(1, 1, Keep::Encoder)? } else { b };
        let args = [op as u32, out.rows, out.columns, inner, factor.to_bits(), same.into()];
        let group = BindGroup::new(&self.runtime.layout)
            .constants(0, bytemuck::cast_slice(&args))
            .buffer(1, &a.data)
            .buffer(2, &b.data)
            .buffer(3, &out.data);
        let workgroups = [(out.rows * out.columns).div_ceil(64), 1, 1];
        Ok(self.commands.dispatch(&self.runtime.pipeline, &[&group], workgroups)?)
    }
}
