//! The network, and its steps.

use anyhow::Result;

use crate::runtime::{Keep, Op, Runtime};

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

/// Returns the loss of each step.
pub async fn train(runtime: &Runtime) -> Result<Vec<f32>> {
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
    runtime.submit([setup])?;

    let mut losses = Vec::new();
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
        runtime.submit([forward, backward])?;
    }
    let mut values = Vec::new();
    for loss in &losses {
        values.push(runtime.read_scalar(loss).await?);
    }
    Ok(values)
}
