//! The one table of a pool's streams, which gives each its id in the manager.
//!
//! A raw stream that is registered is known by its handle, and can be fenced at any time. Any other raw stream may
//! be destroyed without notice, and the driver may then give its handle to a new stream. So it is known by the
//! driver's unique id for it, and is fenced directly only during a call that passes it in.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, RwLock, Weak};
use std::thread::{self, ThreadId};
use std::{mem, ptr};

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUstream;
use hashbrown::HashMap;
use pagewell::{ComputeStorage, Error, MemoryManagement, StreamId};

use super::handle::{Capturing, RawStream, capturing, is_within_context, unique_id};
use crate::captures::{WatchedStreams, is_captured};
use crate::raw_error::{RawError, Result};
use crate::storage::CudaStorage;
use crate::stream::{LEGACY, PER_THREAD, Stream};
use crate::sync::{lock, read, write};

/// With this many streams in the table, the unregistered ones that no allocation refers to are retired.
const CROWD: usize = 64;

/// The handle of a cudarc stream and, for the per-thread stream, whose it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TypedKey(usize, Option<ThreadId>);

impl TypedKey {
    pub(crate) fn of(stream: CUstream) -> Self {
        let handle = if stream.is_null() { LEGACY } else { stream };
        Self(handle.addr(), (handle == PER_THREAD).then(|| thread::current().id()))
    }
}

/// A stream that arrives both typed and raw has an entry for each, because the two have different lifetimes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Key {
    /// A cudarc stream. Its entry keeps it alive, so no other stream can get its handle.
    Typed(TypedKey),
    Registered(RawStream),
    PerThread(ThreadId),
    /// An unregistered raw stream, by the driver's id for it.
    Transient(u64),
    /// The host, on which pinned memory is reserved.
    Host,
    /// A stream that could not be retired, as during a capture, and whose own key has been taken by a new entry.
    Unretired(StreamId),
}

/// A stream in the table. A raw allocation holds a clone for each stream that uses it.
#[derive(Debug)]
pub(crate) struct Known {
    pub(crate) id: StreamId,
    key: Key,
    stream: Stream,
}

#[derive(Debug)]
struct Entry<V> {
    known: Arc<Known>,
    /// For a registered stream: how many registrations have not been retired, and whether one never will be.
    registrations: u64,
    is_permanent: bool,
    /// For a typed stream: the pool's view of it, which its buffers hold.
    view: Weak<V>,
}

/// The manager reads the table under its own lock, so this lock is never held during a call to the manager.
type Table<V> = RwLock<HashMap<Key, Entry<V>>>;

impl<V: Send + Sync> WatchedStreams for Table<V> {
    fn any_is_captured(&self) -> bool {
        // SAFETY: a stream is live while it is registered, and the lock keeps it registered.
        read(self).keys().any(|key| unsafe {
            matches!(key, Key::Registered(stream) if is_captured(stream.pointer().cast()))
        })
    }
}

/// The streams of one manager. `V` is the pool's view of a typed stream.
#[derive(Debug)]
pub(crate) struct Streams<V> {
    pub(crate) memory: MemoryManagement<CudaStorage>,
    table: Arc<Table<V>>,
    /// Held while a stream is added or retired, so that the table and the manager change together.
    changes: Mutex<()>,
    allows_undeclared_uses: AtomicBool,
}

impl<V> Drop for Streams<V> {
    fn drop(&mut self) {
        // The caller may destroy its raw streams next, so no other thread may still be asking about them.
        let _entries = mem::take(&mut *write(&self.table));
    }
}

/// What all kinds of stream share.
impl<V: Send + Sync + 'static> Streams<V> {
    pub(crate) fn new(memory: MemoryManagement<CudaStorage>) -> Self {
        let table = Arc::<Table<V>>::default();
        memory.storage().events().captures.watch(Arc::downgrade(&table) as _);
        Self { memory, table, changes: Mutex::default(), allows_undeclared_uses: false.into() }
    }

    fn find(&self, key: Key) -> Option<Arc<Known>> {
        read(&self.table).get(&key).map(|entry| entry.known.clone())
    }

    fn change<T>(&self, key: Key, change: impl FnOnce(&mut Entry<V>) -> T) -> Option<T> {
        write(&self.table).get_mut(&key).map(change)
    }

    fn find_or_add(
        &self,
        _changes: &MutexGuard<'_, ()>,
        key: Key,
        stream: Stream,
    ) -> std::result::Result<Arc<Known>, Error> {
        if let Some(known) = self.find(key) {
            return Ok(known);
        }
        let id = match key {
            Key::Typed(key) if key == TypedKey::of(LEGACY) => StreamId::DEFAULT,
            Key::Typed(_) | Key::Host => self.memory.register_stream(stream.clone())?,
            _ => self.add_raw(&stream)?,
        };
        let known = Arc::new(Known { id, key, stream });
        let entry = Entry {
            known: known.clone(),
            registrations: 0,
            is_permanent: false,
            view: Weak::new(),
        };
        write(&self.table).insert(key, entry);
        Ok(known)
    }

    /// Retires the streams that `is_unused` picks, and those that could not be retired before.
    fn retire_where(&self, is_unused: impl Fn(&Entry<V>) -> bool) {
        let is_due =
            |key: &Key, entry: &mut Entry<V>| matches!(key, Key::Unretired(_)) || is_unused(entry);
        let changes = lock(&self.changes);
        let due: Vec<_> = write(&self.table).extract_if(is_due).collect();
        // Dropping an entry may destroy a cudarc stream, and a hook on that call may come back here.
        drop(changes);
        for (_, entry) in due {
            let Known { id, key, .. } = *entry.known;
            if id == StreamId::DEFAULT
                || matches!(self.memory.retire_stream(id), Ok(()) | Err(Error::UnknownStream))
            {
                continue;
            }
            // The stream may be used again before it can be retired, and should then find its old lane.
            let (_changes, mut table) = (lock(&self.changes), write(&self.table));
            let key = if table.contains_key(&key) { Key::Unretired(id) } else { key };
            table.insert(key, entry);
        }
    }

    pub(crate) fn host(&self) -> std::result::Result<StreamId, Error> {
        let add = || self.find_or_add(&lock(&self.changes), Key::Host, Stream::host());
        Ok(self.find(Key::Host).map_or_else(add, Ok)?.id)
    }
}

/// Streams of cudarc's.
impl<V: Send + Sync + 'static> Streams<V> {
    pub(crate) fn view(&self, key: TypedKey) -> Option<Arc<V>> {
        read(&self.table).get(&Key::Typed(key))?.view.upgrade()
    }

    /// The view of a stream. If it has none, `make` is given the stream's id to make one.
    pub(crate) fn view_or_add(
        &self,
        stream: &Arc<CudaStream>,
        make: impl FnOnce(StreamId) -> V,
    ) -> std::result::Result<Arc<V>, Error> {
        let (key, changes) = (TypedKey::of(stream.cu_stream()), lock(&self.changes));
        if let Some(view) = self.view(key) {
            return Ok(view);
        }
        let known = self.find_or_add(&changes, Key::Typed(key), stream.clone().into())?;
        let view = Arc::new(make(known.id));
        self.change(Key::Typed(key), |entry| entry.view = Arc::downgrade(&view));
        Ok(view)
    }

    /// Retires the typed streams whose views have been dropped.
    pub(crate) fn retire_unviewed(&self) {
        self.retire_where(|entry| {
            matches!(entry.known.key, Key::Typed(_)) && entry.view.strong_count() == 0
        });
    }
}

/// Raw streams.
impl<V: Send + Sync + 'static> Streams<V> {
    fn add_raw(&self, stream: &Stream) -> std::result::Result<StreamId, Error> {
        // The manager may be full of retired streams, whose work is known to be done only after a wait.
        let id = self.memory.register_stream(stream.clone()).or_else(|_| {
            self.memory.storage().finish_all_work();
            self.memory.register_stream(stream.clone())
        })?;
        if self.allows_undeclared_uses.load(Ordering::Relaxed) {
            self.memory.allow_undeclared_uses(id)?;
        }
        Ok(id)
    }

    pub(crate) fn registered(&self, stream: RawStream) -> Option<Arc<Known>> {
        self.find(Key::Registered(stream))
    }

    /// Notes the stream that this thread allocates on. When the thread turns to another stream, the frees of the
    /// last one are fenced at once. A later fence over the device would have to outlast the new stream's work too.
    pub(crate) fn note_turn(&self, stream: StreamId) {
        thread_local!(static LAST: Cell<(usize, StreamId)> = const { Cell::new((0, StreamId::DEFAULT)) });
        let table = ptr::from_ref(self).addr();
        if self.allows_undeclared_uses.load(Ordering::Relaxed)
            && let (last_table, last) = LAST.replace((table, stream))
            && last_table == table
            && last != stream
        {
            self.memory.fence_frees(last);
        }
    }

    /// Lets work on any stream use the memory of the raw streams and of the legacy stream, from now on.
    pub(crate) fn allow_undeclared_uses(&self) -> Result<()> {
        let _changes = lock(&self.changes);
        self.allows_undeclared_uses.store(true, Ordering::Relaxed);
        let is_raw = |(key, _): &(&Key, _)| {
            matches!(key, Key::Registered(_) | Key::PerThread(_) | Key::Transient(_))
        };
        let raw: Vec<_> =
            read(&self.table).iter().filter(is_raw).map(|(_, it)| it.known.id).collect();
        let mut ids = raw.into_iter().chain([StreamId::DEFAULT]);
        Ok(ids.try_for_each(|id| self.memory.allow_undeclared_uses(id))?)
    }

    /// The capture that a stream is in, if the stream is still registered.
    pub(crate) fn capture_of(&self, known: &Known) -> Option<Capturing> {
        let Key::Registered(stream) = known.key else { return None };
        let table = read(&self.table);
        table.get(&known.key).filter(|entry| entry.known.id == known.id)?;
        // SAFETY: a stream is live while it is registered, and the lock keeps it registered.
        unsafe { capturing(stream) }.ok()?
    }

    /// Finds or adds a stream that is neither registered nor the legacy one.
    ///
    /// # Safety
    ///
    /// `stream` is live, and is not being captured.
    pub(crate) unsafe fn unregistered(&self, stream: RawStream) -> Result<Arc<Known>> {
        let refuse =
            |why| RawError::Argument(format!("{why}; pass it to `pagewell_register_stream` first"));
        let key = match stream {
            RawStream::PER_THREAD => Key::PerThread(thread::current().id()),
            // SAFETY: the caller's promise is the same.
            _ => Key::Transient(
                unsafe { unique_id(stream) }
                    .ok_or_else(|| refuse("the driver cannot name this stream"))?,
            ),
        };
        // SAFETY: the handle is live during this call, and only the per-thread one is kept, which is always valid.
        let direct = || unsafe { Stream::from_raw(stream.pointer()) };
        if let Some(known) = self.find(key) {
            if let Some(sightings) = known.stream.sightings() {
                sightings.note(|| self.memory.storage().record_fence(&direct()));
            }
            return Ok(known);
        }
        // SAFETY: the caller's promise is the same.
        if !unsafe { is_within_context(self.memory.storage(), stream) }? {
            return Err(refuse("the stream belongs to another device or context"));
        }
        if read(&self.table).len() >= CROWD {
            self.retire_where(|Entry { known, .. }| {
                matches!(known.key, Key::PerThread(_) | Key::Transient(_))
                    && Arc::strong_count(known) == 1
            });
        }
        let kept = if stream == RawStream::PER_THREAD { direct() } else { Stream::transient() };
        Ok(self.find_or_add(&lock(&self.changes), key, kept)?)
    }

    /// Counts a registration. With `is_permanent` it is never retired, and repeating it changes nothing.
    ///
    /// # Safety
    ///
    /// `stream` stays live until it has been retired as often as it was registered.
    pub(crate) unsafe fn register(&self, stream: RawStream, is_permanent: bool) -> Result<()> {
        let key = Key::Registered(stream);
        if stream.is_built_in()
            || read(&self.table).get(&key).is_some_and(|it| it.is_permanent && is_permanent)
        {
            return Ok(());
        }
        let changes = lock(&self.changes);
        // SAFETY: the caller's promise is the same, and the entry goes when the stream is retired.
        self.find_or_add(&changes, key, unsafe { Stream::from_raw(stream.pointer()) })?;
        self.change(key, |entry| {
            entry.registrations += u64::from(!is_permanent);
            entry.is_permanent |= is_permanent;
        });
        Ok(())
    }

    /// Ends one registration. After the last, the stream is retired.
    pub(crate) fn retire(&self, stream: RawStream) -> Result<()> {
        if stream.is_built_in() {
            return Ok(());
        }
        let (key, _changes) = (Key::Registered(stream), lock(&self.changes));
        let found =
            read(&self.table).get(&key).map(|it| (it.known.id, it.registrations, it.is_permanent));
        match found {
            None | Some((_, 0, _)) => return Err(Error::UnknownStream.into()),
            Some((id, 1, false)) => {
                self.memory.retire_stream(id)?;
                write(&self.table).remove(&key);
            }
            Some(_) => _ = self.change(key, |entry| entry.registrations -= 1),
        }
        Ok(())
    }
}
