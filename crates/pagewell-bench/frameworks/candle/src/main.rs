//! `candle-programs baseline|pagewell transformer|convolution|generation [DIVISOR]`: one program, on the
//! driver's pool or on pagewell, with its sizes divided by the divisor. If `ROOM_MIB` is set, all but that
//! much of the device is taken first.

#[path = "../../measure.rs"]
mod measure;
mod models;

use anyhow::{Context, Result, bail};
use candle_core::cuda::cudarc::driver::{CudaContext, result, sys};
use candle_core::{D, DType, Device, Tensor};
use candle_nn::loss::cross_entropy;
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap};

use self::measure::{measure, tokens, varying_lengths};
use self::models::{Language, Vision};

type Pass = Box<dyn FnMut() -> Result<Vec<f32>>>;

fn read(values: Result<Vec<Tensor>>) -> Result<Vec<f32>> {
    Ok(Tensor::stack(&values?, 0)?.to_vec1()?)
}

/// Builds a model with random weights, and its optimizer.
fn trainable<M>(
    device: &Device,
    build: impl FnOnce(VarBuilder) -> Result<M>,
) -> Result<(M, AdamW)> {
    let weights = VarMap::new();
    let model = build(VarBuilder::from_varmap(&weights, DType::F32, device))?;
    Ok((model, AdamW::new_lr(weights.all_vars(), 1e-4)?))
}

fn descend(optimizer: &mut AdamW, logits: &Tensor, targets: Vec<u32>) -> Result<Tensor> {
    let loss = cross_entropy(logits, &Tensor::new(targets, logits.device())?)?;
    optimizer.backward_step(&loss)?;
    Ok(loss.detach())
}

fn transformer(device: Device, divisor: usize) -> Result<Pass> {
    let (vocabulary, batch) = (8192 / divisor, 16usize.div_ceil(divisor));
    let (model, mut optimizer) =
        trainable(&device, |weights| Language::new(vocabulary, 512 / divisor, weights))?;
    Ok(Box::new(move || {
        let step = |length| {
            let input = Tensor::from_vec(
                tokens(batch * length, vocabulary, length),
                (batch, length),
                &device,
            )?;
            let logits = model.forward(&input, None)?.flatten_to(1)?;
            descend(&mut optimizer, &logits, tokens(batch * length, vocabulary, length + 1))
        };
        read(varying_lengths(10, 512 / divisor).into_iter().map(step).collect())
    }))
}

fn convolution(device: Device, divisor: usize) -> Result<Pass> {
    let (batch, side) = (16usize.div_ceil(divisor), 64 / divisor);
    let (model, mut optimizer) = trainable(&device, Vision::new)?;
    let images = Tensor::rand(0f32, 1.0, (batch, 3, side, side), &device)?;
    Ok(Box::new(move || {
        read(
            (0..4)
                .map(|_| descend(&mut optimizer, &model.forward(&images)?, tokens(batch, 100, 0)))
                .collect(),
        )
    }))
}

fn generation(device: Device, divisor: usize) -> Result<Pass> {
    let (vocabulary, batch, prompt) = (8192 / divisor, 32usize.div_ceil(divisor), 256 / divisor);
    let build = |weights| Language::new(vocabulary, 512 / divisor, weights);
    let variables = VarMap::new();
    build(VarBuilder::from_varmap(&variables, DType::F32, &device))?;
    // Plain tensors, unlike variables, keep no graph for gradients.
    let variables = variables.data().lock().expect("no other thread has it");
    let weights =
        variables.iter().map(|(name, it)| (name.clone(), it.as_tensor().detach())).collect();
    let model = build(VarBuilder::from_tensors(weights, DType::F32, &device))?;
    Ok(Box::new(move || {
        let mut input =
            Tensor::from_vec(tokens(batch * prompt, vocabulary, 0), (batch, prompt), &device)?;
        let mut cache = model.new_cache();
        let step = |_| {
            let logits = model.forward(&input, Some(&mut cache))?;
            let last = logits.narrow(1, logits.dim(1)? - 1, 1)?;
            input = last.argmax(D::Minus1)?;
            Ok(last.max_all()?)
        };
        read((0..192 / divisor).map(step).collect())
    }))
}

/// The best that a user of the driver's pool can do for speed: it then never gives memory back.
fn never_trim(context: &CudaContext) -> Result<()> {
    let (mut pool, mut most) = (std::ptr::null_mut(), u64::MAX);
    let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    // SAFETY: the pointers are to locals, and the threshold is a `u64`.
    unsafe {
        sys::cuDeviceGetDefaultMemPool(&mut pool, context.cu_device()).result()?;
        Ok(sys::cuMemPoolSetAttribute(pool, threshold, (&raw mut most).cast()).result()?)
    }
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (word, context) = (|at: usize| arguments.get(at).map(String::as_str), CudaContext::new(0)?);
    match word(0) {
        Some("baseline") => never_trim(&context)?,
        Some("pagewell") => pagewell_candle::install()?,
        _ => bail!("name an allocator: baseline or pagewell"),
    }
    let program = match word(1) {
        Some("transformer") => transformer,
        Some("convolution") => convolution,
        Some("generation") => generation,
        _ => bail!("name a program: transformer, convolution or generation"),
    };
    let device = Device::new_cuda(0)?;
    device.set_seed(1)?;
    let free = || {
        let info = context.bind_to_thread().and_then(|()| result::mem_get_info());
        info.expect("the context is alive").0 as u64
    };
    if let Ok(room) = std::env::var("ROOM_MIB") {
        let taken = free().checked_sub(room.parse::<u64>()? << 20).context("there is less room")?;
        // SAFETY: the memory is never touched.
        unsafe { result::malloc_sync(taken as usize) }?;
    }
    let at_start = free();
    let mut pass = program(device, word(2).map_or(Ok(1), str::parse)?)?;
    measure(|| at_start.saturating_sub(free()), || pass().expect("the program runs"));
    Ok(())
}
