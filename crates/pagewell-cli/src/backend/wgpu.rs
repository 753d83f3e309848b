//! Replay on wgpu, with a shader to fill and check. All the streams of a trace share the one queue.

use anyhow::{Context, Result};
use pagewell::storage::StorageError;
use pagewell::{Binding, ComputeStorage};
use pagewell_trace::{Counted, Device};
use pagewell_wgpu::WgpuStorage;
use pagewell_wgpu::wgpu::{self, BufferUsages};

/// Larger allocations are checked in pieces of this size, the least that every device can bind.
const PIECE: u64 = 128 << 20;

pub struct WgpuDevice {
    storage: WgpuStorage,
    pipeline: wgpu::ComputePipeline,
    /// See the shader.
    job: wgpu::Buffer,
    flag: wgpu::Buffer,
}

impl WgpuDevice {
    pub fn open() -> Result<Self> {
        let instance =
            wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
        let options = wgpu::RequestAdapterOptions {
            power_preference: wgpu::PowerPreference::HighPerformance,
            ..Default::default()
        };
        let adapter = pollster::block_on(instance.request_adapter(&options))
            .context("wgpu found no adapter")?;
        let descriptor = wgpu::DeviceDescriptor {
            required_limits: adapter.limits(),
            memory_hints: pagewell_wgpu::memory_hints(),
            ..Default::default()
        };
        let (device, queue) = pollster::block_on(adapter.request_device(&descriptor))?;
        eprintln!("wgpu adapter: {}", adapter.get_info().name.escape_debug());
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: None,
            module: &device.create_shader_module(wgpu::include_wgsl!("verify.wgsl")),
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        });
        let buffer = |usage| {
            device.create_buffer(&wgpu::BufferDescriptor {
                label: None,
                size: 16,
                usage: usage | BufferUsages::COPY_DST,
                mapped_at_creation: false,
            })
        };
        let (job, flag) =
            (buffer(BufferUsages::UNIFORM), buffer(BufferUsages::STORAGE | BufferUsages::COPY_SRC));
        Ok(Self { storage: WgpuStorage::new(&device, &queue), pipeline, job, flag })
    }

    /// Submits at once, so the binding need not be held for an encoder.
    fn dispatch(
        &self,
        binding: &Binding<Counted<WgpuStorage>>,
        tag: u64,
        check: bool,
    ) -> Result<(), StorageError> {
        if !binding.resource().usage().contains(BufferUsages::STORAGE) {
            return Err(StorageError::Unsupported(
                "verifying a kind of memory that shaders cannot write",
            ));
        }
        let (device, queue) = (self.storage.device(), self.storage.queue());
        for start in (0..binding.size()).step_by(PIECE as usize) {
            let words = (binding.size() - start).min(PIECE).div_ceil(4);
            let seed =
                ((tag + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32).wrapping_add(start / 4);
            queue.write_buffer(
                &self.job,
                0,
                [seed as u32, words as u32, check.into()].map(u32::to_le_bytes).as_flattened(),
            );
            let data = wgpu::BufferBinding {
                buffer: binding.resource(),
                offset: binding.offset() + start,
                size: wgpu::BufferSize::new(4 * words),
            };
            let resources = [
                self.job.as_entire_binding(),
                wgpu::BindingResource::Buffer(data),
                self.flag.as_entire_binding(),
            ];
            let entries: Vec<_> = (0..)
                .zip(resources)
                .map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource })
                .collect();
            let group = device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout: &self.pipeline.get_bind_group_layout(0),
                entries: &entries,
            });
            let mut encoder = device.create_command_encoder(&Default::default());
            let mut pass = encoder.begin_compute_pass(&Default::default());
            pass.set_pipeline(&self.pipeline);
            pass.set_bind_group(0, &group, &[]);
            pass.dispatch_workgroups(words.div_ceil(64 * 16).min(8192) as u32, 1, 1);
            drop(pass);
            queue.submit([encoder.finish()]);
        }
        Ok(())
    }
}

impl Device for WgpuDevice {
    type Storage = WgpuStorage;

    fn storage(&mut self) -> Result<WgpuStorage, StorageError> {
        self.storage.queue().write_buffer(&self.flag, 0, &[0; 8]);
        // wgpu frees the memory that the last replay released only when the device is polled.
        self.finish()?;
        Ok(self.storage.clone())
    }

    fn bytes_held(&mut self) -> Option<u64> {
        self.storage.bytes_held()
    }

    fn stream(&mut self, _: u16) -> Result<Option<()>, StorageError> {
        Ok(None)
    }

    fn finish(&mut self) -> Result<(), StorageError> {
        self.storage.wait_fence(&self.storage.record_fence(&())?)
    }

    fn fill(
        &mut self,
        _: u16,
        binding: &Binding<Counted<WgpuStorage>>,
        tag: u64,
    ) -> Result<(), StorageError> {
        self.dispatch(binding, tag, false)
    }

    fn check(
        &mut self,
        _: u16,
        _: u16,
        binding: &Binding<Counted<WgpuStorage>>,
        tag: u64,
    ) -> Result<(), StorageError> {
        self.dispatch(binding, tag, true)
    }

    fn failed_checks(&mut self) -> Result<u64, StorageError> {
        let mut count = [0; 4];
        // SAFETY: the buffer is ours, and is never mapped.
        unsafe { self.storage.read(&(), &self.flag, 4, &mut count) }?;
        Ok(u32::from_le_bytes(count).into())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_shader_sees_one_changed_byte() {
        crate::backend::tests::sees_one_changed_byte(&mut super::WgpuDevice::open().unwrap());
    }
}
