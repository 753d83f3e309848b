//! Trains a small network on wgpu, with two encoders a step and batches of varying size.
//!
//! `cargo run --release -p pagewell-wgpu --example train_wgpu [CONFIG.toml]`
//!
//! It compares `direct`, which reuses nothing, with the configuration given or, with none, with
//! every other preset.

mod runtime;
mod training;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use pagewell::{ByteSize, MemoryConfiguration, Preset};
use pagewell_wgpu::{WgpuPool, memory_hints, wgpu};
use pollster::block_on;

use self::runtime::Runtime;
use self::training::train;

fn compare(config_file: Option<String>) -> Result<()> {
    let adapter = block_on(wgpu::Instance::default().request_adapter(&Default::default()))
        .context("wgpu found no adapter")?;
    let descriptor = wgpu::DeviceDescriptor { memory_hints: memory_hints(), ..Default::default() };
    let (device, queue) = block_on(adapter.request_device(&descriptor))?;
    let runtime = |config| Runtime::new(&device, WgpuPool::new(&device, &queue, config)?);
    let mut strategies = vec![("direct", MemoryConfiguration::from(Preset::Direct))];
    match config_file {
        Some(path) => strategies.push(("config", MemoryConfiguration::from_file(path)?)),
        None => strategies.extend(
            [Preset::Auto, Preset::Sliced, Preset::Exclusive, Preset::SizeClass]
                .map(|preset| (preset.name(), preset.into())),
        ),
    }

    // This run gives the losses to match, and warms the driver up.
    let expected = block_on(train(&runtime(Preset::Direct.into())?))?;
    let (first, last) = (expected[0], expected[expected.len() - 1]);
    ensure!(last < first / 4.0, "the loss did not fall: {expected:?}");
    println!("On {}, the loss falls from {first:.5} to {last:.5}.", adapter.get_info().name);
    println!("strategy    ms a step       memory  bind groups");
    for (name, config) in strategies {
        let (runtime, start) = (runtime(config)?, Instant::now());
        ensure!(block_on(train(&runtime))? == expected, "{name} gave other losses");
        let step_time = start.elapsed().as_secs_f64() * 1e3 / expected.len() as f64;
        let peak = ByteSize(runtime.pool.memory().totals().peak_bytes_reserved);
        println!("{name:11} {step_time:9.2} {peak:>12} {:12}", runtime.pool.bind_groups_created());
    }
    Ok(())
}

fn main() -> Result<()> {
    compare(std::env::args().nth(1))
}

#[test]
fn every_preset_learns_with_the_same_losses() {
    compare(None).unwrap();
    compare(Some(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/train_wgpu/memory.toml").into()))
        .unwrap();
}
