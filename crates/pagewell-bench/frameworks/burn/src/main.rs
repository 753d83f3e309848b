//! `burn-programs transformer|convolution|generation|server [DIVISOR]`: one program, with its sizes
//! divided by the divisor. It names no allocator: that is up to how cubecl was built.

mod device;
#[path = "../../measure.rs"]
mod measure;

use burn::nn::attention::generate_autoregressive_mask;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{
    BatchNorm, BatchNormConfig, Embedding, EmbeddingConfig, Linear, LinearConfig, PaddingConfig2d,
};
use burn::optim::{AdamWConfig, GradientsParams, ModuleOptimizer};
use burn::prelude::*;
use burn::tensor::Distribution;
use burn::tensor::activation::relu;

use self::measure::{measure, tokens, varying_lengths};

type Pass = Box<dyn FnMut() -> Vec<f32>>;

#[derive(Debug, Module)]
struct Language {
    embedding: Embedding,
    layers: TransformerEncoder,
    head: Linear,
}

impl Language {
    fn new(vocabulary: usize, width: usize, device: &Device) -> Self {
        let layers = TransformerEncoderConfig::new(width, 4 * width, 8, 6);
        Self {
            embedding: EmbeddingConfig::new(vocabulary, width).init(device),
            layers: layers.with_dropout(0.0).with_norm_first(true).init(device),
            head: LinearConfig::new(width, vocabulary).init(device),
        }
    }

    fn input(&self, tokens: Tensor<2, Int>) -> TransformerEncoderInput {
        let [batch, length] = tokens.dims();
        let mask = generate_autoregressive_mask(batch, length, &tokens.device());
        TransformerEncoderInput::new(self.embedding.forward(tokens)).mask_attn(mask)
    }
}

fn integers(values: Vec<u32>, device: &Device) -> Tensor<1, Int> {
    let values: Vec<i32> = values.into_iter().map(|value| value as i32).collect();
    Tensor::from_data(&values[..], device)
}

fn read(values: Vec<Tensor<1>>) -> Vec<f32> {
    Tensor::cat(values, 0).into_data().iter().collect()
}

/// Takes a step down the cross entropy of `logits`, and returns that loss. The optimizer takes the
/// model by value, which is why that is in an `Option`.
fn descend<M: Module>(
    model: &mut Option<M>,
    optimizer: &mut ModuleOptimizer,
    logits: Tensor<2>,
    targets: Tensor<1, Int>,
) -> Tensor<1> {
    let loss = CrossEntropyLossConfig::new().init(&logits.device()).forward(logits, targets);
    *model = model.take().map(|model| {
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        optimizer.step(1e-4, model, gradients)
    });
    loss.inner()
}

fn transformer(device: Device, divisor: usize) -> Pass {
    let (device, vocabulary, batch) =
        (device.autodiff(), 8192 / divisor, 16usize.div_ceil(divisor));
    let mut slot = Some(Language::new(vocabulary, 512 / divisor, &device));
    let mut optimizer = AdamWConfig::new().init();
    Box::new(move || {
        let step = |length| {
            let [input, targets] = [0, 1]
                .map(|shift| integers(tokens(batch * length, vocabulary, length + shift), &device));
            let model = slot.as_ref().expect("it is put back");
            let hidden = model.layers.forward(model.input(input.reshape([batch, length])));
            let logits = model.head.forward(hidden).reshape([batch * length, vocabulary]);
            descend(&mut slot, &mut optimizer, logits, targets)
        };
        read(varying_lengths(10, 512 / divisor).into_iter().map(step).collect())
    })
}

#[derive(Debug, Module)]
struct Vision {
    layers: Vec<(Conv2d, BatchNorm)>,
    head: Linear,
}

fn convolution(device: Device, divisor: usize) -> Pass {
    let (device, batch, side) = (device.autodiff(), 32usize.div_ceil(divisor), 128 / divisor);
    let channels = [3, 32, 32, 64, 64, 128, 128, 256, 256];
    let layer = |pair: &[usize]| {
        let stride = if pair[0] == 3 || pair[0] == pair[1] { 1 } else { 2 };
        let convolution = Conv2dConfig::new([pair[0], pair[1]], [3, 3]).with_stride([stride; 2]);
        let convolution = convolution.with_padding(PaddingConfig2d::Explicit(1, 1, 1, 1));
        (convolution.init(&device), BatchNormConfig::new(pair[1]).init(&device))
    };
    let head = LinearConfig::new(256, 100).init(&device);
    let mut slot = Some(Vision { layers: channels.windows(2).map(layer).collect(), head });
    let mut optimizer = AdamWConfig::new().init();
    let images = Tensor::<4>::random([batch, 3, side, side], Distribution::Default, &device);
    Box::new(move || {
        let step = |_| {
            let model = slot.as_ref().expect("it is put back");
            let features =
                model.layers.iter().fold(images.clone(), |input, (convolution, norm)| {
                    let output = norm.forward(convolution.forward(input.clone()));
                    relu(if output.dims() == input.dims() { output + input } else { output })
                });
            let logits = model.head.forward(features.mean_dims(&[2, 3]).reshape([batch, 256]));
            descend(&mut slot, &mut optimizer, logits, integers(tokens(batch, 100, 0), &device))
        };
        read((0..4).map(step).collect())
    })
}

fn generation(device: Device, divisor: usize) -> Pass {
    let (vocabulary, batch, prompt) = (8192 / divisor, 32usize.div_ceil(divisor), 256 / divisor);
    let model = Language::new(vocabulary, 512 / divisor, &device);
    Box::new(move || {
        let mut text =
            integers(tokens(batch * prompt, vocabulary, 0), &device).reshape([batch, prompt]);
        let mut cache = model.layers.new_autoregressive_cache();
        let step = |length: usize| {
            let input = model.input(text.clone());
            let hidden = model.layers.forward_autoregressive_inference(input, &mut cache);
            let logits = model.head.forward(hidden.narrow(1, length - 1, 1));
            text = Tensor::cat(vec![text.clone(), logits.clone().argmax(2).reshape([batch, 1])], 1);
            logits.max()
        };
        read((prompt..prompt + 96 / divisor).map(step).collect())
    })
}

/// Four threads share a model, and each answers requests of varying length, one at a time.
fn server(device: Device, divisor: usize) -> Pass {
    let (vocabulary, batch) = (8192 / divisor, 8usize.div_ceil(divisor));
    let model = Language::new(vocabulary, 512 / divisor, &device);
    let answer = move |&length: &usize| {
        let input = integers(tokens(batch * length, vocabulary, length), &device);
        let hidden = model.layers.forward(model.input(input.reshape([batch, length])));
        read(vec![model.head.forward(hidden).max()])
    };
    // Weights are drawn at their first use, which must not depend on which thread comes first.
    answer(&1);
    Box::new(move || {
        let lengths = varying_lengths(32, 512 / divisor);
        let serve = |requests: &[usize]| requests.iter().flat_map(&answer).collect::<Vec<_>>();
        std::thread::scope(|scope| {
            let threads: Vec<_> = lengths.chunks(8).map(|it| scope.spawn(|| serve(it))).collect();
            threads.into_iter().flat_map(|it| it.join().expect("a thread has failed")).collect()
        })
    })
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let program = match arguments.next().as_deref() {
        Some("transformer") => transformer,
        Some("convolution") => convolution,
        Some("generation") => generation,
        Some("server") => server,
        _ => return Err("name a program: transformer, convolution, generation or server".into()),
    };
    let divisor = arguments.next().map_or(Ok(1), |divisor| divisor.parse())?;
    let (device, held) = device::open()?;
    device.seed(1);
    measure(held, program(device, divisor));
    Ok(())
}
