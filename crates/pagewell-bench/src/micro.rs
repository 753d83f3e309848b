//! How a hit scales with live allocations and threads, its tail, and its host memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::hint::black_box;
use std::sync::{Arc, Barrier};
use std::time::Instant;

use anyhow::Result;
use pagewell::storage::{SimStorage, SimStream};
use pagewell::{ComputeStorage, MemoryKind, MemoryManagement, Preset, Request, StreamId};

use crate::harness::{Subject, clock_cost, percentile};
use crate::subjects::Offset;

const PRESETS: [Preset; 4] = [Preset::Auto, Preset::Sliced, Preset::Exclusive, Preset::SizeClass];
const OPERATIONS: usize = 400_000;
const MANY: usize = 100_000;

thread_local!(static HEAP: Cell<usize> = const { Cell::new(0) });

struct CountingHeap;

// SAFETY: every call is passed to the system's allocator unchanged.
unsafe impl GlobalAlloc for CountingHeap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.set(HEAP.get().wrapping_add(layout.size()));
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP.set(HEAP.get().wrapping_sub(layout.size()));
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingHeap = CountingHeap;

/// Pairs of an index below `count` and a size from 256 bytes to 128 KiB, the same on every run.
fn random(count: usize, mut state: u64) -> impl Iterator<Item = (usize, u64)> {
    std::iter::repeat_with(move || {
        state =
            state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        ((state >> 40) as usize % count, (256 + (state >> 20) % 256) << ((state >> 32) % 9))
    })
}

struct Ours(MemoryManagement<SimStorage>, StreamId);

impl Ours {
    fn new(preset: Preset) -> Result<Self> {
        Ok(Self(MemoryManagement::new(SimStorage::new(), preset)?, StreamId::DEFAULT))
    }
}

impl Subject for Ours {
    type Allocation = pagewell::Handle<SimStorage>;

    #[inline]
    fn alloc(&mut self, bytes: u64, _: u16) -> Self::Allocation {
        self.0.reserve_with(Request::new(bytes).on(self.1)).expect("the device has room")
    }

    fn accounts(&mut self) -> (Option<u64>, Option<u64>) {
        (None, None)
    }
}

/// No allocator at all: a shared record of one cache line on the heap, as any counted handle needs.
struct BareHandles;

impl Subject for BareHandles {
    type Allocation = Arc<[u64; 5]>;

    #[inline]
    fn alloc(&mut self, bytes: u64, _: u16) -> Self::Allocation {
        Arc::new([bytes; 5])
    }

    fn accounts(&mut self) -> (Option<u64>, Option<u64>) {
        (None, None)
    }
}

/// Live allocations, some of which are replaced again and again.
struct Churn<S: Subject> {
    live: Vec<Option<S::Allocation>>,
    plan: Vec<(usize, u64)>,
    subject: S,
}

impl<S: Subject> Churn<S> {
    /// Keeps `live` allocations, with holes among them, and replaces random ones of the first `active`.
    fn new(mut subject: S, live: usize, active: usize) -> Self {
        let mut all: Vec<_> =
            random(1, 1).take(live).map(|(_, size)| Some(subject.alloc(size, 0))).collect();
        all.shrink_to_fit();
        let mut churn =
            Self { live: all, plan: random(active, 3).take(OPERATIONS).collect(), subject };
        random(live, 2).take(live).for_each(|step| churn.replace(step));
        churn
    }

    #[inline]
    fn replace(&mut self, (at, size): (usize, u64)) {
        self.live[at].take().into_iter().for_each(|old| self.subject.free(old));
        self.live[at] = Some(black_box(self.subject.alloc(size, 0)));
    }

    /// Nanoseconds for one drop and one reserve.
    fn time(&mut self) -> f64 {
        let start = Instant::now();
        (0..OPERATIONS).for_each(|step| self.replace(self.plan[step]));
        start.elapsed().as_nanos() as f64 / OPERATIONS as f64
    }
}

fn scaling<S: Subject>(make: impl Fn() -> Result<S>) -> Result<String> {
    let mut churns = [
        Churn::new(make()?, 100, 100),
        Churn::new(make()?, MANY, 100),
        Churn::new(make()?, MANY, MANY),
    ];
    let mut best = [f64::INFINITY; 3];
    for _ in 0..7 {
        best.iter_mut().zip(&mut churns).for_each(|(best, churn)| *best = best.min(churn.time()));
    }
    let [few, many, scattered] = best;
    Ok(format!(
        "{few:.0} | {many:.0} ({:.2}) | {scattered:.0} ({:.2})",
        many / few,
        scattered / few
    ))
}

/// The median and the 99.9th percentile of single reserves, cleanup passes among them.
fn tail(preset: Preset) -> Result<String> {
    let (mut churn, clock) = (Churn::new(Ours::new(preset)?, 1000, 1000), clock_cost());
    churn.time();
    let passes = churn.subject.0.usage().activity.cleanup_passes;
    let mut times = Vec::with_capacity(10 * OPERATIONS);
    for &(at, size) in churn.plan.iter().cycle().take(10 * OPERATIONS) {
        churn.live[at] = None;
        let start = Instant::now();
        churn.live[at] = Some(churn.subject.alloc(size, 0));
        times.push(start.elapsed().as_nanos() as f64 - clock);
    }
    let (median, tail) = (percentile(&mut times, 0.5), percentile(&mut times, 0.999));
    let passes = churn.subject.0.usage().activity.cleanup_passes - passes;
    Ok(format!("{median:.0}, {tail:.0} ({:.1}; {passes} passes)", tail / median))
}

/// Heap bytes for each live allocation, the handle included and the simulated device's own left out.
fn host_bytes(preset: Preset) -> Result<f64> {
    let (mut ours, before) = (Ours::new(preset)?, HEAP.get());
    let mut handles = Vec::with_capacity(MANY);
    handles.extend(random(1, 1).take(MANY).map(|(_, size)| ours.alloc(size, 0)));
    let bytes = HEAP.get().wrapping_sub(before);
    let (device, pages) = (SimStorage::new(), ours.0.storage().stats().pages);
    let before = HEAP.get();
    (0..pages).try_for_each(|_| device.create(MemoryKind::DEFAULT, 256).map(drop))?;
    Ok((bytes - HEAP.get().wrapping_sub(before)) as f64 / MANY as f64)
}

/// Drops and reserves a microsecond, over all threads, each on its own stream of one manager.
fn throughput(preset: Preset, threads: u16) -> Result<f64> {
    let (memory, barrier) = (Ours::new(preset)?.0, Barrier::new(threads.into()));
    let streams = (1..=threads)
        .map(|number| memory.register_stream(SimStream::new(number)))
        .collect::<Result<Vec<_>, _>>()?;
    let work = |stream| {
        let mut churn = Churn::new(Ours(memory.clone(), stream), 1000, 1000);
        let round = |_| {
            barrier.wait();
            let start = Instant::now();
            churn.time();
            barrier.wait();
            start.elapsed().as_secs_f64()
        };
        (0..7).map(round).collect::<Vec<_>>()
    };
    let rounds: Vec<Vec<f64>> = std::thread::scope(|scope| {
        let workers: Vec<_> =
            streams.into_iter().map(|stream| scope.spawn(move || work(stream))).collect();
        workers.into_iter().map(|worker| worker.join().expect("no thread panics")).collect()
    });
    let slowest = |round: usize| rounds.iter().map(|times| times[round]).fold(0.0, f64::max);
    Ok(f64::from(threads) * OPERATIONS as f64
        / (0..7).map(slowest).fold(f64::INFINITY, f64::min)
        / 1e6)
}

pub fn print() -> Result<()> {
    println!(
        "\n| ns for a drop and a reserve | 100 live | 100,000 live, 100 replaced | 100,000 live, all replaced |\n|---|---|---|---|"
    );
    for preset in PRESETS {
        println!("| pagewell {preset} | {} |", scaling(|| Ours::new(preset))?);
    }
    println!("| offset-allocator | {} |", scaling(|| Ok(Offset::new(MANY)))?);
    println!("| a bare `Arc`, with no allocator | {} |", scaling(|| Ok(BareHandles))?);
    println!(
        "\n| preset | a reserve in ns: median, 99.9th percentile | host bytes an allocation | 8 threads over 1 |\n|---|---|---|---|"
    );
    for preset in PRESETS {
        println!(
            "| {preset} | {} | {:.0} | {:.1} |",
            tail(preset)?,
            host_bytes(preset)?,
            throughput(preset, 8)? / throughput(preset, 1)?
        );
    }
    println!("\ncores: {}", std::thread::available_parallelism()?);
    Ok(())
}
