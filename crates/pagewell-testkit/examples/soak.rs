//! A long run with drifting sizes on each preset. Reserved bytes, host memory, addresses and the
//! time of an operation must all stay flat, and the footprint may grow past the ceiling only with nothing
//! to release or wait for.
//!
//! `cargo run --release -p pagewell-testkit --example soak -- [OPERATIONS] [PRESET]`

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use pagewell::storage::{SimStorage, SimStream};
use pagewell::{ByteSize, Handle, MemoryManagement, Preset, Request, StreamId};

/// The run is measured in this many parts. Sizes drift up and down once in each.
const PARTS: u64 = 10;
const LIVE: u64 = 512;
const STEP: u64 = 4096;
/// How far a figure's last parts may be above its first.
const SLACK: f64 = 1.25;
/// The ceiling is checked in one step of this many, which leaves the median time alone.
const CHECKED_EVERY: u64 = 8;

static HEAP: AtomicU64 = AtomicU64::new(0);

struct Counting;

// SAFETY: every call goes on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size() as u64, Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size() as u64, Relaxed);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The peaks of one part, and its median time.
#[derive(Clone, Copy, Default)]
struct Part {
    reserved: u64,
    heap: u64,
    addresses: u64,
    nanoseconds: u64,
    /// Checked requests for which the footprint grew past the ceiling.
    past_ceiling: u64,
}

/// Whether a request took the footprint from `before` to past the ceiling. It fails if that was needless.
fn check_ceiling(
    memory: &MemoryManagement<SimStorage>,
    before: u64,
    peak_live: u64,
) -> Result<bool, String> {
    let held = memory.storage().stats().bytes_reserved;
    if held <= before || held <= (1.45 * peak_live as f64) as u64 + (64 << 20) {
        return Ok(false);
    }
    let usage = memory.usage();
    match usage.total.bytes_cached + usage.total.bytes_pending {
        0 => Ok(true),
        _ => Err(format!(
            "it grew past the ceiling, with a live peak of {}\n{usage}",
            ByteSize(peak_live)
        )),
    }
}

fn soak(preset: Preset, operations: u64) -> Result<Vec<Part>, Box<dyn std::error::Error>> {
    let device = SimStorage::new();
    let memory = MemoryManagement::new(device.clone(), preset)?;
    let second = memory.register_stream(SimStream::new(1))?;
    let mut live: Vec<Option<(usize, Handle<_>)>> = (0..LIVE).map(|_| None).collect();
    // A virtual pool lets the streams overlap, so each has a peak of its own. In the others they take turns.
    let own_peaks = preset == Preset::Virtual;
    let (mut live_bytes, mut peaks) = ([0; 2], [0; 2]);
    let mut state = 1u64;
    let mut random = move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        state >> 32
    };
    // A turn is two operations: a free and a reserve.
    let steps = operations.div_ceil(2 * STEP * PARTS);
    let mut parts = Vec::new();
    for _ in 0..PARTS {
        let (mut part, mut times) = (Part::default(), Vec::with_capacity(steps as usize));
        for step in 0..steps {
            let scale = (8 << 20) + (48 << 20) * step.min(steps - step) / steps;
            let start = Instant::now();
            for turn in 0..STEP {
                let slot = &mut live[(random() % LIVE) as usize];
                if let Some((account, handle)) = slot.take() {
                    live_bytes[account] -= handle.len();
                }
                let size = (scale / 2 + random() % (scale / 2)) >> (random() % 14);
                let stream = if turn < STEP / 8 { second } else { StreamId::DEFAULT };
                let before = (step % CHECKED_EVERY == 0).then(|| device.stats().bytes_reserved);
                let account = usize::from(own_peaks && stream == second);
                let (_, handle) =
                    slot.insert((account, memory.reserve_with(Request::new(size).on(stream))?));
                peaks[account] = peaks[account].max(live_bytes[account] + handle.alloc_len());
                live_bytes[account] += size;
                if let Some(before) = before {
                    part.past_ceiling +=
                        u64::from(check_ceiling(&memory, before, peaks.iter().sum())?);
                }
            }
            times.push(start.elapsed().as_nanos() as u64 / (2 * STEP));
            device.step();
            device.keep_busy(SimStream::DEFAULT);
            let stats = device.stats();
            part.reserved = part.reserved.max(stats.bytes_reserved);
            part.addresses = part.addresses.max(stats.bytes_of_addresses);
            part.heap = part.heap.max(HEAP.load(Relaxed));
        }
        times.sort_unstable();
        parts.push(Part { nanoseconds: times[times.len() / 2], ..part });
    }
    memory.validate()?;
    drop((live, memory));
    match (device.stats().pages, device.violations().pop()) {
        (0, None) => Ok(parts),
        (pages, violation) => Err(format!("{pages} pages are left; {violation:?}").into()),
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let operations: u64 = arguments.next().map_or(Ok(100_000_000), |text| text.parse())?;
    let only: Option<Preset> = arguments.next().map(|name| name.parse()).transpose()?;
    let wanted = |preset: &&Preset| only.map_or(**preset != Preset::Auto, |only| only == **preset);
    let mut flat = true;
    for &preset in Preset::ALL.iter().filter(wanted) {
        let parts = soak(preset, operations.max(1))?;
        print!("{preset:10}");
        let mut compare = |name: &str, figure: fn(&Part) -> u64, show: fn(u64) -> String| {
            let peak = |parts: &[Part]| parts.iter().map(figure).max().unwrap_or(0);
            // The first part is the warm-up.
            let (early, late) = (peak(&parts[1..4]), peak(&parts[7..]));
            let grew = late as f64 > early as f64 * SLACK;
            print!("  {name} {} -> {}{}", show(early), show(late), if grew { " GREW" } else { "" });
            flat &= !grew;
        };
        let bytes = |bytes| ByteSize(bytes).to_string();
        compare("reserved", |part| part.reserved, bytes);
        compare("host", |part| part.heap, bytes);
        compare("addresses", |part| part.addresses, bytes);
        compare("time", |part| part.nanoseconds, |time| format!("{time} ns"));
        println!("  past the ceiling {}", parts.iter().map(|part| part.past_ceiling).sum::<u64>());
    }
    if flat { Ok(()) } else { Err("a figure did not stay flat".into()) }
}
