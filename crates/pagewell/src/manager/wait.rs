//! Waiting for the device, with no lock held: by blocking, or as a future.

use alloc::vec::Vec;
use core::future::poll_fn;
use core::task::Poll;
use core::time::Duration;

use super::backlog::Deferred;
use super::central::Central;
use super::neighbours::{PATIENCE, Question};
use super::shared::{Locked, Shared};
use crate::backing::ADOPTED;
use crate::fences::{Milestone, Point};
use crate::storage::{ComputeStorage, StorageError};
use crate::sync::Arc;

/// What a request must wait for before it is tried again.
#[derive(Debug)]
pub(super) enum Wait {
    /// Wait for another stream to pass a point, in order to take its memory. If the wait fails, the
    /// request goes on without that memory.
    Donor(Point),
    /// Wait for freed memory that is in flight, in order to stay within the target. If the wait
    /// fails, the pool grows instead.
    Room,
    /// Wait for freed memory that is in flight, because memory has been refused.
    InFlight,
    /// The release of all that is cached.
    Trim,
    /// The next answer from a neighbour, or the end of the wait for them.
    Neighbours(Arc<Question>),
    /// Nothing: it is tried again at once.
    Nothing,
}

/// The helpers that the blocking and the async waits share.
impl<S: ComputeStorage> Central<S> {
    /// The points that anything freed is waiting for.
    fn points_in_flight(&mut self) -> Vec<Point> {
        let mut ticks = self.backlog.latest_ticks();
        // The storage may learn that an encoder was submitted only when its work completes, so also
        // wait for all the work of the lanes that have one.
        let lanes: Vec<u32> = self.lanes_with_encoders().collect();
        ticks.extend(
            lanes.into_iter().map(|lane| (lane, self.lanes[lane].lock().stock.next_tick())),
        );
        let points = ticks.into_iter().map(|(lane, tick)| Point { lane, tick });
        let mut points: Vec<Point> = points.chain(self.sleep.last_copy()).collect();
        // Every fence is recorded before the first wait, so that none covers more work than it must.
        points.retain(|&point| !self.fences.passed(point));
        points
    }

    /// The fence to wait for, unless `point` is done. It is `Unsupported` during a capture.
    fn fence_for(&mut self, point: Point) -> Result<Option<Milestone<S>>, StorageError> {
        (!self.fences.is_done(point)).then(|| self.fences.milestone(point)).transpose()
    }

    fn note_wait(
        &mut self,
        milestone: &Milestone<S>,
        outcome: Result<(), StorageError>,
    ) -> Result<(), StorageError> {
        // A lost device runs nothing more.
        if let Ok(()) | Err(StorageError::DeviceLost(_)) = outcome {
            self.fences.reached(milestone);
            return Ok(());
        }
        outcome
    }

    /// A point that a dropped import waits for, before it can be closed.
    fn point_before_import(&self) -> Option<Point> {
        let blocks = self.backlog.blocks(ADOPTED, None);
        let releases = self.backlog.releases(ADOPTED..ADOPTED + 1);
        let is_import = |item: Deferred| {
            self.pools.adopted.is_import(match item {
                Deferred::Block { lane, key, .. } => {
                    self.lanes[lane].lock_untracked().ticket_of_pending(key)
                }
                Deferred::Release { ticket, .. } => ticket,
            })
        };
        let mut points = blocks
            .chain(releases)
            .filter(|(item, _)| is_import(*item))
            .flat_map(|(_, points)| points);
        points.find(|&&point| !self.fences.is_done(point)).copied()
    }

    /// Releases the departures whose storage keeps the memory itself until the work on it is done.
    fn release_early(&mut self) {
        let is_early = |item: &Deferred| {
            matches!(*item, Deferred::Release { pool, ticket, .. }
                if self.pools.backing(pool).can_release_early(ticket))
        };
        let early: Vec<_> = self
            .backlog
            .releases(self.all_pools())
            .map(|(item, _)| item)
            .filter(is_early)
            .collect();
        for item in early {
            self.backlog.remove(item);
            self.finish(item);
        }
    }

    /// One round of a trim: evicts everything if there may be something to evict, and returns true
    /// if so. That holds in the first round. It holds again if a loan has gone back since the last
    /// round, which may have left the lender's page idle, or if a growable buffer has left cached
    /// frames.
    fn evict_for_trim(&mut self, lent_at_last_call: &mut Option<u64>) -> bool {
        let lent = self.tally(None).lent;
        let due = lent_at_last_call.replace(lent).is_none_or(|before| lent < before)
            || self.pools.growable.spare_bytes() > 0;
        if due {
            self.evict_all();
        }
        due
    }
}

impl<S: ComputeStorage> Locked<'_, S> {
    /// Lets the storage report finished work, and finishes what waited for it.
    pub(super) fn progress(&mut self) {
        if self.awaits_device() {
            self.unlocked(S::progress);
        }
        self.service();
    }

    /// Carries out a wait. If `may_wait` is false, it does only what needs no blocking.
    pub(super) fn wait(&mut self, wait: Wait, may_wait: bool) -> Result<(), StorageError> {
        self.ration = None;
        match wait {
            Wait::Nothing => {}
            Wait::Donor(point) => _ = self.wait_for(point),
            Wait::Room => _ = self.drain(),
            Wait::Neighbours(question) => _ = self.unlocked(|_| question.await_answer(PATIENCE)),
            Wait::InFlight if may_wait => self.drain()?,
            Wait::InFlight => {
                self.progress();
                self.release_held_back();
            }
            Wait::Trim if may_wait => self.trim()?,
            Wait::Trim => {
                self.evict_all();
                self.progress();
            }
        }
        // Drop the lock for a moment, so that the owners of adopted memory are dropped and the
        // `on_release` callbacks run. Both may free memory on the device.
        self.unlocked(|_| ());
        Ok(())
    }

    /// Waits for all the submitted work that freed memory is waiting for, and then frees or
    /// releases that memory. Pages may become idle as a result, so the caller must restore the
    /// caps.
    pub(super) fn drain(&mut self) -> Result<(), StorageError> {
        let outcome = self.await_in_flight();
        self.release_held_back();
        outcome
    }

    fn await_in_flight(&mut self) -> Result<(), StorageError> {
        if !self.awaits_device() {
            return Ok(());
        }
        let (mut outcome, mut cannot_wait) = (Ok(()), false);
        for point in self.points_in_flight() {
            match self.wait_for(point) {
                Ok(()) => {}
                Err(StorageError::Unsupported(_)) => cannot_wait = true,
                Err(error) => outcome = Err(error),
            }
        }
        self.progress();
        if cannot_wait && !self.fences.in_capture() {
            self.release_early();
        }
        outcome
    }

    /// Waits for one point. That is `Unsupported` during a capture.
    pub(super) fn wait_for(&mut self, point: Point) -> Result<(), StorageError> {
        let Some(milestone) = self.fence_for(point)? else { return Ok(()) };
        let outcome = self.unlocked(|storage| storage.wait_fence(&milestone.fence));
        self.note_wait(&milestone, outcome)
    }

    /// Waits for the work on dropped imports, and closes them. This cannot be left for later: the
    /// exporting process gets its memory back only then, and this process may never call the
    /// manager again.
    pub(super) fn close_imports(&mut self) {
        while let Some(point) = self.point_before_import()
            && self.wait_for(point).is_ok()
        {
            self.service_within_caps();
        }
    }

    /// Drains, and restores the caps even if that fails.
    pub(super) fn drain_within_caps(&mut self) -> Result<(), StorageError> {
        let drained = self.drain();
        self.restore_caps();
        drained
    }

    /// Releases all that can be released, waiting for the device as needed.
    pub(super) fn trim(&mut self) -> Result<(), StorageError> {
        _ = self.backlog.take_failure();
        self.progress();
        // Blocks in flight come first, because freeing them makes more pages idle.
        let (mut outcome, mut lent) = (self.drain(), None);
        while self.evict_for_trim(&mut lent) {
            outcome = outcome.and(self.drain());
        }
        outcome.and(self.backlog.take_failure())
    }

    /// Like `trim`, and also releases the host frames that no allocation lies in.
    pub(super) fn trim_with_host_frames(&mut self) -> Result<(), StorageError> {
        let trimmed = self.trim();
        if self.evict_host_frames() { trimmed.and(self.trim()) } else { trimmed }
    }
}

/// The async forms of the waits. Each future can be dropped at any `await`, because there it holds
/// no lock and the caps have been restored.
impl<S: ComputeStorage> Shared<S> {
    pub(super) async fn wait_async(&self, wait: Wait) -> Result<(), StorageError> {
        match wait {
            Wait::Nothing => {}
            Wait::Donor(point) => _ = self.wait_for_async(point).await,
            Wait::Room => _ = self.drain_async().await,
            Wait::InFlight => self.drain_async().await?,
            Wait::Trim => self.trim_async().await?,
            Wait::Neighbours(question) => {
                poll_fn(|context| {
                    if question.await_answer(Duration::ZERO) {
                        return Poll::Ready(());
                    }
                    context.waker().wake_by_ref();
                    Poll::Pending
                })
                .await
            }
        }
        Ok(())
    }

    async fn drain_async(&self) -> Result<(), StorageError> {
        let outcome = self.await_in_flight_async().await;
        self.release_held_back();
        outcome
    }

    async fn await_in_flight_async(&self) -> Result<(), StorageError> {
        let points = {
            let mut central = self.lock();
            central.restore_caps();
            if central.awaits_device() { central.points_in_flight() } else { return Ok(()) }
        };
        let mut outcome = Ok(());
        for point in points {
            match self.wait_for_async(point).await {
                Ok(()) | Err(StorageError::Unsupported(_)) => {}
                Err(error) => outcome = Err(error),
            }
        }
        let mut central = self.lock();
        central.progress();
        central.restore_caps();
        outcome
    }

    async fn wait_for_async(&self, point: Point) -> Result<(), StorageError> {
        let Some(milestone) = self.lock().fence_for(point)? else { return Ok(()) };
        let outcome = poll_fn(|context| self.storage.await_fence(&milestone.fence, context)).await;
        self.lock().note_wait(&milestone, outcome)
    }

    pub(super) async fn trim_async(&self) -> Result<(), StorageError> {
        _ = self.lock().backlog.take_failure();
        self.lock().progress();
        let (mut outcome, mut lent) = (self.drain_async().await, None);
        while self.lock().evict_for_trim(&mut lent) {
            outcome = outcome.and(self.drain_async().await);
        }
        outcome.and(self.lock().backlog.take_failure())
    }
}
