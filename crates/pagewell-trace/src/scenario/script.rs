//! Writes a trace, one event at a time.

use std::ops::{Range, RangeInclusive};

use crate::trace::{Event, Trace};

/// A live allocation.
#[derive(Clone, Copy, Debug)]
pub(super) struct Slot(u32);

pub(super) struct Script {
    trace: Trace,
    vacant: Vec<u32>,
    random: u64,
    divisor: u64,
}

impl Script {
    pub(super) fn new(seed: u64, divisor: u64) -> Self {
        Self { trace: Trace::empty(), vacant: Vec::new(), random: seed, divisor }
    }

    pub(super) fn finish(self) -> Trace {
        self.trace
    }

    /// Counts up to `full`, or less if the scenario is shortened.
    pub(super) fn repeats(&self, full: u64) -> Range<u64> {
        0..full.div_ceil(self.divisor)
    }

    /// From zero up to one, by a linear congruential generator.
    pub(super) fn fraction(&mut self) -> f64 {
        self.random = self
            .random
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        (self.random >> 11) as f64 / (1u64 << 53) as f64
    }

    pub(super) fn pick(&mut self, range: RangeInclusive<u64>) -> u64 {
        range.start() + (self.fraction() * (range.end() - range.start() + 1) as f64) as u64
    }

    /// A random number from a log-uniform distribution over `range`.
    pub(super) fn pick_by_digits(&mut self, range: RangeInclusive<u64>) -> u64 {
        let (low, high) = (*range.start() as f64, *range.end() as f64);
        (low * (high / low).powf(self.fraction())) as u64
    }

    pub(super) fn stream(&mut self, streams: u16) -> u16 {
        self.pick(0..=u64::from(streams) - 1) as u16
    }

    pub(super) fn alloc(&mut self, bytes: u64, stream: u16) -> Slot {
        let slot = self.vacant.pop().unwrap_or(self.trace.slots);
        self.trace.slots = self.trace.slots.max(slot + 1);
        self.trace.streams = self.trace.streams.max(stream + 1);
        self.trace.events.push(Event::Alloc { slot, bytes, stream, details: 0 });
        Slot(slot)
    }

    pub(super) fn alloc_all(
        &mut self,
        sizes: impl IntoIterator<Item = u64>,
        stream: u16,
    ) -> Vec<Slot> {
        sizes.into_iter().map(|bytes| self.alloc(bytes, stream)).collect()
    }

    pub(super) fn free(&mut self, slots: impl IntoIterator<Item = Slot>) {
        for Slot(slot) in slots {
            self.trace.events.push(Event::Free { slot });
            self.vacant.push(slot);
        }
    }

    /// Buffers that are live together, and then freed.
    pub(super) fn scratch(&mut self, sizes: impl IntoIterator<Item = u64>, stream: u16) {
        let slots = self.alloc_all(sizes, stream);
        self.free(slots);
    }

    pub(super) fn use_on(&mut self, Slot(slot): Slot, stream: u16) {
        self.trace.streams = self.trace.streams.max(stream + 1);
        self.trace.events.push(Event::Use { slot, stream });
    }

    pub(super) fn step(&mut self) {
        self.trace.events.push(Event::Step);
    }

    pub(super) fn trim(&mut self) {
        self.trace.events.push(Event::Trim);
    }
}
