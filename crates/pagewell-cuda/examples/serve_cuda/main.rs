//! Serves a small model from graphs that share their memory, gives the GPU away, takes it back, and gives
//! the same answers: `cargo run --release -p pagewell-cuda --example serve_cuda`.

mod model;

use anyhow::{Result, ensure};
use model::{Model, VOCABULARY};
use pagewell::{ByteSize, GraphPool, Lifetime};
use pagewell_cuda::{CudaBuffer, CudaPool, PoolStream, PooledGraph};

/// The largest comes first, so that the others fit in its temporaries.
const BATCHES: [usize; 6] = [1024, 512, 256, 64, 8, 1];
/// Each step reads what the last one wrote. Under compute-sanitizer, a step adds many seconds.
const STEPS: usize = 2;

/// One step of the model for one size of batch, which works in place on `tokens`.
struct Captured {
    graph: PooledGraph,
    tokens: CudaBuffer<u32>,
}

fn prompts(batch: usize) -> Vec<u32> {
    (0..batch).map(|row| ((row * 31 + batch) % VOCABULARY) as u32).collect()
}

fn capture(on: &PoolStream, model: &Model, pool: &GraphPool, batch: usize) -> Result<Captured> {
    let mut tokens = on.alloc_zeros(batch)?;
    let capture = on.begin_capture_in(pool)?;
    model.step(&mut tokens)?;
    Ok(Captured { graph: capture.finish()?, tokens })
}

fn serve(on: &PoolStream, Captured { graph, tokens }: &mut Captured) -> Result<Vec<u32>> {
    on.stream().memcpy_htod(&prompts(tokens.len()), tokens)?;
    // SAFETY: the graph uses only pooled memory, and all the graphs run on one stream.
    (0..STEPS).try_for_each(|_| unsafe { graph.launch() })?;
    Ok(on.stream().clone_dtoh(tokens)?)
}

fn serve_eagerly(on: &PoolStream, model: &Model, batch: usize) -> Result<Vec<u32>> {
    let mut tokens = on.alloc_from(&prompts(batch))?;
    (0..STEPS).try_for_each(|_| model.step(&mut tokens))?;
    Ok(on.stream().clone_dtoh(&tokens)?)
}

fn main() -> Result<()> {
    let context = pagewell_cuda::context(0)?;
    let on = CudaPool::shared(&context)?.on(&context.new_stream()?)?;
    let (memory, model) = (on.pool().memory(), Model::new(&on)?);
    let expected = BATCHES
        .iter()
        .map(|&batch| serve_eagerly(&on, &model, batch))
        .collect::<Result<Vec<_>>>()?;
    ensure!(
        expected[0].iter().any(|&token| token != expected[0][0]),
        "the model has one answer to everything"
    );
    memory.trim()?;

    let (pool, mut graphs) = (GraphPool::new(), Vec::new());
    for batch in BATCHES {
        graphs.push(capture(&on, &model, &pool, batch)?);
        println!("with the graph for {batch:>4}: {}", ByteSize(memory.totals().bytes_reserved));
    }
    let mut answers = || graphs.iter_mut().map(|it| serve(&on, it)).collect::<Result<Vec<_>>>();
    ensure!(answers()? == expected, "the graphs do not give the eager answers");

    // SAFETY: nothing is launched before the wake, and a request writes its tokens before they are read.
    let sleep = unsafe { memory.sleep(|lifetime, _| lifetime == Lifetime::Persistent) }?;
    let [released, saved, resident] =
        [sleep.bytes_released, sleep.bytes_saved, sleep.bytes_resident].map(ByteSize);
    println!(
        "asleep: {released} released, {saved} of weights on the host, {resident} left on the GPU"
    );
    // Another program has the GPU.
    drop(on.stream().alloc_zeros::<u8>(1 << 30)?);
    memory.wake()?;

    ensure!(answers()? == expected, "the answers have changed");
    println!("awake, with the same answers");
    Ok(())
}
