//! A small tensor runtime on WGSL.

use std::cell::Cell;

use anyhow::Result;
use pagewell::{Lifetime, MemoryConfiguration, Request};
use pagewell_wgpu::wgpu::{self, BufferUsages, util::DeviceExt};
use pagewell_wgpu::{EncoderScope, Staging, WgpuHandle, WgpuMemory, WgpuStorage};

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
pub enum Data {
    Pooled(WgpuHandle),
    Unpooled(wgpu::Buffer),
}

#[derive(Clone)]
pub struct Tensor {
    pub data: Data,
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
    pub storage: WgpuStorage,
    /// `None` allocates a buffer for each tensor.
    pub memory: Option<WgpuMemory>,
    staging: Staging,
    pipeline: wgpu::ComputePipeline,
    /// Bytes of unpooled buffers made since the last submit, and the most there have been.
    unpooled: Cell<(u64, u64)>,
}

pub struct Encoder<'a> {
    runtime: &'a Runtime,
    encoder: wgpu::CommandEncoder,
    scope: EncoderScope,
}

impl Runtime {
    pub fn new(storage: &WgpuStorage, config: Option<MemoryConfiguration>) -> Result<Self> {
        let memory = config.map(|config| WgpuMemory::new(storage.clone(), config)).transpose()?;
        let mut source = include_str!("kernels.wgsl").to_string();
        // Slices of one buffer cannot be bound read-only and writable in one dispatch.
        if memory
            .as_ref()
            .is_some_and(|memory| memory.usage().pools.iter().any(|pool| pool.name == "sliced"))
        {
            source = source.replace("<storage, read>", "<storage, read_write>");
        }
        let device = storage.device();
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: None,
            module: &device.create_shader_module(wgpu::ShaderModuleDescriptor {
                label: None,
                source: wgpu::ShaderSource::Wgsl(source.into()),
            }),
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        });
        Ok(Self {
            storage: storage.clone(),
            memory,
            staging: Staging::new(storage, 64 << 20)?,
            pipeline,
            unpooled: Cell::default(),
        })
    }

    pub fn encoder(&self) -> Encoder<'_> {
        let encoder = self.storage.device().create_command_encoder(&Default::default());
        Encoder { runtime: self, scope: EncoderScope::new(&encoder), encoder }
    }

    pub fn submit<const N: usize>(&self, encoders: [Encoder<'_>; N]) {
        let (commands, scopes): (Vec<_>, Vec<_>) =
            encoders.into_iter().map(|each| (each.encoder.finish(), each.scope)).unzip();
        self.storage.queue().submit(commands);
        scopes.into_iter().for_each(EncoderScope::submitted);
        self.unpooled.set((0, self.unpooled.get().1));
    }

    /// The peak of reserved bytes or, unpooled, the most that one submit has held.
    pub fn peak_bytes(&self) -> u64 {
        self.memory
            .as_ref()
            .map_or(self.unpooled.get().1, |memory| memory.usage().total.peak_bytes_reserved)
    }

    pub fn read(&self, tensor: &Tensor) -> Result<Vec<f32>> {
        let mut values = vec![0.0; (tensor.rows * tensor.columns) as usize];
        match &tensor.data {
            Data::Pooled(handle) => {
                self.staging.read(handle, 0, bytemuck::cast_slice_mut(&mut values))?
            }
            // SAFETY: the buffer is ours, and is never mapped.
            Data::Unpooled(buffer) => unsafe {
                pagewell::ComputeStorage::read(
                    &self.storage,
                    &(),
                    buffer,
                    0,
                    bytemuck::cast_slice_mut(&mut values),
                )
            }?,
        }
        Ok(values)
    }
}

impl Encoder<'_> {
    fn empty(&self, rows: u32, columns: u32, keep: Keep) -> Result<Tensor> {
        let size = 4 * u64::from(rows * columns);
        let data = match (&self.runtime.memory, keep) {
            (Some(memory), Keep::Encoder) => Data::Pooled(self.scope.reserve(memory, size)?),
            (Some(memory), Keep::Step) => Data::Pooled(memory.reserve(size)?),
            (Some(memory), Keep::Always) => Data::Pooled(
                memory.reserve_with(Request::new(size).lifetime(Lifetime::Persistent))?,
            ),
            (None, _) => {
                let (now, peak) = self.runtime.unpooled.get();
                self.runtime.unpooled.set((now + size, peak.max(now + size)));
                let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
                Data::Unpooled(self.runtime.storage.device().create_buffer(
                    &wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false },
                ))
            }
        };
        Ok(Tensor { data, rows, columns })
    }

    pub fn upload<T: bytemuck::Pod>(
        &mut self,
        values: &[T],
        rows: u32,
        keep: Keep,
    ) -> Result<Tensor> {
        let (tensor, contents) =
            (self.empty(rows, values.len() as u32 / rows, keep)?, bytemuck::cast_slice(values));
        match &tensor.data {
            Data::Pooled(handle) => {
                self.runtime.staging.upload(&mut self.encoder, &self.scope, handle, 0, contents)?
            }
            Data::Unpooled(buffer) => {
                let staging = self.runtime.storage.device().create_buffer_init(
                    &wgpu::util::BufferInitDescriptor {
                        label: None,
                        contents,
                        usage: BufferUsages::COPY_SRC,
                    },
                );
                self.encoder.copy_buffer_to_buffer(&staging, 0, buffer, 0, None);
            }
        }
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

    fn dispatch(
        &mut self,
        op: Op,
        [a, b, out]: [&Tensor; 3],
        inner: u32,
        factor: f32,
    ) -> Result<()> {
        // A browser refuses a range that is bound twice as writable, as sliced operands are.
        let same = std::ptr::eq(a, b);
        let b = if same { &self.empty(1, 1, Keep::Encoder)? } else { b };
        let args = self.upload(
            &[op as u32, out.rows, out.columns, inner, factor.to_bits(), same.into()],
            1,
            Keep::Encoder,
        )?;
        let tensors = [&args, a, b, out];
        let bind = |tensor: &Tensor| {
            if let Data::Pooled(handle) = &tensor.data {
                self.scope.bind(handle).map(Some)
            } else {
                Ok(None)
            }
        };
        let bindings = tensors.into_iter().map(bind).collect::<Result<Vec<_>, _>>()?;
        let entries: Vec<_> = (0..)
            .zip(tensors.iter().zip(&bindings))
            .filter_map(|(binding, (tensor, pooled))| match &tensor.data {
                Data::Pooled(_) => Some(wgpu::BindGroupEntry {
                    binding,
                    resource: pooled.as_ref()?.binding_resource(),
                }),
                Data::Unpooled(buffer) => {
                    Some(wgpu::BindGroupEntry { binding, resource: buffer.as_entire_binding() })
                }
            })
            .collect();
        let Runtime { storage, pipeline, .. } = self.runtime;
        let group = storage.device().create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &entries,
        });
        let mut pass = self.encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(pipeline);
        pass.set_bind_group(0, &group, &[]);
        pass.dispatch_workgroups((out.rows * out.columns).div_ceil(64), 1, 1);
        Ok(())
    }
}
