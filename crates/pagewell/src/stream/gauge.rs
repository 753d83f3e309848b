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
    pub(super) fn one(len: u64, block: u64) -> Self {
        // Adopted memory has a block of zero bytes, so it counts as an allocation but adds no
        // bytes.
        let bytes = len.min(block);
        Self { count: 1, bytes, padding: block - bytes }
    }

    #[inline(always)]
    pub(super) fn zip(self, other: Self, join: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            count: join(self.count, other.count),
            bytes: join(self.bytes, other.bytes),
            padding: join(self.padding, other.padding),
        }
    }

    #[inline]
    pub(crate) fn footprint(self) -> u64 {
        self.bytes + self.padding
    }
}

/// A level and its peak. It stores the distance below the peak in place of the level, so that
/// adding to it costs only a subtraction and a branch that is seldom taken.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Gauge {
    below_peak: Level,
    /// The peak since the last census.
    peak: Level,
    /// The level at the last census.
    counted: Level,
}

impl Gauge {
    #[inline]
    pub(super) fn now(&self) -> Level {
        self.peak.zip(self.below_peak, |a, b| a - b)
    }

    pub(super) fn peak(&self) -> Level {
        self.peak
    }

    #[inline(always)]
    pub(super) fn add(&mut self, level: Level) {
        let below = self.below_peak.zip(level, u64::wrapping_sub);
        self.below_peak = below;
        // If any distance went negative, the level has passed its peak.
        if ((below.count | below.bytes | below.padding) as i64) < 0 {
            self.raise_peak();
        }
    }

    #[cold]
    fn raise_peak(&mut self) {
        let past = |below: u64| (below as i64).min(0).unsigned_abs();
        self.peak = self.peak.zip(self.below_peak, |peak, below| peak + past(below));
        self.below_peak = self.below_peak.zip(self.below_peak, |a, b| a.wrapping_add(past(b)));
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, level: Level) {
        self.below_peak = self.below_peak.zip(level, |a, b| a + b);
    }

    /// Starts a new interval between censuses. Returns how far the peak of the last interval was
    /// above the level at its start.
    #[inline]
    pub(super) fn take_rise(&mut self) -> Level {
        let (rise, now) = (self.peak.zip(self.counted, |a, b| a - b), self.now());
        *self = Self { below_peak: Level::default(), peak: now, counted: now };
        rise
    }
}

/// The counters of an instance, or the sum of several.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tally {
    pub(crate) live: Level,
    /// Bytes of blocks that are dropped but not yet free.
    pub(crate) pending: u64,
    /// The bytes and number of idle pages, other than preallocated ones.
    pub(crate) cached: u64,
    pub(crate) cached_pages: u64,
    /// Bytes of idle pages that are preallocated.
    pub(crate) preallocated: u64,
    /// Bytes of blocks that other instances use as pages.
    pub(crate) lent: u64,
    pub(crate) reserves: u64,
    pub(crate) misses: u64,
}

impl Tally {
    pub(crate) fn frees(&self) -> u64 {
        self.reserves - self.live.count
    }

    #[inline]
    pub(crate) fn zip(self, other: Self, join: impl Fn(u64, u64) -> u64 + Copy) -> Self {
        Self {
            live: self.live.zip(other.live, join),
            pending: join(self.pending, other.pending),
            cached: join(self.cached, other.cached),
            cached_pages: join(self.cached_pages, other.cached_pages),
            preallocated: join(self.preallocated, other.preallocated),
            lent: join(self.lent, other.lent),
            reserves: join(self.reserves, other.reserves),
            misses: join(self.misses, other.misses),
        }
    }
}
