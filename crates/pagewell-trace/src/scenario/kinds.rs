//! The scenarios. Their sizes are plausible, and mean nothing more.

use std::collections::VecDeque;
use std::iter::repeat_n;
use std::ops::RangeInclusive;

use super::script::{Script, Slot};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

type Kind = (&'static str, fn(&mut Script));

pub(super) const ALL: [Kind; 18] = [
    ("two_streams", |script| server(script, 10_000, (2, 2), 6)),
    ("many_streams", |script| server(script, 300, (32, 32), 6)),
    ("kv_streams", growing_caches),
    ("random_sizes", |script| dataframes(script, 100_000, 8192 * MIB, KIB..=256 * MIB, 1)),
    ("random_streams", |script| dataframes(script, 30_000, 3000 * MIB, 64 * KIB..=360 * MIB, 16)),
    ("sharded", |script| sharded_training(script, 4096..=4096)),
    ("offload", offloaded_weights),
    ("padded_batches", padded_batches),
    ("sharded_varlen", |script| sharded_training(script, 1024..=4096)),
    ("far_behind", far_behind),
    ("spike", spike),
    ("stream_per_request", |script| server(script, 100, (32, 4096), 1)),
    ("holes", holes),
    ("pieces", pieces),
    ("ragged", ragged_batches),
    ("frame_loop", frame_loop),
    ("batch_job", batch_job),
    ("warm_survivors", warm_survivors),
];

/// The weights of a transformer, in half precision.
fn model(script: &mut Script, width: u64, layers: usize) {
    let layer = [6 * width, 2 * width, 8 * width, 8 * width, 2, 2].map(|rows| rows * width);
    script.alloc_all(repeat_n(layer, layers).flatten(), 0);
}

/// The temporaries of one of its layers.
fn layer(script: &mut Script, elements: u64, stream: u16) {
    let [normed, projected] = [2, 6].map(|bytes| script.alloc(bytes * elements, stream));
    script.free([normed]);
    let attended = script.alloc(2 * elements, stream);
    script.free([projected]);
    let [wide, activated] = [8, 8].map(|bytes| script.alloc(bytes * elements, stream));
    script.free([wide, attended]);
    let output = script.alloc(2 * elements, stream);
    script.free([activated, output]);
}

/// Each step serves requests of random length side by side, each on a random stream.
fn server(script: &mut Script, steps: u64, (requests, streams): (usize, u16), layers: usize) {
    model(script, 1024, layers);
    for _ in script.repeats(steps) {
        let request = |_| (script.pick(16..=8192) * 1024, script.stream(streams));
        let batch: Vec<_> = (0..requests).map(request).collect();
        let inputs: Vec<_> =
            batch.iter().map(|&(size, stream)| script.alloc(2 * size, stream)).collect();
        for &(elements, stream) in repeat_n(&batch, layers).flatten() {
            layer(script, elements, stream);
        }
        script.free(inputs);
        script.step();
    }
}

/// Continuous batching: a request keeps to one stream, and its cache is copied as it grows.
fn growing_caches(script: &mut Script) {
    const LAYERS: usize = 8;
    const ROW: u64 = 8 * KIB;
    struct Request {
        stream: u16,
        tokens: u64,
        last_token: u64,
        cache: Vec<Slot>,
    }
    model(script, 4096, LAYERS);
    let mut requests: Vec<Request> = Vec::new();
    for _ in script.repeats(1500) {
        while requests.len() < 16 && script.fraction() < 0.3 {
            let (stream, mut cache) = (script.stream(8), Vec::new());
            let tokens = script.pick_by_digits(12..=72) * script.pick_by_digits(8..=64);
            for _ in 0..LAYERS {
                layer(script, tokens * 4096, stream);
                cache.extend(script.alloc_all([tokens * ROW; 2], stream));
            }
            requests.push(Request {
                stream,
                tokens,
                last_token: tokens + script.pick(5..=300),
                cache,
            });
        }
        for at in 0..LAYERS {
            layer(script, requests.len().max(1) as u64 * 4096, 0);
            for request in &mut requests {
                for part in &mut request.cache[2 * at..][..2] {
                    let longer = script.alloc((request.tokens + 1) * ROW, request.stream);
                    script.free([std::mem::replace(part, longer)]);
                }
            }
        }
        requests.iter_mut().for_each(|request| request.tokens += 1);
        let done = requests.extract_if(.., |request| request.tokens == request.last_token);
        script.free(done.flat_map(|request| request.cache));
        script.step();
    }
}

/// Columns of any size, of which random ones are dropped to keep the total under `most`.
fn dataframes(
    script: &mut Script,
    columns: u64,
    most: u64,
    sizes: RangeInclusive<u64>,
    streams: u16,
) {
    let (mut live, mut total) = (Vec::new(), 0);
    for count in script.repeats(columns) {
        let size = script.pick_by_digits(sizes.clone());
        total += size;
        while total > most {
            let (old, bytes) = live.swap_remove(script.pick(0..=live.len() as u64 - 1) as usize);
            script.free([old]);
            total -= bytes;
        }
        let stream = script.stream(streams);
        live.push((script.alloc(size, stream), size));
        if count % 200 == 199 {
            script.step();
        }
    }
}

/// Stream 1 gathers a layer's weights ahead, stream 0 computes, and stream 2 reduces gradients.
fn sharded_training(script: &mut Script, tokens: RangeInclusive<u64>) {
    const LAYERS: usize = 24;
    const SQUARE: u64 = 4096 * 4096;
    script.alloc_all([18 * SQUARE; LAYERS], 0);
    for _ in script.repeats(300) {
        let elements = 4096 * script.pick(tokens.clone());
        let (mut saved, mut shards, mut next) =
            (Vec::new(), Vec::new(), script.alloc(24 * SQUARE, 1));
        for turn in 0..2 * LAYERS {
            let weights = std::mem::replace(&mut next, script.alloc(24 * SQUARE, 1));
            script.use_on(weights, 0);
            layer(script, elements, 0);
            if turn < LAYERS {
                saved.push(script.alloc(10 * elements, 0));
            } else {
                let gradient = script.alloc(24 * SQUARE, 0);
                script.use_on(gradient, 2);
                shards.push(script.alloc(3 * SQUARE, 2));
                script.free([gradient].into_iter().chain(saved.pop()));
            }
            script.free([weights]);
        }
        shards.iter().for_each(|&shard| script.use_on(shard, 0));
        script.free([next].into_iter().chain(shards));
        script.step();
    }
}

/// Stream 1 computes, and twelve others take turns to fetch the weights of every second layer.
fn offloaded_weights(script: &mut Script) {
    script.alloc_all([200 * MIB; 40], 0);
    for at in script.repeats(150).flat_map(|_| 0..24) {
        let weights = [48, 48, 48, 48, 130, 130, 130].map(|size| size * MIB);
        let fetched = script.alloc_all(weights.into_iter().filter(|_| at % 2 == 1), 2 + at / 2);
        let mut activations = script.alloc_all([200 * MIB; 4], 1);
        script.scratch([800 * MIB; 2], 1);
        script.free(activations.split_off(1));
        script.scratch([540 * MIB; 3], 1);
        script.free(activations.into_iter().chain(fetched));
        if at == 23 {
            script.step();
        }
    }
}

/// Training on one stream, on batches of random length.
fn padded_batches(script: &mut Script) {
    script.alloc_all([6 * MIB; 100], 0);
    for _ in script.repeats(1500) {
        let (tokens, mut saved) = (script.pick(60..=640), Vec::new());
        let scores = 300 * tokens * tokens;
        for _ in 0..8 {
            saved.extend(script.alloc_all([16 * KIB * tokens, scores], 0));
            script.scratch([scores], 0);
            saved.push(script.alloc(64 * KIB * tokens, 0));
        }
        script.scratch([900 * KIB * tokens], 0);
        script.free(saved.into_iter().rev());
        script.step();
    }
}

/// A second stream uses every temporary, and the host never waits for the device.
fn far_behind(script: &mut Script) {
    script.alloc_all([100 * MIB; 30], 0);
    for count in script.repeats(3000) {
        let temporary = script.alloc((20 + 9 * (count % 5)) * MIB, 0);
        script.use_on(temporary, 1);
        script.free([temporary]);
    }
    script.step();
}

/// Small buffers are allocated and kept during a spike of over 40 GiB. A long quiet phase follows,
/// and then a trim.
fn spike(script: &mut Script) {
    let mut large = Vec::new();
    for _ in 0..100 {
        let sizes = [(); 4].map(|()| script.pick(20 * MIB..=200 * MIB));
        large.extend(script.alloc_all(sizes, 0));
        let kept = script.pick(MIB + 1..=2 * MIB);
        script.alloc(kept, 0);
    }
    script.free(large);
    for count in script.repeats(200_000) {
        let size = script.pick(128 * KIB..=4 * MIB);
        script.scratch([size], 0);
        if count % 24 == 0 {
            script.step();
        }
    }
    script.trim();
}

/// Many holes, each a little too small for the requests that follow.
fn holes(script: &mut Script) {
    let pairs = script.alloc_all(script.repeats(100_000).flat_map(|_| [16 * KIB, 256]), 0);
    script.free(pairs.into_iter().step_by(2));
    script.alloc_all(script.repeats(100_000).map(|_| 16 * KIB + 256), 0);
    script.step();
}

/// Every other small buffer is freed, and a large one is asked for. Try it under a limit of 400 MiB.
fn pieces(script: &mut Script) {
    let small = script.alloc_all([1200 * KIB; 300], 0);
    script.free(small.into_iter().step_by(2));
    script.alloc(150 * MIB, 0);
    script.step();
}

/// An encoder on batches of random length. Each size is off by up to a thousandth, as when it depends
/// on the data, so no two requests are the same.
fn ragged_batches(script: &mut Script) {
    fn tensors<const N: usize>(script: &mut Script, size: u64) -> [Slot; N] {
        [(); N].map(|()| {
            let bytes = script.pick(size - size / 1000..=size + size / 1000);
            script.alloc(bytes, 0)
        })
    }
    script.alloc(420 * MIB, 0);
    for _ in script.repeats(150) {
        let size = script.pick(1000..=200_000) * KIB;
        let [mut input] = tensors(script, size);
        for _ in 0..12 {
            let [query, key, value, attended] = tensors(script, size);
            script.free([query, key, value]);
            let [projected, sum, normalised] = tensors(script, size);
            script.free([sum, projected]);
            let [widened, activated] = tensors(script, 4 * size);
            script.free([widened]);
            let [narrowed, sum, output] = tensors(script, size);
            script.free([sum, narrowed, activated, normalised, attended, input]);
            input = output;
        }
        script.free([input]);
        script.step();
    }
}

/// A game: small buffers that live for three frames, render targets at a resolution that drifts, and
/// textures that a second stream loads.
fn frame_loop(script: &mut Script) {
    let texture = |script: &mut Script, stream| {
        let size = script.pick_by_digits(64 * KIB..=22 * MIB);
        script.alloc(size, stream)
    };
    let mut textures: Vec<Slot> = (0..400).map(|_| texture(script, 0)).collect();
    let (mut recent, mut scale) = (VecDeque::new(), 1.0_f64);
    for _ in script.repeats(3000) {
        scale = (scale + (script.fraction() - 0.5) / 25.0).clamp(0.5, 1.0);
        let pixels = (3840.0 * scale) as u64 * (2160.0 * scale) as u64;
        let sizes = [(); 30].map(|()| script.pick_by_digits(256..=256 * KIB));
        recent.push_back(script.alloc_all(sizes, 0));
        let targets = script.alloc_all([4, 8, 4, 4].map(|bytes| bytes * pixels), 0);
        [4, 16, 64, 16, 4].into_iter().for_each(|part| script.scratch([8 * pixels / part], 0));
        script.free(targets);
        if script.fraction() < 0.5 {
            let replaced = &mut textures[script.pick(0..=399) as usize];
            script.free([*replaced]);
            *replaced = texture(script, 1);
            script.use_on(*replaced, 0);
        }
        if recent.len() > 3 {
            script.free(recent.pop_front().into_iter().flatten());
        }
        script.step();
    }
}

/// A job replaces each of its large inputs, and keeps a small result for each. It then frees the
/// inputs, and trims.
fn batch_job(script: &mut Script) {
    let input = |script: &mut Script| {
        let size = script.pick(100 * MIB..=150 * MIB);
        script.alloc(size, 0)
    };
    let mut inputs: Vec<Slot> = script.repeats(400).map(|_| input(script)).collect();
    for slot in &mut inputs {
        script.free([*slot]);
        script.alloc(2 * MIB, 0);
        *slot = input(script);
    }
    script.free(inputs);
    script.step();
    script.trim();
}

/// In a pool that is already large, small results are allocated between large temporaries. The
/// temporaries are then freed, and the pool is trimmed.
fn warm_survivors(script: &mut Script) {
    script.scratch([20_480 * MIB], 0);
    let pairs = script.alloc_all(script.repeats(120).flat_map(|_| [190 * MIB, 3 * MIB]), 0);
    script.free(pairs.into_iter().step_by(2));
    script.step();
    script.trim();
}
