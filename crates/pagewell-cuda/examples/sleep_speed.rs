//! Times a sleep and a wake of 16 GiB of weights, beside plain copies to and from pinned memory:
//! `cargo run --release -p pagewell-cuda --example sleep_speed`.

use std::time::Instant;

use anyhow::Result;
use pagewell::storage::CopyRange;
use pagewell::{ComputeStorage, Lifetime, MemoryKind, MemoryManagement, Preset, Request};
use pagewell_cuda::{CudaStorage, PINNED};

const BYTES: u64 = 16 << 30;
/// The tensors of one layer of a language model, in MiB.
const LAYER: [u64; 7] = [32, 8, 8, 32, 144, 144, 144];
const ROUNDS: usize = 4;

fn seconds(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

/// The seconds out and back, for each round. The first includes pinning the host's memory.
type Rounds = Vec<[f64; 2]>;

fn plain(storage: &CudaStorage) -> Result<Rounds> {
    let (on_device, stream) =
        (storage.create(MemoryKind::DEFAULT, BYTES)?, storage.default_stream());
    let start = Instant::now();
    let on_host = storage.create(PINNED, BYTES)?;
    let pinning = start.elapsed().as_secs_f64();
    let copy = |from, to| {
        let range = CopyRange::new((storage.resolve(from), 0), (storage.resolve(to), 0), BYTES);
        // SAFETY: both pages are ours, and the copy is waited for.
        unsafe { storage.copy(&stream, &[range]) }?;
        Ok(storage.wait_fence(&storage.record_fence(&stream)?)?)
    };
    let round =
        |_| Ok([seconds(|| copy(&on_device, &on_host))?, seconds(|| copy(&on_host, &on_device))?]);
    let mut rounds = (0..ROUNDS).map(round).collect::<Result<Rounds>>()?;
    rounds[0][0] += pinning;
    [on_device, on_host].into_iter().for_each(|page| storage.release(page));
    Ok(rounds)
}

fn pooled(storage: &CudaStorage, keeps: bool) -> Result<Rounds> {
    let memory = MemoryManagement::new(storage.clone(), Preset::Auto)?;
    let sizes = LAYER.repeat((BYTES >> 20) as usize / LAYER.iter().sum::<u64>() as usize);
    let reserve =
        |mib: &u64| memory.reserve_with(Request::new(mib << 20).lifetime(Lifetime::Persistent));
    let _weights = sizes.iter().map(reserve).collect::<Result<Vec<_>, _>>()?;
    // SAFETY: nothing touches the memory.
    let sleep = || Ok(unsafe { memory.sleep(|_, _| keeps) }.map(drop)?);
    (0..ROUNDS).map(|_| Ok([seconds(sleep)?, seconds(|| Ok(memory.wake()?))?])).collect()
}

fn main() -> Result<()> {
    let storage = CudaStorage::new(&pagewell_cuda::context(0)?)?;
    let both = [plain(&storage)?, pooled(&storage, true)?];
    let median = |rounds: &Rounds, way: usize| {
        let mut later: Vec<f64> = rounds[1..].iter().map(|round| round[way]).collect();
        later.sort_by(f64::total_cmp);
        later[later.len() / 2]
    };
    println!("| 16 GiB | plain copy, s | pagewell, s | speed |\n|---|---|---|---|");
    for (name, [plain, ours]) in [
        ("out, the first time", both.each_ref().map(|rounds| rounds[0][0])),
        ("out", both.each_ref().map(|rounds| median(rounds, 0))),
        ("back", both.each_ref().map(|rounds| median(rounds, 1))),
    ] {
        println!("| {name} | {plain:.3} | {ours:.3} | {:.0}% |", 100.0 * plain / ours);
    }
    let discarded = pooled(&storage, false)?;
    println!(
        "With nothing kept: {:.3} s out, and {:.3} back",
        median(&discarded, 0),
        median(&discarded, 1)
    );
    Ok(())
}
