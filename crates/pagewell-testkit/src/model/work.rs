//! The operations that give the device work: on streams, through encoders and in graphs.

use pagewell::storage::{CopyRange, SimStream};
use pagewell::{ComputeStorage, Error, Scope};

use super::allocation::Allocation;
use super::batch::{Encoder, Graph, Recording};
use super::device::Stream;
use super::state::{Model, index};
use crate::failure::{Checked, ensure};
use crate::sequence::op::Op;

impl Model {
    /// The stream with this number, which is registered first if need be. Returns `None` if it is
    /// not registered and the manager has been dropped.
    pub(super) fn stream(&mut self, number: u64) -> Checked<Option<Stream>> {
        let slot = &mut self.streams[number as usize % 4];
        let Some(memory) = &self.memory else { return Ok(*slot) };
        if slot.is_none() {
            self.registered += 1;
            // Stream 1 of the device is the inspector's.
            let device = SimStream::new(self.registered + 1);
            *slot = Some(Stream { id: memory.register_stream(device)?, device });
        }
        Ok(*slot)
    }

    pub(super) fn retire(&mut self, op: &Op) -> Checked {
        let slot = op.stream as usize % 4;
        let (Some(stream), Some(memory)) = (self.streams[slot], &self.memory) else {
            return Ok(());
        };
        if self.encoders.iter().flatten().any(|encoder| encoder.stream == stream) {
            return Ok(());
        }
        match memory.retire_stream(stream.id) {
            Err(Error::InvalidState(_)) if slot == 0 || self.recording.is_some() => {}
            outcome => {
                if self.tolerate(outcome)? {
                    let late = memory.try_reserve(pagewell::Request::new(1).on(stream.id));
                    ensure!(matches!(late, Err(Error::UnknownStream)), "it still serves: {late:?}");
                    self.streams[slot] = None;
                }
            }
        }
        Ok(())
    }

    /// Whether the allocation is a temporary of an open encoder, whose commands alone may touch it.
    fn is_temporary(&self, allocation: &Allocation) -> bool {
        self.encoders.iter().flatten().any(|encoder| allocation.born_in == Some(encoder.serial))
    }

    /// Has `stream` work on an allocation, now or, under capture, whenever the graph runs.
    pub(super) fn launch(&mut self, at: usize, stream: Stream) -> Checked {
        if self.is_temporary(&self.allocations[at]) {
            return Ok(());
        }
        match self.capture_on(stream) {
            Some(graph) => {
                // Binding memory during a capture tells the manager that the graph uses it.
                drop(self.allocations[at].bind());
                self.allocations[at].join(graph);
                Ok(())
            }
            None => self.run_work(|position, _| position == at, stream),
        }
    }

    /// Queues work on `stream` for each allocation that `admit` accepts. The work first waits for
    /// the allocation's own stream.
    fn run_work(&mut self, admit: impl Fn(usize, &Allocation) -> bool, stream: Stream) -> Checked {
        let owners = self.allocations.iter().enumerate().filter(|(at, it)| admit(*at, it));
        let owners: Vec<Stream> = owners.map(|(_, allocation)| allocation.stream).collect();
        owners.into_iter().try_for_each(|owner| self.hand_back(owner))?;
        let device = &self.device;
        for (_, allocation) in self.allocations.iter().enumerate().filter(|(at, a)| admit(*at, a)) {
            device
                .wait_on_device(&stream.device, &device.record_fence(&allocation.stream.device)?)?;
            if let Some(last) = self.pooled_work.as_ref().filter(|_| allocation.graph_pool != 0) {
                device.wait_on_device(&stream.device, last)?;
            }
            match (allocation.bind(), allocation.place) {
                (Some(binding), _) => device.launch(stream.device, &binding),
                // The allocation has been dropped and cannot be bound. To touch its bytes all the
                // same, copy them onto themselves.
                (None, Some(place)) if self.limits.can_copy && place.start < place.end => {
                    let end = (place.resource, place.start);
                    let copy = CopyRange::new(end, end, place.end - place.start);
                    // SAFETY: the simulated device has no real memory.
                    unsafe { device.copy(&stream.device, &[copy]) }?;
                }
                (None, _) => {}
            }
            if allocation.graph_pool != 0 {
                self.pooled_work = Some(device.record_fence(&stream.device)?);
            }
        }
        self.fences.push(device.record_fence(&stream.device)?);
        Ok(())
    }

    /// Makes a stream wait for the undeclared work on its memory.
    fn hand_back(&mut self, stream: Stream) -> Checked {
        let mut uses =
            self.undeclared.get_mut(&stream.device).into_iter().flat_map(|uses| uses.drain(..));
        Ok(uses.try_for_each(|used| self.device.wait_on_device(&stream.device, &used))?)
    }

    /// Lets the device finish one piece of work, and all the work that this piece waits for.
    pub(super) fn finish_fence(&mut self, op: &Op) {
        if let Some(at) = index(op.item, self.fences.len()) {
            self.device.finish(&self.fences.remove(self.fences.len() - 1 - at));
        }
    }

    fn pick_usable(&self, item: u64) -> Option<usize> {
        self.pick(item, |allocation| {
            allocation.handle().is_some() || allocation.growable().is_some()
        })
    }

    fn declare_use(&mut self, at: usize, stream: Stream) -> Checked {
        let allocation = &mut self.allocations[at];
        allocation.handle().map_or(Ok(()), |handle| handle.use_on(stream.id))?;
        allocation.growable().map_or(Ok(()), |buffer| buffer.use_on(stream.id))?;
        allocation.on_other_streams |= stream != allocation.stream;
        Ok(())
    }

    pub(super) fn use_on(&mut self, op: &Op) -> Checked {
        let (Some(at), Some(stream)) = (self.pick_usable(op.item), self.stream(op.stream)?) else {
            return Ok(());
        };
        self.declare_use(at, stream)?;
        self.launch(at, stream)
    }

    /// The encoder with this number, which is opened on `stream` if need be.
    pub(super) fn encoder(&mut self, number: u64, stream: Stream) -> Encoder {
        let serial = self.next_serial();
        let open = || Encoder { serial, scope: Scope::new(), stream };
        self.encoders[number as usize % 2].get_or_insert_with(open).clone()
    }

    pub(super) fn record(&mut self, op: &Op) -> Checked {
        let stream = self.stream(op.stream)?.filter(|_| self.memory.is_some());
        let (Some(at), Some(stream)) = (self.pick_usable(op.item), stream) else { return Ok(()) };
        let encoder = self.encoder(op.scope, stream);
        let allocation = &self.allocations[at];
        let outcome = match allocation.growable() {
            Some(buffer) => buffer.use_in(&encoder.scope),
            None => allocation.handle().map_or(Ok(()), |handle| handle.use_in(&encoder.scope)),
        };
        if self.is_temporary(allocation) && allocation.born_in != Some(encoder.serial) {
            ensure!(outcome.is_err(), "an encoder was given the temporary of another");
            return Ok(());
        }
        outcome?;
        self.allocations[at].join(encoder.serial);
        self.declare_use(at, encoder.stream)
    }

    pub(super) fn end_encoder(&mut self, number: u64, submit: bool) -> Checked {
        let slot = number as usize % 2;
        let Some(encoder) = self.encoders[slot].take() else { return Ok(()) };
        if submit && self.capture_on(encoder.stream).is_none() {
            self.run_work(|_, a| a.batches.contains(&encoder.serial), encoder.stream)?;
            encoder.scope.end();
        }
        self.end_batch(encoder.serial);
        Ok(())
    }

    fn end_batch(&mut self, serial: u64) {
        self.allocations.iter_mut().for_each(|a| a.batches.retain(|&batch| batch != serial));
        self.forget_unclaimed();
    }

    /// Begins a capture, or has another stream join it.
    pub(super) fn capture(&mut self, op: &Op) -> Checked {
        let (Some(stream), Some(memory)) = (self.stream(op.stream)?, self.memory.clone()) else {
            return Ok(());
        };
        if let Some(recording) = &mut self.recording {
            recording.streams.push(stream);
            return Ok(recording.capture.include(stream.id)?);
        }
        let pool = op.item % 3;
        let capture = match pool.checked_sub(1) {
            Some(at) => memory.begin_capture_in(&self.graph_pools[at as usize], &[stream.id])?,
            None => memory.begin_capture(&[stream.id])?,
        };
        self.absorb()?;
        self.recording =
            Some(Recording { serial: self.next_serial(), pool, capture, streams: vec![stream] });
        Ok(())
    }

    pub(super) fn end_capture(&mut self, keep: bool) -> Checked {
        let Some(Recording { serial, capture, .. }) = self.recording.take() else { return Ok(()) };
        if keep {
            self.graphs.push(Graph { serial, _memory: capture.finish() });
        } else {
            self.end_batch(serial);
        }
        Ok(())
    }

    pub(super) fn replay(&mut self, op: &Op) -> Checked {
        let at = index(op.item, self.graphs.len()).filter(|_| self.recording.is_none());
        let (Some(at), Some(stream)) = (at, self.stream(op.stream)?) else { return Ok(()) };
        let serial = self.graphs[at].serial;
        self.run_work(|_, allocation| allocation.batches.contains(&serial), stream)
    }

    pub(super) fn drop_graph(&mut self, item: u64) {
        if let Some(at) = index(item, self.graphs.len()) {
            let serial = self.graphs.remove(at).serial;
            self.end_batch(serial);
        }
    }
}
