//! PyTorch's allocators, cudaMallocAsync and cudaMalloc, through a C++ program that is built here.

use std::fmt::Write;
use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use pagewell_trace::{Event, Trace};

use crate::harness::{Figures, clock_cost};
use crate::report::{ASYNC, EXPANDABLE, Row, TORCH};

/// cudaMalloc is slow, and has nothing to warm up, so it gets only this many events of each trace.
const RAW_EVENTS: usize = 3000;

/// The rows that the program reads, with the peak of live bytes and the number of allocations.
fn csv(trace: &Trace, most: usize) -> (String, u64, u64) {
    let (mut text, mut slots) = (String::new(), vec![(0, 0); trace.slots()]);
    let (mut live, mut peak, mut allocs) = (0, 0, 0);
    for event in trace.events().iter().take(most) {
        if let Event::Alloc { slot, bytes, stream, .. } = *event {
            let _ = writeln!(text, "alloc,{allocs},{bytes},{stream}");
            (slots[slot as usize], live, allocs) = ((allocs, bytes), live + bytes, allocs + 1);
            peak = peak.max(live);
        } else if let Event::Free { slot, .. } = *event {
            let _ = writeln!(text, "free,{}", slots[slot as usize].0);
            live -= slots[slot as usize].1;
        }
    }
    (text, peak, allocs)
}

/// A name, the program's mode, and PyTorch's settings.
pub type Peer = (&'static str, &'static str, &'static str);

pub const POOLS: [Peer; 3] =
    [(ASYNC, "async", ""), (TORCH, "torch", ""), (EXPANDABLE, "torch", "expandable_segments:True")];
pub const UNPOOLED: Peer = ("cudaMalloc", "raw", "");

pub fn run(traces: &[(String, Trace)], peers: &[Peer], rows: &mut Vec<Row>) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let folder = folder.path();
    fs::write(folder.join("peer_replay.cpp"), include_str!("../peers/peer_replay.cpp"))?;
    let built = Command::new("bash")
        .args(["-c", include_str!("../peers/build.sh")])
        .current_dir(folder)
        .status()?;
    ensure!(built.success(), "they need nvcc, g++ and PyTorch");

    for &(name, mode, settings) in peers {
        let mut command = Command::new(folder.join("peer_replay"));
        command.arg(mode).env("PYTORCH_CUDA_ALLOC_CONF", settings).current_dir(folder);
        let mut facts = Vec::new();
        for (at, (_, trace)) in traces.iter().enumerate() {
            let (text, peak, allocs) =
                csv(trace, if mode == "raw" { RAW_EVENTS } else { usize::MAX });
            fs::write(folder.join(at.to_string()), text)?;
            command.arg(at.to_string());
            facts.push((peak, allocs));
        }
        let output = command.output()?;
        ensure!(output.status.success(), "{name}: {}", String::from_utf8_lossy(&output.stderr));
        for (at, (line, (peak, allocs))) in
            String::from_utf8(output.stdout)?.lines().zip(facts).enumerate()
        {
            let numbers: Vec<f64> = line.split(' ').map(str::parse).collect::<Result<_, _>>()?;
            let [reserved, at_last, cold_ms, ns_per_event, tail_ns, calls] =
                numbers.try_into().ok().context("six numbers")?;
            let figures = Figures {
                efficiency: (reserved > 0.0).then_some(peak as f64 / reserved),
                repeated_efficiency: (at_last > 0.0).then_some(peak as f64 / at_last),
                calls: (calls > 0.0).then_some((calls as u64, allocs)),
                cold_ms: (mode != "raw").then_some(cold_ms),
                ns_per_event,
                tail_ns: tail_ns - clock_cost(),
            };
            Row::note(rows, name, at, figures);
        }
    }
    Ok(())
}
