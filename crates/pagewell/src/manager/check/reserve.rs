//! What the check mode does before and after a reserve, and at a free.

use alloc::string::String;
use core::time::Duration;
use std::io::Write;
use std::time::Instant;

use super::examine::Depth;
use super::{Checking, Entry, Layout, Site};
use crate::error::Error;
use crate::manager::backlog::Unexamined;
use crate::request::{self, Margins, Request};
use crate::size::ByteSize;
use crate::storage::{ComputeStorage, StorageError};
use crate::stream::{Freed, ManagerHooks, Slot};
use crate::sync::{Arc, Ordering};

/// The longest that a request waits for freed memory. A stream may be waiting for something that the
/// host has yet to do, so a wait without end could deadlock a correct program.
const PATIENCE: Duration = Duration::from_millis(250);
/// Freed memory that is in flight may take the reserved bytes divided by this, even beyond `hold_back`.
/// Otherwise the host could never be ahead of a device that works on large tensors.
const SHARE_IN_FLIGHT: u64 = 8;

impl<S: ComputeStorage> Checking<'_, S> {
    pub(in crate::manager) fn wants_guard_pages(&self) -> bool {
        self.checker.plan.guard_pages
    }

    /// The margins for a request, unless it cannot be checked.
    pub(in crate::manager) fn margins(&self, request: &Request<'_>) -> Option<Margins> {
        self.inspector
            .word(request.kind)
            .filter(|_| request.checking == request::Checking::Allowed)?;
        let limits = self.shared.storage.limits(request.kind).ok()?;
        let keeps_page_starts = self.inspector.keeps_page_starts();
        Some(Margins { keeps_page_starts, ..Margins::new(request.align, limits.alignment) })
    }

    /// Poisons the finished blocks. While the device is far behind, they wait to fill a batch, unless
    /// `just_freed` is among them.
    fn hold_finished_back(&self, just_freed: Option<u64>) {
        let is_due = |Unexamined { finished, bytes }: &Unexamined| {
            let finished_bytes: u64 = finished.iter().map(|block| block.size).sum();
            !finished.is_empty() && finished_bytes >= bytes / 2
                || finished.len() >= self.inspector.batch()
                || finished.iter().any(|block| Some(block.id) == just_freed)
        };
        if self.shared.lock().unexamined.as_ref().is_some_and(is_due) {
            let _ = self.examine(Depth::Finished);
        }
    }

    /// Says whether a request should wait and ask again, because too much freed memory is still in
    /// flight. `since` keeps the time at which the request began to wait.
    ///
    /// A request that loses patience goes on, and the next one waits only for twice as many bytes.
    pub(in crate::manager) fn is_backed_up(&self, since: &mut Option<Instant>) -> bool {
        let mut central = self.shared.lock();
        central.progress();
        central.restore_caps();
        drop(central);
        self.hold_finished_back(None);
        let central = self.shared.lock();
        let (bytes, most) =
            (central.unexamined.as_ref().map_or(0, |it| it.bytes), &self.checker.most_unexamined);
        let share = central.device.budget.total().reserved / SHARE_IN_FLIGHT;
        let usual = self.checker.plan.hold_back.max(share);
        if bytes <= usual {
            most.store(0, Ordering::Relaxed);
        }
        if bytes <= usual.max(most.load(Ordering::Relaxed)) || central.fences.in_capture() {
            return false;
        }
        drop(central);
        let is_patient = since.get_or_insert_with(Instant::now).elapsed() < PATIENCE;
        if !is_patient {
            most.store(bytes.saturating_mul(2), Ordering::Relaxed);
            if !self.checker.has_warned.swap(true, Ordering::Relaxed) {
                let _ = writeln!(
                    std::io::stderr(),
                    "pagewell: warning: the check mode cannot see that the work on {} of freed memory has ended. Until it does, it neither poisons nor reuses that memory",
                    ByteSize(bytes)
                );
            }
        }
        is_patient
    }

    /// Poisons a new allocation, and starts to watch it. `margins` is `None` if it has none.
    pub(in crate::manager) fn admit(
        &self,
        slot: &Slot<S::Resource>,
        request: &Request<'_>,
        margins: Option<Margins>,
        made: Site,
    ) -> Result<(), Error> {
        let removals = self.shared.lock().device.removals;
        self.checker.poisoning.fetch_add(1, Ordering::SeqCst);
        let mut state = slot.lane().lock_untracked();
        let is_asleep = state.gates.is_asleep();
        let layout = margins.filter(|_| state.is_checked(slot)).map(|margins| {
            let place = state.pin(slot);
            let (start, word) = (place.offset, self.inspector.word(request.kind).unwrap_or(1));
            // A storage that works in words gives even an empty allocation one.
            let end = start + slot.len().max(word - 1).next_multiple_of(word);
            let last = start + (slot.len() + margins.back).next_multiple_of(word);
            let first = start - if state.has_front_margin(slot) { margins.front } else { 0 };
            Layout { resource: place.resource, page: place.page, first, start, end, last }
        });
        drop(state);
        if layout.is_none() || request.scope.is_some() {
            self.checker.watch.lock().poisoned.give_up();
        }
        let poison = |layout| self.poison_new(layout, removals);
        let outcome = layout.as_ref().filter(|_| !is_asleep).map_or(Ok(()), poison);
        self.checker.poisoning.fetch_sub(1, Ordering::SeqCst);
        if let Err(error) = outcome {
            self.checker.watch.lock().poisoned.give_up();
            slot.lane().lock_untracked().stop_checking(slot);
            return Err(error.into());
        }
        let entry = Entry {
            len: slot.len(),
            lane: slot.lane().index(),
            label: request.label.map(String::from),
            made: Arc::new(made),
            freed: None,
            layout,
            is_held_back: false,
            early_poison: None,
        };
        self.checker.watch.lock().entries.insert(slot.id(), entry);
        if self.checker.plan.delay_seed.is_some() {
            self.disturb_streams(slot.lane().index());
        }
        Ok(())
    }

    fn poison_new(&self, layout: &Layout<S::Resource>, removals: u64) -> Result<(), StorageError> {
        let (page, range) = (layout.page, layout.first..layout.last);
        if !self.checker.watch.lock().poisoned.covers(page, &range, removals) {
            // SAFETY: the caller has the allocation, and a sleep waits for `poisoning` before it unmaps.
            unsafe { self.inspector.poison(&[layout.whole()]) }?;
            self.checker.watch.lock().poisoned.add(page, range);
        }
        Ok(())
    }

    pub(in crate::manager) fn note_free(&self, id: u64, freed: Freed) {
        if freed == Freed::Unchecked {
            self.checker.watch.lock().poisoned.give_up();
            let _entry = self.checker.watch.lock().entries.remove(&id);
        } else {
            let site = Some(Arc::new(Site::here()));
            self.checker.watch.lock().entries.entry(id).and_modify(|entry| entry.freed = site);
        }
        if freed == Freed::Plain && self.checker.plan.delay_seed.is_some() {
            self.poison_as_if_reused(id);
        }
        self.shared.service();
        self.hold_finished_back(Some(id));
    }
}
