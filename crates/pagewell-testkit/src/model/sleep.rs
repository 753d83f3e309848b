//! Sleep and wake.

use pagewell::storage::{SimStream, StorageError};
use pagewell::{ComputeStorage, Error, Lifetime, StreamId};

use super::allocation::Keeper;
use super::device::INSPECTOR;
use super::state::Model;
use crate::failure::{Checked, ensure};
use crate::sequence::op::{Op, Verb};

/// A sleep keeps an allocation of up to this many bytes, whatever the caller chooses.
const ALWAYS_KEPT: u64 = 1 << 20;

/// Whether the model wakes the manager before an operation with this verb. `TryReserve` is left out
/// on purpose, to check that a sleeping manager refuses requests.
pub(super) fn needs_memory(verb: Verb) -> bool {
    use Verb as V;
    matches!(verb, V::Offload | V::Restore)
        || matches!(verb, V::Reserve | V::Adopt | V::Growable | V::Resize | V::Compact | V::Share)
        || matches!(
            verb,
            V::Use | V::UseUndeclared | V::Record | V::Submit | V::Capture | V::Replay | V::Sleep
        )
}

/// Whether a sleep keeps an allocation's bytes. Bit 0 of `choice` keeps persistent allocations, bit
/// 1 keeps labelled ones, and bit 2 keeps all.
pub(super) fn keeps(choice: u64, (persistent, labelled): (bool, bool)) -> bool {
    persistent && choice & 1 != 0 || labelled && choice & 2 != 0 || choice & 4 != 0
}

impl Model {
    pub(super) fn sleep(&mut self, op: &Op) -> Checked {
        let Some(memory) = self.memory.clone() else { return Ok(()) };
        let held = self.storage.bytes_reserved();
        let keep = |lifetime, label: Option<&str>| {
            keeps(op.item, (lifetime == Lifetime::Persistent, label.is_some()))
        };
        // SAFETY: the simulated device has no real memory, and notices any touch.
        let outcome = unsafe { memory.sleep(keep) };
        let is_reachable = outcome.is_ok() && self.limits.has_host_frames;
        match outcome {
            Err(Error::InvalidState(_)) if self.recording.is_some() => return Ok(()),
            Err(Error::Storage(StorageError::Unsupported(_)))
                if self.limits.granularity.is_none() =>
            {
                return Ok(());
            }
            Err(error) => _ = self.tolerate_move(Err(error))?,
            Ok(done) => {
                let left = self.storage.bytes_reserved();
                ensure!(
                    (done.bytes_released, done.bytes_resident) == (held - left, left),
                    "{left} of {held} bytes are left: {done:?}"
                );
                let mut keepers = self.allocations.iter().flat_map(|it| &it.keepers);
                ensure!(
                    keepers.any(|it| matches!(it, Keeper::Shared(..)))
                        || self.limits.has_host_frames
                        || self.device.stats().mappings == 0,
                    "memory is still mapped"
                );
                self.reach.sleeps += u64::from(memory.totals().bytes_asleep > 0);
            }
        }
        self.allocations
            .iter_mut()
            .for_each(|it| it.discarded |= it.len > ALWAYS_KEPT && !keeps(op.item, it.hints));
        if is_reachable {
            self.touch_in_sleep()?;
        }
        self.take_stock(memory.is_asleep())
    }

    /// Checks that what is kept can be read during a sleep, and writes to all that is live. The wake
    /// must wait for that work, and keep what it wrote to the allocations that were not discarded.
    fn touch_in_sleep(&mut self) -> Checked {
        self.device.step();
        for allocation in &mut self.allocations {
            let Some(binding) = allocation.bind() else { continue };
            ensure!(
                allocation.discarded || self.device.holds(&binding, allocation.tag),
                "{:?} cannot be read during the sleep",
                allocation.place
            );
            let former = allocation.tag;
            allocation.tag += 1 << 40;
            self.locks
                .iter_mut()
                .filter(|it| it.tag == former)
                .for_each(|it| it.tag = allocation.tag);
            self.device.fill(&binding, allocation.tag);
            if allocation.stream.id == StreamId::DEFAULT {
                self.device.launch(SimStream::DEFAULT, &binding);
            }
        }
        Ok(())
    }

    pub(super) fn wake(&mut self) -> Checked {
        let Some(memory) = self.memory.clone().filter(|_| self.asleep) else { return Ok(()) };
        let woke = match memory.wake() {
            Err(Error::OutOfMemory(_)) if self.faulted() => false,
            outcome => self.tolerate(outcome)?,
        };
        ensure!(memory.is_asleep() != woke, "`is_asleep` is wrong");
        self.take_stock(!woke)
    }

    /// Updates the model after a sleep or a wake. If the manager is now awake, this finds the new
    /// physical bytes behind each address, and checks the contents that should have been kept.
    pub(super) fn take_stock(&mut self, asleep: bool) -> Checked {
        self.may_empty = true;
        self.asleep = asleep;
        self.absorb()?;
        self.may_empty = false;
        for at in (0..self.allocations.len()).filter(|_| !asleep) {
            let allocation = &mut self.allocations[at];
            let Some(place) = allocation.place else { continue };
            allocation.physical = self.ledger.physical(place)?;
            if let Some(binding) = allocation.bind() {
                if std::mem::take(&mut allocation.discarded) {
                    self.device.fill(&binding, allocation.tag);
                }
                self.verify(at)?;
            } else if !allocation.discarded && allocation.born_in.is_none() && allocation.len > 0 {
                let mut byte = [0];
                // SAFETY: the simulated device has no real memory.
                unsafe { self.device.read(&INSPECTOR, &place.resource, place.start, &mut byte) }?;
                ensure!(
                    byte == [allocation.tag as u8],
                    "{place:?} was dropped, and lost the bytes that a batch needs"
                );
            }
        }
        Ok(())
    }
}
