//! The recent peaks of what the program needs.

use alloc::vec::Vec;

/// A peak that is forgotten after two periods in which it was not reached. A period ends with each
/// cleanup pass that evicts something.
#[derive(Clone, Copy, Debug, Default)]
struct Peak {
    /// The highest value in this period and the one before.
    recent: u64,
    this_period: u64,
}

impl Peak {
    fn observe(&mut self, bytes: u64) {
        self.recent = self.recent.max(bytes);
        self.this_period = self.this_period.max(bytes);
    }

    fn end_period(&mut self, bytes_now: u64) {
        *self = Self { recent: self.this_period, this_period: bytes_now };
    }
}

#[derive(Debug, Default)]
pub(super) struct Peaks {
    device: Peak,
    /// By lane: its peak, and its live bytes when it was last observed.
    lanes: Vec<(Peak, u64)>,
    sum_of_lanes: u64,
}

impl Peaks {
    /// The most bytes that all streams together have needed at one moment.
    pub(super) fn together(&self) -> u64 {
        self.device.recent
    }

    /// What the streams would need if each were at its own peak at the same moment.
    pub(super) fn side_by_side(&self) -> u64 {
        self.sum_of_lanes
    }

    pub(super) fn observe(&mut self, needed: u64) {
        self.device.observe(needed);
    }

    /// Notes a lane's live bytes: `most` is their peak since the lane was last observed, and `now`
    /// is their present value.
    pub(super) fn observe_lane(&mut self, lane: u32, most: u64, now: u64) {
        if self.lanes.len() <= lane as usize {
            self.lanes.resize(lane as usize + 1, Default::default());
        }
        let (peak, live) = &mut self.lanes[lane as usize];
        self.sum_of_lanes += most.saturating_sub(peak.recent);
        peak.observe(most);
        *live = now;
    }

    pub(super) fn end_period(&mut self) {
        self.device.end_period(0);
        self.lanes.iter_mut().for_each(|(peak, live)| peak.end_period(*live));
        self.sum_of_lanes = self.lanes.iter().map(|(peak, _)| peak.recent).sum();
    }

    pub(super) fn forget(&mut self) {
        self.end_period();
        self.end_period();
    }
}
