//! One set of traces through pagewell and every peer that this machine has.

use anyhow::Result;
use pagewell::Preset;
use pagewell_trace::Trace;

use crate::cuda_peers;
use crate::harness::{Subject, measure};
use crate::report::{CUBECL, OFFSET, ON_CUDA, Row};
use crate::subjects::{Cubecl, Offset, Pagewell, PlainWgpu};

/// Who takes part. Each has those before it too.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Field {
    /// The pooling presets, and offset-allocator.
    Ours,
    /// The other pools.
    Peers,
    /// Those that call the driver for every allocation.
    Unpooled,
}

/// The allocators on the simulated device take turns for some rounds, and each keeps its best time.
pub fn run(traces: &[(String, Trace)], field: Field, rounds: u32) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    let presets =
        || Preset::ALL.iter().filter(|&&it| it != Preset::Direct || field == Field::Unpooled);
    for _ in 0..rounds.max(1) {
        for (at, (_, trace)) in traces.iter().enumerate() {
            let mut note = |name: &str, figures| Row::note(&mut rows, name, at, figures);
            for &preset in presets() {
                note(
                    &format!("pagewell {preset}"),
                    measure(trace, Pagewell::simulated(trace, preset)?),
                );
            }
            note(OFFSET, measure(trace, Offset::new(trace.slots())));
            if field >= Field::Peers {
                note(CUBECL, measure(trace, Cubecl::new(trace, false)));
                note("cubecl exclusive pages", measure(trace, Cubecl::new(trace, true)));
            }
        }
    }
    if field == Field::Unpooled {
        match PlainWgpu::open() {
            Ok((name, device)) => {
                rows.push(row(format!("wgpu buffers on {name}"), traces, |_| {
                    Ok(PlainWgpu::new(&device))
                })?)
            }
            Err(error) => println!("skipped plain wgpu buffers: {error}"),
        }
    }
    if field >= Field::Peers {
        match pagewell_cuda::context(0) {
            Ok(context) => {
                println!("GPU: {}", context.name()?);
                rows.push(row(ON_CUDA.into(), traces, |trace| Pagewell::on_cuda(trace, &context))?);
                let unpooled = (field == Field::Unpooled).then_some(cuda_peers::UNPOOLED);
                let peers: Vec<_> = cuda_peers::POOLS.into_iter().chain(unpooled).collect();
                if let Err(error) = cuda_peers::run(traces, &peers, &mut rows) {
                    println!("skipped the CUDA peers: {error:#}");
                }
            }
            Err(error) => println!("skipped the CUDA allocators: {error}"),
        }
    }
    Ok(rows)
}

fn row<S: Subject>(
    name: String,
    traces: &[(String, Trace)],
    make: impl Fn(&Trace) -> Result<S>,
) -> Result<Row> {
    let figures = traces.iter().map(|(_, trace)| Ok(measure(trace, make(trace)?)));
    Ok(Row { name, figures: figures.collect::<Result<_>>()? })
}
