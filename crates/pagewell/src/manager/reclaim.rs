//! What happens after memory has been refused.

use alloc::boxed::Box;
use alloc::vec::Vec;

use super::neighbours::Question;
use super::pressure::InCallback;
use super::shared::Locked;
use super::wait::Wait;
use crate::backing::{ADOPTED, Refusal};
use crate::error::{Error, OutOfMemory};
use crate::policy::Traffic;
use crate::request::Request;
use crate::storage::{ComputeStorage, Limits};
use crate::sync::Arc;

/// The most times that a request is retried, either because other threads took the memory that it
/// had reclaimed, or because the pressure callbacks freed something.
const MAX_REPEATS: u32 = 256;

/// The last remedy that a request has tried.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    NotRefused,
    /// It has waited for what is in flight.
    Drained,
    /// The request has released the cache. The value is the traffic at that time, or `None` if it
    /// can no longer show whether other threads have been active.
    Trimmed(Option<Traffic>),
}

/// How far a request has got with host memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Spill {
    #[default]
    NotAllowed,
    Allowed,
    Due,
    Refused,
}

/// How far a request has got with the remedies for being refused.
#[derive(Debug, Default)]
pub(super) struct Reclaim {
    stage: Stage,
    repeats: u32,
    /// The pressure callbacks have been called, and freed nothing.
    runtime_is_spent: bool,
    /// The question to the neighbours, once the request has found some to ask.
    question: Option<Arc<Question>>,
    spill: Spill,
}

impl Reclaim {
    pub(super) fn new(can_spill: bool) -> Self {
        Self {
            spill: if can_spill { Spill::Allowed } else { Spill::NotAllowed },
            ..Self::default()
        }
    }

    pub(super) fn is_spilling(&self) -> bool {
        self.spill == Spill::Due
    }

    /// The bytes that the live allocations and the request could have in host memory.
    fn room_on_host<S: ComputeStorage>(&self, central: &Locked<'_, S>) -> u64 {
        let more = if self.spill == Spill::NotAllowed { 0 } else { central.device.spill.room() };
        central.device.budget.total().spilled.saturating_add(more)
    }

    pub(super) fn has_trimmed(&self) -> bool {
        matches!(self.stage, Stage::Trimmed(_))
    }

    /// Forgets the recorded traffic. The request has reserved and freed a block itself, so a change
    /// in the traffic would not mean that other threads were active.
    pub(super) fn disregard_traffic(&mut self) {
        if self.has_trimmed() {
            self.stage = Stage::Trimmed(None);
        }
    }

    /// Predicts whether the limit or the storage would refuse a request even if all memory that is
    /// not live were released.
    pub(super) fn foresee<S: ComputeStorage>(
        &self,
        central: &mut Locked<'_, S>,
        request: &Request<'_>,
    ) -> Option<Refusal> {
        let needed = central.tally(None).live.footprint().saturating_add(request.size);
        let held = central.device.budget.total().reserved;
        let lacking = needed.saturating_sub(held).saturating_sub(self.room_on_host(central));
        if lacking > central.device.budget.room() {
            return Some(Refusal::Limit);
        }
        // Dropped adopted memory is not in the accounts, but its release will free room on the
        // device. So make no prediction while some is waiting.
        let mut adopted = central
            .backlog
            .blocks(ADOPTED, None)
            .chain(central.backlog.releases(ADOPTED..ADOPTED + 1));
        let limits = central
            .shared
            .storage
            .limits(request.kind)
            .ok()
            .filter(|_| adopted.next().is_none())?;
        drop(adopted);
        (self.device_is_too_small(central, request, &limits)
            || central.device.lacks(request.kind, &limits, lacking))
        .then_some(Refusal::Storage)
    }

    /// Chooses the next remedy for a refused request, and returns what to wait for before retrying.
    /// The remedies are, in order:
    ///
    /// - Wait for the freed memory that is still in flight.
    /// - Release the whole cache.
    /// - If the device has refused, and the request `may_wait`, ask the neighbours for their caches.
    /// - Call the pressure callbacks, repeatedly for as long as they free something.
    /// - Under `spill`, take host memory.
    ///
    /// After those, the request fails. A request that could not fit beside the live allocations
    /// skips the first two, so the cache is kept. While earlier requests are living in host memory, the
    /// neighbours have been asked lately, so they come last.
    pub(super) fn next_remedy<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
        request: &Request<'_>,
        refusal: Refusal,
        may_wait: bool,
    ) -> Result<Wait, Error> {
        if let Refusal::Fatal(error) = refusal {
            return Err(error);
        }
        // Adopted memory is freed by its owner's drop, which runs only once the lock is released.
        if !central.device.notices.owners.is_empty() && self.repeat() {
            return Ok(Wait::Nothing);
        }
        event!(central.device, "reclaim: {:?} for a request of {}", self.stage, request.size);
        if self.spill == Spill::Due {
            // The attempt has taken what was left of the device, which a trim gives back.
            (self.spill, self.stage) = (Spill::Refused, Stage::Drained);
        }
        let stage = self.stage;
        if stage == Stage::NotRefused {
            central.device.activity.reclaims += 1;
            self.stage = Stage::Drained;
        }
        let certain = self.foresee(central, request);
        let is_hopeless = certain.is_some();
        match stage {
            _ if is_hopeless => {}
            Stage::NotRefused => return Ok(Wait::InFlight),
            Stage::Drained => return Ok(self.trim(central, request)),
            // A trim drops the lock, so other threads may have taken the room and cached it.
            Stage::Trimmed(then) => {
                if then.is_some_and(|then| then != central.traffic())
                    && has_loose_memory(central)
                    && self.repeat()
                {
                    return Ok(self.trim(central, request));
                }
            }
        }
        let by_storage = matches!(certain.unwrap_or(refusal), Refusal::Storage);
        let has_asked = self.question.is_some();
        let asks_last = self.spill == Spill::Allowed && !is_hopeless && central.has_live_spills();
        if by_storage
            && may_wait
            && (has_asked || !asks_last)
            && let Some(question) = self.open_question(central, request)
        {
            if self.spill == Spill::Refused && !has_asked {
                self.spill = Spill::Allowed;
            }
            return Ok(Wait::Neighbours(question));
        }
        let report =
            |central: &mut Locked<'_, S>| out_of_memory(central, request, by_storage, is_hopeless);
        if !self.runtime_is_spent && self.repeat() && self.call_runtime(central, report) {
            self.stage = Stage::Drained;
            return Ok(Wait::Nothing);
        } else if self.spill == Spill::Allowed && !is_hopeless {
            self.spill = Spill::Due;
            return Ok(Wait::Nothing);
        }
        Err(Error::OutOfMemory(Box::new(report(central))))
    }

    /// Asks the neighbours unless that has been done, and returns the question while it is open.
    fn open_question<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
        request: &Request<'_>,
    ) -> Option<Arc<Question>> {
        let limits = central.shared.storage.limits(request.kind).ok()?;
        if self.question.is_none() && !self.device_is_too_small(central, request, &limits) {
            self.question = central.shared.ask_neighbours(request.kind).map(Arc::new);
        }
        self.question.clone().filter(|question| question.is_open())
    }

    fn repeat(&mut self) -> bool {
        self.repeats += 1;
        self.repeats <= MAX_REPEATS
    }

    fn trim<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
        request: &Request<'_>,
    ) -> Wait {
        self.stage = Stage::Trimmed(Some(central.traffic()));
        // During a capture nothing could be released, so the cache is better kept.
        if central.fences.in_capture() {
            return Wait::InFlight;
        }
        if self.spill == Spill::Allowed && central.has_live_spills() {
            // A program that spills is refused again and again. Its pool uses its own idle frames
            // anyway, so spare it the cost of releasing and creating them each time.
            let is_other = |pool: &usize| {
                let spec = &central.pools.specs()[*pool];
                !spec.is_virtual() || (spec.kind, spec.lifetime) != (request.kind, request.lifetime)
            };
            let others: Vec<usize> = central.all_pools().filter(is_other).collect();
            let pages = central.oldest_idle(others, u64::MAX, |_| true);
            central.evict(pages);
            return Wait::InFlight;
        }
        Wait::Trim
    }

    /// Calls the pressure callbacks, and returns true. It returns false if there are none, or if
    /// this reserve was made from inside one.
    fn call_runtime<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
        report: impl FnOnce(&mut Locked<'_, S>) -> OutOfMemory,
    ) -> bool {
        let callbacks = central.shared.on_pressure.lock().clone();
        let Some(inside) = InCallback::enter(central.shared).filter(|_| !callbacks.is_empty())
        else {
            return false;
        };
        let (report, frees) = (report(central), central.tally(None).frees());
        central.unlocked(|_| callbacks.iter().for_each(|callback| callback(&report)));
        drop(inside);
        self.runtime_is_spent = central.tally(None).frees() == frees;
        true
    }

    /// Calls `attempt` until it succeeds or no remedy is left. The second argument of `attempt` is
    /// true once it has been refused.
    pub(super) fn retry<S: ComputeStorage, T>(
        central: &mut Locked<'_, S>,
        request: &Request<'_>,
        mut attempt: impl FnMut(&mut Locked<'_, S>, bool) -> Result<T, Refusal>,
    ) -> Result<T, Error> {
        let mut reclaim = Self::default();
        loop {
            let wait = match attempt(central, reclaim.stage != Stage::NotRefused) {
                Ok(value) => return Ok(value),
                Err(refusal) => reclaim.next_remedy(central, request, refusal, true)?,
            };
            central.wait(wait, true)?;
        }
    }

    /// Whether the request would not fit beside the live allocations on a device that held nothing else.
    fn device_is_too_small<S: ComputeStorage>(
        &self,
        central: &mut Locked<'_, S>,
        request: &Request<'_>,
        limits: &Limits,
    ) -> bool {
        // Count only this kind, since other kinds, such as pinned memory, may not be on the device.
        let alike: Vec<usize> = central.pools.of_kind(request.kind).collect();
        let live = alike.into_iter().map(|pool| central.tally(Some(pool)).live.footprint());
        let needed = live.sum::<u64>().saturating_add(request.size);
        limits.capacity.is_some_and(|all| needed.saturating_sub(self.room_on_host(central)) > all)
    }
}

/// Whether some memory is cached or in flight, and could be released.
fn has_loose_memory<S: ComputeStorage>(central: &mut Locked<'_, S>) -> bool {
    let usage = central.view().counters(None);
    !central.fences.in_capture()
        && usage.bytes_cached + usage.bytes_preallocated + usage.bytes_pending > 0
}

fn out_of_memory<S: ComputeStorage>(
    central: &mut Locked<'_, S>,
    request: &Request<'_>,
    by_storage: bool,
    is_hopeless: bool,
) -> OutOfMemory {
    // The request may have left more cached than a cap allows. Restore the caps first, so that the
    // report shows what is held when the call returns.
    central.note_miss(request.stream.lane);
    central.restore_caps();
    let limits = central.shared.storage.limits(request.kind).ok();
    let mut report = central.view().out_of_memory(request.size, request.kind, by_storage);
    if is_hopeless {
        return report.beyond_all_that_is_free();
    } else if central.fences.in_capture() {
        return report.in_capture();
    }
    if report.is_in_pieces() {
        let gain = |(lane, pool): (u32, usize)| {
            central.lanes[lane]
                .lock()
                .compactor()
                .compactable_bytes(pool, central.largest_new_page(pool))
        };
        let gain = central.compactable().into_iter().map(gain).sum();
        let ask = central.shared.router.route(request).and_then(|route| route.ask(request));
        let can_compact = ask.is_some_and(|ask| {
            central.lanes[ask.lane]
                .lock_untracked()
                .stock
                .instance(ask.pool)
                .is_some_and(|it| it.pool.can_compact())
        });
        // Frames come in whole granules, so some of the gain may go to rounding.
        let rounding = limits.and_then(|limits| limits.granularity).unwrap_or(0);
        report.set_compaction(gain, can_compact, rounding);
    }
    report
}
