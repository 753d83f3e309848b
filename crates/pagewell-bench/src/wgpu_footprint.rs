//! What wgpu really holds from the driver, and the time, while traces play as a runtime would play them.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use pagewell::Preset;
use pagewell_trace::{Event, Trace};
use pagewell_wgpu::{EncoderScope, WgpuHandle, WgpuMemory, WgpuStorage, wgpu};

use crate::report::geometric_mean;
use crate::sets::Traces;
use crate::subjects::plain_buffer;

/// Small enough for a new buffer each time to fit on common cards.
const SCALE: f64 = 0.25;
const ALLOCATIONS_PER_ENCODER: usize = 32;

/// The peaks of live bytes, of those that pagewell counts and of those that wgpu holds; and the time.
#[derive(Default)]
struct Figures {
    live: u64,
    counted: Option<u64>,
    held: u64,
    time: Duration,
}

#[expect(dead_code, reason = "it only keeps the memory")]
enum Owner {
    Pooled(WgpuHandle),
    Plain(wgpu::Buffer),
}

/// With no preset, each allocation is a new buffer.
fn play(
    adapter: &wgpu::Adapter,
    memory_hints: wgpu::MemoryHints,
    preset: Option<Preset>,
    trace: &Trace,
) -> Result<Figures> {
    let required_limits = adapter.limits();
    let largest = required_limits.max_buffer_size;
    let descriptor = wgpu::DeviceDescriptor { required_limits, memory_hints, ..Default::default() };
    let (device, queue) = pollster::block_on(adapter.request_device(&descriptor))?;
    let storage = WgpuStorage::new(&device, &queue);
    let memory = preset.map(|preset| WgpuMemory::new(storage.clone(), preset)).transpose()?;
    // Whole writes would take hours on a software device.
    let most_written =
        if adapter.get_info().device_type == wgpu::DeviceType::Cpu { 4 } else { largest };
    let held = || storage.bytes_held().context("this backend of wgpu has no allocator report");
    let (at_start, mut figures) = (held()?, Figures::default());
    let mut owners: Vec<Option<(u64, Owner)>> = (0..trace.slots()).map(|_| None).collect();
    let (mut live, mut events) = (0, trace.events().iter().peekable());

    while events.peek().is_some() {
        let start = Instant::now();
        let mut encoder = device.create_command_encoder(&Default::default());
        let (scope, mut allocations, mut step) = (EncoderScope::new(&encoder), 0, false);
        while let Some(&event) = events.next_if(|_| allocations < ALLOCATIONS_PER_ENCODER && !step)
        {
            match event {
                Event::Alloc { slot, bytes, .. } => {
                    let size = bytes.max(1).next_multiple_of(4).min(largest);
                    let written = Some(size.min(most_written));
                    let owner = if let Some(memory) = &memory {
                        let handle = scope.reserve(memory, size)?;
                        let binding = scope.bind(&handle)?;
                        encoder.clear_buffer(binding.buffer(), binding.offset(), written);
                        Owner::Pooled(handle)
                    } else {
                        let buffer = plain_buffer(&device, size);
                        encoder.clear_buffer(&buffer, 0, written);
                        Owner::Plain(buffer)
                    };
                    owners[slot as usize] = Some((size, owner));
                    (live, allocations) = (live + size, allocations + 1);
                    figures.live = figures.live.max(live);
                }
                Event::Free { slot, .. } => {
                    live -= owners[slot as usize].take().map_or(0, |(size, _)| size)
                }
                other => step = other == Event::Step,
            }
        }
        figures.time += start.elapsed();
        figures.held = figures.held.max(held()?.saturating_sub(at_start));
        let start = Instant::now();
        queue.submit([encoder.finish()]);
        scope.submitted();
        if step || events.peek().is_none() {
            device.poll(wgpu::PollType::wait_indefinitely())?;
        }
        figures.time += start.elapsed();
    }
    Ok(Figures { counted: memory.map(|memory| memory.totals().peak_bytes_reserved), ..figures })
}

pub fn print(adapter: &wgpu::Adapter, mut traces: Traces) -> Result<()> {
    traces.iter_mut().for_each(|(_, trace)| trace.scale(SCALE));
    println!("wgpu adapter: {}\n", adapter.get_info().name);
    println!(
        "| strategy | hints | counted efficiency | true efficiency | worst trace | seconds | time over the first row's |"
    );
    println!("|---|---|---|---|---|---|---|");
    let (auto, sliced, mut first) = (Some(Preset::Auto), Some(Preset::Sliced), None);
    for (preset, ours) in [
        (None, false),
        (auto, false),
        (sliced, false),
        (auto, true),
        (sliced, true),
        (Some(Preset::Exclusive), true),
    ] {
        let hints = || if ours { pagewell_wgpu::memory_hints() } else { Default::default() };
        let all = traces.iter().map(|(_, trace)| play(adapter, hints(), preset, trace));
        let all = all.collect::<Result<Vec<_>>>()?;
        let counted = all.iter().map(|it| Some(it.live as f64 / it.counted? as f64));
        let truth: Vec<f64> =
            all.iter().map(|it| it.live as f64 / it.held.max(it.live) as f64).collect();
        let times: Vec<f64> = all.iter().map(|it| it.time.as_secs_f64()).collect();
        let (seconds, mean) = (times.iter().sum::<f64>(), geometric_mean(&times));
        println!(
            "| {} | {} | {} | {:.3} | {:.3} | {seconds:.1} | {:.2} |",
            preset.map_or("a new buffer each time".into(), |preset| format!("`{preset}`")),
            if ours { "pagewell's" } else { "wgpu's default" },
            counted
                .collect::<Option<Vec<_>>>()
                .map_or(String::new(), |each| format!("{:.3}", geometric_mean(&each))),
            geometric_mean(&truth),
            truth.iter().copied().fold(1.0, f64::min),
            mean / *first.get_or_insert(mean),
        );
    }
    Ok(())
}
