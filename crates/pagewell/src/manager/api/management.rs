//! The manager.

use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;

use super::Handle;
use super::start::start;
use crate::config::MemoryConfiguration;
use crate::counters::{LabelUsage, MemoryUsage, Usage};
use crate::error::{Error, OutOfMemory};
use crate::fences::Point;
use crate::manager::shared::Shared;
use crate::request::{Request, StreamId};
use crate::snapshot::Snapshot;
use crate::storage::{ComputeStorage, DEVICE_FENCE, MemoryKind, PageId};
use crate::stream::{Allocation, Lane};
use crate::sync::Arc;

/// Hands out the memory of one device. It is cheap to clone, is used through `&self` from any
/// thread, and starts no thread of its own.
///
/// Dropping the last clone releases the cached memory. Handles stay valid, and dropping the last
/// handle releases what is left.
///
/// ```
/// use pagewell::storage::HostStorage;
/// use pagewell::{Error, MemoryConfiguration, MemoryManagement};
///
/// let memory = MemoryManagement::new(HostStorage::new(), MemoryConfiguration::new().limit(8 << 20))?;
/// let first = memory.reserve(6 << 20)?;
/// assert!(matches!(memory.reserve(6 << 20), Err(Error::OutOfMemory(_))));
/// drop(first);
/// memory.write(&memory.reserve(6 << 20)?, 0, b"there is room again")?;
/// # Ok::<(), Error>(())
/// ```
pub struct MemoryManagement<S: ComputeStorage>(Arc<Owner<S>>);

struct Owner<S: ComputeStorage> {
    shared: Arc<Shared<S>>,
    default_lane: Arc<Lane<S::Resource>>,
}

impl<S: ComputeStorage> Drop for Owner<S> {
    fn drop(&mut self) {
        self.shared.close();
    }
}

impl<S: ComputeStorage> MemoryManagement<S> {
    /// Makes a manager over `storage`, from a [`MemoryConfiguration`] or a [`Preset`](crate::Preset).
    ///
    /// # Errors
    ///
    /// [`Error::Config`] if the configuration is wrong, or asks for what the storage cannot do.
    pub fn new(storage: S, config: impl Into<MemoryConfiguration>) -> Result<Self, Error> {
        let shared = start(storage, &config.into())?;
        let default_lane = shared.lanes[0].clone();
        Ok(Self(Arc::new(Owner { shared, default_lane })))
    }

    pub(super) fn shared(&self) -> &Arc<Shared<S>> {
        &self.0.shared
    }

    /// The storage.
    pub fn storage(&self) -> &S {
        &self.shared().storage
    }

    /// Reserves `size` bytes on the default stream. The memory is not cleared.
    ///
    /// # Errors
    ///
    /// As for [`reserve_with`](Self::reserve_with).
    #[inline]
    pub fn reserve(&self, size: u64) -> Result<Handle<S>, Error> {
        self.reserve_with(Request::new(size))
    }

    /// Reserves memory. If the pool has no free memory that fits, the call may wait for submitted
    /// work in two cases: when memory has run out, and in order to stay under a
    /// [`ceiling`](MemoryConfiguration::ceiling).
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`] if there is no room now, and [`Error::TooLarge`] if there never will
    /// be. [`Error::InvalidAlignment`] and [`Error::UnknownStream`] if the request's alignment or
    /// stream is invalid. [`Error::Storage`] and [`Error::PoolFailed`] if the device or a custom
    /// pool fails.
    #[inline(always)]
    pub fn reserve_with(&self, request: Request<'_>) -> Result<Handle<S>, Error> {
        self.serve(request, true)
    }

    /// Like [`reserve_with`](Self::reserve_with), but never waits for the device: it grows or
    /// fails instead.
    #[inline]
    pub fn try_reserve<'a>(&self, request: impl Into<Request<'a>>) -> Result<Handle<S>, Error> {
        self.serve(request.into(), false)
    }

    #[inline(always)]
    fn serve(&self, request: Request<'_>, may_wait: bool) -> Result<Handle<S>, Error> {
        match self.hit(&request) {
            Some(allocation) => Ok(Handle::new(allocation)),
            // The slow path gets a copy, so that the hit path never takes the request's address and
            // can keep it in registers.
            None => self.reserve_slowly(&Request { size: request.size, ..request }, may_wait),
        }
    }

    #[inline(always)]
    pub(super) fn hit(&self, request: &Request<'_>) -> Option<Allocation<S::Resource>> {
        if request.label.is_some() || request.scope.is_some() {
            return None;
        }
        let (pool, size) = self.0.shared.router.plain(request)?;
        let lane = if request.stream.lane == 0 {
            &self.0.default_lane
        } else {
            self.0.shared.lanes.get(request.stream.lane)?
        };
        lane.hit(request.stream.serial, pool, size, request.size)
    }

    /// Makes the handle of a new allocation, and records it.
    pub(super) fn issue(&self, allocation: Allocation<S::Resource>) -> Handle<S> {
        #[cfg(feature = "std")]
        self.shared().record_alloc(&allocation);
        Handle::new(allocation)
    }

    /// Whether the [check mode](crate::check) is on.
    pub fn is_checking(&self) -> bool {
        #[cfg(feature = "std")]
        return self.shared().checker.is_some();
        #[cfg(not(feature = "std"))]
        false
    }

    /// Whether `handle` came from this manager.
    pub fn owns(&self, handle: &Handle<S>) -> bool {
        self.shared().owns(handle)
    }

    /// The size of the largest request for `kind` that could be served if nothing else were live. A
    /// larger request fails with [`Error::TooLarge`].
    pub fn largest_request(&self, kind: MemoryKind) -> Result<u64, Error> {
        let (request, mut central) = (Request::new(0).kind(kind), self.shared().lock());
        let route = central.route(&request)?;
        Ok(route.largest_like(&request, central.pools.specs(), central.device.budget.limit()))
    }

    /// Registers a stream, so that requests and handles can name it. Register each stream only
    /// once. The manager keeps the stream until it is retired.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidState`] if 4,096 streams are registered.
    pub fn register_stream(&self, stream: S::Stream) -> Result<StreamId, Error> {
        self.shared().add_stream(stream)
    }

    /// Says that the memory of `stream` may be used on any other stream of the device, with no call to
    /// [`use_on`](Handle::use_on). PyTorch and CuPy allow that, since their own allocators reuse freed memory
    /// only on the stream that allocated it.
    ///
    /// `stream` still reuses its own freed memory at once. But that memory goes to another stream,
    /// into a graph or back to the storage only after the device has finished all the work that it
    /// had at the time of the free. The stream's allocations are never compacted.
    ///
    /// ```
    /// # use pagewell::{MemoryManagement, Preset, StreamId, storage::{SimStorage, SimStream}};
    /// # let device = SimStorage::new();
    /// # let memory = MemoryManagement::new(device.clone(), Preset::Auto)?;
    /// memory.allow_undeclared_uses(StreamId::DEFAULT)?;
    /// let gradient = memory.reserve(64 << 20)?;
    /// device.launch(SimStream::new(7), &gradient.bind()); // on a stream that the manager does not know
    /// drop(gradient);
    /// memory.trim()?; // waits for that stream too
    /// assert!(device.violations().is_empty());
    /// # Ok::<(), pagewell::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::UnknownStream`], and [`Error::Storage`] if the storage has no fence over the whole device.
    pub fn allow_undeclared_uses(&self, stream: StreamId) -> Result<(), Error> {
        if !self.storage().limits(MemoryKind::DEFAULT)?.can_fence_device {
            return Err(DEVICE_FENCE.into());
        }
        let mut central = self.shared().lock();
        let lane = central.check_stream(stream)?;
        central.fences.allow_undeclared_uses(lane);
        Ok(())
    }

    /// Records a fence that covers the memory which `stream` has freed so far. If `stream` [allows
    /// undeclared uses](Self::allow_undeclared_uses), call this when you switch from it to another
    /// stream. Without the call, the fence is recorded only when another stream wants the memory.
    /// It then also covers all the work submitted in between, so the memory becomes reusable later.
    ///
    /// The call is only an optimisation, so it does nothing if another thread holds the manager's
    /// lock.
    pub fn fence_frees(&self, stream: StreamId) {
        if let Some(mut central) = self.shared().try_lock()
            && let Ok(lane) = central.check_stream(stream)
        {
            let tick = central.lanes[lane].lock_untracked().stock.tick();
            central.fences.passed(Point { lane, tick });
        }
    }

    /// Declares that a stream gets no more work, and drops the manager's copy of it. The stream's
    /// handles stay valid, and its free pages go to other streams once its work is done.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidState`] for the default stream, and during a graph capture. The stream then
    /// stays registered.
    pub fn retire_stream(&self, stream: StreamId) -> Result<(), Error> {
        self.shared().retire_stream(stream)
    }

    /// Adds a callback that runs, with no lock held, when a request is about to fail for lack of
    /// memory. The callback can drop handles, and the request is then tried again. This repeats for
    /// as long as the callbacks free something.
    ///
    /// The manager owns the callback. A callback that owns a handle or a clone of the manager forms
    /// a reference cycle, which keeps both alive.
    pub fn on_pressure(&self, callback: impl Fn(&OutOfMemory) + Send + Sync + 'static) {
        self.shared().on_pressure.lock().push(Arc::new(callback));
    }

    /// Adds a callback that runs, with no lock held, after each page is released. A runtime can use
    /// it to drop the bind groups that it has cached for the page. A panic in the callback is
    /// caught.
    pub fn on_release(&self, callback: impl Fn(PageId) + Send + Sync + 'static) {
        self.shared().on_release.lock().push(Arc::new(callback));
    }

    /// Lets work on the device numbered `peer` access this manager's memory, including memory that
    /// is reserved later. On CUDA the number is a device ordinal. Register the peer's streams and
    /// pass them to [`use_on`](Handle::use_on), as you would any other stream.
    ///
    /// # Errors
    ///
    /// [`Error::Storage`] if that device cannot reach this one. After a failure it can be called again.
    pub fn grant_peer_access(&self, peer: u32) -> Result<(), Error> {
        self.storage().add_peer(peer)?;
        Ok(self.shared().lock().device.open_to_peer(peer)?)
    }

    /// The counters, in total and for each pool. The streams are read one after another, so while other
    /// threads allocate, the sums need not be those of any one moment.
    pub fn usage(&self) -> MemoryUsage {
        self.shared().lock().view().usage()
    }

    /// The counters of all pools together, except that `cached_by_size` is left empty. This is
    /// cheaper than [`usage`](Self::usage): it visits only the holes of virtual pools, and no page
    /// or allocation.
    pub fn totals(&self) -> Usage {
        self.shared().lock().view().counters(None)
    }

    /// The limit on the bytes reserved, if there is one.
    pub fn limit(&self) -> Option<u64> {
        self.shared().lock().device.budget.limit()
    }

    /// Resets every peak to the present value of its counter.
    pub fn reset_peaks(&self) {
        self.shared().lock().reset_peaks();
    }

    /// The live allocations, grouped by label, with the most bytes first. Call it when everything
    /// should have been dropped to find leaks.
    pub fn live_by_label(&self) -> Vec<LabelUsage> {
        self.shared().lock().view().labels()
    }

    /// Every pool, page and allocation.
    pub fn snapshot(&self) -> Snapshot {
        self.shared().lock().view().snapshot()
    }

    /// Checks the invariants of every pool and of the accounts, and describes the first that is
    /// broken. It is for tests: it takes time in proportion to the allocations, and no other thread
    /// may be using the manager.
    pub fn validate(&self) -> Result<(), String> {
        self.shared().lock().view().validate()
    }
}

impl<S: ComputeStorage> Clone for MemoryManagement<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S: ComputeStorage> fmt::Debug for MemoryManagement<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryManagement").finish_non_exhaustive()
    }
}
