//! What a configuration costs on the traces, and which of two costs is better.

use pagewell::storage::Limits;
use pagewell::{Error, MemoryConfiguration};
use pagewell_trace::{Outcome, Replay, SimDevice, Trace};

/// The exchange rate between driver calls and memory: one call per allocation costs as much as this
/// share of memory. So ten more calls per hundred allocations must save two percent of memory.
const PRICE_OF_CALLS: f64 = 0.2;
/// A host wait counts as this many driver calls, because a wait lets the device's queue run dry.
const CALLS_PER_WAIT: u64 = 10;

#[derive(Clone, Debug)]
pub struct Score {
    /// One for each trace.
    pub outcomes: Vec<Outcome>,
}

impl Score {
    pub fn measure(
        traces: &[(String, Trace)],
        limits: Limits,
        config: &MemoryConfiguration,
    ) -> Result<Self, Error> {
        let replay = |(_, trace): &(String, Trace)| {
            Replay::new(trace)
                .timed_passes(0)
                .run(&mut SimDevice::with_limits(limits), config.clone())
        };
        Ok(Self { outcomes: traces.iter().map(replay).collect::<Result<_, _>>()? })
    }

    pub fn total(&self, figure: fn(&Outcome) -> u64) -> u64 {
        self.outcomes.iter().map(figure).sum()
    }

    pub fn failed(&self) -> u64 {
        self.total(|outcome| outcome.failed_allocs)
    }

    pub fn calls(&self) -> u64 {
        self.total(|outcome| outcome.storage_calls)
    }

    pub fn allocs(&self) -> u64 {
        self.total(|outcome| outcome.allocs)
    }

    /// The logarithm of the geometric mean of the reserved peaks.
    pub fn memory(&self) -> f64 {
        let logarithm = |outcome: &Outcome| (outcome.peak_reserved_bytes.max(1) as f64).ln();
        self.outcomes.iter().map(logarithm).sum::<f64>() / self.outcomes.len() as f64
    }
}

/// What a result must reach before memory is traded against calls.
#[derive(Clone, Copy, Debug)]
pub struct Goal {
    pub max_calls: u64,
    /// The [`Score::memory`] of the leanest preset.
    pub memory: f64,
}

impl Goal {
    /// Lower is better: refused requests, then calls over the budget, then memory over the goal,
    /// then memory and calls together.
    pub fn rank(&self, score: &Score) -> (u64, u64, f64, f64) {
        let slow = score.calls() + CALLS_PER_WAIT * score.total(|outcome| outcome.host_waits);
        (
            score.failed(),
            score.calls().saturating_sub(self.max_calls),
            (score.memory() - self.memory).max(0.0),
            score.memory() + PRICE_OF_CALLS * slow as f64 / score.allocs().max(1) as f64,
        )
    }

    pub fn prefers(&self, score: &Score, to: &Score) -> bool {
        self.rank(score) < self.rank(to)
    }
}
