//! The slow path of a reserve, in a blocking and an async form.

use core::ops::ControlFlow;

use super::{Handle, MemoryManagement};
use crate::error::Error;
use crate::manager::miss::{Miss, Progress};
use crate::manager::router::check_alignment;
use crate::manager::shared::Shared;
use crate::manager::wait::Wait;
use crate::request::Request;
use crate::storage::{ComputeStorage, PageId, StorageError};
use crate::stream::{Allocation, Ask, LaneState, Visit};

impl<S: ComputeStorage> Shared<S> {
    /// Runs any cleanup pass that is due, and then tries to serve the request from the memory that
    /// its lane already has. Returns `None` for a miss.
    fn hit_slowly(&self, request: &Request<'_>) -> Result<Option<Allocation<S::Resource>>, Error> {
        self.hit_with(request, |state, ask| state.place(ask, false))
    }

    fn hit_with(
        &self,
        request: &Request<'_>,
        place: impl FnOnce(&mut LaneState<S::Resource>, &Ask<'_>) -> Option<Allocation<S::Resource>>,
    ) -> Result<Option<Allocation<S::Resource>>, Error> {
        check_alignment(request)?;
        let lane = self.lanes.get(request.stream.lane).ok_or(Error::UnknownStream)?;
        let mut state = lane.lock();
        let visit = state.next_visit();
        if visit != Visit::Later {
            drop(state);
            let now = self.clock.read();
            if !matches!(visit, Visit::At(deadline) if now < deadline) {
                // Another thread may hold the central lock across a slow driver call. A hit should
                // not block on that, so the cleanup is put off instead.
                match self.try_lock() {
                    Some(mut central) => {
                        central.ration_releases();
                        central.progress();
                        central.run_passes(false);
                        central.restore_caps();
                        central.schedule_visit(lane.index());
                    }
                    None => lane.lock_untracked().put_visit_off(),
                }
            }
            state = lane.lock();
        }
        if state.holds.has_ended_scopes() {
            // The blocks that the ended scopes held may fit better than the memory that is free
            // now.
            drop(state);
            self.try_lock().iter_mut().for_each(|central| central.service_within_caps());
            state = lane.lock();
        }
        if state.ledger.serial() != Some(request.stream.serial) {
            return Err(Error::UnknownStream);
        } else if state.gates.is_asleep() {
            return Err(Error::Asleep);
        }
        let ask = self.router.route(request).and_then(|route| route.ask(request));
        if let Some(allocation) = ask.and_then(|ask| place(&mut state, &ask)) {
            return Ok(Some(allocation));
        }
        drop(state);
        self.clock.read();
        Ok(None)
    }

    fn serve(
        &self,
        request: &Request<'_>,
        may_wait: bool,
    ) -> Result<Allocation<S::Resource>, Error> {
        if let Some(allocation) = self.hit_slowly(request)? {
            return Ok(allocation);
        }
        let mut central = self.lock();
        let served = Miss::begin(&mut central, request, may_wait).and_then(|mut miss| {
            loop {
                match miss.advance(&mut central)? {
                    Progress::Served(allocation) => return Ok(allocation),
                    Progress::Waits(wait) => central.wait(wait, may_wait)?,
                }
            }
        });
        central.restore_caps();
        served
    }
}

impl<S: ComputeStorage> MemoryManagement<S> {
    #[cold]
    #[inline(never)]
    pub(super) fn reserve_slowly(
        &self,
        request: &Request<'_>,
        may_wait: bool,
    ) -> Result<Handle<S>, Error> {
        #[cfg(feature = "std")]
        if let Some(checking) = self.shared().checking() {
            return self.reserve_checked(&checking, request, may_wait);
        }
        self.reserve_plainly(request, may_wait)
    }

    pub(super) fn reserve_plainly(
        &self,
        request: &Request<'_>,
        may_wait: bool,
    ) -> Result<Handle<S>, Error> {
        let served = self.shared().serve(request, may_wait);
        served
            .and_then(|allocation| self.reset_page(request, self.issue(allocation)))
            .or_else(|error| self.reserve_nothing(request, error))
    }

    /// Serves a request from the first of `pages` that is free and large enough, and returns `None`
    /// if none is. A backend can use this to give a request the page that an equal one had before.
    /// A request [within](Request::within) a scope still prefers the memory that the scope has
    /// dropped.
    ///
    /// Only pools that hand out whole pages can do this, and only on a storage with
    /// [stable placement](crate::storage::Limits::with_stable_placement). It never grows a pool. In
    /// the check mode it always returns `None`.
    pub fn reserve_in(&self, request: Request<'_>, pages: &[PageId]) -> Option<Handle<S>> {
        if self.is_checking() {
            return None;
        }
        let place = |state: &mut LaneState<_>, ask: &Ask<'_>| {
            pages.iter().find_map(|&page| state.place_in_page(ask, page))
        };
        let allocation = self.shared().hit_with(&request, place).ok()??;
        self.reset_page(&request, self.issue(allocation)).ok()
    }

    /// Like [`reserve_with`](Self::reserve_with), but awaits the device instead of blocking. A
    /// browser reports a failed allocation asynchronously, so there only this form can learn that
    /// the device had no room. The future can be dropped at any time without losing memory.
    ///
    /// Unless the storage [can wake a task](ComputeStorage::await_fence), the future waits by
    /// yielding to the executor and polling again.
    ///
    /// # Errors
    ///
    /// As for [`reserve_with`](Self::reserve_with).
    pub async fn reserve_async<'a>(
        &self,
        request: impl Into<Request<'a>>,
    ) -> Result<Handle<S>, Error> {
        let request = request.into();
        if let Some(allocation) = self.hit(&request) {
            return Ok(Handle::new(allocation));
        }
        #[cfg(feature = "std")]
        if self.is_checking() {
            return self.reserve_checked_async(&request).await;
        }
        self.reserve_plainly_async(&request).await
    }

    pub(super) async fn reserve_plainly_async(
        &self,
        request: &Request<'_>,
    ) -> Result<Handle<S>, Error> {
        let served = self.serve_async(request).await;
        served
            .and_then(|handle| self.reset_page(request, handle))
            .or_else(|error| self.reserve_nothing(request, error))
    }

    async fn serve_async(&self, request: &Request<'_>) -> Result<Handle<S>, Error> {
        let shared = self.shared();
        if let Some(allocation) = shared.hit_slowly(request)? {
            return Ok(self.issue(allocation));
        }
        let mut miss = Miss::begin(&mut shared.lock(), request, true)?;
        loop {
            match self.advance_and_confirm(&mut miss).await? {
                ControlFlow::Break(handle) => return Ok(handle),
                ControlFlow::Continue(wait) => shared.wait_async(wait).await?,
            }
        }
    }

    /// Advances a miss. If the miss created a page, that page stays locked until the storage
    /// confirms that it exists, so that no other request is placed in a page which may have failed.
    async fn advance_and_confirm(
        &self,
        miss: &mut Miss<'_>,
    ) -> Result<ControlFlow<Handle<S>, Wait>, Error> {
        let mut progress =
            Err(Error::InvalidState("the storage's `confirm_pages` did not run its calls"));
        let confirmation = self.storage().confirm_pages(&mut || {
            let mut central = self.shared().lock();
            progress = miss.advance(&mut central).map(|progress| match progress {
                Progress::Served(allocation) => ControlFlow::Break(Handle::new(allocation)),
                Progress::Waits(wait) => ControlFlow::Continue(wait),
            });
            central.restore_caps();
        });
        let handle = match progress? {
            ControlFlow::Break(handle) => handle,
            waits => return Ok(waits),
        };
        #[cfg(feature = "std")]
        self.shared().record_alloc(&handle.allocation);
        if !miss.has_grown() {
            return Ok(ControlFlow::Break(handle));
        }
        let mut lock = self.lock();
        lock.add(&handle)?;
        match Unproven(Some(handle)).accept(confirmation.await) {
            Ok(handle) => Ok(ControlFlow::Break(handle)),
            Err(error) => {
                drop(lock);
                miss.reclaim.disregard_traffic();
                miss.refuse(&mut self.shared().lock(), error.into()).map(ControlFlow::Continue)
            }
        }
    }

    /// Has the storage reset the page of a new allocation, if its kind needs that.
    fn reset_page(&self, request: &Request<'_>, handle: Handle<S>) -> Result<Handle<S>, Error> {
        if !self.shared().router.route(request).is_some_and(|route| route.resets_pages) {
            return Ok(handle);
        }
        let outcome = self.storage().reset(handle.bind().resource());
        Ok(Unproven(Some(handle)).accept(outcome)?)
    }
}

/// Guards a new allocation whose page may be unusable. If the guard is dropped without being
/// accepted, the page is marked to leave its pool.
struct Unproven<S: ComputeStorage>(Option<Handle<S>>);

impl<S: ComputeStorage> Unproven<S> {
    fn accept(mut self, outcome: Result<(), StorageError>) -> Result<Handle<S>, StorageError> {
        outcome.map(|()| self.0.take().expect("it is accepted only once"))
    }
}

impl<S: ComputeStorage> Drop for Unproven<S> {
    fn drop(&mut self) {
        if let Some(Handle { allocation, .. }) = &self.0 {
            allocation.lane().lock().condemn_page(allocation);
        }
    }
}
