//! The lock around one stream's memory, and the list of the lanes that have changed.

use super::ask::Ask;
use super::hooks::ManagerRef;
use super::slot::Allocation;
use super::state::LaneState;
use crate::error::Error;
use crate::sync::{Arc, AtomicU32, AtomicUsize, Ordering, ShortGuard, ShortLock};

/// The lanes that have changed since the last census, as a lock-free stack that is linked through
/// `LaneState::changed`. A lane pushes itself at its first change, with one atomic swap. Its later
/// changes touch no shared memory until the next census.
#[derive(Default)]
pub(super) struct ChangeList {
    /// The number of the lane on top of the stack plus one, or zero if the stack is empty.
    head: AtomicU32,
    /// The highest tick that a census has seen on any lane. A lane that joins the list raises its
    /// own tick to this, so that the ages of pages are roughly comparable across lanes.
    tick: AtomicUsize,
}

impl ChangeList {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.head.load(Ordering::Acquire) == 0
    }

    pub(super) fn take(&self) -> Option<u32> {
        self.head.swap(0, Ordering::AcqRel).checked_sub(1)
    }
}

/// One stream's memory, behind its lock. The alignment keeps lanes on separate cache lines, which
/// avoids false sharing between their threads.
#[repr(align(128))]
pub(crate) struct Lane<R> {
    state: ShortLock<LaneState<R>>,
    index: u32,
    changes: Arc<ChangeList>,
}

impl<R> Lane<R> {
    pub(super) fn new(index: u32, manager: ManagerRef, changes: Arc<ChangeList>) -> Arc<Self> {
        let state = LaneState::new(index, manager);
        Arc::new(Self { state: ShortLock::new(state), index, changes })
    }

    pub(crate) fn index(&self) -> u32 {
        self.index
    }

    /// Locks the lane, and puts it in the change list.
    #[inline(always)]
    pub(crate) fn lock(&self) -> ShortGuard<'_, LaneState<R>> {
        let mut state = self.state.lock();
        if state.changed.is_none() {
            self.join_change_list(&mut state);
        }
        state
    }

    #[cold]
    fn join_change_list(&self, state: &mut LaneState<R>) {
        state.changed = Some(self.changes.head.swap(self.index + 1, Ordering::AcqRel));
        state
            .stock
            .skip_to(state.stock.tick().max(self.changes.tick.load(Ordering::Relaxed) as u64));
    }

    /// Locks the lane without putting it in the change list. The caller may read anything, but must
    /// change no counter and no hole, because the next census would not see that.
    #[inline]
    pub(crate) fn lock_untracked(&self) -> ShortGuard<'_, LaneState<R>> {
        self.state.lock()
    }

    /// The fast path of a reserve that has no label, scope or alignment of its own. `size` is `len`
    /// rounded up to the pool's alignment.
    #[inline(never)]
    pub(crate) fn hit(
        &self,
        serial: u32,
        pool: usize,
        size: u64,
        len: u64,
    ) -> Option<Allocation<R>> {
        self.lock().hit(serial, pool, size, len)
    }

    /// Like `lock`, and also grows the lane's tables if they have no room for one more allocation.
    pub(crate) fn lock_for(&self, ask: &Ask<'_>) -> ShortGuard<'_, LaneState<R>> {
        let mut state = self.lock();
        self.make_room_for(&mut state, ask);
        state
    }

    fn make_room_for(&self, state: &mut LaneState<R>, ask: &Ask<'_>) {
        // SAFETY: both callers pass this lane's state, and a lane is only ever made in an `Arc`.
        unsafe { state.slots.prepare(self) };
        state.stock.instance_mut(ask.pool).pool.prepare();
    }

    /// Tries again to serve a request that has missed, from the memory that the lane has now. It
    /// fails if the pool is a custom one that is out of service. The lane joins the change list
    /// only if the request is served.
    ///
    /// If `oversized` is set, the request may take a page that only its own scope holds, however
    /// large that page is.
    pub(crate) fn place_miss(
        &self,
        ask: &Ask<'_>,
        oversized: bool,
    ) -> Result<Option<Allocation<R>>, Error> {
        let mut state = self.lock_untracked();
        self.make_room_for(&mut state, ask);
        let allocation = state.place(ask, true).or_else(|| state.place_in_run(ask, oversized));
        if allocation.is_some() && state.changed.is_none() {
            self.join_change_list(&mut state);
        }
        match state.stock.instance_mut(ask.pool).pool.failure().filter(|_| allocation.is_none()) {
            Some(why) => Err(Error::PoolFailed { cause: why.into() }),
            None => Ok(allocation),
        }
    }

    /// Takes the lane out of the change list, and returns the next one in it.
    pub(super) fn visit_changed(&self, visit: impl FnOnce(&mut LaneState<R>)) -> Option<u32> {
        let mut state = self.state.lock();
        visit(&mut state);
        // On a 32-bit target the cast may truncate. That only makes eviction order less accurate.
        let tick = (state.stock.tick() as usize).max(self.changes.tick.load(Ordering::Relaxed));
        self.changes.tick.store(tick, Ordering::Relaxed);
        state.changed.take()?.checked_sub(1)
    }
}
