//! Runs the rounds of a compaction.

use super::MemoryManagement;
use crate::error::Error;
use crate::fences::Point;
use crate::manager::central::Central;
use crate::storage::{ComputeStorage, MemoryKind, StorageError};
use crate::stream::{CompactionPlan, Round};

/// What [`compact`](MemoryManagement::compact) did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Compaction {
    /// Allocations moved.
    pub allocations_moved: u64,
    /// Bytes copied.
    pub bytes_copied: u64,
    /// The fall in reserved bytes.
    pub bytes_released: u64,
}

/// Every round empties some pages, so few rounds are needed. The bound matters only when other
/// threads keep filling pages again.
const MAX_ROUNDS: usize = 64;

impl<S: ComputeStorage> MemoryManagement<S> {
    /// Moves allocations out of the sparse pages of sliced pools, and releases the empty pages of
    /// those pools. It copies at most `budget` bytes, in stream order, and waits for the copies.
    ///
    /// Handles stay valid. An allocation stays where it is if it is bound, exported, in a locked
    /// page, in an open scope or used on another stream, or if it is used during its copy.
    ///
    /// # Errors
    ///
    /// [`Error::Storage`] if the storage cannot copy, and [`Error::InvalidState`] during a graph
    /// capture.
    pub fn compact(&self, budget: u64) -> Result<Compaction, Error> {
        if !self.storage().limits(MemoryKind::DEFAULT)?.can_copy {
            return Err(StorageError::Unsupported("copying bytes").into());
        }
        let mut done = Compaction::default();
        let before = {
            let mut central = self.shared().lock();
            central.sleep.check_awake()?;
            central.progress();
            central.restore_caps();
            central.device.budget.total().reserved
        };
        let instances = self.shared().lock().compactable();
        for (lane, pool) in instances {
            for _ in 0..MAX_ROUNDS {
                if !self.run_round(
                    lane,
                    pool,
                    budget.saturating_sub(done.bytes_copied),
                    &mut done,
                )? {
                    break;
                }
            }
            let mut central = self.shared().lock();
            evict_cached(&mut central, pool);
            central.drain_within_caps()?;
        }
        done.bytes_released =
            before.saturating_sub(self.shared().lock().device.budget.total().reserved);
        Ok(done)
    }

    /// Plans, copies and commits one round of moves. Returns false if there was nothing to move, or
    /// the lane's stream is retired.
    fn run_round(
        &self,
        lane: u32,
        pool: usize,
        budget: u64,
        done: &mut Compaction,
    ) -> Result<bool, Error> {
        let shared = self.shared();
        evict_cached(&mut shared.lock(), pool);
        let copying = shared.copying.lock();
        let mut central = shared.lock();
        central.sleep.check_awake()?;
        if central.fences.in_capture() {
            return Err(Error::InvalidState("memory cannot be compacted during a graph capture"));
        }
        let Some(stream) = central.fences.stream(lane).cloned() else { return Ok(false) };
        let Some(round) = plan_round(&mut central, lane, pool, budget) else { return Ok(false) };
        drop(central);
        // SAFETY: the round holds both ends of every copy, and neither has been exported.
        let copied = shared.submit(lane, &stream, |storage, stream| unsafe {
            storage.copy(stream, &round.copies)
        });
        drop(copying);
        done.bytes_copied += round.bytes;
        let copied = copied.and_then(|()| self.finish_copies(lane));
        done.allocations_moved +=
            shared.lanes[lane].lock().compactor().commit_round(&round, copied == Ok(true));
        drop(round);
        shared.lock().service_within_caps();
        Ok(copied?)
    }

    /// Waits for a round's copies. The wait is needed because any stream may use an allocation as
    /// soon as a binding gives its new location. Returns false if the moves must be abandoned, for
    /// example because a capture has begun meanwhile.
    fn finish_copies(&self, lane: u32) -> Result<bool, StorageError> {
        let mut central = self.shared().lock();
        let after = Point { lane, tick: central.lanes[lane].lock().stock.next_tick() };
        match central.wait_for(after) {
            // A browser cannot block. With only one stream it need not, because later work runs
            // after the copies anyway.
            Err(StorageError::Unsupported(_)) => {
                Ok(central.lane_count() == 1 && !central.fences.in_capture())
            }
            waited => waited.map(|()| true),
        }
    }
}

fn evict_cached<S: ComputeStorage>(central: &mut Central<S>, pool: usize) {
    if !central.fences.in_capture() {
        let pages = central.oldest_idle([pool], u64::MAX, |idle| !idle.preallocated);
        central.evict(pages);
    }
}

fn plan_round<S: ComputeStorage>(
    central: &mut Central<S>,
    lane: u32,
    pool: usize,
    budget: u64,
) -> Option<Round<S::Resource>> {
    let largest_page = central.largest_new_page(pool);
    let plan = central.lanes[lane].lock().compactor().plan_round(pool, budget, largest_page);
    match plan {
        CompactionPlan::Ready(round) => Some(round),
        CompactionPlan::NeedsPage(pages, size) => {
            let (backing, device, _) = central.backing(pool);
            backing.add_free(device, lane, size, false).ok()?;
            central.lanes[lane].lock().compactor().plan_to_empty(pool, &pages)
        }
        CompactionPlan::Nothing => None,
    }
}
