//! The caller's code never runs under a lock of the manager's, so it may call the manager.

use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use pagewell::config::Period;
use pagewell::pool::{Block, Need, Page};
use pagewell::{MemoryConfiguration, MemoryPool, PoolConfiguration, Recorder, Request};

use crate::support::*;

/// Lets a callback reach a manager that is made after it.
#[derive(Clone, Default)]
struct Caller {
    memory: Arc<Mutex<Option<Memory>>>,
    calls: Arc<AtomicU64>,
}

impl Caller {
    /// Takes each of the manager's locks.
    fn call(&self) {
        let memory = self.memory.lock().unwrap().clone();
        if let Some(memory) = memory {
            drop(memory.reserve(100).unwrap());
            assert!(memory.usage().total.bytes_reserved < GIB);
            self.calls.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Runs `work` on a thread, so that a deadlock fails the test and does not hang it.
    fn expect_calls(
        self,
        config: MemoryConfiguration,
        work: impl FnOnce(&Memory) + Send + 'static,
    ) {
        let (done, finished) = mpsc::channel();
        std::thread::spawn(move || {
            let (_device, memory) = sim(config);
            drop(memory.reserve(100).unwrap());
            *self.memory.lock().unwrap() = Some(memory.clone());
            work(&memory);
            self.memory.lock().unwrap().take();
            done.send(self.calls.load(Ordering::Relaxed)).unwrap();
        });
        assert!(finished.recv_timeout(Duration::from_secs(60)).expect("it deadlocked") > 0);
    }
}

impl Write for Caller {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.call();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[test]
fn the_clock_may_call_the_manager() {
    let caller = Caller::default();
    let inner = caller.clone();
    let clock = move || {
        inner.call();
        Duration::from_secs(inner.calls.load(Ordering::Relaxed))
    };
    let config =
        MemoryConfiguration::new().cleanup(Period::Time(Duration::from_secs(2))).clock(clock);
    caller.expect_calls(config, |memory| {
        let [_, (id, _)] = streams(memory);
        (0..200).for_each(|at| drop(memory.reserve_with(Request::new(at * MIB).on(id)).unwrap()));
        memory.cleanup();
        assert!(memory.usage().activity.cleanup_passes > 1);
    });
}

#[test]
fn a_recorders_sink_may_call_the_manager() {
    let caller = Caller::default();
    let sink = caller.clone();
    caller.expect_calls(MemoryConfiguration::new(), |memory| {
        memory.start_recording(Recorder::new(sink.clone()));
        (0..2000).for_each(|_| drop(memory.reserve(4096).unwrap()));
        memory.record_step();
        memory.trim().unwrap();
        memory.start_recording(Recorder::new(sink));
        memory.stop_recording().unwrap();
    });
}

/// Gives each request a new page.
struct OnePage(Option<Page>);

impl MemoryPool for OnePage {
    fn reserve(&mut self, _: u64) -> Option<Block> {
        self.0.take().map(|page| Block::new(page.key, 0, page.size))
    }

    fn need(&self, size: u64) -> Need {
        Need::page(size).single_use()
    }

    fn free(&mut self, _: Block) {}

    fn add_page(&mut self, page: Page) {
        self.0 = Some(page);
    }

    fn remove_page(&mut self, _: Page) {}
}

#[test]
fn a_pools_factory_may_call_the_manager() {
    let caller = Caller::default();
    let inner = caller.clone();
    let config = MemoryConfiguration::new().pool(PoolConfiguration::custom("one")).register(
        "one",
        move |_| {
            inner.call();
            Ok(OnePage(None))
        },
    );
    caller.expect_calls(config, |memory| {
        let [_, (id, _)] = streams(memory);
        drop(memory.reserve_with(Request::new(MIB).on(id)).unwrap());
    });
}

#[test]
#[cfg(feature = "log")]
fn the_logger_may_call_the_manager() {
    thread_local!(static CALLER: std::cell::RefCell<Option<Caller>> = const { std::cell::RefCell::new(None) });
    struct Logger;
    impl log::Log for Logger {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            true
        }
        fn log(&self, _: &log::Record<'_>) {
            CALLER.take().inspect(Caller::call);
        }
        fn flush(&self) {}
    }
    log::set_logger(&Logger).unwrap();
    log::set_max_level(log::LevelFilter::Debug);
    let caller = Caller::default();
    let inner = caller.clone();
    caller.expect_calls(MemoryConfiguration::new(), |memory| {
        CALLER.set(Some(inner));
        drop(memory.reserve(64 * MIB).unwrap());
    });
}
