//! The thread that gives the cache back while the program makes no call.
//!
//! ```text
//! mod      the thread: it looks at the program at regular times, and answers neighbours
//! pass     what the thread does under the central lock
//! process  keeps the thread out of the way of a `fork`, and of the end of the process
//! ```

mod pass;
mod process;

use alloc::format;
use alloc::string::String;
use core::sync::atomic::{AtomicU8, Ordering::SeqCst};
use core::time::Duration;
use std::thread::{self, Thread};
use std::time::Instant;

use self::process::Working;
use super::neighbours::{Asker, Listener, PATIENCE};
use super::shared::Shared;
use crate::policy::{LOOKS_IN_A_PERIOD, Pauses};
use crate::storage::{ComputeStorage, MemoryKind};
use crate::sync::{Arc, Weak, contain};

/// The bounds on the time between two looks at the program.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(1);
const LONGEST_INTERVAL: Duration = Duration::from_secs(24 * 3600);
/// A neighbour gets the cache only after this long with no reserve, no free and no unfinished work.
/// A program that is between two of its steps keeps the memory that the next step needs.
const QUIET: Duration = Duration::from_millis(50);

/// The longest that dropping the manager waits for the thread to finish a piece of work. The thread
/// may be in a callback which waits for the dropping thread.
const LONGEST_WAIT_AT_DROP: Duration = Duration::from_secs(2);

/// The states of a thread. It is `WORKING` during `Manager::with`, and `STOPPED` for good once its
/// manager has been dropped.
const RESTING: u8 = 0;
const WORKING: u8 = 1;
const STOPPED: u8 = 2;

/// The manager's link to its thread. Once it is dropped, the thread no longer uses the storage, and
/// ends.
pub(super) struct Background {
    thread: Thread,
    state: Arc<AtomicU8>,
    listener: Weak<Listener>,
    process: u32,
}

impl Background {
    /// The number under which neighbours reach this manager.
    pub(super) fn seat(&self) -> Option<u32> {
        self.listener.upgrade().map(|listener| listener.seat())
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        // A forked child has no thread, and its copy of the socket is still the parent's.
        if self.process != std::process::id() {
            return;
        }
        let began = Instant::now();
        while self.state.compare_exchange(RESTING, STOPPED, SeqCst, SeqCst).is_err()
            && thread::current().id() != self.thread.id()
            && began.elapsed() < LONGEST_WAIT_AT_DROP
        {
            thread::sleep(SHORTEST_INTERVAL);
        }
        self.state.store(STOPPED, SeqCst);
        self.listener.upgrade().iter().for_each(|listener| listener.close());
        self.thread.unpark();
    }
}

struct Manager<S: ComputeStorage> {
    shared: Weak<Shared<S>>,
    state: Arc<AtomicU8>,
}

// SAFETY: `start` makes one only if the storage is thread-safe.
unsafe impl<S: ComputeStorage> Send for Manager<S> {}

/// Starts a manager's thread, or says why that is impossible.
pub(super) fn start<S: ComputeStorage>(
    shared: &Arc<Shared<S>>,
    period: Duration,
) -> Result<(), String> {
    S::thread_safe().ok_or("idle cleanup needs a storage that any thread can use")?;
    process::install_hooks();
    let listener = shared.storage.device_id(MemoryKind::DEFAULT).and_then(Listener::open);
    let listener = listener.map(Arc::new);
    let link = listener.as_ref().map(Arc::downgrade).unwrap_or_default();
    let state = Arc::new(AtomicU8::new(RESTING));
    let manager = Manager { shared: Arc::downgrade(shared), state: state.clone() };
    let interval = (period / LOOKS_IN_A_PERIOD).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL);
    let thread = thread::Builder::new()
        .name("pagewell-idle".into())
        .spawn(move || _ = manager.run(interval, listener.as_deref()))
        .map_err(|error| format!("its thread cannot be started: {error}"))?;
    *shared.background.lock() = Some(Background {
        thread: thread.thread().clone(),
        state,
        listener: link,
        process: std::process::id(),
    });
    Ok(())
}

/// Each method returns `None` once the manager has been dropped, or the storage has panicked.
impl<S: ComputeStorage> Manager<S> {
    /// Runs `work` on the manager. Only during this call does the thread keep the manager alive, or
    /// hold any of its locks.
    fn with<T>(&self, work: impl FnOnce(&Shared<S>) -> T) -> Option<T> {
        let _working = Working::begin();
        self.state.compare_exchange(RESTING, WORKING, SeqCst, SeqCst).ok()?;
        let outcome = self.shared.upgrade().and_then(|shared| contain(|| work(&shared)));
        self.state.compare_exchange(WORKING, RESTING, SeqCst, SeqCst).ok().and(outcome)
    }

    fn run(&self, interval: Duration, listener: Option<&Listener>) -> Option<()> {
        let (mut pauses, mut next_look) = (Pauses::new(), Instant::now() + interval);
        loop {
            let left = next_look.saturating_duration_since(Instant::now());
            match listener {
                Some(listener) => listener.accept(left).map_or(Some(()), |it| self.answer(&it))?,
                None => thread::park_timeout(left),
            }
            self.with(|shared| {
                if Instant::now() >= next_look {
                    shared.look(&mut pauses);
                    next_look = Instant::now() + interval;
                }
            })?;
        }
    }

    /// Gives up the cache if the program is idle, or becomes so while the neighbour waits.
    fn answer(&self, asker: &Asker) -> Option<()> {
        let (asked, mut watch) = (Instant::now(), pass::Watch::default());
        while !self.with(|shared| shared.try_to_answer(&mut watch))?
            && asked.elapsed() < PATIENCE
            && asker.stays_for(QUIET)
        {}
        Some(())
    }
}
