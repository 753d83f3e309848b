//! The `async` calls, and a device that is like a browser's: it never blocks, and tells of a failed
//! page only later.

use std::pin::{Pin, pin};
use std::sync::Mutex;
use std::task::{Context, Poll, Waker};

use pagewell::storage::{
    Limits, SimFence, SimPage, SimResource, SimStorage, SimStream, StorageError,
};
use pagewell::{
    ComputeStorage, Error, MemoryConfiguration, MemoryKind, MemoryManagement, Preset, Request,
};

use crate::support::*;

fn poll<T>(future: Pin<&mut impl Future<Output = T>>) -> Poll<T> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

/// Lets the device finish its work whenever the future is pending.
fn drive<T>(device: &SimStorage, future: impl Future<Output = T> + Send) -> T {
    let mut future = pin!(future);
    for _ in 0..20 {
        if let Poll::Ready(value) = poll(future.as_mut()) {
            return value;
        }
        device.step();
    }
    panic!("the future makes no progress");
}

#[test]
fn an_async_reserve_awaits_what_a_blocking_one_waits_for() {
    for preset in PRESETS {
        let (device, memory) = sim(config(preset).limit(64 * MIB));
        let [_, (other, other_stream)] = streams(&memory);
        let first = memory.reserve(40 * MIB).unwrap();
        first.use_on(other).unwrap();
        device.launch(other_stream, &first.bind());
        drop(first);
        let second = drive(&device, memory.reserve_async(48 * MIB)).unwrap();
        let third = drive(&device, memory.reserve_async(48 * MIB));
        assert!(matches!(third, Err(Error::OutOfMemory(_))), "{preset}");

        device.launch(SimStream::DEFAULT, &second.bind());
        drop(second);
        assert!(poll(pin!(memory.trim_async())).is_pending(), "{preset}");
        drive(&device, memory.trim_async()).unwrap();
        assert_eq!((device.held(), device.stats().host_waits), (0, 0), "{preset}");
    }
}

#[test]
fn async_and_blocking_reserves_hold_the_same_memory() {
    for preset in PRESETS {
        let peaks = [false, true].map(|awaits| {
            let ((device, memory), mut random, mut live) = (sim(preset), Random(7), Vec::new());
            for _ in 0..300 {
                let size = random.size(28);
                let handle = match awaits {
                    true => drive(&device, memory.reserve_async(size)),
                    false => memory.reserve(size),
                };
                live.push(handle.unwrap());
                device.launch(SimStream::DEFAULT, &live[live.len() - 1].bind());
                if live.len() > 8 {
                    random.take(&mut live);
                }
            }
            memory.totals().peak_bytes_reserved
        });
        assert_eq!(peaks[0], peaks[1], "{preset}");
    }
}

#[test]
fn a_dropped_reserve_leaves_the_manager_whole() {
    let (device, memory) = sim(config(Preset::Exclusive).limit(64 * MIB));
    device.launch(SimStream::DEFAULT, &memory.reserve(40 * MIB).unwrap().bind());
    assert!(poll(pin!(memory.reserve_async(48 * MIB))).is_pending());
    memory.validate().unwrap();
    assert_eq!(memory.reserve(48 * MIB).unwrap().len(), 48 * MIB);
}

#[test]
fn an_async_reserve_gets_a_hole_that_it_awaited_although_a_cap_evicts_the_loan() {
    let config =
        "limit = '64MiB'\nmax_cached = '1MiB'\n[[pool]]\ntype = 'sliced'\npage_size = '64MiB'";
    // No stream of this device can wait for undeclared work, so the host must.
    let (device, memory) = sim_on(SimStorage::new().without_device_events(), toml(config));
    let [(lender, queue), (borrower, _)] = streams(&memory);
    memory.allow_undeclared_uses(lender).unwrap();
    let kept = memory.reserve_with(Request::new(4 * MIB).on(lender)).unwrap();
    device.launch(queue, &memory.reserve_with(Request::new(4 * MIB).on(lender)).unwrap().bind());

    let lent = drive(&device, memory.reserve_async(Request::new(4 * MIB).on(borrower))).unwrap();
    assert_eq!(place(&lent).0, place(&kept).0);
    assert_eq!(device.stats().host_waits, 1);
}

#[derive(Default)]
struct Browser {
    device: SimStorage,
    /// It has no room for a page above this.
    largest: Option<u64>,
    failed: Mutex<bool>,
    /// Pages that were released, and that work may still use.
    deferred: Mutex<Vec<SimPage>>,
}

impl ComputeStorage for Browser {
    type Page = SimPage;
    type Resource = SimResource;
    type Stream = SimStream;
    type Fence = SimFence;

    fn limits(&self, _: MemoryKind) -> Result<Limits, StorageError> {
        Ok(Limits::new(256, GIB).with_deferred_release())
    }
    fn create(&self, kind: MemoryKind, size: u64) -> Result<SimPage, StorageError> {
        *self.failed.lock().unwrap() |= self.largest.is_some_and(|largest| size > largest);
        self.device.create(kind, size)
    }
    fn confirm_pages(
        &self,
        calls: &mut dyn FnMut(),
    ) -> impl Future<Output = Result<(), StorageError>> + use<> {
        calls();
        let (failed, mut asked) = (std::mem::take(&mut *self.failed.lock().unwrap()), false);
        std::future::poll_fn(move |_| match std::mem::replace(&mut asked, true) {
            false => Poll::Pending,
            true => Poll::Ready(if failed { Err(StorageError::OutOfMemory) } else { Ok(()) }),
        })
    }
    fn release(&self, page: SimPage) {
        self.deferred.lock().unwrap().push(page);
    }
    fn resolve(&self, page: &SimPage) -> SimResource {
        self.device.resolve(page)
    }
    fn default_stream(&self) -> SimStream {
        SimStream::DEFAULT
    }
    fn record_fence(&self, stream: &SimStream) -> Result<SimFence, StorageError> {
        self.device.keep_busy(*stream);
        self.device.record_fence(stream)
    }
    fn poll_fence(&self, fence: &SimFence) -> Result<bool, StorageError> {
        self.device.poll_fence(fence)
    }
    fn wait_fence(&self, _: &SimFence) -> Result<(), StorageError> {
        Err(StorageError::Unsupported("waiting"))
    }
}

fn browser(largest: Option<u64>, config: MemoryConfiguration) -> MemoryManagement<Browser> {
    MemoryManagement::new(Browser { largest, ..Browser::default() }, config).unwrap()
}

#[test]
fn case_44_and_45_a_storage_that_cannot_wait_releases_under_its_work() {
    for preset in [Preset::Sliced, Preset::Exclusive, Preset::SizeClass, Preset::Direct] {
        let memory = browser(None, config(preset).limit(64 * MIB));
        drop(memory.reserve(40 * MIB).unwrap());
        assert!(memory.reserve(48 * MIB).is_ok(), "{preset}");

        let memory = browser(None, config(preset));
        (1..=60).for_each(|mib| drop(memory.reserve(mib * MIB).unwrap()));
        let peak = memory.totals().peak_bytes_reserved;
        assert!(peak <= 160 * MIB, "{preset}: {peak}");
        memory.trim().unwrap();
        assert_eq!(memory.totals().bytes_reserved, 0, "{preset}");
    }
}

#[test]
fn a_page_that_turns_out_not_to_exist_serves_nobody() {
    for preset in [Preset::Sliced, Preset::Exclusive, Preset::SizeClass, Preset::Direct] {
        let memory = browser(Some(8 * MIB), config(preset));
        let outcome = drive(&memory.storage().device, memory.reserve_async(9 * MIB));
        assert!(matches!(outcome, Err(Error::OutOfMemory(report)) if report.refused_by_storage));
        assert_eq!(memory.totals().bytes_cached, 0, "{preset}");
        assert!(drive(&memory.storage().device, memory.reserve_async(8 * MIB)).is_ok(), "{preset}");
        memory.validate().unwrap();
    }
}

#[test]
fn no_other_request_is_placed_in_a_page_until_it_is_confirmed() {
    let memory = browser(None, config(Preset::Sliced));
    let mut first = pin!(memory.reserve_async(256));
    assert!(poll(first.as_mut()).is_pending());
    let second = memory.reserve(256).unwrap();
    let Poll::Ready(Ok(first)) = poll(first) else { panic!("it is confirmed by now") };
    assert_ne!(place(&first).0, place(&second).0);
}

#[test]
fn a_page_whose_confirmation_is_abandoned_is_not_cached() {
    let memory = browser(Some(MIB), config(Preset::Exclusive));
    assert!(poll(pin!(memory.reserve_async(2 * MIB))).is_pending());
    assert_eq!(memory.totals().bytes_cached, 0);
}
