//! Trains a small network on wgpu, with two encoders a step and batches of varying size.
//!
//! `cargo run --release -p pagewell-wgpu --example train_wgpu [CONFIG.toml]`
//!
//! It compares unpooled allocation with the configuration given or, with none, with every preset.

mod runtime;
mod training;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use pagewell::{ByteSize, ComputeStorage, MemoryConfiguration, MemoryKind, Preset};
use pagewell_wgpu::{WgpuStorage, memory_hints, wgpu};

use self::runtime::Runtime;
use self::training::train;

/// Returns the loss of each step, and the mean time of a step in milliseconds.
fn run(runtime: &Runtime) -> Result<(Vec<f32>, f64)> {
    let start = Instant::now();
    let losses = train(runtime)?;
    runtime.storage.device().poll(wgpu::PollType::wait_indefinitely())?;
    let step_time = start.elapsed().as_secs_f64() * 1e3 / losses.len() as f64;
    Ok((losses.iter().map(|loss| Ok(runtime.read(loss)?[0])).collect::<Result<_>>()?, step_time))
}

fn compare(config_file: Option<String>) -> Result<()> {
    let adapter =
        pollster::block_on(wgpu::Instance::default().request_adapter(&Default::default()))
            .context("wgpu found no adapter")?;
    let descriptor = wgpu::DeviceDescriptor { memory_hints: memory_hints(), ..Default::default() };
    let (device, queue) = pollster::block_on(adapter.request_device(&descriptor))?;
    let storage = WgpuStorage::new(&device, &queue);
    let limits = storage.limits(MemoryKind::DEFAULT)?;
    let mut strategies = vec![("unpooled", None)];
    match config_file {
        Some(path) => strategies.push(("config", Some(MemoryConfiguration::from_file(path)?))),
        None => strategies.extend(
            Preset::ALL
                .iter()
                .filter(|preset| preset.is_supported(&limits))
                .map(|&preset| (preset.name(), Some(preset.into()))),
        ),
    }

    println!(
        "{}\nstrategy    first loss  last loss  ms a step       memory  waits",
        adapter.get_info().name
    );
    // This run gives the losses to match, and warms the driver up.
    let (expected, _) = run(&Runtime::new(&storage, None)?)?;
    ensure!(
        expected[expected.len() - 1] < expected[0] / 4.0,
        "the loss did not fall: {expected:?}"
    );
    for (name, config) in strategies {
        let runtime = Runtime::new(&storage, config)?;
        let (losses, step_time) = run(&runtime)?;
        let waits = runtime.memory.as_ref().map_or(0, |memory| memory.usage().activity.host_waits);
        let (first, last, peak) =
            (losses[0], losses[losses.len() - 1], ByteSize(runtime.peak_bytes()));
        println!("{name:11} {first:10.5} {last:10.5} {step_time:10.2} {peak:>12} {waits:6}");
        ensure!(losses == expected, "{name} gave other losses");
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
