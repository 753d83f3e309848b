//! One lane's records: which stream has the lane, the ids of its allocations, and its live bytes in
//! total and by label.

use super::gauge::{Gauge, Level};
use super::labels::Labels;

pub(crate) struct Ledger {
    /// The serial of the stream that has the lane; `None` once it is retired.
    serial: Option<u32>,
    reserves: u64,
    first_id: u64,
    /// Allocations up to this id were made on an earlier stream that had the lane.
    inherited_up_to: u64,
    gauge: Gauge,
    /// The fewest live bytes since the last census.
    low: u64,
    pub(super) labels: Labels,
}

impl Ledger {
    pub(super) fn new(lane: u32) -> Self {
        Self {
            serial: None,
            reserves: 0,
            first_id: u64::from(lane) << 52,
            inherited_up_to: 0,
            gauge: Gauge::default(),
            low: 0,
            labels: Labels::default(),
        }
    }

    #[inline(always)]
    pub(crate) fn serial(&self) -> Option<u32> {
        self.serial
    }

    /// Gives the lane to a stream.
    pub(crate) fn open(&mut self, serial: u32) {
        self.serial = Some(serial);
        self.inherited_up_to = self.latest_id();
    }

    pub(crate) fn retire(&mut self) {
        self.serial = None;
    }

    /// Whether the stream that an allocation was made on is retired.
    pub(crate) fn has_outlived_stream(&self, id: u64) -> bool {
        self.serial.is_none() || id <= self.inherited_up_to
    }

    #[inline(always)]
    pub(super) fn reserves(&self) -> u64 {
        self.reserves
    }

    #[inline(always)]
    pub(super) fn latest_id(&self) -> u64 {
        self.first_id + self.reserves
    }

    /// Counts a reserve, and returns its id.
    #[inline(always)]
    pub(super) fn next_id(&mut self) -> u64 {
        self.reserves += 1;
        self.latest_id()
    }

    #[inline(always)]
    pub(super) fn add(&mut self, level: Level, label: u16) {
        self.gauge.add(level);
        if let Some(label) = self.labels.get_mut(label) {
            label.count += 1;
            label.bytes += level.bytes;
        }
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, level: Level, label: u16) {
        self.gauge.remove(level);
        self.low = self.low.min(self.gauge.now().bytes);
        if let Some(label) = self.labels.get_mut(label) {
            label.count -= 1;
            label.bytes -= level.bytes;
        }
    }

    pub(crate) fn live(&self) -> Level {
        self.gauge.now()
    }

    /// The most live bytes since the last census.
    pub(crate) fn peak_bytes(&self) -> u64 {
        self.gauge.peak().bytes
    }

    /// The text, live allocations and live bytes of each label that has any.
    pub(crate) fn labels(&self) -> impl Iterator<Item = (&str, u64, u64)> {
        let used = self.labels.entries.iter().filter(|label| label.count > 0);
        used.map(|label| (&*label.text, label.count, label.bytes))
    }

    /// Starts a new interval between censuses. Returns how far the last interval rose above its
    /// starting level, and its lowest count of live bytes.
    pub(super) fn take_rise_and_low(&mut self) -> (Level, u64) {
        (self.gauge.take_rise(), core::mem::replace(&mut self.low, self.gauge.now().bytes))
    }
}
