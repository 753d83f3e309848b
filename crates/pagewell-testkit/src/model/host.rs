//! Memory on the host while the manager is awake: spills, offloads and restores.

use pagewell::storage::StorageError;
use pagewell::{ByteSize, Error, Lifetime, MemoryConfiguration};

use super::allocation::Allocation;
use super::sleep::keeps;
use super::state::Model;
use crate::failure::{Checked, ensure};
use crate::sequence::op::Op;

/// The configuration's `spill`.
pub(super) fn spill(config: &MemoryConfiguration) -> u64 {
    let toml = config.to_toml();
    let text = toml.lines().find_map(|line| line.strip_prefix("spill = "));
    text.and_then(|text| text.trim_matches('"').parse::<ByteSize>().ok()).map_or(0, |size| size.0)
}

impl Model {
    /// An allocation that a capture or a sleep keeps from being looked at counts as none.
    fn bytes_on_host(&self, allocation: &Allocation) -> u64 {
        let is_visible = !self.asleep && self.capture_on(allocation.stream).is_none();
        let binding = is_visible.then(|| allocation.bind()).flatten();
        binding.map_or(0, |binding| self.device.bytes_on_host(&binding))
    }

    /// The bytes of the device that a pool which can spill leaves free.
    pub(super) fn margin(&self) -> u64 {
        self.spill.min(self.limits.capacity.unwrap_or(0) / 64)
    }

    /// Checks that the newest allocation has host memory only if the device had no room for all of it.
    /// One within a scope may have been given what that scope has dropped.
    pub(super) fn check_spill(&mut self) -> Checked {
        let Some(new) = self.allocations.last().filter(|it| it.born_in.is_none()) else {
            return Ok(());
        };
        if self.bytes_on_host(new) == 0 {
            return Ok(());
        }
        self.reach.spills += 1;
        let free = self.limits.capacity.unwrap_or(u64::MAX) - self.device.stats().bytes_reserved;
        let allowed = self.limit.unwrap_or(u64::MAX).saturating_sub(self.storage.bytes_reserved());
        let needed = (new.len + new.align).next_multiple_of(self.limits.granularity.unwrap_or(1));
        let room = free.saturating_sub(self.margin()).min(allowed);
        ensure!(
            self.spill > 0 && (room < needed || self.faulted()),
            "{:?} has host memory, with {room} bytes free on the device",
            new.place
        );
        Ok(())
    }

    /// Checks that a request which `spill` covers did not fail while the host could take all of it.
    pub(super) fn check_no_room_on_host(&self, op: &Op, error: &Error) -> Checked {
        let unit = self.limits.granularity.unwrap_or(1);
        let most = op.size.max(1).saturating_add(op.align).checked_next_multiple_of(unit);
        let room = self.spill.saturating_sub(self.device.stats().bytes_on_host);
        let is_excused = op.placement != 0
            || self.faulted()
            || self.has_few_addresses
            || most.is_none_or(|most| most > room);
        ensure!(
            is_excused || !matches!(error, Error::OutOfMemory(_)),
            "{room} bytes could have spilled, and yet: {error}"
        );
        Ok(())
    }

    /// Checks the counter of spilled bytes against where the allocations lie.
    pub(super) fn check_spilled_bytes(&self, spilled: u64, thorough: bool) -> Checked {
        ensure!(self.has_offloaded || spilled <= self.spill, "{spilled} bytes pass `spill`");
        let seen = || self.allocations.iter().map(|it| self.bytes_on_host(it)).sum::<u64>();
        ensure!(!thorough || seen() <= spilled, "{} bytes lie on the host", seen());
        Ok(())
    }

    pub(super) fn offload(&mut self, op: &Op) -> Checked {
        let Some(memory) = self.memory.clone() else { return Ok(()) };
        // A pool has addresses for only some times the device's size.
        if self.device.stats().bytes_on_host / 2 > self.limits.capacity.unwrap_or(u64::MAX) {
            return Ok(());
        }
        let choose = |lifetime, label: Option<&str>| {
            keeps(op.item, (lifetime == Lifetime::Persistent, label.is_some()))
        };
        let others = |model: &Self| {
            let others = model.allocations.iter().filter(|it| !keeps(op.item, it.hints));
            others.map(|it| model.bytes_on_host(it)).sum::<u64>()
        };
        let before = others(self);
        // SAFETY: the simulated device has no real memory, and notices any touch.
        match unsafe { memory.offload(choose) } {
            Err(Error::InvalidState(_)) if self.recording.is_some() => return Ok(()),
            Err(Error::Storage(StorageError::Unsupported(_))) if !self.limits.has_host_frames => {
                return Ok(());
            }
            Ok(0) => {}
            outcome => {
                self.has_offloaded = true;
                self.reach.offloads += u64::from(self.tolerate_move(outcome.map(drop))?);
            }
        }
        self.take_stock(memory.is_asleep())?;
        ensure!(self.asleep || others(self) == before, "memory that was not chosen has moved");
        Ok(())
    }

    pub(super) fn restore(&mut self) -> Checked {
        let Some(memory) = self.memory.clone() else { return Ok(()) };
        // SAFETY: as in `offload`.
        match unsafe { memory.restore() } {
            Err(Error::InvalidState(_)) if self.recording.is_some() => return Ok(()),
            Ok(bytes) => self.reach.restores += u64::from(bytes > 0),
            Err(error) => _ = self.tolerate_move(Err(error))?,
        }
        self.take_stock(memory.is_asleep())
    }
}
