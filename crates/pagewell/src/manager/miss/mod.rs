//! Serves a request that has missed, by trying a list of steps from the cheapest to the dearest.

/// Returns the result of `$step` from the enclosing function, unless it is `Step::Passed`.
macro_rules! unless_passed {
    ($step:expr) => {
        match $step? {
            Step::Passed => {}
            step => return Ok(step),
        }
    };
}

mod means;
mod other_pools;
mod spill;
mod steps;

use crate::backing::Refusal;
use crate::error::Error;
use crate::manager::reclaim::Reclaim;
use crate::manager::shared::Locked;
use crate::manager::wait::Wait;
use crate::policy::Cost;
use crate::request::Request;
use crate::storage::ComputeStorage;
use crate::stream::{Allocation, Ask};

/// What a miss may do in order to get memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Urgency {
    /// The miss takes only memory whose work is done, and otherwise grows the pool.
    Calm,
    /// The miss may make a stream or the host wait, in order to avoid growing.
    Frugal,
    /// Memory has been refused, so any means will do.
    Refused,
}

/// What a step did.
pub(super) enum Step<R> {
    Served(Allocation<R>),
    /// The step changed what is free, so the list of steps starts again.
    Changed,
    /// The caller must wait for this, and the list of steps then starts again.
    Waits(Wait),
    /// The step could not help, so the next one is tried.
    Passed,
}

type Stepped<S> = Result<Step<<S as ComputeStorage>::Resource>, Refusal>;

/// How far a miss has got.
pub(super) enum Progress<R> {
    Served(Allocation<R>),
    Waits(Wait),
}

pub(super) struct Miss<'a> {
    ask: Ask<'a>,
    urgency: Urgency,
    /// The caller lets the host wait.
    may_wait: bool,
    /// Its stream can be made to wait for another. That is assumed until it has failed.
    can_order: bool,
    /// It has found free memory that work still touches.
    has_seen_busy: bool,
    has_grown: bool,
    /// How often the host has waited since the last refusal.
    waits: u32,
    pub(super) reclaim: Reclaim,
}

impl<'a> Miss<'a> {
    /// The first step that serves the request ends the miss.
    fn run_steps<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
    ) -> Result<Progress<S::Resource>, Refusal> {
        let steps = [
            Self::use_free_memory,
            Self::grow_within_target,
            Self::use_finished_memory,
            Self::use_busy_memory,
            Self::rearrange,
            Self::make_room,
            Self::grow,
        ];
        loop {
            for step in steps {
                match step(self, central)? {
                    Step::Served(allocation) => return Ok(Progress::Served(allocation)),
                    Step::Waits(wait) => {
                        self.waits += 1;
                        return Ok(Progress::Waits(wait));
                    }
                    Step::Changed => break,
                    Step::Passed => {}
                }
            }
        }
    }
}

/// The beginning of a miss, and what it does when memory is refused.
impl<'a> Miss<'a> {
    fn new(ask: Ask<'a>, urgency: Urgency, may_wait: bool, reclaim: Reclaim) -> Self {
        Self {
            ask,
            urgency,
            may_wait,
            can_order: true,
            has_seen_busy: false,
            has_grown: false,
            waits: 0,
            reclaim,
        }
    }

    /// Routes a request, or says that it can never fit.
    pub(super) fn begin<S: ComputeStorage>(
        central: &mut Locked<'_, S>,
        request: &'a Request<'a>,
        may_wait: bool,
    ) -> Result<Self, Error> {
        central.sleep.check_awake()?;
        let (route, limit) = (central.route(request)?, central.device.budget.limit());
        let specs = central.pools.specs();
        let ask = route.ask(request).filter(|ask| ask.size <= specs[ask.pool].largest(limit));
        let ask = ask.ok_or_else(|| Error::TooLarge {
            requested: request.size,
            largest: route.largest_like(request, specs, limit),
        })?;
        let urgency =
            if specs[ask.pool].waits_to_save_memory { Urgency::Frugal } else { Urgency::Calm };
        central.add_instance(ask.lane, ask.pool)?;
        central.ration_releases();
        // A lane that makes few reserves seldom reaches its visit, so also check for a due pass
        // here.
        if central.lane_count() > 1 {
            central.run_passes(false);
        }
        let reclaim = Reclaim::new(central.pools.specs()[ask.pool].spill > 0);
        let miss = Self::new(ask, urgency, may_wait, reclaim);
        // Only a calm miss raises the slack. A pool that waits in order to hold less memory has
        // accepted the cost of its misses.
        if urgency == Urgency::Calm {
            miss.pay(central, Cost::Miss);
        }
        Ok(miss)
    }

    pub(super) fn has_grown(&self) -> bool {
        self.has_grown
    }

    /// Takes a miss as far as it can go without waiting.
    pub(super) fn advance<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
    ) -> Result<Progress<S::Resource>, Error> {
        // Another thread, or a callback, may have retired the stream or begun a sleep.
        central.check_stream(self.ask.request.stream)?;
        central.sleep.check_awake()?;
        let mut outcome = self.run_steps(central);
        if self.urgency == Urgency::Calm
            && matches!(outcome, Err(Refusal::Limit | Refusal::Storage))
        {
            self.urgency = Urgency::Frugal;
            outcome = self.run_steps(central);
        }
        let progress = outcome
            .or_else(|refusal| self.try_plain_pages(central, refusal))
            .or_else(|refusal| self.try_other_pools(central, refusal))
            .or_else(|refusal| self.try_host_memory(central, refusal))
            .or_else(|refusal| self.refuse(central, refusal).map(Progress::Waits));
        central.note_miss(self.ask.lane);
        progress
    }

    /// Finds the next remedy for a refusal, and starts the miss afresh.
    pub(super) fn refuse<S: ComputeStorage>(
        &mut self,
        central: &mut Locked<'_, S>,
        refusal: Refusal,
    ) -> Result<Wait, Error> {
        let wait = self.reclaim.next_remedy(central, self.ask.request, refusal, self.may_wait)?;
        *self = Self::new(
            self.ask,
            Urgency::Refused,
            self.may_wait,
            core::mem::take(&mut self.reclaim),
        );
        Ok(wait)
    }
}
