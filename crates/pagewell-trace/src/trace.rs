//! A trace in memory, with its ids made dense.

use pagewell::{Lifetime, MemoryKind};

use crate::warning::Warning;

/// One row of a trace.
///
/// A `slot` is a small number that names an allocation while it is live. Streams are numbered from
/// zero, which is the default stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// Reserve memory.
    #[non_exhaustive]
    Alloc {
        /// Names the allocation.
        slot: u32,
        /// Its size.
        bytes: u64,
        /// Its stream.
        stream: u16,
        /// For [`Trace::details`]. Zero stands for the defaults.
        details: u32,
    },
    /// Another stream uses an allocation.
    #[non_exhaustive]
    Use {
        /// The allocation.
        slot: u32,
        /// The other stream.
        stream: u16,
    },
    /// Drop an allocation.
    #[non_exhaustive]
    Free {
        /// The allocation.
        slot: u32,
    },
    /// A step ends, and all device work so far is complete.
    Step,
    /// Release all that can be released.
    Trim,
}

/// The optional columns of an allocation.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Details {
    /// Its label or call site.
    pub label: Option<String>,
    /// The kind of memory.
    pub kind: MemoryKind,
    /// A power of two.
    pub align: u64,
    /// The lifetime hint.
    pub lifetime: Lifetime,
}

impl Default for Details {
    fn default() -> Self {
        Self { label: None, kind: MemoryKind::DEFAULT, align: 1, lifetime: Lifetime::Transient }
    }
}

/// The last request that the traced program's own allocator refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RecordedFailure {
    /// The size of the request.
    pub bytes: u64,
    /// The memory that was available to the allocator at that time: what it held, plus the device's
    /// free memory if the file shows that the allocator could have taken it.
    pub room: u64,
    pub(crate) stream: u16,
    pub(crate) events_before: usize,
}

/// A checked sequence of events: every use and free names a live allocation.
///
/// Traces are equal if they make the same requests, whatever files they came from.
#[derive(Clone, Debug, Eq)]
pub struct Trace {
    pub(crate) events: Vec<Event>,
    /// The first is the default.
    pub(crate) details: Vec<Details>,
    pub(crate) slots: u32,
    /// At least one.
    pub(crate) streams: u16,
    pub(crate) warnings: Vec<Warning>,
    pub(crate) recorded_peak: Option<u64>,
    pub(crate) recorded_calls: u64,
    pub(crate) least_device_bytes: Option<u64>,
    pub(crate) recorded_failure: Option<RecordedFailure>,
}

impl PartialEq for Trace {
    fn eq(&self, other: &Self) -> bool {
        self.events == other.events && self.details == other.details
    }
}

impl Trace {
    pub(crate) fn empty() -> Self {
        Self {
            events: Vec::new(),
            details: vec![Details::default()],
            slots: 0,
            streams: 1,
            warnings: Vec::new(),
            recorded_peak: None,
            recorded_calls: 0,
            least_device_bytes: None,
            recorded_failure: None,
        }
    }

    /// The events, in order.
    pub fn events(&self) -> &[Event] {
        &self.events
    }

    /// What the `details` of an [`Event::Alloc`] stands for; the defaults if it is not of this trace.
    pub fn details(&self, details: u32) -> &Details {
        self.details.get(details as usize).unwrap_or(&self.details[0])
    }

    /// One more than the highest slot.
    pub fn slots(&self) -> usize {
        self.slots as usize
    }

    /// One more than the highest stream.
    pub fn streams(&self) -> u16 {
        self.streams
    }

    /// What the reader left out or had to assume.
    pub fn warnings(&self) -> &[Warning] {
        &self.warnings
    }

    /// The most that the traced program's own allocator held from the driver, where the file says,
    /// as PyTorch's files do. It is `None` too where a replay cannot be compared with that figure,
    /// and a warning then says why.
    pub fn recorded_peak_reserved_bytes(&self) -> Option<u64> {
        self.recorded_peak
    }

    /// How often the traced program's allocator is seen to take memory from the driver or give it back.
    /// Each time took at least one driver call. It is `None` where the peak is.
    pub fn recorded_driver_calls(&self) -> Option<u64> {
        self.recorded_peak.map(|_| self.recorded_calls)
    }

    /// For a file of PyTorch's, the most that it shows to have been on the device at once. The traced
    /// program's device was at least that large.
    #[doc(hidden)]
    pub fn least_device_bytes(&self) -> Option<u64> {
        self.least_device_bytes
    }

    /// The last request on which the traced program ran out of memory. It is not among the events:
    /// [`Replay::serves_failure`](crate::Replay::serves_failure) tries it.
    pub fn recorded_failure(&self) -> Option<RecordedFailure> {
        self.recorded_failure
    }

    /// The peak of live bytes if every request is served.
    pub fn peak_live_bytes(&self) -> u64 {
        let (mut sizes, mut live, mut peak) = (vec![0; self.slots()], 0u128, 0);
        for event in &self.events {
            match *event {
                Event::Alloc { slot, bytes, .. } => {
                    sizes[slot as usize] = bytes;
                    live += u128::from(bytes);
                    peak = live.max(peak);
                }
                Event::Free { slot } => live -= u128::from(sizes[slot as usize]),
                _ => {}
            }
        }
        peak.try_into().unwrap_or(u64::MAX)
    }

    /// The most memory that is needed if no stream ever waits, and no stream finishes its work
    /// before a step ends. It is the sum of the streams' own peaks. An allocation that another
    /// stream uses counts until the end of the step in which it is freed.
    pub fn in_flight_peak_bytes(&self) -> u64 {
        #[derive(Clone, Copy, Default)]
        struct Level {
            held: u128,
            /// The part of `held` that is freed, and waits for the end of the step.
            waiting: u128,
            peak: u128,
        }
        let mut levels = vec![Level::default(); self.streams.into()];
        // The bytes and stream of each slot, and whether another stream uses it.
        let mut slots = vec![(0, 0, false); self.slots()];
        for event in &self.events {
            match *event {
                Event::Alloc { slot, bytes, stream, .. } => {
                    slots[slot as usize] = (u128::from(bytes), stream, false);
                    let level = &mut levels[usize::from(stream)];
                    level.held += u128::from(bytes);
                    level.peak = level.peak.max(level.held);
                }
                Event::Use { slot, stream } => {
                    let (_, own, is_shared) = &mut slots[slot as usize];
                    *is_shared |= stream != *own;
                }
                Event::Free { slot } => match slots[slot as usize] {
                    (bytes, stream, true) => levels[usize::from(stream)].waiting += bytes,
                    (bytes, stream, false) => levels[usize::from(stream)].held -= bytes,
                },
                Event::Step | Event::Trim => {
                    levels.iter_mut().for_each(|it| it.held -= std::mem::take(&mut it.waiting))
                }
            }
        }
        levels.iter().map(|level| level.peak).sum::<u128>().try_into().unwrap_or(u64::MAX)
    }

    /// Multiplies every size by `fraction`, rounding up, for a smaller device.
    pub fn scale(&mut self, fraction: f64) {
        (self.recorded_peak, self.least_device_bytes, self.recorded_failure) = (None, None, None);
        for event in &mut self.events {
            if let Event::Alloc { bytes, .. } = event {
                *bytes = (*bytes as f64 * fraction).ceil() as u64;
            }
        }
    }
}
