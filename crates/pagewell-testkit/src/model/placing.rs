//! The operations that give an allocation a place: making, resizing and moving.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use pagewell::storage::{SimPage, SimStorage, StorageError};
use pagewell::{ComputeStorage, Error, Lifetime, MemoryKind, OutOfMemory, Request};

use super::allocation::{Allocation, Keeper};
use super::device::{INSPECTOR, Stream};
use super::ledger::{Span, span_of};
use super::state::Model;
use crate::failure::{Checked, Failure, ensure};
use crate::sequence::op::{Op, Verb};

/// A page that the runtime owns and the manager adopts. The simulated device notices if the manager
/// drops it too early.
struct Foreign {
    device: SimStorage,
    page: Option<SimPage>,
    /// Counts the host waits that releasing such pages causes, so that they are not blamed on the
    /// manager.
    waits: Arc<AtomicU64>,
}

impl Drop for Foreign {
    fn drop(&mut self) {
        let before = self.device.stats().host_waits;
        self.page.take().into_iter().for_each(|page| self.device.release(page));
        self.waits.fetch_add(self.device.stats().host_waits - before, Ordering::Relaxed);
    }
}

impl Model {
    pub(super) fn reserve(&mut self, op: &Op) -> Checked {
        let Some(mut stream) = self.stream(op.stream)? else { return Ok(()) };
        let mut encoder = None;
        if op.scope != 0 {
            let open = self.encoder(op.scope, stream);
            stream = open.stream;
            encoder = Some(open).filter(|_| self.capture_on(stream).is_none());
        }
        let label = format!("label {}", op.label);
        let lifetime = if op.persistent == 0 { Lifetime::Transient } else { Lifetime::Persistent };
        let mut request = Request::new(op.size).on(stream.id).align(op.align.max(1));
        request = request.kind(MemoryKind::new(op.kind as u32)).lifetime(lifetime);
        request = match op.placement {
            1 => request.unpooled(),
            #[cfg(unix)]
            2 => request.shareable(),
            _ => request,
        };
        request = if op.label == 0 { request } else { request.label(&label) };
        request = encoder.iter().fold(request, |request, encoder| request.within(&encoder.scope));

        let Some(memory) = &self.memory else { return Ok(()) };
        let held = self.storage.bytes_reserved();
        let outcome = match op.verb {
            Verb::Reserve if op.awaits == 0 => memory.reserve_with(request),
            Verb::Reserve => match self.drive(op.awaits, memory.reserve_async(request))? {
                Some(outcome) => outcome,
                None => return Ok(()),
            },
            _ => memory.try_reserve(request),
        };
        match outcome {
            Ok(handle) => {
                ensure!(!self.asleep, "it served a request in its sleep");
                ensure!(handle.len() == op.size, "the handle has {} bytes", handle.len());
                ensure!(handle.alloc_len() >= op.size, "the block is short");
                let born_in = encoder.map(|encoder| encoder.serial);
                // The pool may have been asked for room to align the block, which it has given back since.
                let block = handle.alloc_len().saturating_add(op.align);
                self.admit(Keeper::Handle(handle), op, stream, (op.size, op.size), born_in)?;
                self.check_spill()?;
                if op.verb == Verb::Reserve { self.check_ceiling(held, block) } else { Ok(()) }
            }
            Err(error) => {
                self.check_no_room_on_host(op, &error)?;
                self.justify(error, op.size, op.align)
            }
        }
    }

    pub(super) fn adopt(&mut self, op: &Op) -> Checked {
        let (Some(stream), Some(memory)) = (self.stream(op.stream)?, &self.memory) else {
            return Ok(());
        };
        let size = op.size % 4096;
        let Ok(page) = self.device.create(MemoryKind::DEFAULT, 4096) else { return Ok(()) };
        let resource = self.device.resolve(&page);
        let owner = Foreign {
            device: self.device.clone(),
            page: Some(page),
            waits: self.own_waits.clone(),
        };
        // SAFETY: `owner` has the page.
        let handle = unsafe { memory.adopt(resource, Request::new(size).on(stream.id), owner) }?;
        self.admit(Keeper::Handle(handle), &Op { size, align: 0, ..*op }, stream, (0, 0), None)
    }

    pub(super) fn reserve_growable(&mut self, op: &Op) -> Checked {
        let (Some(stream), Some(memory)) = (self.stream(op.stream)?, &self.memory) else {
            return Ok(());
        };
        let able = self.limits.can_copy || self.limits.granularity.is_some();
        match memory.reserve_growable(Request::new(op.size).on(stream.id)) {
            Ok(buffer) => {
                let empty = Op { size: 0, align: 0, ..*op };
                self.admit(Keeper::Growable(buffer), &empty, stream, (0, 0), None)
            }
            Err(Error::Storage(StorageError::Unsupported(_))) if !able => Ok(()),
            Err(Error::TooLarge { largest, .. }) if op.size > largest => Ok(()),
            Err(error) => self.justify(error, 0, 0),
        }
    }

    fn admit(
        &mut self,
        keeper: Keeper,
        op: &Op,
        stream: Stream,
        counted: (u64, u64),
        encoder: Option<u64>,
    ) -> Checked {
        self.absorb()?;
        let (serial, born_in) = (self.next_serial(), encoder.or(self.capture_on(stream)));
        let is_reserve = matches!(op.verb, Verb::Reserve | Verb::TryReserve);
        let allocation = Allocation {
            // The device reads a tag back as its low byte, which must not be zero.
            tag: (serial << 8) | (serial % 255 + 1),
            keepers: vec![keeper],
            locks: 0,
            len: op.size,
            align: op.align.max(self.limits.alignment),
            stream,
            counted,
            place: None,
            physical: Vec::new(),
            batches: born_in.into_iter().collect(),
            born_in,
            graph_pool: self
                .recording
                .iter()
                .filter(|it| Some(it.serial) == born_in)
                .map(|it| it.pool)
                .sum(),
            hints: (is_reserve && op.persistent != 0, is_reserve && op.label != 0),
            discarded: false,
            shareable: is_reserve && op.placement == 2,
            on_other_streams: false,
            exported: false,
        };
        let id = allocation.bind().map(|binding| binding.id());
        ensure!(id.is_some_and(|id| self.handle_ids.insert(id)), "the id {id:?} was used before");
        self.allocations.push(allocation);
        self.reach.allocations += 1;
        self.settle(self.allocations.len() - 1, None, true)
    }

    /// Records where an allocation now lies, checks that it may lie there, and gives the device
    /// work on it. `before` is its previous place. If `fill` is true, its bytes are filled with its
    /// tag.
    fn settle(&mut self, at: usize, before: Option<Span>, fill: bool) -> Checked {
        let allocation = &self.allocations[at];
        let Some(binding) = allocation.bind() else { return Ok(()) };
        let (place, page) = (span_of(&binding), binding.page_id());
        ensure!(binding.size() == allocation.len, "the binding has {} bytes", binding.size());
        ensure!(place.start % allocation.align == 0, "the offset {} is misaligned", place.start);
        let known = *self.page_ids.entry(page).or_insert((place.resource, false));
        ensure!(known == (place.resource, false), "{page:?} was used before");
        let stayed =
            before.is_some_and(|old| (old.resource, old.start) == (place.resource, place.start));
        ensure!(
            stayed || self.locks.iter().all(|lock| lock.page != Some(place.resource)),
            "a locked page was handed out"
        );

        let physical = self.ledger.physical(place)?;
        for (count, span) in physical.iter().enumerate() {
            ensure!(!physical[..count].iter().any(|s| s.overlaps(span)), "it overlaps itself");
        }
        let mut succeeded = Vec::new();
        for (position, other) in self.allocations.iter().enumerate() {
            if physical.iter().any(|span| other.claims(span)) {
                ensure!(!other.is_live(), "{place:?} overlaps the live {:?}", other.place);
                if allocation.may_share_with(other) {
                    // The other's graph still uses the bytes, so its claim stays.
                    self.reach.temporaries_shared += 1;
                    continue;
                }
                ensure!(
                    self.may_succeed(allocation, other),
                    "{place:?} overlaps {:?}, which an encoder or a graph has yet to use",
                    other.place
                );
                succeeded.push(position);
            }
        }
        // A graph can run on any stream. The graphs of one pool promise to run one at a time.
        let is_new_in_graph = before.is_none() && self.capture_on(allocation.stream).is_some();
        if is_new_in_graph && (allocation.graph_pool == 0 || self.pooled_work.is_none()) {
            ensure!(
                !self.device.is_in_use(&binding),
                "a graph got {place:?}, which earlier work still uses"
            );
        }
        if fill {
            self.device.fill(&binding, allocation.tag);
        }
        self.reach.digest(page.get());
        self.reach.digest(place.start);
        let allocation = &mut self.allocations[at];
        allocation.place = Some(place);
        allocation.physical = physical;
        let stream = allocation.stream;
        if fill || !stayed {
            self.launch(at, stream)?;
        }
        succeeded.into_iter().for_each(|position| self.allocations[position].batches.clear());
        self.forget_unclaimed();
        let live = self.allocations.iter().filter(|allocation| allocation.is_live());
        self.peak_live = self.peak_live.max(live.map(|allocation| allocation.counted.0).sum());
        Ok(())
    }

    /// Whether `new` may take the bytes of the dropped allocation `old`, which a batch still uses.
    /// That is safe only if the same batch uses both, since a batch's commands run in order. If the
    /// batch is a graph, `old` must also have been reserved in it: a graph runs repeatedly, so it
    /// must not overwrite older memory that its next run reads.
    fn may_succeed(&self, new: &Allocation, old: &Allocation) -> bool {
        let same_batch = new.born_in.is_some_and(|batch| old.batches == [batch]);
        let in_graph = new.born_in == self.recording.as_ref().map(|recording| recording.serial);
        same_batch
            && new.stream == old.stream
            && !old.on_other_streams
            && (!in_graph || old.born_in == new.born_in)
    }

    /// Checks that a request had good cause to fail.
    fn justify(&self, error: Error, size: u64, align: u64) -> Checked {
        let unit = self.limits.granularity.unwrap_or(self.limits.alignment);
        let most = size.max(1).saturating_add(align).checked_next_multiple_of(unit);
        let most = most.unwrap_or(u64::MAX);
        let caps = [self.limit, self.limits.capacity].into_iter().flatten();
        let largest = caps.fold(self.limits.max_page_size, u64::min);
        match error {
            Error::InvalidAlignment { .. }
                if !align.max(1).is_power_of_two() || align > 1 << 32 =>
            {
                Ok(())
            }
            Error::Asleep if self.asleep => Ok(()),
            // Only mapping could serve more than a page, and the addresses for that were refused.
            Error::Storage(StorageError::Unsupported(_))
                if self.has_few_addresses && most > self.limits.max_page_size =>
            {
                Ok(())
            }
            Error::TooLarge { requested, .. } => {
                ensure!(requested == size, "`TooLarge` names {requested} bytes");
                ensure!(most > largest, "`TooLarge`, though it fits");
                Ok(())
            }
            Error::Storage(_) | Error::OutOfMemory(_) if self.faulted() => Ok(()),
            Error::OutOfMemory(report) => self.justify_out_of_memory(&report, most),
            error => Err(error.into()),
        }
    }

    fn justify_out_of_memory(&self, report: &OutOfMemory, most: u64) -> Checked {
        let (held, on_device) = (self.storage.bytes_reserved(), self.device.stats().bytes_reserved);
        let over =
            |bytes: u64, cap: Option<u64>| cap.is_some_and(|cap| bytes.saturating_add(most) > cap);
        // The margin stays free even if a spill then finds no addresses.
        let margin = if self.has_few_addresses { self.margin() } else { 0 };
        ensure!(
            over(held, self.limit) || over(on_device + margin, self.limits.capacity),
            "there is room, and yet: {report}"
        );
        ensure!(report.bytes_reserved == held, "{held} bytes are held, and yet: {report}");
        // A request that could not fit beside what is live leaves the cache alone.
        let needed = (report.bytes_in_use + report.bytes_padding).saturating_add(report.requested);
        let on_device = self.limits.capacity.map(|all| all - (on_device - held));
        let needed = needed.saturating_sub(report.bytes_spilled);
        let is_hopeless = self.limit.into_iter().chain(on_device).any(|room| needed > room);
        if self.may_wait && self.recording.is_none() && !is_hopeless {
            ensure!(
                report.bytes_cached == 0 && (self.has_batches() || report.bytes_pending == 0),
                "it gave up too soon: {report}"
            );
        }
        Ok(())
    }

    pub(super) fn resize(&mut self, op: &Op) -> Checked {
        let Some(at) = self.pick(op.item, |allocation| allocation.growable().is_some()) else {
            return Ok(());
        };
        let stream = self.allocations[at].stream;
        if !self.streams.contains(&Some(stream)) || self.capture_on(stream).is_some() {
            return Ok(());
        }
        let graphs = self.recording.is_some() || !self.graphs.is_empty();
        let allocation = &mut self.allocations[at];
        let (held, old, tag) = (allocation.is_held(), allocation.len, allocation.tag);
        let Keeper::Growable(buffer) = &mut allocation.keepers[0] else { return Ok(()) };
        let (in_place, max_len) = (buffer.grows_in_place(), buffer.max_len());
        self.exact &= in_place;
        match buffer.resize(op.size) {
            Ok(()) => ensure!(buffer.len() == op.size, "its length is {}", buffer.len()),
            Err(error) => {
                ensure!(buffer.len() == old, "a failed resize changed the length");
                return match error {
                    Error::OutOfBounds { .. } if op.size > max_len => Ok(()),
                    Error::InvalidState(_) if held || graphs => Ok(()),
                    error => self.justify(error, op.size, 0),
                };
            }
        }
        let now = span_of(&buffer.bind());
        allocation.len = op.size;
        allocation.counted = (op.size, if in_place { op.size } else { max_len });
        let before = allocation.unplace();
        let moved =
            before.is_some_and(|old| (old.resource, old.start) != (now.resource, now.start));
        ensure!(!(moved && (in_place || held)), "it moved from {before:?} to {now:?}");
        ensure!(!(in_place && held && op.size < old), "it shrank while it was held");
        for offset in
            [0, old.min(op.size).saturating_sub(1)].into_iter().filter(|_| old.min(op.size) > 0)
        {
            let mut byte = [0];
            // SAFETY: the simulated device has no real memory.
            unsafe { self.device.read(&INSPECTOR, &now.resource, now.start + offset, &mut byte) }?;
            ensure!(byte == [tag as u8], "byte {offset} was lost");
        }
        self.absorb()?;
        self.settle(at, before, true)
    }

    pub(super) fn compact(&mut self, op: &Op) -> Checked {
        let Some(memory) = self.memory.clone() else { return Ok(()) };
        let done = match memory.compact(op.size) {
            Ok(done) => Some(done),
            Err(Error::InvalidState(_)) if self.recording.is_some() => return Ok(()),
            Err(Error::Storage(StorageError::Unsupported(_))) if !self.limits.can_copy => None,
            Err(error) => self.tolerate(Err(error)).map(|_| None)?,
        };
        let mut moved = Vec::new();
        for allocation in &mut self.allocations {
            let (Some(binding), Some(old)) = (allocation.bind(), allocation.place) else {
                continue;
            };
            if span_of(&binding) != old {
                let locked = self.locks.iter().any(|lock| lock.page == Some(old.resource));
                ensure!(
                    !(allocation.is_held()
                        || allocation.exported
                        || allocation.on_other_streams
                        || locked),
                    "{old:?} was moved while something held it"
                );
                moved.push((allocation.tag, allocation.unplace()));
            }
        }
        self.absorb()?;
        if let Some(done) = done {
            ensure!(done.bytes_copied <= op.size, "{} bytes were copied", done.bytes_copied);
            ensure!(done.allocations_moved >= moved.len() as u64, "moves went uncounted");
        }
        self.reach.allocations_moved += moved.len() as u64;
        for (tag, before) in moved {
            let at = self.pick(0, |allocation| allocation.tag == tag);
            let at = at.ok_or_else(|| Failure::new("a moved allocation has gone"))?;
            self.settle(at, before, false)?;
            self.verify(at)?;
        }
        Ok(())
    }
}
