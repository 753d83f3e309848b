//! Random programs give the same bytes on `CudaBuffer` as on `CudaSlice`. They leave all ordering of
//! streams to their buffers.

use std::sync::Arc;

use pagewell::{MemoryConfiguration, Preset};
use pagewell_cuda::cudarc::driver::{CudaSlice, CudaStream, PushKernelArg};
use pagewell_cuda::{CudaBuffer, PoolStream};

use crate::gpu::{GRID, Gpu, MIB};

const PROGRAMS: u64 = 120;
const STREAMS: usize = 4;
/// The pool is never told of the last stream, so nothing is allocated there.
const REGISTERED: usize = 3;
const SLOTS: usize = 6;
/// The words of a buffer that are looked at.
const SAMPLE: usize = 64;

/// What `stream` does, with the buffers in two slots.
#[derive(Clone, Copy, Debug)]
struct Step {
    stream: usize,
    slot: usize,
    other: usize,
    action: Action,
}

#[derive(Clone, Copy, Debug)]
enum Action {
    /// Drops the slot's buffer, and makes one of this many words.
    Replace(usize),
    Fill(u32),
    Kernel,
    Copy,
    /// A kernel on views of both buffers' last words.
    Views,
    /// Copies the last words of the other slot to a log.
    Sample,
    Delay(u32),
    /// On pooled buffers, it captures a `Kernel` and launches the graph.
    Graph,
    Trim,
}

fn program(seed: u64) -> Vec<Step> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut below = move |bound: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % bound
    };
    let step = |_| {
        let action = match below(24) {
            0..5 => Action::Replace(SAMPLE << [0, 8, 14, 15][below(4)]),
            5..9 => Action::Fill(below(1 << 30) as u32),
            9..12 => Action::Kernel,
            12..14 => Action::Copy,
            14 => Action::Views,
            15..19 => Action::Sample,
            19..22 => Action::Delay(1 + below(3) as u32),
            22 => Action::Graph,
            _ => Action::Trim,
        };
        let streams =
            if matches!(action, Action::Replace(_) | Action::Graph) { REGISTERED } else { STREAMS };
        let slot = below(SLOTS);
        Step { stream: below(streams), slot, other: (slot + 1 + below(SLOTS - 1)) % SLOTS, action }
    };
    (0..80).map(step).collect()
}

/// Launches the tests' kernel.
macro_rules! work {
    ($gpu:expr, $stream:expr, $to:expr, $from:expr, $words:expr, $value:expr) => {{
        let (words, value, mut launch) =
            ($words as u64, $value, $stream.launch_builder(&$gpu.kernel));
        launch.arg($to).arg($from).arg(&words).arg(&value).arg(&0u32);
        // SAFETY: the arguments match the kernel's, and both buffers have that many words.
        unsafe { launch.launch(GRID) }.unwrap();
    }};
}

/// What differs between the two types of buffer.
trait Memory {
    type Buffer;
    fn zeros(&self, stream: usize, words: usize) -> Self::Buffer;
    fn in_graph(&self, stream: usize, work: impl FnOnce());
    fn trim(&self);
}

impl Memory for [Arc<CudaStream>] {
    type Buffer = CudaSlice<u32>;
    fn zeros(&self, stream: usize, words: usize) -> CudaSlice<u32> {
        self[stream].alloc_zeros(words).unwrap()
    }
    /// A `CudaSlice` cannot be captured while it has events, so the work runs at once.
    fn in_graph(&self, _: usize, work: impl FnOnce()) {
        work();
    }
    fn trim(&self) {}
}

impl Memory for [PoolStream] {
    type Buffer = CudaBuffer<u32>;
    fn zeros(&self, stream: usize, words: usize) -> CudaBuffer<u32> {
        self[stream].alloc_zeros(words).unwrap()
    }
    fn in_graph(&self, stream: usize, work: impl FnOnce()) {
        let capture = self[stream].begin_capture().unwrap();
        work();
        // SAFETY: the graph uses only the pool's memory.
        unsafe { capture.finish().unwrap().launch() }.unwrap();
    }
    fn trim(&self) {
        self[0].pool().memory().trim().unwrap();
    }
}

/// Runs a program, and gives its log. The two types have the same methods, and no trait for them. `$view`
/// takes a view out of what `slice` returns.
macro_rules! run {
    ($gpu:expr, $streams:expr, $memory:expr, $steps:expr, $view:expr) => {{
        let mut slots: Vec<_> =
            (0..SLOTS).map(|at| $memory.zeros(at % REGISTERED, SAMPLE)).collect();
        let mut logs: Vec<_> =
            $steps.iter().map(|_| $streams[0].alloc_zeros::<u32>(SAMPLE).unwrap()).collect();
        let mut readers = [None; SLOTS];
        $gpu.context.synchronize().unwrap();
        for (&Step { stream: at, slot, other, action }, log) in $steps.iter().zip(&mut logs) {
            let (stream, [to, from]) =
                (&$streams[at], slots.get_disjoint_mut([slot, other]).unwrap());
            // A `CudaSlice` remembers only its latest read, so that has to follow the one before.
            if !matches!(
                action,
                Action::Replace(_) | Action::Fill(_) | Action::Delay(_) | Action::Trim
            ) && let Some(earlier) = readers[other].replace(stream)
            {
                stream.join(earlier).unwrap();
            }
            let (words, tail) = (to.len().min(from.len()), from.len() - SAMPLE);
            match action {
                Action::Replace(words) => {
                    *to = $memory.zeros(at, SAMPLE);
                    (*to, readers[slot]) = ($memory.zeros(at, words), None);
                }
                Action::Fill(value) => work!($gpu, stream, to, &0u64, to.len(), value),
                Action::Kernel => work!($gpu, stream, to, &*from, words, 0u32),
                Action::Graph => {
                    $memory.in_graph(at, || work!($gpu, stream, to, &*from, words, 0u32))
                }
                Action::Copy => stream.memcpy_dtod(&$view(from.slice(..words)), to).unwrap(),
                Action::Views => {
                    let start = to.len() - SAMPLE;
                    let (mut to, from) = ($view(to.slice_mut(start..)), $view(from.slice(tail..)));
                    work!($gpu, stream, &mut to, &from, SAMPLE, 0u32)
                }
                Action::Sample => {
                    let from = $view(from.slice(tail..));
                    work!($gpu, stream, log, &from, SAMPLE, 0u32)
                }
                Action::Delay(milliseconds) => $gpu.fill(stream, 0, 0, 0, milliseconds),
                Action::Trim => $memory.trim(),
            }
        }
        $gpu.context.synchronize().unwrap();
        let ends =
            slots.iter().map(|it| $streams[0].clone_dtoh(&$view(it.slice(it.len() - SAMPLE..))));
        let logs = logs.iter().map(|it| $streams[0].clone_dtoh(it));
        logs.chain(ends).collect::<Result<Vec<_>, _>>().unwrap()
    }};
}

fn agrees(gpu: &Gpu, seed: u64) -> bool {
    let (steps, streams) = (program(seed), [(); STREAMS].map(|()| gpu.stream()));
    let config =
        MemoryConfiguration::from([Preset::Auto, Preset::Auto, Preset::Sliced][seed as usize % 3]);
    let pool = gpu.pool(if seed.is_multiple_of(2) { config } else { config.limit(80 * MIB) });
    let on: Vec<_> = streams[..REGISTERED].iter().map(|stream| pool.on(stream).unwrap()).collect();
    run!(gpu, streams, streams, steps, std::convert::identity)
        == run!(gpu, streams, on, steps, Result::unwrap)
}

#[test]
fn random_programs_agree_with_cuda_slices() {
    let gpu = gpu!();
    let differing: Vec<_> = (0..PROGRAMS).filter(|&seed| !agrees(&gpu, seed)).collect();
    assert!(differing.is_empty(), "{} of {PROGRAMS} differ: {differing:?}", differing.len());
}
