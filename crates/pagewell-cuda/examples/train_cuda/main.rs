//! Trains a small network on CUDA kernels and cuBLAS, on batches of varying size. One stream makes
//! the batches while another learns from them.
//!
//! `cargo run --release -p pagewell-cuda --example train_cuda [CONFIG.toml]`
//!
//! It compares cudarc's own allocation with the configuration given or, with none, with every preset.
//! Each runs twice, and the second run finds the pool filled.

mod runtime;

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use pagewell::{ByteSize, MemoryConfiguration, Preset};
use pagewell_cuda::CudaPool;
use pagewell_cuda::cudarc::driver::{CudaContext, CudaFunction, result, sys};
use pagewell_cuda::cudarc::nvrtc::compile_ptx;

use self::runtime::{KERNELS, Lane};

const WIDTHS: [usize; 4] = [32, 1024, 1024, 8];
const STEPS: usize = 200;

/// Numbers from `-scale` to `scale`, the same on every run.
fn noise(count: usize, mut state: u64, scale: f32) -> Vec<f32> {
    let mut next = || {
        state =
            state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        ((state >> 40) as f32 / (1 << 23) as f32 - 1.0) * scale
    };
    (0..count).map(|_| next()).collect()
}

/// Returns the loss of each step, and the mean time of a step in milliseconds.
fn train(
    context: &Arc<CudaContext>,
    pool: Option<&CudaPool>,
    kernel: &CudaFunction,
) -> Result<(Vec<f32>, f64)> {
    let (loader, learner) = (
        Lane::new(context.new_stream()?, pool, kernel)?,
        Lane::new(context.new_stream()?, pool, kernel)?,
    );
    let teacher = loader.upload(&noise(WIDTHS[0] * WIDTHS[3], 1, 1.0), WIDTHS[0])?;
    let layer = |(seed, pair): (u64, &[usize])| {
        learner.upload(&noise(pair[0] * pair[1], seed, (3.0 / pair[0] as f32).sqrt()), pair[0])
    };
    let mut weights = (2..).zip(WIDTHS.windows(2)).map(layer).collect::<Result<Vec<_>>>()?;
    let samples = noise(8192 * WIDTHS[0], 9, 1.0);

    let (start, mut squares) = (Instant::now(), Vec::new());
    for step in 0..STEPS {
        let batch = 512 + step * 1237 % 3584;
        let input = loader.upload(&samples[step * 7 * WIDTHS[0]..][..batch * WIDTHS[0]], batch)?;
        let wanted = loader.multiply((&input, false), (&teacher, false), 1.0)?;

        let mut activations = vec![input];
        for layer in &weights[..weights.len() - 1] {
            let sums = learner.multiply(
                (&activations[activations.len() - 1], false),
                (layer, false),
                1.0,
            )?;
            activations.push(learner.gate(&sums, &sums)?);
        }
        let output = learner.multiply(
            (&activations[weights.len() - 1], false),
            (&weights[weights.len() - 1], false),
            1.0,
        )?;
        let mut error = learner.subtract(&output, 1.0, &wanted)?;
        squares.push(learner.multiply(
            (&error, true),
            (&error, false),
            1.0 / error.data.len() as f32,
        )?);

        for (layer, input) in weights.iter_mut().zip(activations).rev() {
            let gradient = learner.multiply((&input, true), (&error, false), 1.0 / batch as f32)?;
            error =
                learner.gate(&learner.multiply((&error, false), (layer, true), 1.0)?, &input)?;
            *layer = learner.subtract(layer, 0.02, &gradient)?;
        }
    }
    context.synchronize()?;
    let step_time = start.elapsed().as_secs_f64() * 1e3 / STEPS as f64;
    let trace = |square: &runtime::Tensor| {
        Ok(learner.stream.clone_dtoh(&square.data)?.iter().step_by(square.columns + 1).sum())
    };
    Ok((squares.iter().map(trace).collect::<Result<_>>()?, step_time))
}

/// The peak of the driver's own pool, which cudarc allocates from.
fn driver_peak(context: &CudaContext) -> Result<u64> {
    let mut peak = 0u64;
    // SAFETY: the device is valid, and the attribute is a 64-bit number.
    unsafe {
        let pool = result::device::get_default_mem_pool(context.cu_device())?;
        sys::cuMemPoolGetAttribute(
            pool,
            sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH,
            (&raw mut peak).cast(),
        )
        .result()?;
    }
    Ok(peak)
}

fn compare(context: &Arc<CudaContext>, config_file: Option<String>) -> Result<()> {
    let kernel = context.load_module(compile_ptx(KERNELS)?)?.load_function("elementwise")?;
    let mut strategies = vec![("unpooled", None)];
    match config_file {
        Some(path) => strategies.push(("config", Some(MemoryConfiguration::from_file(path)?))),
        None => strategies
            .extend(Preset::ALL.iter().map(|&preset| (preset.name(), Some(preset.into())))),
    }

    println!(
        "{}\nstrategy    first loss  last loss  ms a step      again       memory  waits",
        context.name()?
    );
    // This run gives the losses to match, and warms cuBLAS up.
    let (expected, _) = train(context, None, &kernel)?;
    ensure!(expected[STEPS - 1] < expected[0] / 4.0, "the loss did not fall: {expected:?}");
    for (name, config) in strategies {
        let pool = config.map(|config| CudaPool::new(context, config)).transpose()?;
        let (losses, step_time) = train(context, pool.as_ref(), &kernel)?;
        let (same_losses, warm_time) = train(context, pool.as_ref(), &kernel)?;
        let usage = pool.map(|pool| pool.memory().usage());
        let (peak, waits) = usage.map_or((driver_peak(context)?, 0), |usage| {
            (usage.total.peak_bytes_reserved, usage.activity.host_waits)
        });
        println!(
            "{name:11} {:10.5} {:10.5} {step_time:10.3} {warm_time:10.3} {:>12} {waits:6}",
            losses[0],
            losses[STEPS - 1],
            ByteSize(peak)
        );
        ensure!(losses == expected && same_losses == expected, "{name} gave other losses");
    }
    Ok(())
}

fn main() -> Result<()> {
    compare(&pagewell_cuda::context(0)?, std::env::args().nth(1))
}
