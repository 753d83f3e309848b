//! Shows that sharing memory between streams does not make them take turns:
//! `cargo run --release -p pagewell-cuda --example overlap`.
//!
//! Each program runs with all its buffers allocated beforehand, and then from a pool.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use pagewell::{Handle, MemoryConfiguration, MemoryManagement, Request, StreamId};
use pagewell_cuda::CudaStorage;
use pagewell_cuda::cudarc::driver::{
    CudaContext, CudaFunction, CudaStream, LaunchConfig, PushKernelArg, result,
};
use pagewell_cuda::cudarc::nvrtc::{CompileOptions, compile_ptx_with_opts};

const MIB: u64 = 1 << 20;
const LAYERS: u64 = 12;
const WARM_STEPS: u64 = 60;
const TIMED_STEPS: u64 = 60;
/// A kernel fills an eighth of an H100, as those of one small request do.
const LAUNCH: LaunchConfig =
    LaunchConfig { grid_dim: (16, 1, 1), block_dim: (1024, 1, 1), shared_mem_bytes: 0 };
/// The most bytes of a request's activations, and the bytes of one layer's fetched weights.
const ACTIVATIONS: u64 = 4 * MIB;
const FETCHED: u64 = 32 * MIB;

const KERNEL: &str = r#"
extern "C" __global__ void mix(const uint4* from, unsigned from_len, uint4* to, unsigned len, unsigned* sum) {
    unsigned seen = 0;
    for (unsigned i = blockIdx.x * blockDim.x + threadIdx.x; i < len; i += gridDim.x * blockDim.x) {
        uint4 v = from_len ? from[i % from_len] : make_uint4(i, 1, 2, 3);
        to[i] = make_uint4(v.y + i, v.z * 3, v.w ^ v.x, v.x + 1);
        seen += v.x;
    }
    seen = __reduce_add_sync(0xffffffff, seen);
    if (threadIdx.x % 32 == 0) atomicAdd(sum, seen);
}"#;

struct Buffer {
    handle: Handle<CudaStorage>,
    address: u64,
    len: u64,
}

struct Run {
    memory: MemoryManagement<CudaStorage>,
    streams: Vec<(Arc<CudaStream>, StreamId)>,
    kernel: CudaFunction,
    /// Every kernel adds what it reads to this, so memory that is reused too early shows.
    sum: Handle<CudaStorage>,
    /// If buffers are allocated beforehand: those of each stream, by their role.
    fixed: Option<Vec<Vec<Handle<CudaStorage>>>>,
    host_weights: u64,
}

impl Run {
    fn buffer(&self, stream: usize, role: usize, len: u64) -> Result<Buffer> {
        let handle = match &self.fixed {
            Some(fixed) => fixed[stream][role].clone(),
            None => self.memory.reserve_with(Request::new(len).on(self.streams[stream].1))?,
        };
        let (resource, offset) = handle.export();
        Ok(Buffer { address: resource.address() + offset, len, handle })
    }

    /// Makes a buffer from another, with one kernel.
    fn compute(
        &self,
        stream: usize,
        role: usize,
        from: Option<&Buffer>,
        len: u64,
    ) -> Result<Buffer> {
        let (to, (sum, offset)) = (self.buffer(stream, role, len)?, self.sum.export());
        let (from, from_len) = from.map_or((0, 0), |from| (from.address, (from.len / 16) as u32));
        let (len, sum) = ((len / 16) as u32, sum.address() + offset);
        let mut launch = self.streams[stream].0.launch_builder(&self.kernel);
        launch.arg(&from).arg(&from_len).arg(&to.address).arg(&len).arg(&sum);
        // SAFETY: the arguments match the kernel's, and both buffers have their lengths.
        unsafe { launch.launch(LAUNCH) }?;
        Ok(to)
    }

    /// The temporaries of a transformer layer.
    fn layer(&self, stream: usize, input: &Buffer, len: u64) -> Result<()> {
        let scores = self.compute(stream, 1, Some(input), 3 * len)?;
        let attended = self.compute(stream, 2, Some(&scores), len)?;
        drop(scores);
        let wide = self.compute(stream, 3, Some(&attended), 4 * len)?;
        let activated = self.compute(stream, 4, Some(&wide), 4 * len)?;
        drop((attended, wide));
        self.compute(stream, 2, Some(&activated), len).map(drop)
    }

    /// One request of its own length on each stream, issued a layer at a time.
    fn serve(&self, step: u64) -> Result<()> {
        let input = |stream: usize| {
            let eighths =
                4 + ((step * 8 + stream as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) % 5;
            self.compute(stream, 0, None, ACTIVATIONS / 8 * eighths)
        };
        let inputs = (0..self.streams.len()).map(input).collect::<Result<Vec<_>>>()?;
        for _ in 0..LAYERS {
            for (stream, input) in inputs.iter().enumerate() {
                self.layer(stream, input, input.len)?;
            }
        }
        Ok(())
    }

    /// Stream 1 fetches each layer's weights from the host, and stream 0 computes with them.
    fn prefetch(&self, _: u64) -> Result<()> {
        let [(compute, compute_id), (fetch, _)] = &self.streams[..] else { unreachable!() };
        for layer in 0..LAYERS as usize {
            let weights = self.buffer(1, 5 + layer, FETCHED)?;
            // SAFETY: the host memory is pinned, has that many bytes and is never freed.
            unsafe {
                let host =
                    std::slice::from_raw_parts(self.host_weights as *const u8, FETCHED as usize);
                result::memcpy_htod_async(weights.address, host, fetch.cu_stream())?;
            }
            weights.handle.use_on(*compute_id)?;
            compute.join(fetch)?;
            (0..2).try_for_each(|_| self.layer(0, &weights, ACTIVATIONS))?;
        }
        Ok(())
    }
}

struct Program {
    name: &'static str,
    streams: usize,
    /// Bytes that stay live throughout, such as a model's weights.
    resident: u64,
    step: fn(&Run, u64) -> Result<()>,
}

struct Figures {
    ms_a_step: f64,
    reserved: u64,
    sum: [u8; 4],
}

/// With no `config`, every buffer is allocated beforehand.
fn measure(
    context: &Arc<CudaContext>,
    kernel: &CudaFunction,
    host_weights: u64,
    program: &Program,
    config: Option<MemoryConfiguration>,
) -> Result<Figures> {
    let memory =
        MemoryManagement::new(CudaStorage::new(context)?, config.clone().unwrap_or_default())?;
    let mut streams = Vec::new();
    for _ in 0..program.streams {
        let stream = context.new_stream()?;
        streams.push((stream.clone(), memory.register_stream(stream.into())?));
    }
    let (_resident, sum) = (memory.reserve(program.resident)?, memory.reserve(4)?);
    memory.write(&sum, 0, &[0; 4])?;
    context.synchronize()?;
    let sizes = [1, 3, 1, 4, 4]
        .map(|times| times * ACTIVATIONS)
        .into_iter()
        .chain([FETCHED; LAYERS as usize]);
    let buffers = |_| sizes.clone().map(|size| memory.reserve(size)).collect::<Result<_, _>>();
    let fixed =
        config.is_none().then(|| (0..program.streams).map(buffers).collect()).transpose()?;
    let run = Run { memory, streams, kernel: kernel.clone(), sum, fixed, host_weights };
    let mut start = Instant::now();
    for step in 0..WARM_STEPS + TIMED_STEPS {
        if step == WARM_STEPS {
            start = Instant::now();
        }
        (program.step)(&run, step)?;
        context.synchronize()?;
    }
    let (ms_a_step, mut sum) = (start.elapsed().as_secs_f64() * 1e3 / TIMED_STEPS as f64, [0; 4]);
    run.memory.read(&run.sum, 0, &mut sum)?;
    Ok(Figures { ms_a_step, reserved: run.memory.totals().peak_bytes_reserved, sum })
}

fn main() -> Result<()> {
    let context = pagewell_cuda::context(0)?;
    let options = CompileOptions { arch: Some("compute_80"), ..Default::default() };
    let kernel =
        context.load_module(compile_ptx_with_opts(KERNEL, options)?)?.load_function("mix")?;
    // SAFETY: the context is current, and every byte is written before it is read.
    let host_weights = unsafe {
        let host = result::malloc_host(FETCHED as usize, 0)?.cast::<u8>();
        (0..FETCHED as usize).for_each(|at| host.add(at).write((at % 251) as u8));
        host as u64
    };
    println!(
        "| program | resident MiB | beforehand: ms a step | `auto`: throughput; MiB | `ceiling = 1.45`: throughput; MiB |"
    );
    println!("|---|---|---|---|---|");
    let programs = [
        ("requests on 2 streams", 2, Run::serve as fn(&Run, u64) -> _),
        ("requests on 8 streams", 8, Run::serve),
        ("weights fetched ahead", 2, Run::prefetch),
    ];
    for (name, streams, step) in programs {
        for resident in [2048 * MIB, 64 * MIB] {
            let program = Program { name, streams, resident, step };
            let measure = |config| measure(&context, &kernel, host_weights, &program, config);
            let fixed = measure(None)?;
            print!("| {} | {} | {:.2} |", program.name, resident / MIB, fixed.ms_a_step);
            for config in [MemoryConfiguration::new(), MemoryConfiguration::new().ceiling(1.45)] {
                let pooled = measure(Some(config))?;
                ensure!(pooled.sum == fixed.sum, "{name}: the results differ");
                print!(
                    " {:.0}%; {} |",
                    100.0 * fixed.ms_a_step / pooled.ms_a_step,
                    pooled.reserved / MIB
                );
            }
            println!();
        }
    }
    Ok(())
}
