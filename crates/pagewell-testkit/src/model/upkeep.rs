//! The operations on the manager as a whole: trims, caps and its end.

use pagewell::Error;

use super::state::Model;
use crate::failure::{Checked, ensure};
use crate::reach::Reach;
use crate::sequence::op::Op;

/// In an operation, the largest size stands for no cap at all.
fn cap(op: &Op) -> Option<u64> {
    Some(op.size).filter(|&size| size != u64::MAX)
}

impl Model {
    pub(super) fn trim(&mut self, awaits: u64) -> Checked {
        let Some(memory) = &self.memory else { return Ok(()) };
        let outcome = match awaits {
            0 => Some(memory.trim()),
            _ => self.drive(awaits, memory.trim_async())?,
        };
        let Some(outcome) = outcome else { return Ok(()) };
        if !self.tolerate(outcome)? || self.faulted() || self.recording.is_some() {
            return Ok(());
        }
        let usage = memory.usage().total;
        ensure!(usage.bytes_cached + usage.bytes_preallocated == 0, "a trim left pages: {usage:?}");
        if self.graphs.is_empty() && self.encoders.iter().all(Option::is_none) {
            ensure!(usage.bytes_pending == 0, "a trim left bytes waiting: {usage:?}");
            let nothing_kept = self.allocations.is_empty() && self.locks.is_empty() && !self.asleep;
            ensure!(!nothing_kept || self.storage.state().objects == 0, "a trim left {usage:?}");
        }
        Ok(())
    }

    pub(super) fn set_max_cached(&mut self, op: &Op) -> Checked {
        let Some(memory) = &self.memory else { return Ok(()) };
        self.max_cached = cap(op);
        self.tolerate(memory.set_max_cached(cap(op))).map(drop)
    }

    pub(super) fn set_limit(&mut self, op: &Op) -> Checked {
        let Some(memory) = &self.memory else { return Ok(()) };
        self.limit = cap(op);
        if self.tolerate(memory.set_limit(cap(op)))? && !self.faulted() && self.recording.is_none()
        {
            let usage = memory.usage().total;
            let spare = usage.bytes_cached + usage.bytes_preallocated;
            ensure!(
                usage.bytes_reserved <= op.size || spare == 0,
                "it is over the limit: {usage:?}"
            );
        }
        Ok(())
    }

    /// Drops the manager. Handles, locks and graphs live on.
    pub(super) fn close(&mut self) -> Checked {
        self.storage.heal();
        self.end_capture(true)?;
        (0..2).try_for_each(|encoder| self.end_encoder(encoder, !self.asleep))?;
        self.absorb()?;
        self.audit(true)?;
        self.memory = None;
        Ok(())
    }

    /// Ends a run in which creating the manager failed, and the storage also refused to unmap. The
    /// manager cannot release a frame that is still mapped, but it must have released all other
    /// pages.
    pub(super) fn finish_stranded(mut self) -> Checked<Reach> {
        self.reach.calls = self.storage.calls();
        self.reach.faults = self.storage.faults();
        let stats = self.device.stats();
        ensure!(stats.pages == stats.mappings, "after a failed start, the device holds {stats:?}");
        Ok(self.reach)
    }

    /// Drops everything while the device still has work, and checks that no memory is leaked.
    pub(super) fn finish(mut self) -> Checked<Reach> {
        self.faults_before = self.storage.faults();
        self.may_wait = true;
        self.reach.calls = self.storage.calls();
        self.reach.faults = self.faults_before;
        self.storage.heal();
        self.audit(true)?;
        self.end_capture(true)?;
        (0..2).try_for_each(|encoder| self.end_encoder(encoder, !self.asleep))?;
        self.allocations.clear();
        self.graphs.clear();
        self.locks.clear();
        // Half of all sequences leave the releasing to the manager's drop.
        if let Some(memory) =
            self.memory.as_ref().filter(|_| self.reach.operations.is_multiple_of(2))
        {
            match memory.reserve(1) {
                Ok(_) | Err(Error::TooLarge { .. }) => {}
                Err(Error::Asleep) if self.asleep => {}
                Err(error) => return Err(error.into()),
            }
            self.trim(0)?;
        }
        self.memory = None;
        self.absorb()?;
        let stats = self.device.stats();
        ensure!(stats.pages == 0 && stats.bytes_of_addresses == 0, "the device holds {stats:?}");
        ensure!(self.page_ids.values().all(|(_, gone)| *gone), "a release was not announced");
        Ok(self.reach)
    }
}
