//! Moves freed blocks through their stages, and reports the faults that it sees on the way.

use alloc::vec::Vec;

use super::{Checking, Entry, Site, Watch};
use crate::check::{Fault, Finding};
use crate::manager::backlog::Finished;
use crate::manager::pressure::InCallback;
use crate::storage::{ByteRange, ComputeStorage, StorageError};
use crate::sync::{Arc, Ordering};

/// The most blocks that are held back. Each keeps two call stacks in the host's memory.
const MOST_HELD_BACK: usize = 1 << 14;

/// How much one examination does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Depth {
    /// It holds the finished blocks back, unless another thread is already doing so.
    Finished,
    /// It also frees all that is held back.
    Release,
    /// It holds them back, and examines all that is held back and every margin.
    All,
}

/// Some bytes that must still be poison, and the id of their allocation.
type Watched<R> = (u64, ByteRange<R>);

/// A finding whose sites are not yet text.
pub(super) struct Seen(Finding, Arc<Site>, Option<Arc<Site>>);

impl<S: ComputeStorage> Entry<S> {
    /// The finding for a change at the offset `at` in the resource.
    fn seen(&self, at: u64) -> Option<Seen> {
        let offset = at.wrapping_sub(self.layout.as_ref()?.start) as i64;
        let fault = match u64::try_from(offset) {
            Err(_) => Fault::Underrun,
            Ok(offset) if offset < self.len => Fault::WriteAfterFree,
            Ok(_) => Fault::Overrun,
        };
        let finding = Finding {
            fault,
            offset: Some(offset),
            size: self.len,
            number_allocs: 1,
            label: self.label.clone(),
            made_at: Default::default(),
            freed_at: None,
        };
        Some(Seen(finding, self.made.clone(), self.freed.clone()))
    }
}

impl<S: ComputeStorage> Watch<S> {
    /// The bytes of an allocation that must be poison: its margins and, once it is held back, its own.
    fn watched(&self, id: u64) -> impl Iterator<Item = Watched<S::Resource>> + use<S> {
        let entry =
            self.entries.get(&id).and_then(|it| Some((it.layout.as_ref()?, it.is_held_back)));
        let ranges = entry.map(|(layout, is_held_back)| {
            layout.margins().chain(layout.inside().filter(|_| is_held_back))
        });
        ranges.into_iter().flatten().map(move |range| (id, range))
    }

    /// Holds `finished` back, apart from blocks of more than `most` bytes. Returns those blocks, and the
    /// oldest ones if there are too many. They go a quarter at a time, to share one examination.
    fn hold_back(&mut self, finished: Vec<Finished>, most: u64) -> Vec<Finished> {
        let mut leaving = Vec::new();
        for block in finished {
            match self.entries.get_mut(&block.id).filter(|_| block.size <= most) {
                Some(entry) => {
                    entry.is_held_back = true;
                    self.held_bytes += block.size;
                    self.held_back.push_back(block);
                    self.newly_held.push(block.id);
                }
                None => leaving.push(block),
            }
        }
        if self.held_bytes > most || self.held_back.len() > MOST_HELD_BACK {
            leaving.append(&mut self.push_out(most / 4 * 3, MOST_HELD_BACK / 4 * 3));
        }
        leaving
    }

    /// Takes the oldest blocks out until `bytes` and `blocks` are no longer exceeded.
    fn push_out(&mut self, bytes: u64, blocks: usize) -> Vec<Finished> {
        let mut leaving = Vec::new();
        while (self.held_bytes > bytes || self.held_back.len() > blocks)
            && let Some(oldest) = self.held_back.pop_front()
        {
            self.held_bytes -= oldest.size;
            leaving.push(oldest);
        }
        leaving
    }
}

impl<S: ComputeStorage> Checking<'_, S> {
    /// Frees every checked block whose work is done.
    pub(in crate::manager) fn release_held_back(&self) {
        let _ = self.examine(Depth::Release);
    }

    /// Examines all memory as it is now, and returns the number of faults so far.
    pub(in crate::manager) fn examine_all(&self) -> Result<u64, StorageError> {
        self.examine(Depth::All).map(|()| self.checker.faults.load(Ordering::Relaxed))
    }

    /// Like `examine_all`, after the work that every stream has now.
    pub(in crate::manager) fn wait_and_examine(&self) -> Result<u64, StorageError> {
        let mut central = self.shared.lock();
        central.progress();
        if !central.fences.in_capture() {
            let mut points = central.lanes.present_points(None).into_iter();
            points.try_for_each(|point| central.wait_for(point))?;
            central.progress();
        }
        central.restore_caps();
        drop(central);
        self.examine_all()
    }

    /// Runs `work` under the turn. It does not if this thread has the turn already, as when the storage
    /// runs a callback, or if another thread has it and `waits` is false.
    pub(super) fn in_turn<T>(&self, waits: bool, work: impl FnOnce() -> T) -> Option<T> {
        let _inside = InCallback::enter(&self.checker.turn)?;
        let _turn = if waits { self.checker.turn.lock() } else { self.checker.turn.try_lock()? };
        Some(work())
    }

    /// Frees the blocks whose work is done, because a capture could use none that is freed after it has
    /// begun. A backend may hold a lock of its own here, so the findings are left for a later call.
    pub(in crate::manager) fn prepare_capture(&self) {
        self.checker.watch.lock().poisoned.give_up();
        self.shared.lock().service_within_caps();
        let _ = self.examine_silently(Depth::Release);
    }

    pub(super) fn examine(&self, depth: Depth) -> Result<(), StorageError> {
        let outcome = self.examine_silently(depth);
        let finding = |Seen(finding, made, freed)| Finding {
            made_at: made.text(),
            freed_at: freed.map(|site: Arc<Site>| site.text()),
            ..finding
        };
        let seen = core::mem::take(&mut self.checker.watch.lock().unreported);
        self.report(seen.into_iter().map(finding).collect());
        outcome
    }

    fn examine_silently(&self, depth: Depth) -> Result<(), StorageError> {
        let (mut seen, mut holds) = (Vec::new(), Vec::new());
        let outcome = self.in_turn(depth != Depth::Finished, || {
            let (finished, is_asleep, is_closed) = self.take_finished(depth);
            if is_asleep {
                self.give_up_for_sleep(finished);
                return Ok(());
            }
            let (mut ids, has_lost_margins) =
                (Vec::new(), self.checker.watch.lock().has_lost_margins);
            if depth == Depth::All || has_lost_margins {
                for lane in self.shared.lanes.iter() {
                    let (more_ids, more_holds) = lane.lock_untracked().hold_checked();
                    ids.extend(more_ids);
                    holds.extend(more_holds);
                }
            }
            let restored = if has_lost_margins { self.restore_margins(&ids) } else { Ok(()) };
            let keeps = depth != Depth::Release && !is_closed;
            restored.and(self.advance(finished, ids, keeps, &mut seen))
        });
        self.checker.watch.lock().unreported.append(&mut seen);
        drop(holds);
        outcome.unwrap_or(Ok(()))
    }

    /// Takes the finished blocks, apart from those whose early poison is still on its way. Also says
    /// whether the manager is asleep, and whether it has been dropped.
    fn take_finished(&self, depth: Depth) -> (Vec<Finished>, bool, bool) {
        let mut central = self.shared.lock();
        let (is_asleep, is_closed) = (central.sleep.is_asleep(), central.closed);
        let in_capture = central.fences.in_capture();
        let unexamined = central.unexamined.as_mut().expect("the mode is on");
        let mut finished = core::mem::take(&mut unexamined.finished);
        if self.checker.plan.delay_seed.is_some() {
            let waits = depth != Depth::Finished;
            let is_busy =
                |block: &mut Finished| !self.is_past_early_poison(block.id, in_capture, waits);
            let busy: Vec<_> = central.unlocked(|_| finished.extract_if(.., is_busy).collect());
            central.unexamined.as_mut().expect("the mode is on").finished.extend(busy);
        }
        let bytes: u64 = finished.iter().map(|block| block.size).sum();
        central.unexamined.as_mut().expect("the mode is on").bytes -= bytes;
        (finished, is_asleep, is_closed)
    }

    /// Frees all blocks without touching them, since a sleep unmaps the memory.
    fn give_up_for_sleep(&self, mut finished: Vec<Finished>) {
        while self.checker.poisoning.load(Ordering::SeqCst) > 0 {
            std::thread::yield_now();
        }
        let mut watch = self.checker.watch.lock();
        watch.has_lost_margins = true;
        watch.poisoned.give_up();
        finished.append(&mut watch.push_out(0, 0));
        drop(watch);
        self.free(&finished);
    }

    fn restore_margins(&self, ids: &[u64]) -> Result<(), StorageError> {
        let mut watch = self.checker.watch.lock();
        watch.has_lost_margins = false;
        let margins = ids.iter().flat_map(|&id| watch.watched(id)).map(|(_, range)| range);
        let margins: Vec<_> = margins.collect();
        drop(watch);
        self.poison(&margins)
    }

    /// Poisons `finished`, and holds it back if `keeps` is set. It then examines the allocations `ids`
    /// and the blocks that leave, and frees those blocks even if the device has failed.
    ///
    /// The margins of the newest blocks are examined too, once they fill a batch.
    fn advance(
        &self,
        finished: Vec<Finished>,
        mut ids: Vec<u64>,
        keeps: bool,
        seen: &mut Vec<Seen>,
    ) -> Result<(), StorageError> {
        let watch = self.checker.watch.lock();
        let inside = |it: &Finished| watch.entries.get(&it.id)?.layout.as_ref()?.inside();
        let insides: Vec<_> = finished.iter().filter_map(inside).collect();
        drop(watch);
        let poisoned = self.poison(&insides);

        let mut watch = self.checker.watch.lock();
        let most = if keeps && poisoned.is_ok() { self.checker.plan.hold_back } else { 0 };
        let leaving = watch.hold_back(finished, most);
        ids.extend(leaving.iter().map(|block| block.id));
        ids.sort_unstable();
        ids.dedup();
        let mut watched: Vec<_> = ids.iter().flat_map(|&id| watch.watched(id)).collect();
        if !ids.is_empty() || watch.newly_held.len() >= self.inspector.batch() {
            let mut newest = core::mem::take(&mut watch.newly_held);
            newest.retain(|id| ids.binary_search(id).is_err());
            let margins = |id| {
                Some(watch.entries.get(&id)?.layout.as_ref()?.margins().map(move |it| (id, it)))
            };
            watched.extend(newest.into_iter().filter_map(margins).flatten());
        }
        drop(watch);

        // A fault is reported once, so the bytes that it changed are poisoned again.
        let changed = poisoned.and_then(|()| self.find_changes(watched, seen));
        let outcome = changed.and_then(|changed| self.poison(&changed));
        if outcome.is_err() {
            self.checker.watch.lock().poisoned.give_up();
        }
        self.free(&leaving);
        outcome
    }

    fn poison(&self, ranges: &[ByteRange<S::Resource>]) -> Result<(), StorageError> {
        // SAFETY: each block is held, or is pending and freed only under the turn.
        if ranges.is_empty() { Ok(()) } else { unsafe { self.inspector.poison(ranges) } }
    }

    /// Adds a finding for each range that has changed, and returns those ranges.
    fn find_changes(
        &self,
        watched: Vec<Watched<S::Resource>>,
        seen: &mut Vec<Seen>,
    ) -> Result<Vec<ByteRange<S::Resource>>, StorageError> {
        if watched.is_empty() {
            return Ok(Vec::new());
        }
        let (ids, ranges): (Vec<u64>, Vec<_>) = watched.into_iter().unzip();
        // SAFETY: each block is held, or is pending and freed only under the turn.
        let changes = unsafe { self.inspector.find_changes(&ranges) }?;
        let (watch, mut changed) = (self.checker.watch.lock(), Vec::new());
        for ((id, range), change) in ids.into_iter().zip(ranges).zip(changes) {
            if let Some((entry, distance)) = watch.entries.get(&id).zip(change) {
                seen.extend(entry.seen(range.offset + distance));
                changed.push(range);
            }
        }
        Ok(changed)
    }

    fn free(&self, blocks: &[Finished]) {
        if blocks.is_empty() {
            return;
        }
        let mut watch = self.checker.watch.lock();
        let entries: Vec<_> = blocks.iter().map(|block| watch.entries.remove(&block.id)).collect();
        drop((watch, entries));
        for block in blocks {
            self.shared.lanes[block.lane].lock().free_pending(block.key);
        }
        self.shared.lock().service_within_caps();
    }
}
