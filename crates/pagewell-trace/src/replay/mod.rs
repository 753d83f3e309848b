//! Replays a trace, and measures what it cost.

mod counted;
mod device;
mod player;

use pagewell::{Error, MemoryConfiguration};
use serde::Serialize;

pub use self::counted::{Counted, CountedPage, Counts};
pub use self::device::{Device, HostDevice, SimDevice};
pub use self::player::Player;
use crate::trace::{Event, Trace};

/// What a replay measured. All but `ns_per_event` describe the first, cold pass.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Outcome {
    /// Requests made.
    pub allocs: u64,
    /// Requests refused.
    pub failed_allocs: u64,
    /// Checks of `verify` that failed.
    pub failed_checks: u64,
    /// The peak of requested bytes.
    pub peak_live_bytes: u64,
    /// The peak of physical bytes, counted at the storage.
    pub peak_reserved_bytes: u64,
    /// The peak of the bytes that requests [spilled](MemoryConfiguration::spill) to host memory.
    pub peak_spilled_bytes: u64,
    /// The peak of what the device [really holds](Device::bytes_held), if the device reports that.
    pub peak_held_bytes: Option<u64>,
    /// Physical bytes after the last row.
    pub final_reserved_bytes: u64,
    /// `peak_live_bytes` divided by the peaks of reserved and spilled bytes, or one if nothing was reserved.
    pub efficiency: f64,
    /// Pages created, released, mapped and unmapped, up to the last row.
    pub storage_calls: u64,
    /// The storage calls of each step.
    pub storage_calls_by_step: Vec<u64>,
    /// Times that the manager waited for device work.
    pub host_waits: u64,
    /// Times that the manager made a stream wait for another, on the device.
    pub device_waits: u64,
    /// The time of the first pass outside `step` and `trim` rows, unless it was verified.
    pub cold_ms: Option<f64>,
    /// The mean time of an `alloc` or `free` row in the best of the further passes; zero if there
    /// were none.
    pub ns_per_event: f64,
    /// Why the first refused request was refused.
    #[serde(skip)]
    pub first_failure: Option<Error>,
}

/// How to replay a trace.
#[derive(Clone, Debug)]
#[must_use]
pub struct Replay<'a> {
    trace: &'a Trace,
    verify: bool,
    timed_passes: u32,
}

impl<'a> Replay<'a> {
    /// One cold pass and five timed ones, with no checks.
    pub fn new(trace: &'a Trace) -> Self {
        Self { trace, verify: false, timed_passes: 5 }
    }

    /// Fills every allocation of the first pass, and checks it at each use and before its free.
    pub fn verify(self, verify: bool) -> Self {
        Self { verify, ..self }
    }

    /// Sets how many passes follow the first, on the same manager.
    pub fn timed_passes(self, timed_passes: u32) -> Self {
        Self { timed_passes, ..self }
    }

    /// Replays the trace on a new manager.
    pub fn run<D: Device>(
        &self,
        device: &mut D,
        config: impl Into<MemoryConfiguration>,
    ) -> Result<Outcome, Error> {
        let mut player = Player::new(self.trace, device, config)?;
        player.verify = self.verify;
        let mut outcome = player.finish_first_pass()?;
        let times =
            (0..self.timed_passes).map(|_| player.timed_pass()).collect::<Result<Vec<_>, _>>()?;
        let rows = self
            .trace
            .events()
            .iter()
            .filter(|event| matches!(event, Event::Alloc { .. } | Event::Free { .. }))
            .count();
        if let Some(best) = times.iter().min().filter(|_| rows > 0) {
            outcome.ns_per_event = best.as_nanos() as f64 / rows as f64;
        }
        Ok(outcome)
    }

    /// The least limit under which the device serves every request, in whole mebibytes. It replaces
    /// the limit of `config`, and nothing may spill. It is `None` if a request fails even with no limit.
    ///
    /// It is found by bisection. The trace has run under the limit that is returned, and has failed just
    /// below it. Placement changes with the limit, so a higher one can fail too, though that is rare.
    pub fn least_limit<D: Device>(
        &self,
        device: &mut D,
        config: impl Into<MemoryConfiguration>,
    ) -> Result<Option<u64>, Error> {
        const MIB: u64 = 1 << 20;
        let config = config.into().spill(0);
        let mut peak_under =
            |limit| Player::new(self.trace, device, config.clone())?.peak_under(limit);
        let Some(peak) = peak_under(None)? else { return Ok(None) };
        let (mut fails, mut runs) =
            (self.trace.peak_live_bytes().saturating_sub(1), peak.next_multiple_of(MIB));
        while peak_under(Some(runs))?.is_none() {
            let Some(twice) = runs.max(MIB).checked_mul(2) else { return Ok(None) };
            (fails, runs) = (runs, twice);
        }
        fails -= fails % MIB;
        while runs.saturating_sub(fails) > MIB {
            let limit = fails.midpoint(runs) / MIB * MIB;
            *(if peak_under(Some(limit))?.is_some() { &mut runs } else { &mut fails }) = limit;
        }
        Ok(Some(runs))
    }

    /// Whether the [request that failed](Trace::recorded_failure) in the traced program is served,
    /// along with every request before it, within the room that the program had. That room replaces
    /// the limit of `config`. The result is `None` if no request failed.
    pub fn serves_failure<D: Device>(
        &self,
        device: &mut D,
        config: impl Into<MemoryConfiguration>,
    ) -> Result<Option<bool>, Error> {
        let Some(failure) = self.trace.recorded_failure else { return Ok(None) };
        Player::new(self.trace, device, config)?.serves(failure).map(Some)
    }
}
