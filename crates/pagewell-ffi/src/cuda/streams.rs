//! Turns the raw streams of C callers into the manager's.
//!
//! A registered stream is known by its handle, and is fenced directly. Any other may be destroyed
//! behind our back and its handle used again, so it is known by the driver's id for it, and is fenced
//! directly only while a caller passes it in.

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::thread::{self, ThreadId};

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use pagewell::{Error, MemoryManagement, StreamId};
use pagewell_cuda::internal::{
    WatchedStream, finish_all_work, is_within_context, note_sighting, watch,
};
use pagewell_cuda::{CudaStorage, Stream};

use super::probe::{Capturing, Raw, capturing, unique_id};
use crate::failure::{Failure, Result};

/// Above this many streams, those that no allocation refers to are retired.
const CROWD: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Key {
    Registered(Raw),
    PerThread(ThreadId),
    Transient(u64),
}

/// Each allocation has a clone for each stream that uses it.
#[derive(Debug)]
pub(super) struct Known {
    pub(super) id: StreamId,
    key: Key,
    stream: Stream,
}

#[derive(Debug)]
struct Listed {
    known: Arc<Known>,
    /// For a registered stream: how often it is registered, and what has it asked about captures.
    registrations: u64,
    watched: Option<WatchedStream>,
}

type Table = HashMap<Key, Listed>;

#[derive(Debug, Default)]
pub(super) struct Streams {
    table: RwLock<Table>,
    /// It changes only while the table is locked.
    allows_undeclared_uses: AtomicBool,
}

/// Adds a stream. The manager may be full of retired ones, whose work is known to be done only after a wait.
fn with_room<T>(memory: &MemoryManagement<CudaStorage>, add: impl Fn() -> Result<T>) -> Result<T> {
    add().or_else(|_| {
        finish_all_work(memory.storage());
        add()
    })
}

impl Streams {
    fn read(&self) -> RwLockReadGuard<'_, Table> {
        self.table.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Table> {
        self.table.write().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn registered(&self, stream: Raw) -> Option<Arc<Known>> {
        self.read().get(&Key::Registered(stream)).map(|listed| listed.known.clone())
    }

    /// Notes the stream that this thread allocates on. When it turns to another, what the last has freed is
    /// fenced at once, before the new one has work that a fence over the device would have to outlast.
    pub(super) fn note_turn(&self, memory: &MemoryManagement<CudaStorage>, stream: StreamId) {
        thread_local!(static LAST: Cell<(usize, StreamId)> = const { Cell::new((0, StreamId::DEFAULT)) });
        let table = ptr::from_ref(self).addr();
        if self.allows_undeclared_uses.load(Ordering::Relaxed)
            && let (last_table, last) = LAST.replace((table, stream))
            && last_table == table
            && last != stream
        {
            memory.fence_frees(last);
        }
    }

    pub(super) fn allow_undeclared_uses(
        &self,
        memory: &MemoryManagement<CudaStorage>,
    ) -> Result<()> {
        let table = self.write();
        self.allows_undeclared_uses.store(true, Ordering::Relaxed);
        let mut ids = table.values().map(|listed| listed.known.id).chain([StreamId::DEFAULT]);
        Ok(ids.try_for_each(|id| memory.allow_undeclared_uses(id))?)
    }

    /// The capture that a stream is in, if the stream is still registered.
    pub(super) fn capture_of(&self, known: &Known) -> Option<Capturing> {
        let (Key::Registered(stream), table) = (known.key, self.read()) else { return None };
        table.get(&known.key).filter(|listed| listed.known.id == known.id)?;
        // SAFETY: a stream is live while it is registered, and the lock keeps it so.
        unsafe { capturing(stream) }.ok()?
    }

    /// Finds or adds a stream that is neither registered nor the legacy one.
    ///
    /// # Safety
    ///
    /// `stream` is live, and is not being captured.
    pub(super) unsafe fn unregistered(
        &self,
        memory: &MemoryManagement<CudaStorage>,
        stream: Raw,
    ) -> Result<Arc<Known>> {
        let unnamed = || {
            Failure::argument(
                "the driver cannot name this stream; pass it to `pagewell_register_stream` first",
            )
        };
        let key = match stream {
            Raw::PER_THREAD => Key::PerThread(thread::current().id()),
            // SAFETY: the caller's promise is the same.
            _ => Key::Transient(unsafe { unique_id(stream) }.ok_or_else(unnamed)?),
        };
        if let Some(Listed { known, .. }) = self.read().get(&key) {
            // SAFETY: the stream is live, and has the id that `known` stands for.
            unsafe { note_sighting(memory.storage(), &known.stream, stream.pointer()) };
            return Ok(known.clone());
        }
        // SAFETY: the caller's promise is the same.
        if !unsafe { is_within_context(memory.storage(), stream.pointer()) }? {
            return Err(Failure::argument(
                "the stream belongs to another device or context; pass it to `pagewell_register_stream` first",
            ));
        }
        if self.read().len() >= CROWD {
            self.retire_unused(memory);
        }
        let reachable = match key {
            // SAFETY: the per-thread handle is always valid.
            Key::PerThread(_) => unsafe { Stream::from_raw(stream.pointer()) },
            _ => Stream::transient(),
        };
        with_room(memory, || {
            Ok(self.add(&mut self.write(), memory, key, reachable.clone())?.known.clone())
        })
    }

    fn retire_unused(&self, memory: &MemoryManagement<CudaStorage>) {
        let unused = |known: &Arc<Known>| {
            !matches!(known.key, Key::Registered(_)) && Arc::strong_count(known) == 1
        };
        self.write().retain(|_, Listed { known, .. }| {
            !unused(known) || memory.retire_stream(known.id).is_err()
        });
    }

    fn add<'a>(
        &self,
        table: &'a mut Table,
        memory: &MemoryManagement<CudaStorage>,
        key: Key,
        stream: Stream,
    ) -> Result<&'a mut Listed> {
        let entry = match table.entry(key) {
            Entry::Occupied(entry) => return Ok(entry.into_mut()),
            Entry::Vacant(entry) => entry,
        };
        let id = memory.register_stream(stream.clone())?;
        if self.allows_undeclared_uses.load(Ordering::Relaxed) {
            memory.allow_undeclared_uses(id)?;
        }
        let known = Arc::new(Known { id, key, stream });
        Ok(entry.insert(Listed { known, registrations: 0, watched: None }))
    }

    /// # Safety
    ///
    /// `stream` stays live until it has been retired as often as it was registered.
    pub(super) unsafe fn register(
        &self,
        memory: &MemoryManagement<CudaStorage>,
        stream: Raw,
    ) -> Result<()> {
        if stream.is_legacy() || stream == Raw::PER_THREAD {
            return Ok(());
        }
        with_room(memory, || {
            let (key, table) = (Key::Registered(stream), &mut self.write());
            // SAFETY: the caller's promise is the same, and the entry goes when the stream is retired.
            unsafe {
                let listed = self.add(table, memory, key, Stream::from_raw(stream.pointer()))?;
                listed.watched.get_or_insert_with(|| watch(memory.storage(), stream.pointer()));
                listed.registrations += 1;
            }
            Ok(())
        })
    }

    pub(super) fn retire(&self, memory: &MemoryManagement<CudaStorage>, stream: Raw) -> Result<()> {
        let (key, mut table) = (Key::Registered(stream), self.write());
        match table.get_mut(&key) {
            Some(listed) if listed.registrations > 1 => listed.registrations -= 1,
            Some(Listed { known, .. }) => {
                memory.retire_stream(known.id)?;
                table.remove(&key);
            }
            None if stream.is_legacy() || stream == Raw::PER_THREAD => {}
            None => return Err(Error::UnknownStream.into()),
        }
        Ok(())
    }
}
