//! What PyTorch's allocator did while it was recorded, and whether a replay can be compared with that.

use std::collections::BTreeMap;

use pagewell::ByteSize;

use crate::format::TraceError;
use crate::format::builder::{Builder, Id};
use crate::trace::{Details, Trace};
use crate::warning::Warning;

/// PyTorch cuts small tensors from segments of this size, so that much may lie unused in any run.
const SEGMENT_BYTES: u64 = 20 << 20;

pub(super) struct Recording {
    pub(super) builder: Builder,
    /// How often the bytes that PyTorch had reserved have changed.
    pub(super) driver_calls: u64,
    /// The largest allocation that began at each address.
    used: BTreeMap<u64, u64>,
    /// Bytes that were live throughout, at addresses that the file does not give.
    unplaced: u64,
    is_comparable: bool,
}

impl Recording {
    /// `address_key` is what the file calls an address, for errors.
    pub(super) fn new(address_key: &'static str) -> Self {
        let builder = Builder::new(address_key);
        Self { builder, driver_calls: 0, used: BTreeMap::new(), unplaced: 0, is_comparable: true }
    }

    pub(super) fn alloc(
        &mut self,
        address: u64,
        bytes: u64,
        stream: u64,
        details: u32,
    ) -> Result<(), TraceError> {
        let largest = self.used.entry(address).or_default();
        *largest = bytes.max(*largest);
        self.builder.alloc(Id::Address(address), bytes, stream, details)
    }

    /// One allocation stands for all that were live throughout, where only their sum is known.
    pub(super) fn alloc_unplaced(&mut self, bytes: u64) -> Result<(), TraceError> {
        let label = Some("(live before the recording)".into());
        let details = self.builder.details(Details { label, ..Details::default() })?;
        self.unplaced = bytes;
        self.builder.alloc(Id::Number(0), bytes, 0, details)
    }

    /// A request that PyTorch refused, while it held `reserved` bytes and the device had `free`.
    pub(super) fn failure(
        &mut self,
        bytes: u64,
        stream: u64,
        reserved: Option<u64>,
        free: u64,
    ) -> Result<(), TraceError> {
        self.builder.warn(None, "requests that ran out of memory in PyTorch are left out");
        // If the device had room for the request, then a memory fraction refused it. The file does
        // not give the fraction, so none of the free memory is counted as usable.
        let usable = if free < bytes { free } else { 0 };
        match reserved {
            Some(held) if bytes > 0 => {
                self.builder.failure(bytes, stream, held.saturating_add(usable))
            }
            _ => Ok(()),
        }
    }

    /// Keeps the recorded peak out of the trace, because it is not that of PyTorch's allocator.
    pub(super) fn skip_comparison(&mut self) {
        self.is_comparable = false;
    }

    /// Keeps PyTorch's peak out of the trace, with a warning that gives the reason.
    pub(super) fn forbid_comparison(&mut self, reason: &str) {
        self.is_comparable = false;
        self.builder.warn(None, &format!("{reason}; nothing is compared with what PyTorch held"));
    }

    /// Finishes the trace. `held` is what PyTorch had reserved when the recording began, and at its
    /// peak.
    pub(super) fn finish(mut self, held: Option<(u64, u64)>) -> Trace {
        if let Some((at_start, peak)) = held.filter(|_| self.is_comparable) {
            // PyTorch may have cached memory for work before the recording. A replay never does
            // that work, so a comparison would unfairly count that cache as a saving.
            let unused = at_start.saturating_sub(self.bytes_used());
            if unused > SEGMENT_BYTES.max(peak / 10) {
                self.forbid_comparison(&format!(
                    "PyTorch held {} for work before the recording, which the recording never uses",
                    ByteSize(unused)
                ));
            }
        }
        let mut trace = self.builder.finish();
        trace.recorded_calls = self.driver_calls;
        trace.least_device_bytes =
            Some(held.map_or(0, |(_, peak)| peak).max(trace.peak_live_bytes()));
        let peak = held.map(|(_, peak)| peak).filter(|&peak| self.is_comparable && peak > 0);
        trace.recorded_peak = peak.filter(|&peak| peak >= trace.peak_live_bytes());
        if trace.recorded_peak != peak {
            let cause =
                "more is live than PyTorch held; nothing is compared with what PyTorch held";
            trace.warnings.push(Warning::new(None, cause));
        }
        trace
    }

    /// The bytes of PyTorch's memory that were covered by some allocation at some time.
    fn bytes_used(&self) -> u64 {
        let (mut sum, mut covered) = (self.unplaced, 0);
        for (&address, &bytes) in &self.used {
            let end = address.saturating_add(bytes);
            sum = sum.saturating_add(end.saturating_sub(address.max(covered)));
            covered = covered.max(end);
        }
        sum
    }
}
