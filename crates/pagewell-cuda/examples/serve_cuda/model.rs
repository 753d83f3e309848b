//! A small network with random weights, which predicts the next token from the last.

use anyhow::Result;
use pagewell::Lifetime;
use pagewell_cuda::cudarc::driver::{CudaFunction, LaunchConfig, PushKernelArg};
use pagewell_cuda::cudarc::nvrtc::compile_ptx;
use pagewell_cuda::{CudaBuffer, PoolStream};

const KERNELS: &str = r#"
#define ELEMENT int at = blockIdx.x * blockDim.x + threadIdx.x; if (at >= len) return;
extern "C" __global__ void embed(int len, int width, const float* table, const unsigned* tokens, float* out) {
    ELEMENT
    out[at] = table[tokens[at / width] * width + at % width];
}
extern "C" __global__ void dense(int len, int width, int inputs, const float* weights, const float* in, float* out) {
    ELEMENT
    float sum = 0;
    for (int k = 0; k < inputs; k++) sum += in[at / width * inputs + k] * weights[k * width + at % width];
    out[at] = sinf(sum * 2 * rsqrtf(inputs));
}
extern "C" __global__ void pick(int len, int width, const float* scores, unsigned* tokens) {
    ELEMENT
    unsigned best = 0;
    for (int k = 1; k < width; k++) if (scores[at * width + k] > scores[at * width + best]) best = k;
    tokens[at] = best;
}"#;

pub const VOCABULARY: usize = 1024;
/// The widths of the layers, from the embedding to the scores.
const WIDTHS: [usize; 5] = [512, 8192, 512, 8192, VOCABULARY];

pub struct Model {
    on: PoolStream,
    kernels: [CudaFunction; 3],
    table: CudaBuffer<f32>,
    layers: Vec<CudaBuffer<f32>>,
}

fn grid(len: usize) -> LaunchConfig {
    LaunchConfig::for_num_elems(len as u32)
}

impl Model {
    pub fn new(on: &PoolStream) -> Result<Self> {
        let module = on.pool().context().load_module(compile_ptx(KERNELS)?)?;
        let mut seed = 1u32;
        let mut random = |len: usize| {
            let next = |_| {
                seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
                seed as i32 as f32 / i32::MAX as f32
            };
            let values: Vec<f32> = (0..len).map(next).collect();
            // SAFETY: it is written next.
            let mut weights =
                unsafe { on.alloc_with(len, |it| it.lifetime(Lifetime::Persistent)) }?;
            on.stream().memcpy_htod(&values, &mut weights)?;
            anyhow::Ok(weights)
        };
        Ok(Self {
            on: on.clone(),
            kernels: [
                module.load_function("embed")?,
                module.load_function("dense")?,
                module.load_function("pick")?,
            ],
            table: random(VOCABULARY * WIDTHS[0])?,
            layers: WIDTHS
                .windows(2)
                .map(|pair| random(pair[0] * pair[1]))
                .collect::<Result<_>>()?,
        })
    }

    /// Replaces each token with the next.
    pub fn step(&self, tokens: &mut CudaBuffer<u32>) -> Result<()> {
        let ([embed, dense, pick], stream, batch) = (&self.kernels, self.on.stream(), tokens.len());
        let shape = |width: usize| ((batch * width) as i32, width as i32);
        // SAFETY: the arguments match the kernels', and each kernel writes all of its output.
        unsafe {
            let ((len, width), mut state) =
                (shape(WIDTHS[0]), self.on.alloc::<f32>(batch * WIDTHS[0])?);
            let mut launch = stream.launch_builder(embed);
            launch
                .arg(&len)
                .arg(&width)
                .arg(&self.table)
                .arg(&*tokens)
                .arg(&mut state)
                .launch(grid(len as usize))?;
            for (weights, pair) in self.layers.iter().zip(WIDTHS.windows(2)) {
                let ((len, width), inputs) = (shape(pair[1]), pair[0] as i32);
                let mut next = self.on.alloc::<f32>(len as usize)?;
                let mut launch = stream.launch_builder(dense);
                launch
                    .arg(&len)
                    .arg(&width)
                    .arg(&inputs)
                    .arg(weights)
                    .arg(&state)
                    .arg(&mut next)
                    .launch(grid(len as usize))?;
                state = next;
            }
            let (len, width) = (batch as i32, VOCABULARY as i32);
            stream
                .launch_builder(pick)
                .arg(&len)
                .arg(&width)
                .arg(&state)
                .arg(tokens)
                .launch(grid(batch))?;
        }
        Ok(())
    }
}
