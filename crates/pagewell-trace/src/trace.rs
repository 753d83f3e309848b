//! A trace in memory, with its ids made dense.

use pagewell::{Lifetime, MemoryKind};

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

/// A checked sequence of events: every use and free names a live allocation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trace {
    pub(crate) events: Vec<Event>,
    /// The first is the default.
    pub(crate) details: Vec<Details>,
    pub(crate) slots: u32,
    /// At least one.
    pub(crate) streams: u16,
}

impl Trace {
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

    /// Multiplies every size by `fraction`, rounding up, for a smaller device.
    pub fn scale(&mut self, fraction: f64) {
        for event in &mut self.events {
            if let Event::Alloc { bytes, .. } = event {
                *bytes = (*bytes as f64 * fraction).ceil() as u64;
            }
        }
    }
}
