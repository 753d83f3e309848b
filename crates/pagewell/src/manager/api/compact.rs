//! Runs the rounds of a compaction.

use super::MemoryManagement;
use super::release::release;
use crate::error::Error;
use crate::manager::central::Round;
use crate::storage::{ComputeStorage, MemoryKind, StorageError};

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

/// Each round empties pages, so few are needed; this bounds the work if other threads interfere.
const MAX_ROUNDS: usize = 64;

impl<S: ComputeStorage> MemoryManagement<S> {
    /// Moves allocations out of the sparse pages of sliced pools, copying at most `budget` bytes in
    /// stream order, and releases those pools' empty pages. It waits for its copies.
    ///
    /// Handles stay valid. An allocation stays where it is if it is bound, exported, in a locked
    /// page, in an open scope or used on another stream.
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
        let (before, instances) = {
            let mut central = self.shared().lock();
            central.progress();
            central.restore_caps();
            (central.reserved, central.compactable())
        };
        for (lane, pool) in instances {
            for _ in 0..MAX_ROUNDS {
                let mut central = self.shared().lock();
                if central.captures > 0 {
                    return Err(Error::InvalidState(
                        "memory cannot be compacted during a graph capture",
                    ));
                }
                central.sample();
                let Some(round) =
                    central.plan_round(lane, pool, budget.saturating_sub(done.bytes_copied))
                else {
                    break;
                };
                drop(central);
                self.run_round(round, &mut done)?;
            }
            let mut central = self.shared().lock();
            central.give_up_cached(lane, pool);
            central.drain_within_caps()?;
        }
        done.bytes_released = before.saturating_sub(self.shared().lock().reserved);
        Ok(done)
    }

    fn run_round(&self, round: Round<S>, done: &mut Compaction) -> Result<(), Error> {
        let stream = self.shared().lock().stream_of(round.lane);
        // SAFETY: the round holds both ends of every copy, and neither has been exported.
        let copied =
            stream.and_then(|stream| Ok(unsafe { self.storage().copy(&stream, &round.copies) }?));
        done.bytes_copied += round.bytes;
        let slots = self.shared().lock().commit_round(round, copied.is_ok());
        for (slot, moved) in slots {
            done.allocations_moved += u64::from(moved);
            release(slot, true);
        }
        self.shared().lock().tend();
        copied
    }
}
