//! A wgpu buffer for each allocation. No work uses them, so wgpu never zeroes one, and can free each
//! at once: this is its best case.

use std::time::Duration;

use anyhow::Result;
use pagewell_wgpu::wgpu;

use crate::harness::Subject;

pub fn best_adapter() -> Result<wgpu::Adapter> {
    let options = wgpu::RequestAdapterOptions {
        power_preference: wgpu::PowerPreference::HighPerformance,
        ..Default::default()
    };
    Ok(pollster::block_on(wgpu::Instance::default().request_adapter(&options))?)
}

pub fn plain_buffer(device: &wgpu::Device, size: u64) -> wgpu::Buffer {
    let usage =
        wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC | wgpu::BufferUsages::COPY_DST;
    device.create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size,
        usage,
        mapped_at_creation: false,
    })
}

pub struct PlainWgpu {
    device: wgpu::Device,
    /// Sampled at each new peak of live bytes, so it may be short of the true peak.
    peak: Option<u64>,
}

impl PlainWgpu {
    pub fn open() -> Result<(String, wgpu::Device)> {
        let adapter = best_adapter()?;
        let descriptor =
            wgpu::DeviceDescriptor { required_limits: adapter.limits(), ..Default::default() };
        let name = adapter
            .get_info()
            .name
            .split(' ')
            .take(2)
            .filter(|word| !word.starts_with('('))
            .collect::<Vec<_>>()
            .join(" ");
        Ok((name, pollster::block_on(adapter.request_device(&descriptor))?.0))
    }

    pub fn new(device: &wgpu::Device) -> Self {
        Self { device: device.clone(), peak: None }
    }
}

impl Subject for PlainWgpu {
    type Allocation = wgpu::Buffer;
    const COLD_PATIENCE: Duration = Self::PATIENCE;

    fn alloc(&mut self, size: u64, _: u16) -> wgpu::Buffer {
        plain_buffer(&self.device, size)
    }

    fn observe(&mut self, _: &wgpu::Buffer, new_live_peak: bool) {
        if new_live_peak {
            self.peak = self.peak.max(
                self.device.generate_allocator_report().map(|report| report.total_reserved_bytes),
            );
        }
    }

    fn accounts(&mut self) -> (Option<u64>, Option<u64>) {
        (self.peak, None)
    }
}
