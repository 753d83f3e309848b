//! Trains a small network on wgpu, with two encoders a step and batches of varying size.
//!
//! `cargo run --release -p pagewell-wgpu --example train_wgpu [CONFIG.toml]`
//!
//! It compares unpooled allocation with the configuration given or, with none, with every preset.

mod runtime;

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use pagewell::{ByteSize, ComputeStorage, MemoryConfiguration, MemoryKind, Preset};
use pagewell_wgpu::{WgpuStorage, wgpu};

use self::runtime::{Keep, Op, Runtime};

const WIDTHS: [u32; 4] = [16, 64, 64, 4];
const STEPS: u32 = 60;

/// Numbers from -1 to 1, the same on every run.
fn noise(count: u32, seed: u32) -> Vec<f32> {
    let hash = |at: u64| (at + (u64::from(seed) << 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (0..count.into())
        .map(hash)
        .map(|mixed| {
            ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) as f32
                / (1 << 23) as f32
                - 1.0
        })
        .collect()
}

/// Returns the loss of each step, and the mean time of a step in milliseconds.
fn train(runtime: &Runtime) -> Result<(Vec<f32>, f64)> {
    let mut setup = runtime.encoder();
    let teacher = setup.upload(&noise(WIDTHS[0] * WIDTHS[3], 1000), WIDTHS[0], Keep::Always)?;
    let mut weights = Vec::new();
    for (seed, pair) in (1001..).zip(WIDTHS.windows(2)) {
        let values: Vec<f32> = noise(pair[0] * pair[1], seed)
            .iter()
            .map(|value| value * (3.0 / pair[0] as f32).sqrt())
            .collect();
        weights.push(setup.upload(&values, pair[0], Keep::Always)?);
    }
    runtime.submit([setup]);

    let (start, mut losses) = (Instant::now(), Vec::new());
    for step in 0..STEPS {
        let (mut forward, mut backward) = (runtime.encoder(), runtime.encoder());
        let batch = 64 + step * 197 % 449;
        // Both encoders use the activations, so those are not temporaries of either.
        let mut activations =
            vec![forward.upload(&noise(batch * WIDTHS[0], step), batch, Keep::Step)?];
        for layer in &weights[..weights.len() - 1] {
            let sums = forward.apply(
                Op::MatMul,
                &activations[activations.len() - 1],
                layer,
                Keep::Encoder,
            )?;
            activations.push(forward.apply(Op::Gate, &sums, &sums, Keep::Step)?);
        }
        let output = forward.apply(
            Op::MatMul,
            &activations[weights.len() - 1],
            &weights[weights.len() - 1],
            Keep::Encoder,
        )?;
        let wanted = forward.apply(Op::MatMul, &activations[0], &teacher, Keep::Encoder)?;
        let mut error = forward.apply(Op::Subtract, &output, &wanted, Keep::Step)?;
        losses.push(forward.mean_square(&error)?);

        for (layer, input) in weights.iter().zip(activations).rev() {
            let gradient = backward.apply(Op::TransposedMatMul, &input, &error, Keep::Encoder)?;
            let spread = backward.apply(Op::MatMulTransposed, &error, layer, Keep::Encoder)?;
            error = backward.apply(Op::Gate, &spread, &input, Keep::Encoder)?;
            backward.descend(layer, &gradient, 0.1 / batch as f32)?;
        }
        runtime.submit([forward, backward]);
    }
    runtime.storage.device().poll(wgpu::PollType::wait_indefinitely())?;
    let step_time = start.elapsed().as_secs_f64() * 1e3 / f64::from(STEPS);
    Ok((losses.iter().map(|loss| Ok(runtime.read(loss)?[0])).collect::<Result<_>>()?, step_time))
}

fn compare(config_file: Option<String>) -> Result<()> {
    let adapter =
        pollster::block_on(wgpu::Instance::default().request_adapter(&Default::default()))
            .context("wgpu found no adapter")?;
    let (device, queue) = pollster::block_on(adapter.request_device(&Default::default()))?;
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
    let (expected, _) = train(&Runtime::new(&storage, None)?)?;
    ensure!(
        expected[expected.len() - 1] < expected[0] / 4.0,
        "the loss did not fall: {expected:?}"
    );
    for (name, config) in strategies {
        let runtime = Runtime::new(&storage, config)?;
        let (losses, step_time) = train(&runtime)?;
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
