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
use core::time::Duration;
use std::thread::{self, Thread};
use std::time::Instant;

use self::process::Working;
use super::neighbours::{Asker, Listener, PATIENCE};
use super::shared::Shared;
use crate::policy::{LOOKS_IN_A_PERIOD, Pauses};
use crate::storage::{ComputeStorage, MemoryKind};
use crate::sync::{Arc, Weak};

const SHORTEST_LOOK: Duration = Duration::from_millis(1);
const LONGEST_LOOK: Duration = Duration::from_secs(24 * 3600);
/// A neighbour gets the cache only after this long with no reserve, no free and no unfinished work.
/// A program that is between two of its steps keeps the memory that the next step needs.
const QUIET: Duration = Duration::from_millis(50);

/// The manager's link to its thread. Dropping it wakes the thread, which then finds the manager
/// closed, and ends.
pub(super) struct Background {
    thread: Thread,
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
        if self.process == std::process::id() {
            self.listener.upgrade().iter().for_each(|listener| listener.close());
            self.thread.unpark();
        }
    }
}

struct Manager<S: ComputeStorage>(Weak<Shared<S>>);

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
    let manager = Manager(Arc::downgrade(shared));
    let interval = (period / LOOKS_IN_A_PERIOD).clamp(SHORTEST_LOOK, LONGEST_LOOK);
    let thread = thread::Builder::new()
        .name("pagewell-idle".into())
        .spawn(move || _ = manager.run(interval, listener.as_deref()))
        .map_err(|error| format!("its thread cannot be started: {error}"))?;
    *shared.background.lock() = Some(Background {
        thread: thread.thread().clone(),
        listener: link,
        process: std::process::id(),
    });
    Ok(())
}

/// Each method returns `None` once the manager has been dropped.
impl<S: ComputeStorage> Manager<S> {
    /// Runs `work` on the manager. Only during this call does the thread keep the manager alive, or
    /// hold any of its locks.
    fn with<T>(&self, work: impl FnOnce(&Shared<S>) -> T) -> Option<T> {
        let _working = Working::begin();
        let shared = self.0.upgrade().filter(|shared| !shared.lock().closed)?;
        Some(work(&shared))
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
