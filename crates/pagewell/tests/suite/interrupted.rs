//! A storage with few abilities, whose copies can be interrupted: what other threads do while a
//! compaction submits them, and streams that cannot wait for each other.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use pagewell::storage::{
    CopyRange, Limits, SimFence, SimPage, SimResource, SimStorage, SimStream, StorageError,
};
use pagewell::{
    ComputeStorage, Handle, MemoryConfiguration, MemoryKind, MemoryManagement, PoolConfiguration,
    Request, StreamId,
};

use crate::support::*;

type Hook = Box<dyn FnOnce() -> bool + Send>;

/// Calls a hook before its next copy. If that returns true the copy lands in a graph, and is not run.
/// It calls a second hook before it next creates a page, and fails unless that returns true.
struct Interrupted(SimStorage, Arc<Mutex<Option<Hook>>>, Mutex<Option<Hook>>);

impl ComputeStorage for Interrupted {
    type Page = SimPage;
    type Resource = SimResource;
    type Stream = SimStream;
    type Fence = SimFence;

    fn limits(&self, _: MemoryKind) -> Result<Limits, StorageError> {
        Ok(Limits::new(256, GIB).with_copy())
    }
    fn create(&self, kind: MemoryKind, size: u64) -> Result<SimPage, StorageError> {
        let hook = self.2.lock().unwrap().take();
        if hook.is_some_and(|hook| !hook()) {
            return Err(StorageError::Failed("the hook gave up".into()));
        }
        self.0.create(kind, size)
    }
    fn release(&self, page: SimPage) {
        self.0.release(page);
    }
    fn resolve(&self, page: &SimPage) -> SimResource {
        self.0.resolve(page)
    }
    fn default_stream(&self) -> SimStream {
        SimStream::DEFAULT
    }
    fn record_fence(&self, stream: &SimStream) -> Result<SimFence, StorageError> {
        self.0.record_fence(stream)
    }
    fn poll_fence(&self, fence: &SimFence) -> Result<bool, StorageError> {
        self.0.poll_fence(fence)
    }
    fn wait_fence(&self, fence: &SimFence) -> Result<(), StorageError> {
        self.0.wait_fence(fence)
    }
    unsafe fn copy(
        &self,
        stream: &SimStream,
        copies: &[CopyRange<SimResource>],
    ) -> Result<(), StorageError> {
        let hook = self.1.lock().unwrap().take();
        if hook.is_some_and(|hook| hook()) {
            return Ok(());
        }
        // SAFETY: the caller's promise is the same.
        unsafe { self.0.copy(stream, copies) }
    }
}

type Memory = MemoryManagement<Interrupted>;

fn start() -> (Device, Memory) {
    let device = SimStorage::new();
    let config = MemoryConfiguration::new().pool(PoolConfiguration::sliced().page_size(2 * MIB));
    (
        Device(device.clone()),
        Memory::new(Interrupted(device, Arc::default(), Mutex::default()), config).unwrap(),
    )
}

/// Leaves two pages half full.
fn scatter(device: &Device, memory: &Memory, stream: StreamId) -> Vec<Handle<Interrupted>> {
    let all: Vec<_> =
        (0..4).map(|_| memory.reserve_with(Request::new(MIB).on(stream)).unwrap()).collect();
    all.into_iter().step_by(2).inspect(|handle| device.fill(&handle.bind(), handle.id())).collect()
}

fn intact(device: &Device, handles: &[Handle<Interrupted>]) -> bool {
    handles.iter().all(|handle| device.holds(&handle.bind(), handle.id()))
}

#[test]
fn no_copy_of_a_compaction_lands_in_a_capture_that_begins_meanwhile() {
    let (device, memory) = start();
    let kept = scatter(&device, &memory, StreamId::DEFAULT);
    let ((copying, wake), (begun, in_capture)) = (mpsc::channel(), mpsc::channel());
    *memory.storage().1.lock().unwrap() = Some(Box::new(move || {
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
    *memory.storage().1.lock().unwrap() = Some(Box::new(move || {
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
    let memory =
        Memory::new(Interrupted(device.clone(), Arc::default(), Mutex::default()), config).unwrap();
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
    *memory.storage().1.lock().unwrap() = Some(Box::new(move || {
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
    *memory.storage().2.lock().unwrap() = Some(Box::new(move || {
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
