//! Managers on one device ask each other for their caches before a request fails.

#![cfg(all(feature = "share", target_os = "linux"))]

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use pagewell::storage::{SimStorage, SimStream};
use pagewell::{ComputeStorage, Error, Handle, MemoryConfiguration, MemoryKind, Preset, Request};

use crate::support::*;

/// A device of 10 GiB that no other test, nor any other run, shares.
fn card() -> SimStorage {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let id = u128::from(std::process::id()) << 32 | u128::from(COUNT.fetch_add(1, SeqCst));
    SimStorage::with_size(10 * GIB).with_id(id)
}

/// A manager that answers its neighbours, and whose own idle cleanup never comes within a test.
fn job(card: &SimStorage, config: impl Into<MemoryConfiguration>) -> (Device, Memory) {
    sim_on(card.clone(), config.into().cleanup_idle(Some(Duration::from_secs(3600))))
}

/// Takes a seat and never answers, like a process that is stopped.
fn stopped_neighbour(card: &SimStorage, seat: u32) -> UnixListener {
    // SAFETY: it has no preconditions.
    let (user, device) = (unsafe { libc::geteuid() }, card.device_id(MemoryKind::DEFAULT).unwrap());
    let name = format!("pagewell/{user}/{device:032x}/{seat}");
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap();
    listener.set_nonblocking(true).unwrap();
    listener
}

/// On a loaded machine, a neighbour's answer can come too late for the first request.
fn obtain(memory: &Memory, size: u64) -> Handle<SimStorage> {
    memory.reserve(size).or_else(|_| memory.reserve(size)).unwrap()
}

fn runs_out<T>(outcome: Result<T, Error>) -> bool {
    matches!(outcome, Err(Error::OutOfMemory(_)))
}

#[test]
fn two_jobs_that_each_need_most_of_the_card_take_turns() {
    for preset in POOLING {
        let card = card();
        let jobs = [job(&card, preset), job(&card, preset)];
        for (_, memory) in jobs.iter().cycle().take(4) {
            let peak: Vec<_> = (0..24).map(|_| obtain(memory, 256 * MIB)).collect();
            drop(peak);
        }
    }
}

#[test]
fn a_manager_with_no_thread_can_ask_and_cannot_be_asked() {
    let card = card();
    let ((_, asked), (_, plain)) = (job(&card, Preset::Auto), sim_on(card.clone(), Preset::Auto));
    drop(asked.reserve(6 * GIB).unwrap());
    obtain(&plain, 6 * GIB);
    assert!(runs_out(asked.reserve(6 * GIB)));
}

#[test]
fn an_async_request_asks_without_blocking() {
    let card = card();
    let ((_, first), (_, second)) = (job(&card, Preset::Auto), job(&card, Preset::Auto));
    drop(first.reserve(6 * GIB).unwrap());
    let mut request = std::pin::pin!(second.reserve_async(6 * GIB));
    let mut poll = || request.as_mut().poll(&mut Context::from_waker(Waker::noop()));
    assert!(poll().is_pending());
    eventually(|| poll().map(Result::unwrap).map(drop) == Poll::Ready(()));
}

#[test]
fn live_and_preallocated_memory_is_not_given_up() {
    let card = card();
    let (_, first) = job(&card, toml("[[pool]]\ntype = 'virtual'\npreallocate = '4GiB'"));
    let (_, second) = job(&card, Preset::Auto);
    let live = first.reserve(5 * GIB).unwrap();
    assert!(runs_out(second.reserve(6 * GIB)));
    drop(live);
    assert!(runs_out(second.reserve(7 * GIB)));
    assert_eq!(first.usage().total.bytes_reserved, 4 * GIB);
}

#[test]
fn a_neighbour_whose_work_is_running_keeps_its_cache() {
    let card = card();
    let (_, first) = job(&card, Preset::Auto);
    let (_, second) = job(&card, Preset::Auto);
    drop(first.reserve(6 * GIB).unwrap());
    // The cached memory is safe to release, but a later step is running.
    first.cleanup();
    let stream = SimStream::new(1);
    first.register_stream(stream).unwrap();
    card.keep_busy(stream);
    assert!(runs_out(second.reserve(6 * GIB)));
    card.step();
    obtain(&second, 6 * GIB);
}

#[test]
fn a_neighbour_that_keeps_allocating_keeps_its_cache() {
    let card = card();
    let ((_, first), (_, second)) = (job(&card, Preset::Auto), job(&card, Preset::Auto));
    let has_asked = AtomicBool::new(false);
    drop(first.reserve(6 * GIB).unwrap());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let outcome = second.reserve(6 * GIB);
            has_asked.store(true, SeqCst);
            outcome.map(drop)
        });
        // A loaded machine may stall this loop for so long that it counts as idle.
        let (mut last, mut longest) = (std::time::Instant::now(), Duration::ZERO);
        while !has_asked.load(SeqCst) {
            drop(first.reserve(KIB).unwrap());
            longest =
                longest.max(std::mem::replace(&mut last, std::time::Instant::now()).elapsed());
            std::thread::sleep(Duration::from_millis(1));
        }
        assert!(first.usage().total.bytes_reserved >= 6 * GIB || longest.as_millis() >= 25);
    });
}

#[test]
fn a_stopped_neighbour_neither_blocks_a_failure_nor_hides_an_idle_one() {
    let card = card();
    let stopped = stopped_neighbour(&card, 0);
    let ((_, first), (_, second)) = (job(&card, Preset::Auto), job(&card, Preset::Auto));
    let held = first.reserve(6 * GIB).unwrap();
    assert!(runs_out(second.reserve(6 * GIB)));
    assert_eq!(stopped.incoming().take_while(Result::is_ok).count(), 1);
    drop(held);
    obtain(&second, 6 * GIB);
}

#[test]
fn nobody_is_asked_where_that_could_not_help_or_may_not_wait() {
    let card = card();
    let stopped = stopped_neighbour(&card, 0);
    let (_, limited) = job(&card, config(Preset::Auto).limit(GIB));
    let _most = limited.reserve(600 * MIB).unwrap();
    assert!(runs_out(limited.reserve(600 * MIB)));
    let (_, memory) = job(&card, Preset::Auto);
    let _half = memory.reserve(5 * GIB).unwrap();
    assert!(runs_out(memory.reserve(6 * GIB)));
    card.set_neighbour(4 * GIB);
    assert!(runs_out(memory.try_reserve(Request::new(2 * GIB))));
    assert!(stopped.accept().is_err());
}

#[test]
fn neighbours_are_asked_before_the_pressure_callbacks() {
    let card = card();
    let ((_, first), (_, second)) = (job(&card, Preset::Auto), job(&card, Preset::Auto));
    second.on_pressure(|_| panic!("the neighbour had enough"));
    drop(first.reserve(6 * GIB).unwrap());
    obtain(&second, 6 * GIB);
}

#[test]
fn neighbours_are_asked_before_the_first_spill() {
    let card = card();
    let stopped = stopped_neighbour(&card, 0);
    let (_, memory) = job(&card, config(Preset::Auto).spill(4 * GIB));
    card.set_neighbour(6 * GIB);
    let _spilled = memory.reserve(5 * GIB).unwrap();
    assert_eq!(stopped.incoming().take_while(Result::is_ok).count(), 1);
    // They had nothing to give, so they are not asked again while there is host memory left.
    let _more = memory.reserve(GIB).unwrap();
    assert!(stopped.accept().is_err());
}
