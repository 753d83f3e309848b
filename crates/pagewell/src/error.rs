//! What can go wrong.

use alloc::boxed::Box;
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;
use core::ops::{Bound, Range, RangeBounds};

use crate::config::ConfigError;
use crate::counters::LabelUsage;
use crate::size::ByteSize;
use crate::storage::StorageError;

/// Why a call failed. A failed call leaves every live allocation as it was.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Error {
    /// There is no room now. The request could succeed once memory is freed.
    OutOfMemory(Box<OutOfMemory>),
    /// The request can never fit.
    #[non_exhaustive]
    TooLarge {
        /// The bytes asked for.
        requested: u64,
        /// The most that can be served.
        largest: u64,
    },
    /// The alignment asked for is not a power of two, or is above 4 GiB.
    #[non_exhaustive]
    InvalidAlignment {
        /// The alignment asked for.
        align: u64,
    },
    /// A sub-range starts or ends where the storage cannot bind or copy.
    #[non_exhaustive]
    Misaligned {
        /// The offset in the allocation at which the range starts or ends.
        offset: u64,
        /// The alignment that the offset must have.
        alignment: u64,
    },
    /// A range does not lie within the allocation.
    #[non_exhaustive]
    OutOfBounds {
        /// The start of the range.
        start: u64,
        /// Its end.
        end: u64,
        /// The length that it must lie within.
        len: u64,
    },
    /// A range is larger than a limit of the device allows, such as the largest size of a binding.
    #[non_exhaustive]
    OverDeviceLimit {
        /// The bytes of the range.
        size: u64,
        /// What the device calls the limit.
        name: &'static str,
        /// The limit.
        limit: u64,
    },
    /// The stream was retired, or belongs to another manager.
    UnknownStream,
    /// The handle belongs to another manager.
    ForeignHandle,
    /// The call is not allowed in the present state; the text says why.
    InvalidState(&'static str),
    /// A backend refused to record or submit a command; the text says why.
    InvalidCommand(String),
    /// The manager is [asleep](crate::MemoryManagement::sleep).
    Asleep,
    /// A custom pool panicked or broke its contract, and is out of service.
    #[non_exhaustive]
    PoolFailed {
        /// What the pool did wrong.
        cause: String,
    },
    /// The configuration is wrong.
    Config(ConfigError),
    /// The storage failed, or lacks an ability.
    Storage(StorageError),
}

impl Error {
    /// Resolves `range` to its start and end, and checks it against a length. Backends use this to
    /// validate their own views of an allocation.
    ///
    /// # Errors
    ///
    /// [`OutOfBounds`](Self::OutOfBounds) unless it lies within `len`.
    pub fn check_bounds(range: impl RangeBounds<u64>, len: u64) -> Result<Range<u64>, Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => len,
        };
        if start <= end && end <= len {
            Ok(start..end)
        } else {
            Err(Self::OutOfBounds { start, end, len })
        }
    }

    /// Checks `size` against a limit of the device, which `name` identifies in the error. Backends
    /// use this to validate their own views of an allocation.
    ///
    /// # Errors
    ///
    /// [`OverDeviceLimit`](Self::OverDeviceLimit) if `size` is above `limit`.
    pub fn check_limit(size: u64, name: &'static str, limit: u64) -> Result<(), Self> {
        if size <= limit { Ok(()) } else { Err(Self::OverDeviceLimit { size, name, limit }) }
    }

    /// Checks the alignment of the start or end of a range. Backends use this to validate their own
    /// views and copies.
    ///
    /// # Errors
    ///
    /// [`Misaligned`](Self::Misaligned) unless `offset` is a multiple of `alignment`.
    pub fn check_aligned(offset: u64, alignment: u64) -> Result<(), Self> {
        if offset.is_multiple_of(alignment) {
            Ok(())
        } else {
            Err(Self::Misaligned { offset, alignment })
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OutOfMemory(report) => report.fmt(f),
            Self::TooLarge { requested, largest } => write!(
                f,
                "a request for {requested} bytes ({}) can never fit: the largest that can be served is {largest} bytes ({})",
                ByteSize(*requested),
                ByteSize(*largest),
            ),
            Self::InvalidAlignment { align } => {
                write!(f, "alignment {align} is not a power of two of at most 4 GiB")
            }
            Self::Misaligned { offset, alignment } => {
                write!(f, "offset {offset} is misaligned: it must be a multiple of {alignment}")
            }
            Self::OutOfBounds { start, end, len } => {
                write!(f, "the range {start}..{end} does not lie within a length of {len}")
            }
            Self::OverDeviceLimit { size, name, limit } => {
                write!(f, "{size} bytes are more than the device's `{name}` of {limit}")
            }
            Self::UnknownStream => {
                f.write_str("the stream was retired, or belongs to another manager")
            }
            Self::ForeignHandle => f.write_str("the handle belongs to another manager"),
            Self::InvalidState(why) => f.write_str(why),
            Self::InvalidCommand(why) => f.write_str(why),
            Self::Asleep => f.write_str("the memory manager is asleep: wake it first"),
            Self::PoolFailed { cause } => write!(f, "a custom pool is out of service: {cause}"),
            Self::Config(error) => error.fmt(f),
            Self::Storage(error) => error.fmt(f),
        }
    }
}

impl core::error::Error for Error {}

impl From<ConfigError> for Error {
    fn from(error: ConfigError) -> Self {
        Self::Config(error)
    }
}

impl From<StorageError> for Error {
    fn from(error: StorageError) -> Self {
        Self::Storage(error)
    }
}

/// A report of how memory was being used when a request found no room. `Display` explains the
/// figures, and says what would help.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// The bytes asked for.
    pub requested: u64,
    /// The configured limit, if there is one.
    pub limit: Option<u64>,
    /// The size of the device, if the storage states it.
    pub capacity: Option<u64>,
    /// The bytes that the device has free, if the storage tells them.
    pub bytes_free: Option<u64>,
    /// True if the storage had no room, and false if the request would have passed the limit.
    pub refused_by_storage: bool,
    /// Bytes held from the storage.
    pub bytes_reserved: u64,
    /// Bytes that live allocations asked for.
    pub bytes_in_use: u64,
    /// Bytes that live allocations take beyond what they asked for.
    pub bytes_padding: u64,
    /// Live allocations.
    pub number_allocs: u64,
    /// Bytes of wholly free pages. These are still cached either because they cannot be released
    /// now, or because releasing them would not make enough room.
    pub bytes_cached: u64,
    /// Freed bytes that wait for the device, an unsubmitted encoder or a graph.
    pub bytes_pending: u64,
    /// Bytes that allocations have in host memory.
    pub bytes_spilled: u64,
    /// If the storage's [overhead](crate::ComputeStorage::overhead) is what passed the limit, its
    /// bytes. Otherwise zero.
    pub bytes_overhead: u64,
    /// The largest free range in any pool.
    pub largest_free_range: u64,
    /// The labels with the most live bytes, largest first.
    pub labels: Vec<LabelUsage>,
    /// The live allocations that have no label, as pairs of a size and a count, for the sizes that take
    /// the most bytes.
    pub unlabelled_sizes: Vec<(u64, u64)>,
    /// In the check mode, the places in the program that have the most live bytes. Each `label` is a
    /// place, with a line for each call.
    pub places: Vec<LabelUsage>,
    pub(crate) compaction: CompactionOutlook,
    pub(crate) occasion: Occasion,
}

/// The circumstances in which memory was refused, which decide the advice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Occasion {
    Request,
    /// A request that could not fit beside what is live, so nothing was released for it.
    HopelessRequest,
    /// A request during a graph capture, when nothing can be released.
    Capture,
    Wake,
}

/// Whether `compact` would make room for a request that failed because of fragmentation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CompactionOutlook {
    MakesRoom,
    FallsShort,
    /// The request's pool cannot move its allocations.
    DoesNotApply,
}

impl OutOfMemory {
    /// Whether the request would fit if `freed` of the reserved bytes were released.
    fn fits_without(&self, freed: u64) -> bool {
        let most = if self.refused_by_storage { self.capacity } else { self.limit };
        let needed = self.bytes_reserved.saturating_sub(freed).saturating_add(self.requested);
        most.is_none_or(|most| needed <= most)
    }

    /// The bytes of the device that are neither free nor this manager's.
    fn bytes_outside(&self) -> Option<u64> {
        Some(self.capacity?.saturating_sub(self.bytes_free?).saturating_sub(self.bytes_reserved))
    }

    /// Whether the request would fit beside the live bytes, if nothing else were reserved.
    pub(crate) fn is_in_pieces(&self) -> bool {
        self.fits_without(self.bytes_reserved.saturating_sub(self.bytes_in_use))
    }

    /// Notes that `compact` would release `gain` bytes. If the request's own pool cannot be
    /// compacted, up to `rounding` of them may be lost when that pool rounds up its growth.
    pub(crate) fn set_compaction(&mut self, gain: u64, pool_can_compact: bool, rounding: u64) {
        let gain = if pool_can_compact { gain } else { gain.saturating_sub(rounding) };
        self.compaction = match (gain > 0 && self.fits_without(gain), pool_can_compact) {
            (true, _) => CompactionOutlook::MakesRoom,
            (false, true) => CompactionOutlook::FallsShort,
            (false, false) => CompactionOutlook::DoesNotApply,
        };
    }

    pub(crate) fn for_wake(self) -> Self {
        Self { occasion: Occasion::Wake, ..self }
    }

    pub(crate) fn beyond_all_that_is_free(self) -> Self {
        Self { occasion: Occasion::HopelessRequest, ..self }
    }

    pub(crate) fn in_capture(self) -> Self {
        Self { occasion: Occasion::Capture, ..self }
    }

    fn write_unlabelled(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for &(size, count) in &self.unlabelled_sizes {
            write!(f, "\n    {count} of {size} bytes")?;
        }
        if self.places.is_empty() {
            f.write_str("\n    to see the lines that made them, run with PAGEWELL_CHECK=1")?;
        }
        Ok(())
    }

    /// What would help, in a sentence.
    pub fn advice(&self) -> &'static str {
        let held = self.bytes_pending + self.bytes_cached;
        let unused = self.bytes_reserved.saturating_sub(self.bytes_in_use);
        let is_hopeless = self.occasion == Occasion::HopelessRequest;
        if self.occasion == Occasion::Wake {
            "the manager is still asleep, and has lost nothing: wake it once other programs have given up the device, or drop some allocations first"
        } else if !self.is_in_pieces() && self.refused_by_storage {
            "the live allocations and this request exceed the device: free some, or ask for less"
        } else if !self.is_in_pieces() {
            "the live allocations and this request exceed the limit: free some, or raise `limit`"
        } else if self.bytes_overhead > 0 {
            "the limit also counts the gaps between pages in the backend's own blocks: free some allocations, raise `limit`, or use `sliced`, whose larger pages leave fewer gaps"
        } else if self.occasion == Occasion::Capture && held > 0 && self.fits_without(held) {
            "a graph is being captured, and until that ends no freed memory can be waited for or released: trim before the capture, or leave it more room"
        } else if !is_hopeless && held > 0 && self.fits_without(held) {
            "freed memory is still held: submit or drop open encoders, release graphs, or use a call that may wait"
        } else if self.refused_by_storage
            && self.fits_without(if is_hopeless {
                unused.saturating_sub(self.bytes_padding)
            } else {
                0
            })
        {
            // A driver's context always takes some of the device, so others are blamed only when they
            // hold more than this manager does.
            match self.bytes_outside() {
                Some(outside) if outside < self.bytes_reserved => {
                    "the device is full, mostly of this manager's live allocations: free some, or ask for less"
                }
                _ => {
                    "the rest of the device is taken outside this manager: look for other allocators and processes"
                }
            }
        } else if self.bytes_padding > unused / 2 && self.fits_without(self.bytes_padding) {
            "the live allocations take more than they asked for: lower the pool's `borrow`, or use finer classes or a `sliced` pool"
        } else {
            match (self.compaction, self.refused_by_storage) {
                (CompactionOutlook::MakesRoom, _) => {
                    "the free memory is in pieces: call `compact()`"
                }
                (CompactionOutlook::FallsShort, false) => {
                    "the free memory is in pieces, and compaction is unlikely to be enough: free some allocations, or raise `limit`"
                }
                (CompactionOutlook::FallsShort, true) => {
                    "the free memory is in pieces, and compaction is unlikely to be enough: free some allocations"
                }
                (CompactionOutlook::DoesNotApply, false) => {
                    "the free memory is in pieces, in pages that live allocations keep: free some, or raise `limit`"
                }
                (CompactionOutlook::DoesNotApply, true) => {
                    "the free memory is in pieces, in pages that live allocations keep: free some"
                }
            }
        }
    }
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "out of memory: asked for {}", ByteSize(self.requested))?;
        match self.limit {
            Some(limit) => write!(f, " under a limit of {}", ByteSize(limit))?,
            None => f.write_str(" with no limit set")?,
        }
        if let Some(capacity) = self.capacity {
            write!(f, " on a device of {}", ByteSize(capacity))?;
        }
        write!(
            f,
            "\n  reserved {}: {} live in {} allocations, {} cached, {} waiting on the GPU\n  largest free range: {}",
            ByteSize(self.bytes_reserved),
            ByteSize(self.bytes_in_use),
            self.number_allocs,
            ByteSize(self.bytes_cached),
            ByteSize(self.bytes_pending),
            ByteSize(self.largest_free_range),
        )?;
        if let Some((free, outside)) =
            self.bytes_free.zip(self.bytes_outside()).filter(|_| self.refused_by_storage)
        {
            let (free, outside) = (ByteSize(free), ByteSize(outside));
            write!(f, "\n  the device has {free} free, and {outside} held outside this manager")?;
        }
        if self.bytes_spilled > 0 {
            write!(f, "\n  spilled to host memory: {}", ByteSize(self.bytes_spilled))?;
        }
        if self.bytes_overhead > 0 {
            write!(f, "\n  gaps in the backend's blocks: {}", ByteSize(self.bytes_overhead))?;
        }
        for label in &self.labels {
            write!(f, "\n  {label}")?;
            if label.label.is_none() {
                self.write_unlabelled(f)?;
            }
        }
        for LabelUsage { label, number_allocs, bytes_in_use } in &self.places {
            write!(f, "\n  {} in {number_allocs} allocations, made at", ByteSize(*bytes_in_use))?;
            label
                .iter()
                .flat_map(|it| it.lines())
                .try_for_each(|line| write!(f, "\n    {line}"))?;
        }
        write!(f, "\n  help: {}", self.advice())
    }
}
