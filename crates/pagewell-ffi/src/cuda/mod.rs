//! A CUDA manager for callers that pass raw streams, and may capture them at any time.

mod graphs;
mod probe;
mod streams;

use std::sync::Arc;

#[cfg(unix)]
use pagewell::Handle;
use pagewell::{Error, MemoryConfiguration, MemoryManagement, Request, StreamId};
use pagewell_cuda::CudaStorage;

use self::graphs::Graphs;
pub use self::probe::Raw;
use self::streams::{Known, Streams};
use crate::failure::{PAGEWELL_OUT_OF_MEMORY, Result};
use crate::manager::Manager;
use crate::pointers::Pointers;

/// The streams of an allocation, other than the legacy one.
struct Users {
    home: Option<Arc<Known>>,
    others: Vec<Arc<Known>>,
}

/// One device's manager, with its allocations by address and its streams by handle.
#[allow(missing_debug_implementations)]
pub struct Cuda {
    pointers: Pointers<CudaStorage, Users>,
    streams: Streams,
    graphs: Graphs,
}

fn id_of(stream: Option<&Arc<Known>>) -> StreamId {
    stream.map_or(StreamId::DEFAULT, |known| known.id)
}

impl Cuda {
    pub(crate) fn new(storage: CudaStorage, config: MemoryConfiguration) -> Result<Self> {
        let memory = MemoryManagement::new(storage, config)?;
        Ok(Self {
            pointers: Pointers::new(memory),
            streams: Streams::default(),
            graphs: Graphs::default(),
        })
    }

    /// The pool of a device that the whole process shares. The environment configures it.
    pub fn shared(device: i32) -> Result<&'static Self> {
        Ok(Manager::shared(device)?.as_cuda().expect("a shared manager is on CUDA"))
    }

    /// The manager, once it has been told of the captures and graphs that have ended.
    pub fn memory(&self) -> &MemoryManagement<CudaStorage> {
        self.graphs.update(&self.streams, true);
        &self.pointers.memory
    }

    /// Ends the recording, if there is one. It makes no driver call, and a failure has been reported.
    pub fn finish_recording(&self) {
        let _ = self.pointers.memory.stop_recording();
    }

    /// Finds a stream, and notices a capture on it.
    ///
    /// # Safety
    ///
    /// `stream` is live.
    unsafe fn enter(&self, stream: Raw) -> Result<Option<Arc<Known>>> {
        self.graphs.update(&self.streams, false);
        if stream.is_legacy() {
            return Ok(None);
        }
        let memory = &self.pointers.memory;
        // SAFETY: the stream is live, and a capture cannot end while its own stream is in this call.
        unsafe {
            // The per-thread handle names a stream only where a context is current, as on a new
            // thread none is.
            let seen = match probe::capturing(stream) {
                Err(_) if stream == Raw::PER_THREAD => {
                    memory.storage().in_context(|| probe::capturing(stream))?
                }
                seen => seen,
            };
            match (self.streams.registered(stream), seen?) {
                (Some(known), None) => Ok(Some(known)),
                (Some(known), Some(seen)) => self.graphs.join(memory, &known, seen, None).map(|()| Some(known)),
                (None, None) => self.streams.unregistered(memory, stream).map(Some),
                (None, Some(_)) if stream == Raw::PER_THREAD => Err(Error::InvalidState("the per-thread stream cannot allocate during a graph capture; capture a stream of your own").into()),
                (None, Some(_)) => Err(Error::InvalidState("only a stream that has been passed to `pagewell_register_stream` can allocate during a graph capture").into()),
            }
        }
    }

    /// # Safety
    ///
    /// `stream` is live.
    pub unsafe fn alloc(&self, request: Request<'_>, stream: Raw) -> Result<u64> {
        // SAFETY: the caller's promise is the same.
        let home = unsafe { self.enter(stream) }?;
        self.streams.note_turn(&self.pointers.memory, id_of(home.as_ref()));
        let alloc = || {
            self.pointers.alloc(
                request.on(id_of(home.as_ref())),
                Users { home: home.clone(), others: Vec::new() },
            )
        };
        match alloc() {
            Err(failure)
                if failure.0 == PAGEWELL_OUT_OF_MEMORY
                    && self.graphs.update(&self.streams, true) =>
            {
                alloc()
            }
            outcome => outcome,
        }
    }

    /// Makes an allocation of the handle that `make` gives for a stream.
    ///
    /// # Safety
    ///
    /// `stream` is live.
    #[cfg(unix)]
    pub(crate) unsafe fn insert(
        &self,
        stream: Raw,
        make: impl FnOnce(&MemoryManagement<CudaStorage>, StreamId) -> Result<Handle<CudaStorage>>,
    ) -> Result<(u64, u64)> {
        // SAFETY: the caller's promise is the same.
        let home = unsafe { self.enter(stream) }?;
        let handle = make(&self.pointers.memory, id_of(home.as_ref()))?;
        self.pointers.insert_foreign(handle, Users { home, others: Vec::new() })
    }

    #[cfg(unix)]
    pub(crate) fn handle(&self, address: u64) -> Result<Handle<CudaStorage>> {
        self.pointers.handle(address)
    }

    /// Has the capture that a registered stream is in share the pool with this number.
    pub(crate) fn capture_into_pool(&self, stream: Raw, pool: u64) -> Result<()> {
        self.graphs.update(&self.streams, false);
        let known = self.streams.registered(stream);
        let (known, seen) = known.and_then(|known| self.streams.capture_of(&known).map(|seen| (known, seen))).ok_or(
            Error::InvalidState("the stream is not being captured, or has not been passed to `pagewell_register_stream`"),
        )?;
        // SAFETY: a capture cannot end while its own stream is in this call.
        unsafe { self.graphs.join(&self.pointers.memory, &known, seen, Some(pool)) }
    }

    /// Waits for the streams that the manager has never been told of, unless a graph is being captured.
    pub(crate) fn finish_all_work(&self) {
        pagewell_cuda::internal::finish_all_work(self.memory().storage());
    }

    pub(crate) fn allow_undeclared_uses(&self) -> Result<()> {
        self.streams.allow_undeclared_uses(&self.pointers.memory)
    }

    pub(crate) fn addresses_by_id(&self) -> hashbrown::HashMap<u64, (u64, u64)> {
        self.pointers.addresses_by_id()
    }

    /// Whether a live allocation starts at `address`.
    pub fn contains(&self, address: u64) -> bool {
        self.pointers.contains(address)
    }

    /// Frees an allocation, after the work that its streams have so far. Returns its size.
    pub fn free(&self, address: u64) -> Result<u64> {
        let (handle, users) = self.pointers.remove(address)?;
        self.graphs.update(&self.streams, false);
        // This may be the first call since one of its streams began a capture.
        for known in users.home.iter().chain(&users.others) {
            if let Some(seen) = self.streams.capture_of(known) {
                // SAFETY: the capture was in progress just now. If this fails it is invalid, and has no graph.
                let _ = unsafe { self.graphs.join(&self.pointers.memory, known, seen, None) };
                let _ = handle.use_on(known.id);
            }
        }
        // Before `users`, so that its streams are not retired first.
        let size = handle.len();
        drop(handle);
        Ok(size)
    }

    /// Frees an allocation, after the work of `stream` too.
    ///
    /// # Safety
    ///
    /// `stream` is live.
    pub unsafe fn free_on(&self, address: u64, stream: Raw) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe {
            self.use_on(address, stream)?;
            self.free(address)?;
            // A stream that is not registered may be destroyed next, so this is the time to fence it.
            let _ = self.enter(stream);
        }
        Ok(())
    }

    /// # Safety
    ///
    /// `stream` is live.
    pub unsafe fn use_on(&self, address: u64, stream: Raw) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        let known = unsafe { self.enter(stream) }?;
        self.pointers.with(address, |handle, users| {
            handle.use_on(id_of(known.as_ref()))?;
            let new = known.filter(|known| {
                !users.home.iter().chain(&users.others).any(|user| user.id == known.id)
            });
            users.others.extend(new);
            Ok(())
        })
    }

    /// # Safety
    ///
    /// `stream` stays live until it has been retired as often as it was registered.
    pub unsafe fn register(&self, stream: Raw) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe { self.streams.register(self.memory(), stream) }
    }

    /// Ends one registration of a stream. It fails during a graph capture.
    pub fn retire(&self, stream: Raw) -> Result<()> {
        self.streams.retire(self.memory(), stream)
    }

    pub(crate) fn begin_group(&self) -> Result<u64> {
        self.graphs.begin_group(self.memory())
    }

    pub(crate) fn are_destroyed(&self, group: u64) -> bool {
        self.graphs.are_destroyed(group)
    }

    pub(crate) fn end_group(&self, group: u64, release: bool) -> Result<()> {
        self.graphs.end_group(group, release)?;
        self.graphs.update(&self.streams, true);
        Ok(())
    }
}
