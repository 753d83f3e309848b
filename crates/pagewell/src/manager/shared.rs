//! The state that the manager and its handles share, and the guard of the central lock.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ops::{Deref, DerefMut};

#[cfg(feature = "std")]
use super::background::Background;
use super::central::{Central, limits_of};
#[cfg(feature = "std")]
use super::check::{Checker, Checking};
use super::clock::Readings;
use super::neighbours::Question;
use super::router::{Route, Router};
use super::survivor::Survivor;
use crate::config::{Clock, Plan};
use crate::error::{Error, OutOfMemory};
use crate::fences::Point;
use crate::request::{Request, StreamId};
use crate::scope::ScopeState;
use crate::storage::{ComputeStorage, Limits, MemoryKind, PageId, StorageError};
use crate::stream::{Lanes, ManagerHooks, ManagerRef};
use crate::sync::{Arc, LongGuard, LongLock, ShortLock, contain};

pub(super) type PressureCallback = Arc<dyn Fn(&OutOfMemory) + Send + Sync>;
pub(super) type ReleaseCallback = Arc<dyn Fn(PageId) + Send + Sync>;

pub(crate) struct Shared<S: ComputeStorage> {
    pub(super) storage: Arc<S>,
    central: LongLock<Central<S>>,
    pub(super) router: Router,
    pub(super) lanes: Arc<Lanes<S::Resource>>,
    /// Keeps a compaction's copies from being captured into a graph. A compaction holds it from
    /// planning its copies until they are submitted, and a capture takes it to begin. It is taken
    /// before the central lock.
    pub(super) copying: LongLock<()>,
    pub(super) clock: Arc<Readings>,
    pub(super) on_pressure: ShortLock<Vec<PressureCallback>>,
    pub(super) on_release: ShortLock<Vec<ReleaseCallback>>,
    #[cfg(feature = "std")]
    pub(super) recorder: LongLock<Option<Arc<crate::Recorder>>>,
    #[cfg(feature = "std")]
    pub(super) checker: Option<Checker<S>>,
    #[cfg(feature = "std")]
    pub(super) background: ShortLock<Option<Background>>,
}

impl<S: ComputeStorage> Shared<S> {
    /// `limits` are those of the default kind.
    pub(super) fn new(
        storage: S,
        limits: Limits,
        plan: Plan,
        clock: Option<Clock>,
        #[cfg(feature = "std")] checker: Option<Checker<S>>,
    ) -> Result<Arc<Self>, Error> {
        let (storage, clock) = (Arc::new(storage), Arc::new(Readings::new(clock)));
        let mut central = Central::new(&storage, limits, plan, clock.clone());
        #[cfg(feature = "std")]
        if checker.is_some() {
            central.unexamined = Some(Default::default());
        }
        let default = central.add_route(&Request::new(0), limits)?;
        let shared = Arc::new(Self {
            storage,
            router: Router::new(default),
            lanes: central.lanes.clone(),
            central: LongLock::new(central),
            copying: LongLock::new(()),
            clock,
            on_pressure: ShortLock::new(Vec::new()),
            on_release: ShortLock::new(Vec::new()),
            #[cfg(feature = "std")]
            recorder: LongLock::new(None),
            #[cfg(feature = "std")]
            checker,
            #[cfg(feature = "std")]
            background: ShortLock::new(None),
        });
        shared.add_stream(shared.storage.default_stream())?;
        Ok(shared)
    }

    pub(super) fn lock(&self) -> Locked<'_, S> {
        Locked { shared: self, guard: Some(self.central.lock()) }
    }

    pub(super) fn try_lock(&self) -> Option<Locked<'_, S>> {
        Some(Locked { shared: self, guard: Some(self.central.try_lock()?) })
    }

    /// Gives a stream a lane. The first stream is the default one.
    pub(super) fn add_stream(self: &Arc<Self>, stream: S::Stream) -> Result<StreamId, Error> {
        let central = &mut *self.lock();
        let (roster, fences) = central.roster();
        let (lane, serial) = roster.admit(|lane| fences.is_finished(lane))?;
        let recording =
            self.lanes.get(0).is_some_and(|first| first.lock_untracked().gates.is_recording());
        if self.lanes.get(lane).is_none() {
            self.lanes.add(lane, ManagerRef::new(Arc::<Self>::downgrade(self)));
        }
        let mut state = self.lanes[lane].lock_untracked();
        state.ledger.open(serial);
        state.gates.set_recording(recording);
        #[cfg(feature = "std")]
        self.checker.iter().for_each(|checker| state.start_checking(checker.plan.hold_back));
        let (tick, has_allocations) = (state.stock.tick(), state.ledger.live().count > 0);
        drop(state);
        // If an earlier stream of this lane allowed undeclared uses, its remaining allocations
        // still need fences over the whole device.
        let is_undeclared = has_allocations && central.fences.allows_undeclared_uses(lane);
        central.fences.open(Point { lane, tick }, stream);
        if is_undeclared {
            central.fences.allow_undeclared_uses(lane);
        }
        Ok(StreamId { lane, serial })
    }

    pub(super) fn retire_stream(&self, stream: StreamId) -> Result<(), Error> {
        let mut central = self.lock();
        let lane = central.check_stream(stream)?;
        if lane == 0 || central.fences.in_capture() {
            return Err(Error::InvalidState(
                "the default stream cannot be retired, nor can any stream during a capture",
            ));
        }
        // Dropping the stream may run the caller's code, so that happens after the lock is released.
        let retired = central.fences.stream(lane).cloned();
        central.fences.retire(lane)?;
        self.lanes[lane].lock().ledger.retire();
        drop(central);
        drop(retired);
        Ok(())
    }

    /// The check mode, if it is on.
    #[cfg(feature = "std")]
    pub(super) fn checking(&self) -> Option<Checking<'_, S>> {
        Checking::of(self)
    }

    /// Asks the other managers on the device of `kind` for their caches. Returns `None` if there are none.
    pub(super) fn ask_neighbours(&self, kind: MemoryKind) -> Option<Question> {
        #[cfg(feature = "std")]
        let own_seat = self.background.lock().as_ref().and_then(Background::seat);
        #[cfg(not(feature = "std"))]
        let own_seat = None;
        Question::ask(self.storage.device_id(kind)?, own_seat)
    }

    /// Has the check mode, if it is on, give back the freed memory whose work is done.
    pub(super) fn release_held_back(&self) {
        #[cfg(feature = "std")]
        self.checking().iter().for_each(Checking::release_held_back);
    }

    /// Submits the manager's own work, such as a copy, to a lane's stream, with no lock held. If
    /// the stream is retired meanwhile, its last fence may not cover that work, so this then waits
    /// for it.
    pub(super) fn submit(
        &self,
        lane: u32,
        stream: &Arc<S::Stream>,
        work: impl FnOnce(&S, &S::Stream) -> Result<(), StorageError>,
    ) -> Result<(), StorageError> {
        work(&self.storage, stream)?;
        if self.lock().fences.stream(lane).is_some_and(|current| Arc::ptr_eq(current, stream)) {
            return Ok(());
        }
        self.storage.wait_fence(&self.storage.record_fence(stream)?)
    }

    /// Called when the user drops the last clone of the manager. It releases the cache. The
    /// remaining handles and scopes keep the shared state alive, and release their memory when they
    /// end.
    pub(super) fn close(self: &Arc<Self>) {
        let mut central = self.lock();
        central.closed = true;
        self.lanes.iter().for_each(|lane| lane.lock_untracked().close());
        let _ = central.trim();
        central.release_host_spares();
        drop(central);
        #[cfg(feature = "std")]
        {
            let background = self.background.lock().take();
            drop(background);
            self.checking().iter().for_each(Checking::finish);
        }
        for lane in self.lanes.iter() {
            let scopes: Vec<_> = lane.lock_untracked().holds.scopes_in_use().cloned().collect();
            scopes.iter().for_each(|scope| self.clone().outlive(scope));
        }
    }

    #[cfg(feature = "std")]
    pub(super) fn record(&self, write: impl FnOnce(&crate::Recorder)) {
        let recorder = self.recorder.lock().clone();
        if let Some(recorder) = recorder {
            write(&recorder);
            recorder.flush_if_due();
        }
    }
}

impl<S: ComputeStorage> ManagerHooks for Shared<S> {
    fn service(&self) {
        let mut central = self.lock();
        // A drop queues at most one item, so polling two lanes for each drop keeps the backlog from
        // growing, however many lanes there are.
        let lanes = if central.closed { usize::MAX } else { 2 };
        central.service_lanes(lanes);
        central.restore_caps();
        central.close_imports();
    }

    fn outlive(self: Arc<Self>, scope: &ScopeState) {
        // Two cases need no survivor. A storage that defers releases frees a page when it is merely
        // dropped. And the owner of a graph's scope already keeps the shared state alive.
        let frees_dropped_pages =
            self.storage.limits(MemoryKind::DEFAULT).is_ok_and(|limits| limits.defers_release);
        if !frees_dropped_pages && !scope.graph {
            scope.keep_until_end(Arc::as_ptr(&self).addr(), || Box::new(Survivor::new::<S>(self)));
        }
    }

    fn capture_of(&self, stream: StreamId) -> Result<Option<Arc<ScopeState>>, Error> {
        let state = self.lanes.get(stream.lane).map(|lane| lane.lock_untracked());
        let state = state.filter(|state| state.ledger.serial() == Some(stream.serial));
        state.map(|state| state.holds.capture().cloned()).ok_or(Error::UnknownStream)
    }

    #[cfg(feature = "std")]
    fn record_free(&self, id: u64) {
        self.record(|recorder| recorder.free(id));
    }

    #[cfg(feature = "std")]
    fn record_use(&self, id: u64, lane: u32) {
        self.record(|recorder| recorder.used(id, lane));
    }

    #[cfg(feature = "std")]
    fn check_free(&self, id: u64, freed: crate::stream::Freed) {
        self.checking().iter().for_each(|checking| checking.note_free(id, freed));
    }

    #[cfg(feature = "std")]
    fn check_at_exit(&self) {
        self.checking().iter().for_each(Checking::finish_at_exit);
    }
}

impl<S: ComputeStorage> Drop for Shared<S> {
    /// Releases what is left. A page that work may still touch is dropped without being released.
    fn drop(&mut self) {
        let mut central = self.lock();
        if central.trim().is_err() {
            let _ = central.trim();
        }
        central.release_host_spares();
    }
}

/// Warns once in a process.
#[cfg(feature = "std")]
fn warn_of_spill(size: u64) {
    use std::io::Write;
    static WARNING: std::sync::Once = std::sync::Once::new();
    WARNING.call_once(|| {
        let _ = writeln!(
            std::io::stderr(),
            "pagewell: warning: the device is full, so a request for {} has spilled to host memory, \
             where work can be fifty times as slow. The usage shows how much is spilled",
            crate::ByteSize(size)
        );
    });
}

/// The guard of the central lock. Callbacks that became due while the lock was held run after it is
/// released.
pub(super) struct Locked<'a, S: ComputeStorage> {
    pub(super) shared: &'a Shared<S>,
    /// `None` only within `unlocked`.
    guard: Option<LongGuard<'a, Central<S>>>,
}

impl<'a, S: ComputeStorage> Locked<'a, S> {
    fn unlock(&mut self) {
        let take_notices = |mut central: LongGuard<'_, Central<S>>| {
            central.ration = None;
            central.device.take_notices()
        };
        let Some(notices) = self.guard.take().and_then(take_notices) else { return };
        #[cfg(feature = "log")]
        notices.records.iter().for_each(|record| log::debug!(target: "pagewell", "{record}"));
        #[cfg(feature = "std")]
        notices.first_spill.into_iter().for_each(warn_of_spill);
        let observers = self.shared.on_release.lock().clone();
        for page in notices.released {
            observers.iter().for_each(|observer| _ = contain(|| observer(page)));
        }
        notices.owners.into_iter().for_each(|owner| _ = contain(|| drop(owner)));
    }

    /// Runs `call` with no lock held.
    pub(super) fn unlocked<T>(&mut self, call: impl FnOnce(&S) -> T) -> T {
        let ration = self.ration;
        self.unlock();
        let result = call(&self.shared.storage);
        self.guard = Some(self.shared.central.lock());
        self.ration = ration;
        result
    }

    /// See [`Shared::release_held_back`].
    pub(super) fn release_held_back(&mut self) {
        if self.unexamined.is_some() {
            let shared = self.shared;
            self.unlocked(|_| shared.release_held_back());
        }
    }

    /// Releases the host memory that no frame has, unless a copy may still touch it.
    pub(super) fn release_host_spares(&mut self) {
        let central = &mut **self;
        if central.device.bytes_on_host() > 0 && !central.sleep.moves_frames(&mut central.fences) {
            self.release_host_spares_now();
        }
    }

    pub(super) fn release_host_spares_now(&mut self) {
        let spares = self.device.take_spares().into_iter();
        let failed: Vec<_> =
            self.unlocked(|storage| spares.filter_map(|it| it.release(storage).err()).collect());
        failed.into_iter().for_each(|spare| self.device.add_spare(spare));
    }

    /// Gives a lane its instance of a pool, unless it has one. It drops the lock to make a custom pool.
    pub(super) fn add_instance(&mut self, lane: u32, pool: usize) -> Result<(), Error> {
        let has_one =
            |central: &Self| central.lanes[lane].lock_untracked().stock.instance(pool).is_some();
        if has_one(self) {
            return Ok(());
        }
        let spec = self.pools.specs()[pool].clone();
        let instance = match self.backing(pool).0.shared_instance(lane) {
            Some(instance) => instance,
            None if spec.strategy.runs_callers_code() => self.unlocked(|_| spec.new_instance())?,
            None => spec.new_instance()?,
        };
        if has_one(self) {
            self.unlocked(|_| drop(instance));
            return Ok(());
        }
        self.lanes[lane].lock().stock.add_instance(pool, instance);
        // The lane may cache nothing until the caps are next restored, when it gets its share.
        let (allowances, holdings) = self.allowances();
        allowances.grant(lane, None, &holdings);
        allowances.ask(lane);
        Ok(())
    }

    /// The route for a request's kind, lifetime and placement, whose pools are made at its first use.
    pub(super) fn route(&mut self, request: &Request<'_>) -> Result<&'a Route, Error> {
        if let Some(route) = self.shared.router.route(request) {
            return Ok(route);
        }
        let limits = limits_of(&*self.shared.storage, request.kind)?;
        let route = self.add_route(request, limits)?;
        (0..self.lane_count()).for_each(|lane| self.schedule_visit(lane));
        Ok(self.shared.router.add(route))
    }
}

impl<S: ComputeStorage> Drop for Locked<'_, S> {
    fn drop(&mut self) {
        self.unlock();
    }
}

impl<S: ComputeStorage> Deref for Locked<'_, S> {
    type Target = Central<S>;

    fn deref(&self) -> &Central<S> {
        self.guard.as_ref().expect("the lock is held")
    }
}

impl<S: ComputeStorage> DerefMut for Locked<'_, S> {
    fn deref_mut(&mut self) -> &mut Central<S> {
        self.guard.as_mut().expect("the lock is held")
    }
}
