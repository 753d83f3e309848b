//! What the idle thread does to the manager. It works in short steps, each under the central lock, and
//! never waits for the device's work.

use alloc::vec::Vec;
use std::thread;

use crate::backing::{Idle, Spec};
use crate::fences::Point;
use crate::manager::central::Central;
use crate::manager::shared::Shared;
use crate::policy::{Pauses, Traffic};
use crate::storage::ComputeStorage;

/// The pages that one step releases, which bounds how long it can hold up a miss.
const PAGES_IN_A_STEP: usize = 32;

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
        let figures =
            |central: &mut Central<S>| (central.traffic(), central.device.budget.total().reserved);
        let (traffic, before) = figures(&mut self.lock());
        if pauses.look(traffic, before) && self.lock().has_spare_memory() {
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
            // Work that cannot be fenced cannot be watched, so there only the traffic decides.
            let fences = &mut central.fences;
            watch.work.retain(|&point| !fences.passed(point) && fences.milestone(point).is_ok());
            watch.is_done = watch.work.is_empty();
            (is_quiet && was_done).then_some(traffic)
        };
        if !self.lock().has_spare_memory() {
            return true;
        }
        let Some(traffic) = self.step(step).flatten() else { return false };
        self.give_back(traffic, |spec| self.storage.device_id(spec.kind).is_some());
        true
    }

    /// Releases the idle pages whose work is done, in the pools for which `admit` is true. It stops
    /// as soon as the traffic is no longer `traffic`. What could not be released stays cached.
    fn give_back(&self, traffic: Traffic, admit: impl Fn(&Spec) -> bool) {
        self.storage.progress();
        let list = |central: &mut Central<S>| {
            central.ration_releases();
            central.service_within_caps();
            let pools = central.pools_swept_when_idle(&admit);
            central.oldest_idle(pools, u64::MAX, |idle| !idle.preallocated)
        };
        let release = |pages: &[Idle]| {
            thread::yield_now();
            self.step(|central| (central.traffic() == traffic).then(|| central.release_now(pages)))?
        };
        let mut swept = 0;
        // A loan that goes back may leave its page idle, so look again after any success.
        while let Some(pages) = self.step(list)
            && let count @ 1.. = pages.chunks(PAGES_IN_A_STEP).map_while(release).sum::<u64>()
        {
            swept += count;
        }
        if swept > 0 {
            self.lock().note_sweep(swept);
        }
    }

    /// Runs `work` under the central lock, within what the storage allows a thread that the program
    /// does not know of. Returns `None`, and does not run it, during a capture or a sleep.
    fn step<T>(&self, work: impl FnOnce(&mut Central<S>) -> T) -> Option<T> {
        let central = &mut *self.lock();
        if central.closed || central.fences.in_capture() || central.sleep.check_awake().is_err() {
            return None;
        }
        let (mut work, mut outcome) = (Some(work), None);
        self.storage.in_background(&mut || {
            central.may_block = false;
            outcome = work.take().map(|work| work(central));
            central.may_block = true;
        });
        outcome
    }
}

impl<S: ComputeStorage> Central<S> {
    /// Evicts pages, and takes back those that cannot be released at once. Returns how many went.
    fn release_now(&mut self, pages: &[Idle]) -> u64 {
        let first = self.backlog.next_sequence();
        let evicted = self.evict(pages.to_vec());
        let kept = self.all_pools().map(|pool| self.take_back_since(pool, first)).sum();
        self.restore_caps();
        evicted.saturating_sub(kept)
    }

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
