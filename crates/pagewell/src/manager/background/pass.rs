//! What the idle thread does to the manager. It never waits for the device's work, and it releases
//! the central lock after each ration of releases.

use alloc::vec::Vec;
use core::time::Duration;
use std::thread;

use crate::backing::Spec;
use crate::fences::Point;
use crate::manager::central::Central;
use crate::manager::shared::Shared;
use crate::policy::{Pauses, Traffic};
use crate::storage::{ComputeStorage, MemoryKind};

/// How long a fence is given to pass on a device that has no work.
const IDLE_FENCE: Duration = Duration::from_millis(2);

/// What the thread has seen of the program since a neighbour asked.
#[derive(Default)]
pub(super) struct Watch {
    traffic: Option<Traffic>,
    /// The work that had been submitted when `traffic` was first seen, and whether it has been seen
    /// to be done.
    work: Vec<Point>,
    is_done: bool,
}

impl<S: ComputeStorage> Shared<S> {
    /// One of the thread's regular looks at the program.
    pub(super) fn look(&self, pauses: &mut Pauses) {
        let figures = |central: &mut Central<S>| {
            (central.traffic(), central.device.budget.total().reserved, central.has_spare_memory())
        };
        let (traffic, before, has_spare_memory) = figures(&mut self.lock());
        if pauses.look(traffic, before) && has_spare_memory {
            self.give_back(traffic, |_| true);
            pauses.note_release(before, self.lock().device.budget.total().reserved);
        }
    }

    /// Gives the device's cached memory up, if the program has been idle since the last call. Returns
    /// true if it did, or if there is nothing to give.
    pub(super) fn try_to_answer(&self, watch: &mut Watch) -> bool {
        self.storage.progress();
        let was_done = core::mem::take(&mut watch.is_done);
        let step = |central: &mut Central<S>| {
            let traffic = central.traffic();
            let is_quiet = watch.traffic.replace(traffic) == Some(traffic);
            if !is_quiet {
                watch.work = central.lanes.present_points(None);
            }
            // Without fences the work cannot be watched, so only the traffic decides.
            watch.work.retain(|&point| central.fences.may_record && !central.fences.passed(point));
            watch.is_done = watch.work.is_empty();
            (is_quiet && was_done).then_some(traffic)
        };
        if !self.lock().has_spare_memory() {
            return true;
        }
        let Some(traffic) = self.step(false, step).flatten() else { return false };
        self.give_back(traffic, |spec| self.storage.device_id(spec.kind).is_some());
        true
    }

    /// Releases the idle pages whose work is done, in the pools for which `admit` is true. It stops
    /// as soon as the traffic is no longer `traffic`. What could not be released stays cached.
    fn give_back(&self, traffic: Traffic, admit: impl Fn(&Spec) -> bool) {
        self.storage.progress();
        let limits = self.storage.limits(MemoryKind::DEFAULT);
        let may_block = limits.is_ok_and(|limits| !limits.release_blocks) || self.device_is_idle();
        let (first, mut evicted) = (self.lock().backlog.next_sequence(), 0);
        let mut round = |central: &mut Central<S>| {
            if central.traffic() != traffic {
                return false;
            }
            central.ration_releases();
            central.service();
            let pools = central.pools_swept_when_idle(&admit);
            // A loan that goes back may leave its page idle.
            while let pages = central.oldest_idle(pools.clone(), u64::MAX, |it| !it.preallocated)
                && let count @ 1.. = central.evict(pages)
            {
                evicted += count;
            }
            central.has_spent_ration()
        };
        while self.step(may_block, &mut round) == Some(true) {
            thread::yield_now();
        }
        self.step(may_block, |central| {
            let kept = central.all_pools().map(|pool| central.take_back_since(pool, first)).sum();
            central.restore_caps();
            let swept = evicted.saturating_sub(kept);
            if swept > 0 {
                central.note_sweep(swept);
            }
        });
    }

    /// Whether the device has no work, so that a release which waits for all work returns at once.
    fn device_is_idle(&self) -> bool {
        let record = |central: &mut Central<S>| {
            central.fences.may_record.then(|| self.storage.record_device_fence().ok())?
        };
        let Some(fence) = self.step(false, record).flatten() else { return false };
        thread::sleep(IDLE_FENCE);
        self.storage.poll_fence(&fence) == Ok(true)
    }

    /// Runs `work` under the central lock, within what the storage allows a thread that the program
    /// does not know of. Returns `None`, and does not run it, during a capture or a sleep.
    fn step<T>(&self, may_block: bool, work: impl FnOnce(&mut Central<S>) -> T) -> Option<T> {
        let central = &mut *self.lock();
        if central.fences.in_capture() || central.sleep.check_awake().is_err() {
            return None;
        }
        let (mut work, mut outcome) = (Some(work), None);
        self.storage.in_background(&mut |may_record| {
            (central.fences.may_record, central.may_block) = (may_record, may_block);
            outcome = work.take().map(|work| work(central));
            (central.fences.may_record, central.may_block) = (true, true);
        });
        outcome
    }
}

impl<S: ComputeStorage> Central<S> {
    /// Whether anything is cached, or may be once the device has finished its work.
    fn has_spare_memory(&mut self) -> bool {
        let pools = self.pools_swept_when_idle(|_| true);
        !self.oldest_idle(pools, 1, |idle| !idle.preallocated).is_empty() || self.awaits_device()
    }

    fn pools_swept_when_idle(&self, admit: impl Fn(&Spec) -> bool) -> Vec<usize> {
        let is_swept = |spec: &&Spec| {
            spec.plan.is_none_or(|plan| !self.plans[plan].is_never_swept) && admit(spec)
        };
        self.pools.specs().iter().filter(is_swept).map(|spec| spec.number).collect()
    }
}
