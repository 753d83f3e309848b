//! Logs when each part of the range was last freed, so that the backing can evict the oldest
//! frames.
//!
//! A free is logged only in the granule where it starts, so it costs the same at any size. The
//! backing drains the log when it needs the ages of its frames.

use alloc::vec::Vec;

use crate::pool::Hole;

/// The frees that started in one granule: the highest of their ends, and the latest of their ticks.
#[derive(Clone, Copy, Debug, Default)]
struct Age {
    end: u64,
    tick: u64,
}

#[derive(Debug)]
pub(super) struct Ages {
    granule_bits: u32,
    /// The granule that the pool grows outwards from.
    middle: u64,
    /// One row for each granule, interleaved so that the table grows at one end while the pool
    /// grows at both: even rows are above the middle, and odd rows below it.
    rows: Vec<Age>,
    /// The granules that have a free logged. Its capacity covers every row, so a free never
    /// allocates.
    freed: Vec<u64>,
}

impl Ages {
    pub(super) fn new(granule: u64) -> Self {
        Self { granule_bits: granule.ilog2(), middle: 0, rows: Vec::new(), freed: Vec::new() }
    }

    pub(super) fn granule(&self) -> u64 {
        1 << self.granule_bits
    }

    /// Forgets everything, for a pool that will grow outwards from the offset `middle`.
    pub(super) fn restart(&mut self, middle: u64) {
        *self = Self { middle: middle >> self.granule_bits, ..Self::new(self.granule()) };
    }

    #[inline(always)]
    fn row(&self, granule: u64) -> usize {
        let distance = granule.wrapping_sub(self.middle) as i64;
        ((distance << 1) ^ (distance >> 63)) as usize
    }

    /// Makes room for frees within `range`.
    pub(super) fn cover(&mut self, range: Hole) {
        let [first, last] =
            [range.offset, range.end() - 1].map(|at| self.row(at >> self.granule_bits));
        self.rows.resize(self.rows.len().max(first.max(last) + 1), Age::default());
        self.freed.reserve(self.rows.len() - self.freed.len());
    }

    #[inline(always)]
    pub(super) fn note_free(&mut self, range: Hole, tick: u64) {
        let granule = range.offset >> self.granule_bits;
        let row = self.row(granule);
        let age = &mut self.rows[row];
        if age.end == 0 {
            self.freed.push(granule);
        }
        *age = Age { end: age.end.max(range.end()), tick: age.tick.max(tick) };
    }

    pub(super) fn drain(&mut self, mut report: impl FnMut(u64, u64, u64)) {
        while let Some(granule) = self.freed.pop() {
            let row = self.row(granule);
            let age = core::mem::take(&mut self.rows[row]);
            report(granule << self.granule_bits, age.end, age.tick);
        }
    }
}
