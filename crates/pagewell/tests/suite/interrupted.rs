//! What other threads do while a compaction submits its copies or a page is created, and streams
//! that cannot wait for each other.

use std::sync::mpsc;
use std::time::Duration;

use pagewell::storage::{SimStorage, SimStream};
use pagewell::{
    Handle, MemoryConfiguration, MemoryManagement, PoolConfiguration, Request, StreamId,
};

use crate::hooked::Hooked;
use crate::support::*;

type Memory = MemoryManagement<Hooked>;

fn start() -> (Device, Memory) {
    let device = SimStorage::new();
    let config = MemoryConfiguration::new().pool(PoolConfiguration::sliced().page_size(2 * MIB));
    (Device(device.clone()), Memory::new(Hooked::new(device), config).unwrap())
}

/// Leaves two pages half full.
fn scatter(device: &Device, memory: &Memory, stream: StreamId) -> Vec<Handle<Hooked>> {
    let all: Vec<_> =
        (0..4).map(|_| memory.reserve_with(Request::new(MIB).on(stream)).unwrap()).collect();
    all.into_iter().step_by(2).inspect(|handle| device.fill(&handle.bind(), handle.id())).collect()
}

fn intact(device: &Device, handles: &[Handle<Hooked>]) -> bool {
    handles.iter().all(|handle| device.holds(&handle.bind(), handle.id()))
}

#[test]
fn no_copy_of_a_compaction_lands_in_a_capture_that_begins_meanwhile() {
    let (device, memory) = start();
    let kept = scatter(&device, &memory, StreamId::DEFAULT);
    let ((copying, wake), (begun, in_capture)) = (mpsc::channel(), mpsc::channel());
    *memory.storage().before_copy.lock().unwrap() = Some(Box::new(move || {
        copying.send(()).unwrap();
        in_capture.recv_timeout(Duration::from_millis(200)).is_ok()
    }));
    let capturer = memory.clone();
    let capturer = std::thread::spawn(move || {
        wake.recv().unwrap();
        let capture = capturer.begin_capture(&[StreamId::DEFAULT]).unwrap();
        let _ = begun.send(());
        capture
    });
    // Its later rounds are refused once the capture has begun.
    let _ = memory.compact(u64::MAX);
    drop(capturer.join().unwrap());
    assert!(intact(&device, &kept));
}

#[test]
fn compaction_goes_on_while_streams_are_retired() {
    let (device, memory) = start();
    let streams = [1, 2, 3].map(|number| memory.register_stream(SimStream::new(number)).unwrap());
    let kept = streams.map(|stream| scatter(&device, &memory, stream));
    let retirer = memory.clone();
    // One is the stream that the copy is about to go to, and one has yet to be compacted.
    *memory.storage().before_copy.lock().unwrap() = Some(Box::new(move || {
        streams[..2].iter().for_each(|&stream| retirer.retire_stream(stream).unwrap());
        false
    }));
    assert_eq!(memory.compact(u64::MAX).unwrap().allocations_moved, 2);
    assert!(kept.iter().all(|handles| intact(&device, handles)));
}

#[test]
fn where_streams_cannot_wait_for_each_other_the_host_waits_before_memory_runs_out() {
    let device = Device(SimStorage::new());
    let config = toml("limit = '64MiB'\n[[pool]]\ntype = 'sliced'\npreallocate = '64MiB'");
    let memory = Memory::new(Hooked::new(device.clone()), config).unwrap();
    let second = memory.register_stream(SimStream::new(1)).unwrap();
    let _live = memory.reserve(MIB).unwrap();
    device.launch(SimStream::DEFAULT, &memory.reserve(32 * MIB).unwrap().bind());
    device.keep_busy(SimStream::DEFAULT);
    device.launch(
        SimStream::new(1),
        &memory.reserve_with(Request::new(32 * MIB).on(second)).unwrap().bind(),
    );
}

#[test]
fn a_move_shows_only_once_its_copy_is_done() {
    let (device, memory) = start();
    let kept = scatter(&device, &memory, StreamId::DEFAULT);
    let before: Vec<_> = kept.iter().map(place).collect();
    assert_eq!(memory.compact(u64::MAX).unwrap().allocations_moved, 1);
    assert_ne!(kept.iter().map(place).collect::<Vec<_>>(), before);
    // Another stream may use them at once, with no wait for the stream that copied.
    assert!(kept.iter().all(|handle| !device.is_in_use(&handle.bind())));
    assert!(intact(&device, &kept));
}

#[test]
fn an_allocation_that_another_stream_uses_during_its_copy_stays_where_it_is() {
    let (device, memory) = start();
    let other = memory.register_stream(SimStream::new(1)).unwrap();
    let kept = scatter(&device, &memory, StreamId::DEFAULT);
    let (before, used): (Vec<_>, _) = (kept.iter().map(place).collect(), kept.clone());
    *memory.storage().before_copy.lock().unwrap() = Some(Box::new(move || {
        used.iter().for_each(|handle| handle.use_on(other).unwrap());
        false
    }));
    assert_eq!(memory.compact(u64::MAX).unwrap().allocations_moved, 0);
    assert_eq!(kept.iter().map(place).collect::<Vec<_>>(), before);
}

#[test]
fn hits_go_on_while_another_thread_is_in_the_driver() {
    let (_device, memory) = start();
    let second = memory.register_stream(SimStream::new(1)).unwrap();
    drop(memory.reserve(256));
    let ((entered, is_inside), (release, may_leave)) = (mpsc::channel(), mpsc::channel());
    *memory.storage().before_create.lock().unwrap() = Some(Box::new(move || {
        entered.send(()).unwrap();
        may_leave.recv_timeout(Duration::from_secs(60)).is_ok()
    }));
    std::thread::scope(|threads| {
        let miss = threads.spawn(|| memory.reserve_with(Request::new(MIB).on(second)).map(drop));
        is_inside.recv().unwrap();
        (0..100_000).for_each(|_| drop(memory.reserve(256).unwrap()));
        release.send(()).unwrap();
        assert_eq!(miss.join().unwrap(), Ok(()));
    });
}
