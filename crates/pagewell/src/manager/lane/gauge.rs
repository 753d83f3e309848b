//! The counters that change on a hit.

/// Live allocations, the bytes that they asked for, and their padding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Level {
    pub(crate) count: u64,
    pub(crate) bytes: u64,
    pub(crate) padding: u64,
}

impl Level {
    #[inline]
    pub(crate) fn one(len: u64, block: u64) -> Self {
        // Adopted memory has a block of no bytes: it is counted, but is not ours.
        let bytes = len.min(block);
        Self { count: 1, bytes, padding: block - bytes }
    }

    #[inline]
    pub(crate) fn zip(self, other: Self, join: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            count: join(self.count, other.count),
            bytes: join(self.bytes, other.bytes),
            padding: join(self.padding, other.padding),
        }
    }

    pub(crate) fn footprint(self) -> u64 {
        self.bytes + self.padding
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Gauge {
    pub(crate) now: Level,
    /// The peak since the last sample.
    pub(crate) peak: Level,
}

impl Gauge {
    #[inline]
    pub(crate) fn add(&mut self, level: Level) {
        self.now = self.now.zip(level, |a, b| a + b);
        self.peak = self.peak.zip(self.now, u64::max);
    }

    #[inline]
    pub(crate) fn remove(&mut self, level: Level) {
        self.now = self.now.zip(level, |a, b| a - b);
    }

    /// Adds this gauge to `sum`, and starts a new interval.
    pub(crate) fn sample_into(&mut self, sum: &mut Self) {
        sum.now = sum.now.zip(self.now, |a, b| a + b);
        sum.peak = sum.peak.zip(self.peak, |a, b| a + b);
        self.peak = self.now;
    }
}
