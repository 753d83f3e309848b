//! A pool for callers that pass raw streams and addresses, and may capture a stream at any time.

use std::sync::Arc;

use cudarc::driver::CudaContext;
use cudarc::driver::sys::CUpointer_attribute;
use pagewell::storage::StorageError;
use pagewell::{Error, Handle, MemoryManagement, Request, StreamId};

use super::addresses::Addresses;
use crate::driver::{call, lift};
use crate::pool::CudaPool;
use crate::raw_error::{RawError, Result};
use crate::storage::CudaStorage;
use crate::streams::{Known, RawStream, capturing};

/// What is kept with an allocation.
#[derive(Default)]
struct Details {
    /// The stream that the allocation was made on, and the other streams that use it. The legacy
    /// stream is not stored.
    home: Option<Arc<Known>>,
    others: Vec<Arc<Known>>,
    /// A word that the caller may store with the allocation.
    tag: usize,
}

/// A [`CudaPool`], with its allocations by address.
#[expect(missing_debug_implementations, reason = "it would list every allocation")]
pub struct RawPool {
    addresses: Addresses<CudaStorage, Details>,
    pool: CudaPool,
}

fn id_of(stream: Option<&Arc<Known>>) -> StreamId {
    stream.map_or(StreamId::DEFAULT, |known| known.id)
}

impl RawPool {
    /// Serves raw allocations from `pool`.
    pub fn new(pool: CudaPool) -> Self {
        Self { addresses: Addresses::new(pool.memory().clone()), pool }
    }

    pub(crate) fn typed(&self) -> &CudaPool {
        &self.pool
    }

    /// Returns the manager, after telling it which captures and graphs have ended.
    pub fn memory(&self) -> &MemoryManagement<CudaStorage> {
        self.update_captures(true);
        &self.addresses.memory
    }

    /// See [`NoticedCaptures::update`](crate::streams::NoticedCaptures::update).
    fn update_captures(&self, thorough: bool) -> bool {
        self.pool.noticed_captures().update(self.pool.streams(), thorough)
    }

    /// Finds a stream, and notices a capture on it.
    ///
    /// # Safety
    ///
    /// `stream` is live.
    unsafe fn enter(&self, stream: RawStream) -> Result<Option<Arc<Known>>> {
        self.update_captures(false);
        if stream.is_legacy() {
            return Ok(None);
        }
        let memory = &self.addresses.memory;
        // SAFETY: the stream is live, and a capture cannot end while its own stream is in this call.
        unsafe {
            // The per-thread handle is valid only while a context is current, and a new thread has
            // none. So if the query fails, retry it in the storage's context.
            let seen = match capturing(stream) {
                Err(_) if stream == RawStream::PER_THREAD => {
                    memory.storage().in_context(|| capturing(stream))?
                }
                seen => seen,
            };
            match (self.pool.streams().registered(stream), seen?) {
                (Some(known), None) => Ok(Some(known)),
                (Some(known), Some(seen)) => self.pool.noticed_captures().join(memory, &known, seen, None).map(|()| Some(known)),
                (None, None) => self.pool.streams().unregistered(stream).map(Some),
                (None, Some(_)) if stream == RawStream::PER_THREAD => Err(Error::InvalidState("the per-thread stream cannot allocate during a graph capture; capture a stream of your own").into()),
                (None, Some(_)) => Err(Error::InvalidState("only a stream that has been passed to `pagewell_register_stream` can allocate during a graph capture").into()),
            }
        }
    }

    /// Reserves memory for work on `stream`, and returns its address.
    ///
    /// # Safety
    ///
    /// `stream` is live.
    pub unsafe fn alloc(&self, request: Request<'_>, stream: RawStream) -> Result<u64> {
        // SAFETY: the caller's promise is the same.
        let home = unsafe { self.enter(stream) }?;
        self.pool.streams().note_turn(id_of(home.as_ref()));
        let alloc = || {
            self.addresses.alloc(
                request.on(id_of(home.as_ref())),
                Details { home: home.clone(), ..Details::default() },
            )
        };
        match alloc() {
            Err(RawError::Manager(Error::OutOfMemory(_))) if self.update_captures(true) => alloc(),
            outcome => outcome,
        }
    }

    /// Reserves memory that no work touches, as `cuMemAlloc` gives, and returns its address. No
    /// capture keeps it, and the check mode leaves it alone. Free it only once its work is done.
    pub fn alloc_idle(&self, size: u64) -> Result<u64> {
        self.update_captures(true);
        let request = Request::new(size).on(self.pool.streams().host()?).unchecked();
        self.addresses.alloc(request, Details::default())
    }

    /// Whether `stream` is built in or registered, so that an allocation on it needs no preparation.
    pub fn knows(&self, stream: RawStream) -> bool {
        stream.is_built_in() || self.pool.streams().registered(stream).is_some()
    }

    /// Adds the handle that `make` returns for `stream` to the map, and returns its address and
    /// size.
    ///
    /// # Safety
    ///
    /// `stream` is live.
    pub unsafe fn insert(
        &self,
        stream: RawStream,
        make: impl FnOnce(&MemoryManagement<CudaStorage>, StreamId) -> Result<Handle<CudaStorage>>,
    ) -> Result<(u64, u64)> {
        // SAFETY: the caller's promise is the same.
        let home = unsafe { self.enter(stream) }?;
        let handle = make(&self.addresses.memory, id_of(home.as_ref()))?;
        self.addresses.insert_foreign(handle, Details { home, ..Details::default() })
    }

    /// A clone of the handle at an address.
    pub fn handle(&self, address: u64) -> Result<Handle<CudaStorage>> {
        self.addresses.handle(address)
    }

    /// Makes the capture in progress on a registered stream share the graph pool numbered `pool`.
    pub fn capture_into_pool(&self, stream: RawStream, pool: u64) -> Result<()> {
        self.update_captures(false);
        let known = self.pool.streams().registered(stream);
        let (known, seen) = known.and_then(|known| self.pool.streams().capture_of(&known).map(|seen| (known, seen))).ok_or(
            Error::InvalidState("the stream is not being captured, or has not been passed to `pagewell_register_stream`"),
        )?;
        // SAFETY: a capture cannot end while its own stream is in this call.
        unsafe {
            self.pool.noticed_captures().join(&self.addresses.memory, &known, seen, Some(pool))
        }
    }

    /// Waits for all the work of the context, which includes streams that the manager does not
    /// know. It does nothing while a graph is being captured.
    pub fn finish_all_work(&self) {
        self.memory().storage().finish_all_work();
    }

    /// Lets work on any stream use the allocations with no call to [`use_on`](Self::use_on).
    pub fn allow_undeclared_uses(&self) -> Result<()> {
        self.pool.streams().allow_undeclared_uses()
    }

    /// Maps the id of each allocation to its address and the size of its block.
    pub fn addresses_by_id(&self) -> hashbrown::HashMap<u64, (u64, u64)> {
        self.addresses.addresses_by_id()
    }

    /// Whether a live allocation starts at `address`.
    pub fn contains(&self, address: u64) -> bool {
        self.addresses.contains(address)
    }

    /// Runs `visit` on the word that the caller may store with an allocation. The word starts as
    /// zero.
    pub fn with_tag<T>(&self, address: u64, visit: impl FnOnce(&mut usize) -> T) -> Option<T> {
        self.addresses.with(address, |_, details| Ok(visit(&mut details.tag))).ok()
    }

    /// Frees an allocation, and returns its size. The free is ordered after the work queued so far
    /// on the streams that use the allocation.
    pub fn free(&self, address: u64) -> Result<u64> {
        let (handle, details) = self.addresses.remove(address)?;
        self.update_captures(false);
        // One of the allocation's streams may have begun a capture that the pool has not noticed
        // yet.
        for known in details.home.iter().chain(&details.others) {
            if let Some(seen) = self.pool.streams().capture_of(known) {
                // SAFETY: the capture was in progress just now. If `join` fails, the capture has
                // been invalidated and gives no graph, so the error can be ignored.
                let _ = unsafe {
                    self.pool.noticed_captures().join(&self.addresses.memory, known, seen, None)
                };
                let _ = handle.use_on(known.id);
            }
        }
        // Drop the handle before `details`, so that the allocation's streams are not retired first.
        let size = handle.len();
        drop(handle);
        Ok(size)
    }

    /// Like `free`, and also orders the free after the work queued so far on `stream`.
    ///
    /// # Safety
    ///
    /// `stream` is live.
    pub unsafe fn free_on(&self, address: u64, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        unsafe {
            self.use_on(address, stream)?;
            self.free(address)?;
            // An unregistered stream may be destroyed after this call, so fence it now.
            let _ = self.enter(stream);
        }
        Ok(())
    }

    /// Says that work on `stream` uses an allocation.
    ///
    /// # Safety
    ///
    /// `stream` is live.
    pub unsafe fn use_on(&self, address: u64, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise is the same.
        let known = unsafe { self.enter(stream) }?;
        self.addresses.with(address, |handle, details| {
            handle.use_on(id_of(known.as_ref()))?;
            let new = known.filter(|known| {
                !details.home.iter().chain(&details.others).any(|user| user.id == known.id)
            });
            details.others.extend(new);
            Ok(())
        })
    }

    /// Lets the pool fence a stream at any time, and follow its captures.
    ///
    /// # Safety
    ///
    /// `stream` stays live until it has been retired as often as it was registered.
    pub unsafe fn register(&self, stream: RawStream) -> Result<()> {
        self.update_captures(true);
        // SAFETY: the caller's promise is the same.
        unsafe { self.pool.streams().register(stream, false) }
    }

    /// Registers a stream permanently. Repeating the call is cheap, and changes nothing.
    ///
    /// # Safety
    ///
    /// `stream` is never destroyed.
    pub unsafe fn register_permanently(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the caller's promise is stronger.
        unsafe { self.pool.streams().register(stream, true) }
    }

    /// Ends one registration of a stream. It fails during a graph capture.
    pub fn retire(&self, stream: RawStream) -> Result<()> {
        self.update_captures(true);
        self.pool.streams().retire(stream)
    }

    /// Announces captures that are about to begin, and returns the number of their group.
    pub fn begin_group(&self) -> Result<u64> {
        self.pool.noticed_captures().begin_group(self.memory())
    }

    /// Whether a group has had graphs, and they have all been destroyed.
    pub fn are_destroyed(&self, group: u64) -> bool {
        self.pool.noticed_captures().are_destroyed(group)
    }

    /// Declares that the captures of a group have ended. The group keeps their memory until a call
    /// with `release`, after which each capture's memory is freed when its graph is destroyed.
    pub fn end_group(&self, group: u64, release: bool) -> Result<()> {
        self.pool.noticed_captures().end_group(group, release)?;
        self.update_captures(true);
        Ok(())
    }

    /// The start and size of the plain page that `address` lies in. It is `None` for mapped memory.
    pub fn plain_page(&self, address: u64) -> Option<(u64, usize)> {
        let (mut is_plain, mut base, mut size) = (0u32, 0, 0);
        let attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE;
        // SAFETY: the pointers are to locals, and the address is only looked up.
        let asked = self.memory().storage().in_context(|| unsafe {
            call!(cuPointerGetAttribute((&raw mut is_plain).cast(), attribute, address))?;
            call!(cuMemGetAddressRange_v2(&mut base, &mut size, address))
        });
        (asked == Ok(Ok(())) && is_plain != 0).then_some((base, size))
    }

    /// Lets every device that is capable of peer access reach the mapped memory, without opening a
    /// context on any of them.
    ///
    /// This is for a caller that enables peer access without telling the pool, because
    /// `cuCtxEnablePeerAccess` covers only plain pages.
    pub fn open_mappings_to_all_peers(&self) -> Result<()> {
        let count = lift("cuDeviceGetCount", CudaContext::device_count())?;
        let grant = |peer| match self.memory().grant_peer_access(peer) {
            Err(Error::Storage(StorageError::Unsupported(_))) => Ok(()),
            outcome => outcome,
        };
        Ok(self.memory().storage().with_only_mappings(|| (0..count as u32).try_for_each(grant))?)
    }
}
