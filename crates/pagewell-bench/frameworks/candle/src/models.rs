//! The networks, made of candle's own layers.

use anyhow::Result;
use candle_core::{D, DType, Module, Tensor};
use candle_nn::kv_cache::ConcatKvCache;
use candle_nn::{BatchNorm, Conv2d, Conv2dConfig, Embedding, Linear, RmsNorm, VarBuilder, linear};

const HEADS: usize = 8;

struct Layer {
    norms: [RmsNorm; 2],
    attention: Linear,
    mix: Linear,
    up: Linear,
    down: Linear,
}

pub struct Language {
    embedding: Embedding,
    layers: Vec<Layer>,
    head: Linear,
}

impl Language {
    pub fn new(vocabulary: usize, width: usize, weights: VarBuilder) -> Result<Self> {
        let layer = |at: usize| {
            let weights = weights.pp(at);
            let norm = |name| candle_nn::rms_norm(width, 1e-5, weights.pp(name));
            Ok(Layer {
                norms: [norm("first")?, norm("second")?],
                attention: linear(width, 3 * width, weights.pp("attention"))?,
                mix: linear(width, width, weights.pp("mix"))?,
                up: linear(width, 4 * width, weights.pp("up"))?,
                down: linear(4 * width, width, weights.pp("down"))?,
            })
        };
        Ok(Self {
            embedding: candle_nn::embedding(vocabulary, width, weights.pp("embedding"))?,
            layers: (0..6).map(layer).collect::<Result<_>>()?,
            head: linear(width, vocabulary, weights.pp("head"))?,
        })
    }

    pub fn new_cache(&self) -> Vec<ConcatKvCache> {
        self.layers.iter().map(|_| ConcatKvCache::new(2)).collect()
    }

    /// With a cache that is not empty, `tokens` has one token for each sequence.
    pub fn forward(
        &self,
        tokens: &Tensor,
        mut cache: Option<&mut Vec<ConcatKvCache>>,
    ) -> Result<Tensor> {
        let (batch, length) = tokens.dims2()?;
        let mask = ((Tensor::tril2(length, DType::F32, tokens.device())? - 1.0)? * 1e9)?;
        let mut hidden = self.embedding.forward(tokens)?;
        for (at, layer) in self.layers.iter().enumerate() {
            let parts = layer.attention.forward(&layer.norms[0].forward_diff(&hidden)?)?;
            let parts = parts.reshape((batch, length, 3, HEADS, ()))?;
            let part = |at| parts.get_on_dim(2, at)?.transpose(1, 2)?.contiguous();
            let (query, mut key, mut value) = (part(0)?, part(1)?, part(2)?);
            if let Some(cache) = &mut cache {
                (key, value) = cache[at].append(&key, &value)?;
            }
            let scores = (query.matmul(&key.t()?)? / (query.dim(3)? as f64).sqrt())?;
            let weights = candle_nn::ops::softmax(&scores.broadcast_add(&mask)?, D::Minus1)?;
            let attended = weights.matmul(&value)?.transpose(1, 2)?.flatten_from(2)?;
            hidden = (hidden + layer.mix.forward(&attended)?)?;
            let wide = layer.up.forward(&layer.norms[1].forward_diff(&hidden)?)?.gelu()?;
            hidden = (hidden + layer.down.forward(&wide)?)?;
        }
        Ok(self.head.forward(&hidden)?)
    }
}

pub struct Vision {
    layers: Vec<(Conv2d, BatchNorm)>,
    head: Linear,
}

impl Vision {
    pub fn new(weights: VarBuilder) -> Result<Self> {
        let layer = |(at, pair): (usize, &[usize])| {
            let stride = if pair[0] == 3 || pair[0] == pair[1] { 1 } else { 2 };
            let (weights, config) =
                (weights.pp(at), Conv2dConfig { padding: 1, stride, ..Default::default() });
            let convolution =
                candle_nn::conv2d(pair[0], pair[1], 3, config, weights.pp("convolution"))?;
            Ok((convolution, candle_nn::batch_norm(pair[1], 1e-5, weights.pp("norm"))?))
        };
        let channels = [3, 32, 32, 64, 64, 128, 128, 256, 256];
        let layers = channels.windows(2).enumerate().map(layer).collect::<Result<_>>()?;
        Ok(Self { layers, head: linear(256, 100, weights.pp("head"))? })
    }

    pub fn forward(&self, images: &Tensor) -> Result<Tensor> {
        let mut hidden = images.clone();
        for (convolution, norm) in &self.layers {
            let output = norm.forward_train(&convolution.forward(&hidden)?)?;
            hidden =
                if output.dims() == hidden.dims() { (output + hidden)? } else { output }.relu()?;
        }
        Ok(self.head.forward(&hidden.mean((2, 3))?)?)
    }
}
