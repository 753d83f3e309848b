//! The runtime's own code, called by the manager.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use pagewell::MemoryManagement;
use pagewell::config::PoolOptions;
use pagewell::pool::{Block, MemoryPool, Need, Page};
use pagewell::storage::{Limits, SimStorage};
use pagewell::{Error, MemoryConfiguration, PoolConfiguration, Preset};

use crate::support::*;

#[test]
fn the_pressure_callback_can_make_room() {
    for preset in PRESETS {
        let (_device, memory) = sim(config(preset).limit(64 * MIB));
        let spill = Mutex::new(Some(memory.reserve(48 * MIB).unwrap()));
        let calls = Arc::new(Mutex::new(Vec::new()));
        let seen = calls.clone();
        memory.on_pressure(move |_| drop(spill.lock().unwrap().take()));
        memory.on_pressure(move |report| {
            seen.lock().unwrap().push((report.requested, report.bytes_in_use))
        });
        let _first = memory.reserve(32 * MIB).unwrap();
        assert!(matches!(memory.reserve(40 * MIB), Err(Error::OutOfMemory(_))));
        assert_eq!(*calls.lock().unwrap(), [(32 * MIB, 48 * MIB), (40 * MIB, 32 * MIB)]);
        assert_eq!(memory.usage().activity.reclaims, 2, "{preset}");
    }
}

#[test]
fn a_reserve_inside_the_pressure_callback_does_not_call_it_again() {
    let (_device, memory) = sim(config(Preset::Sliced).limit(64 * MIB));
    let _live = memory.reserve(48 * MIB).unwrap();
    let (manager, calls) = (Arc::new(memory.clone()), Arc::new(AtomicU64::new(0)));
    let (inner, counter) = (Arc::downgrade(&manager), calls.clone());
    memory.on_pressure(move |_| {
        counter.fetch_add(1, Ordering::Relaxed);
        assert!(inner.upgrade().unwrap().reserve(32 * MIB).is_err());
    });
    assert!(memory.reserve(32 * MIB).is_err());
    assert_eq!(calls.load(Ordering::Relaxed), 1);
}

#[test]
fn every_released_page_is_announced_once_even_if_an_observer_panics() {
    for preset in PRESETS {
        let (_device, memory) = sim(preset);
        let released = Arc::new(Mutex::new(Vec::new()));
        let observer = released.clone();
        memory.on_release(|_| panic!("an observer's own bug"));
        memory.on_release(move |page| observer.lock().unwrap().push(page));
        let mut used = Vec::new();
        for _ in 0..3 {
            used.push(place(&memory.reserve(8 * MIB).unwrap()).0);
            memory.trim().unwrap();
        }
        assert_eq!(*released.lock().unwrap(), used, "{preset}");
        assert!(used.is_sorted_by(|a, b| a.get() < b.get()), "{preset}");
    }
}

#[test]
fn a_panic_in_the_pressure_callback_leaves_the_manager_working() {
    let (device, memory) = sim(config(Preset::Sliced).limit(64 * MIB));
    memory.on_pressure(|_| panic!("the runtime's own bug"));
    for _ in 0..2 {
        let unwound =
            catch_unwind(AssertUnwindSafe(|| (memory.reserve(48 * MIB), memory.reserve(32 * MIB))));
        assert!(unwound.is_err());
    }
    assert!(memory.reserve(64 * MIB).is_ok());
    drop(memory);
    assert_eq!(device.held(), 0);
}

/// One allocation a page. It panics in the method that is named, once it has served two requests.
struct Touchy {
    free: Vec<Page>,
    served: u32,
    panics_in: &'static str,
}

impl Touchy {
    fn enter(&self, method: &str) {
        assert!(self.served < 2 || method != self.panics_in, "a pool's own bug");
    }
}

impl MemoryPool for Touchy {
    fn reserve(&mut self, size: u64) -> Option<Block> {
        self.enter("reserve");
        let page = self.free.remove(self.free.iter().position(|page| page.size >= size)?);
        self.served += 1;
        Some(Block::new(page.key, 0, page.size))
    }

    fn need(&self, size: u64) -> Need {
        self.enter("need");
        Need::page(size)
    }

    fn free(&mut self, block: Block) {
        self.enter("free");
        self.free.push(Page::new(block.page, block.size));
    }

    fn add_page(&mut self, page: Page) {
        self.enter("add_page");
        self.free.push(page);
    }

    fn remove_page(&mut self, page: Page) {
        self.enter("remove_page");
        self.free.retain(|free| free.key != page.key);
    }

    fn prepare(&mut self) {
        self.enter("prepare");
    }
}

impl Drop for Touchy {
    fn drop(&mut self) {
        self.enter("drop");
    }
}

#[test]
fn a_pool_that_panics_loses_nothing_and_aborts_nothing() {
    for panics_in in ["reserve", "need", "free", "add_page", "remove_page", "prepare", "drop"] {
        let config = MemoryConfiguration::new()
            .register("touchy", move |_| Ok(Touchy { free: Vec::new(), served: 0, panics_in }))
            .pool(PoolConfiguration::custom("touchy"));
        let (device, memory) = sim(config);
        let live = memory.reserve(MIB).unwrap();
        device.fill(&live.bind(), 7);
        drop(memory.reserve(MIB).unwrap());
        memory.trim().unwrap();
        match memory.reserve(MIB) {
            Err(Error::PoolFailed { cause: why, .. }) => assert!(why.contains(panics_in), "{why}"),
            outcome => assert!(outcome.is_ok() && ["need", "drop"].contains(&panics_in)),
        }
        assert!(device.holds(&live.bind(), 7));
        let unwound = catch_unwind(AssertUnwindSafe(move || {
            let _dropped_while_unwinding = (memory, live);
            panic!("an unrelated bug");
        }));
        assert!(unwound.is_err());
        assert_eq!(device.held(), 0, "{panics_in}");
    }
}

/// The type of the pool that serves a request, where `touchy` is registered under `name`.
fn pool_in_use(limits: Limits, name: &str, config: MemoryConfiguration) -> (String, u64) {
    let touchy = |_: &PoolOptions<'_>| Ok(Touchy { free: Vec::new(), served: 0, panics_in: "" });
    let storage = SimStorage::with_limits(limits);
    let memory = MemoryManagement::new(storage, config.register(name, touchy)).unwrap();
    let _live = memory.reserve(256).unwrap();
    let usage = memory.usage();
    (usage.pools[0].name.clone(), usage.total.bytes_reserved)
}

#[test]
fn a_registered_name_wins_over_a_built_in_type_but_not_in_a_preset() {
    let limits = Limits::new(256, GIB);
    let named = MemoryConfiguration::new().pool(PoolConfiguration::sliced());
    assert_eq!(pool_in_use(limits, "sliced", named).1, 256);
    assert_eq!(pool_in_use(limits, "sliced", Preset::Sliced.into()).1, 64 << 10);
}

#[test]
fn a_storage_can_keep_custom_pools_away() {
    let config = MemoryConfiguration::new().pool(PoolConfiguration::custom("touchy"));
    let limits = Limits::new(256, GIB);
    assert_eq!(pool_in_use(limits, "touchy", config.clone()).0, "touchy");
    assert_eq!(pool_in_use(limits.without_custom_pools(), "touchy", config).0, "sliced");
}

/// The observer stands for other threads, which fill the cache again each time that it is given up.
#[test]
fn a_refused_request_gathers_again_only_if_it_would_then_fit() {
    // The device has 100 MiB for the manager. In the first case only its refusal tells so.
    for (size, neighbour, served, refills_left) in [(60, 100, true, 0), (61, 0, false, 10)] {
        let limits = Limits::new(256, GIB).with_capacity((100 + neighbour) * MIB);
        let device = SimStorage::with_limits(limits).without_free_memory();
        device.set_neighbour(neighbour * MIB);
        let (_device, memory) = sim_on(device, Preset::Exclusive);
        let _live = memory.reserve(40 * MIB).unwrap();
        drop(memory.reserve(4 * MIB));
        let refills = Arc::new(Mutex::new(vec![memory.clone(); 10]));
        let queue = refills.clone();
        memory.on_release(move |_| {
            let next = queue.lock().unwrap().pop();
            drop(next.map(|memory| memory.reserve(4 * MIB)));
        });
        assert_eq!(memory.reserve(size * MIB).is_ok(), served);
        let left = std::mem::take(&mut *refills.lock().unwrap());
        assert_eq!(left.len(), refills_left);
    }
}
