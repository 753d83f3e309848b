//! Turns the raw streams of C callers into the manager's.
//!
//! A registered stream is known by its handle, and is fenced directly. Any other may be destroyed
//! behind our back and its handle used again, so it is known by the driver's id for it, and is fenced
//! only through its context.

use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::thread::{self, ThreadId};

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use pagewell::{Error, MemoryManagement, StreamId};
use pagewell_cuda::internal::{is_within_context, settle_transient_streams};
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
}

/// With the number of times that each was registered.
type Table = HashMap<Key, (Arc<Known>, u64)>;

#[derive(Debug, Default)]
pub(super) struct Streams(RwLock<Table>);

impl Streams {
    fn read(&self) -> RwLockReadGuard<'_, Table> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Table> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn registered(&self, stream: Raw) -> Option<Arc<Known>> {
        self.read().get(&Key::Registered(stream)).map(|(known, _)| known.clone())
    }

    /// The capture that a stream is in, if the stream is still registered.
    pub(super) fn capture_of(&self, known: &Known) -> Option<Capturing> {
        let (Key::Registered(stream), table) = (known.key, self.read()) else { return None };
        table.get(&known.key).filter(|(current, _)| current.id == known.id)?;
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
        let (key, reachable) = if stream == Raw::PER_THREAD {
            // SAFETY: the per-thread handle is always valid.
            (Key::PerThread(thread::current().id()), unsafe { Stream::from_raw(stream.pointer()) })
        } else {
            let unnamed = || {
                Failure::argument(
                    "the driver cannot name this stream; pass it to `pagewell_register_stream` first",
                )
            };
            // SAFETY: the caller's promise is the same.
            (Key::Transient(unsafe { unique_id(stream) }.ok_or_else(unnamed)?), Stream::transient())
        };
        if let Some((known, _)) = self.read().get(&key) {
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
        Ok(Self::add(&mut self.write(), memory, key, reachable)?.0.clone())
    }

    fn retire_unused(&self, memory: &MemoryManagement<CudaStorage>) {
        let unused = |known: &Arc<Known>| {
            !matches!(known.key, Key::Registered(_)) && Arc::strong_count(known) == 1
        };
        let retired = self
            .write()
            .extract_if(|_, (known, _)| unused(known) && memory.retire_stream(known.id).is_ok())
            .count();
        if retired > 0 {
            // Only then can later streams have their lanes.
            settle_transient_streams(memory.storage());
        }
    }

    fn add<'a>(
        table: &'a mut Table,
        memory: &MemoryManagement<CudaStorage>,
        key: Key,
        stream: Stream,
    ) -> Result<&'a mut (Arc<Known>, u64)> {
        Ok(match table.entry(key) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert((Arc::new(Known { id: memory.register_stream(stream)?, key }), 0))
            }
        })
    }

    /// # Safety
    ///
    /// `stream` stays live until it has been retired as often as it was registered.
    pub(super) unsafe fn register(
        &self,
        memory: &MemoryManagement<CudaStorage>,
        stream: Raw,
    ) -> Result<()> {
        if !stream.is_legacy() && stream != Raw::PER_THREAD {
            // SAFETY: the caller's promise is the same.
            Self::add(&mut self.write(), memory, Key::Registered(stream), unsafe {
                Stream::from_raw(stream.pointer())
            })?
            .1 += 1;
        }
        Ok(())
    }

    pub(super) fn retire(&self, memory: &MemoryManagement<CudaStorage>, stream: Raw) -> Result<()> {
        let (key, mut table) = (Key::Registered(stream), self.write());
        match table.get_mut(&key) {
            Some((_, count)) if *count > 1 => *count -= 1,
            Some((known, _)) => {
                memory.retire_stream(known.id)?;
                table.remove(&key);
            }
            None if stream.is_legacy() || stream == Raw::PER_THREAD => {}
            None => return Err(Error::UnknownStream.into()),
        }
        Ok(())
    }
}
