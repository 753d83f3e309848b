//! The check mode on CUDA. The programs only fill and copy, so `cargo xtask test` also runs them on a
//! mock of the driver.

use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, Mutex, PoisonError};

use pagewell::check::Fault;
use pagewell::config::Check;
use pagewell::{MemoryConfiguration, Preset, Request};
use pagewell_cuda::cudarc::driver::{CudaContext, CudaStream, result, sys};
use pagewell_cuda::raw::{RawPool, RawStream};
use pagewell_cuda::{CudaPool, PINNED, Stream};

const PRESETS: [Preset; 4] = [Preset::Auto, Preset::Sliced, Preset::Exclusive, Preset::Direct];

type Brief = (Fault, Option<i64>, u64);

/// A pool with two streams, used through raw addresses as a C program or PyTorch uses it. The streams
/// are live for as long as the pool, and the tests pass addresses that are mapped, if not always theirs.
struct Rig {
    pool: RawPool,
    main: Arc<CudaStream>,
    side: Arc<CudaStream>,
    context: Arc<CudaContext>,
    found: Receiver<Brief>,
}

fn raw(stream: &CudaStream) -> RawStream {
    RawStream(stream.cu_stream().expose_provenance())
}

/// Runs `program` under several presets, and compares all that is found.
fn finds(check: Check, expected: &[Brief], program: impl Fn(&Rig)) {
    finds_under(&PRESETS, check, expected, program);
}

fn finds_under(presets: &[Preset], check: Check, expected: &[Brief], program: impl Fn(&Rig)) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let context = match pagewell_cuda::context(0) {
        Ok(context) => context,
        Err(error) => {
            return assert!(std::env::var_os("PAGEWELL_REQUIRE_GPU").is_none(), "{error}");
        }
    };
    for &preset in presets {
        let config = MemoryConfiguration::from(preset).check(check.clone());
        let (pool, (sender, found)) =
            (RawPool::new(CudaPool::new(&context, config).unwrap()), channel());
        pool.memory().on_finding(move |it| _ = sender.send((it.fault, it.offset, it.size)));
        let [main, side] = [(); 2].map(|()| context.new_stream().unwrap());
        // SAFETY: the rig drops its streams after its pool.
        [&main, &side].into_iter().for_each(|it| unsafe { pool.register(raw(it)) }.unwrap());
        let rig = Rig { pool, main, side, context: context.clone(), found };
        program(&rig);
        rig.pool.memory().check().unwrap();
        assert_eq!(rig.found.try_iter().collect::<Vec<_>>(), expected, "{preset}");
    }
}

impl Rig {
    fn alloc(&self, stream: &CudaStream, size: u64) -> u64 {
        // SAFETY: see `Rig`.
        unsafe { self.pool.alloc(Request::new(size), raw(stream)) }.unwrap()
    }

    fn free(&self, address: u64) {
        self.pool.free(address).unwrap();
    }

    fn fill(&self, stream: &CudaStream, address: u64, size: usize) {
        // SAFETY: see `Rig`.
        unsafe { result::memset_d8_async(address, 1, size, stream.cu_stream()) }.unwrap();
    }

    fn copy_float(&self, stream: &CudaStream, to: u64, from: u64) {
        // SAFETY: see `Rig`.
        unsafe { result::memcpy_dtod_async(to, from, 4, stream.cu_stream()) }.unwrap();
    }

    fn is_nan(&self, address: u64) -> bool {
        let mut value = [0f32];
        self.context.synchronize().unwrap();
        // SAFETY: see `Rig`, and the wait ends the copy.
        unsafe { result::memcpy_dtoh_async(&mut value, address, self.main.cu_stream()) }.unwrap();
        self.main.synchronize().unwrap();
        value[0].is_nan()
    }

    /// Captures `record` on the main stream, and returns a function that replays it.
    fn capture<F: FnOnce()>(&self, record: F) -> impl Fn() + use<F> {
        let (stream, group) = (self.main.cu_stream(), self.pool.begin_group().unwrap());
        let mut executable = std::ptr::null_mut();
        // SAFETY: see `Rig`.
        unsafe {
            let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;
            result::stream::begin_capture(stream, mode).unwrap();
            record();
            let graph = result::stream::end_capture(stream).unwrap();
            sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0).result().unwrap();
        }
        self.pool.end_group(group, false).unwrap();
        // SAFETY: see `Rig`.
        move || unsafe { sys::cuGraphLaunch(executable, stream) }.result().unwrap()
    }

    /// Loads a batch on the side stream and reads it on the main one, and frees it at once. `protect`
    /// runs before the free, and `after_free` before the next batch is allocated.
    fn prefetch_reads_nan(&self, protect: impl Fn(u64), after_free: impl Fn()) -> bool {
        let batch = self.alloc(&self.side, 4096);
        self.fill(&self.side, batch, 4096);
        self.main.join(&self.side).unwrap();
        let output = self.alloc(&self.main, 4);
        self.copy_float(&self.main, output, batch);
        protect(batch);
        self.free(batch);
        after_free();
        let next = self.alloc(&self.side, 4096);
        let is_nan = self.is_nan(output);
        [output, next].into_iter().for_each(|address| self.free(address));
        is_nan
    }
}

#[test]
fn an_allocation_with_a_page_of_its_own_starts_there_and_its_overrun_is_found() {
    let presets = [Preset::Exclusive, Preset::SizeClass, Preset::Direct];
    finds_under(&presets, Check::new(), &[(Fault::Overrun, Some(1001), 1001)], |rig| {
        assert_eq!(rig.pool.memory().reserve(1001).unwrap().bind().offset(), 0);
        let address = rig.alloc(&rig.main, 1001);
        rig.fill(&rig.main, address, 1002);
        rig.free(address);
    });
}

#[test]
fn an_overrun_by_one_element_and_an_underrun_are_found() {
    let expected = [(Fault::Overrun, Some(1001), 1001), (Fault::Underrun, Some(-4), 3 << 20)];
    finds_under(&[Preset::Auto, Preset::Sliced], Check::new(), &expected, |rig| {
        let [small, large] = [1001, 3 << 20].map(|size| rig.alloc(&rig.main, size));
        rig.fill(&rig.main, small, 1002);
        rig.fill(&rig.main, large - 4, 8);
        [small, large].into_iter().for_each(|address| rig.free(address));
    });
}

#[test]
fn a_write_deep_in_a_large_freed_allocation_is_found() {
    const AT: i64 = (70 << 20) + 77;
    finds(Check::new(), &[(Fault::WriteAfterFree, Some(AT), 100 << 20)], |rig| {
        let stale = rig.alloc(&rig.main, 100 << 20);
        rig.free(stale);
        rig.pool.memory().check().unwrap();
        rig.fill(&rig.main, stale + AT as u64, 1);
    });
}

#[test]
fn new_memory_is_nan_and_its_poison_never_overtakes_a_write_on_another_stream() {
    finds(Check::new(), &[], |rig| {
        for _ in 0..50 {
            let [unwritten, written] = [(); 2].map(|()| rig.alloc(&rig.side, 1 << 20));
            rig.fill(&rig.main, written, 4);
            assert!(rig.is_nan(unwritten) && !rig.is_nan(written));
            [unwritten, written].into_iter().for_each(|address| rig.free(address));
        }
    });
}

#[test]
fn a_graph_whose_input_was_freed_reads_nan() {
    finds(Check::new(), &[], |rig| {
        let [input, output] = [(); 2].map(|()| rig.alloc(&rig.main, 4));
        rig.fill(&rig.main, input, 4);
        let replay = rig.capture(|| rig.copy_float(&rig.main, output, input));
        replay();
        assert!(!rig.is_nan(output));
        rig.free(input);
        replay();
        assert!(rig.is_nan(output));
    });
}

#[test]
fn poison_is_no_node_of_a_graph_and_a_graphs_overrun_is_found() {
    finds(Check::new().delay_streams(1), &[(Fault::Overrun, Some(64), 64)], |rig| {
        let kept = std::cell::Cell::new(0);
        let replay = rig.capture(|| {
            kept.set(rig.alloc(&rig.main, 4));
            let temporary = rig.alloc(&rig.main, 64);
            rig.fill(&rig.main, temporary, 68);
            rig.free(temporary);
        });
        assert!(rig.is_nan(kept.get()) && rig.pool.memory().check() == Ok(0));
        rig.fill(&rig.main, kept.get(), 4);
        replay();
        assert!(!rig.is_nan(kept.get()));
    });
}

#[test]
fn a_missing_use_on_reads_nan_under_every_seed() {
    for seed in 0..3 {
        finds(Check::new().delay_streams(seed), &[], |rig| {
            assert!(rig.prefetch_reads_nan(drop, || ()))
        });
        finds(Check::new().delay_streams(seed), &[], |rig| {
            // SAFETY: the stream is live.
            let declare = |batch| unsafe { rig.pool.use_on(batch, raw(&rig.main)) }.unwrap();
            assert!(!rig.prefetch_reads_nan(declare, || ()));
        });
    }
}

#[test]
fn with_undeclared_uses_a_wait_before_the_next_allocation_is_enough() {
    for waits in [false, true] {
        finds(Check::new().delay_streams(5), &[], |rig| {
            rig.pool.allow_undeclared_uses().unwrap();
            let wait = || _ = waits.then(|| rig.side.join(&rig.main).unwrap());
            assert_eq!(rig.prefetch_reads_nan(drop, wait), !waits);
        });
    }
}

#[test]
fn an_overrun_of_pinned_memory_is_found() {
    finds(Check::new(), &[(Fault::Overrun, Some(10), 10)], |rig| {
        let memory = rig.pool.memory();
        let host = memory.register_stream(Stream::host()).unwrap();
        let handle = memory.reserve_with(Request::new(10).kind(PINNED).on(host)).unwrap();
        let (page, offset) = handle.export();
        let start = std::ptr::with_exposed_provenance_mut::<u8>((page.address() + offset) as usize);
        // SAFETY: the last byte lies in the margin.
        unsafe { start.write_bytes(0, 11) };
    });
}
