//! Times pooled staging against a new staging buffer for each transfer.
//!
//! `cargo run --release -p pagewell-wgpu --example staging_speed`

use std::time::Instant;

use anyhow::Result;
use pagewell::{ByteSize, Preset};
use pagewell_wgpu::wgpu::{self, BufferUsages, util::DeviceExt};
use pagewell_wgpu::{Staging, WgpuMemory, WgpuStorage};

/// The median time in microseconds, each run waited for to its end.
fn time(device: &wgpu::Device, mut run: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..21 {
        let start = Instant::now();
        run()?;
        device.poll(wgpu::PollType::wait_indefinitely())?;
        times.push(start.elapsed().as_secs_f64() * 1e6);
    }
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

fn main() -> Result<()> {
    let adapter =
        pollster::block_on(wgpu::Instance::default().request_adapter(&Default::default()))?;
    let (device, queue) = pollster::block_on(adapter.request_device(&Default::default()))?;
    let storage = WgpuStorage::new(&device, &queue);
    let (memory, staging) =
        (WgpuMemory::new(storage.clone(), Preset::Auto)?, Staging::new(&storage, 256 << 20)?);
    println!(
        "{}\n      size  upload: new µs, pooled µs, ratio   read-back: new µs, pooled µs, ratio",
        adapter.get_info().name
    );
    for size in [4 << 10, 256 << 10, 4 << 20, 32 << 20, 128 << 20] {
        let (handle, mut data) = (memory.reserve(size)?, vec![1; size as usize]);
        let binding = handle.bind();
        let copy = |from: &wgpu::Buffer, to: &wgpu::Buffer| {
            let mut encoder = device.create_command_encoder(&Default::default());
            encoder.copy_buffer_to_buffer(from, 0, to, 0, size);
            queue.submit([encoder.finish()]);
        };
        let new_upload = time(&device, || {
            let usage = BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC;
            copy(
                &device.create_buffer_init(&wgpu::util::BufferInitDescriptor {
                    label: None,
                    contents: &data,
                    usage,
                }),
                binding.resource(),
            );
            Ok(())
        })?;
        let pooled_upload = time(&device, || Ok(staging.write(&handle, 0, &data)?))?;
        let new_read = time(&device, || {
            let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
            let buffer = device.create_buffer(&wgpu::BufferDescriptor {
                label: None,
                size,
                usage,
                mapped_at_creation: false,
            });
            copy(binding.resource(), &buffer);
            buffer.map_async(wgpu::MapMode::Read, .., drop);
            device.poll(wgpu::PollType::wait_indefinitely())?;
            data.copy_from_slice(&buffer.get_mapped_range(..)?);
            Ok(())
        })?;
        let pooled_read = time(&device, || Ok(staging.read(&handle, 0, &mut data)?))?;
        let (up, down) = (new_upload / pooled_upload, new_read / pooled_read);
        println!(
            "{:>10} {new_upload:15.0} {pooled_upload:10.0} {up:6.1} {new_read:19.0} {pooled_read:10.0} {down:6.1}",
            ByteSize(size)
        );
    }
    Ok(())
}
