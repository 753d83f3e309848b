//! How much a file may ask for. docs/formats.md lists the same figures.

use super::TraceError;

/// The largest size of a file, both packed and unpacked.
const FILE_BYTES: u64 = 16 << 30;
/// The most bytes of JSON, not counting a profiler's events.
pub(super) const JSON_BYTES: u64 = 1 << 30;
pub(super) const PROFILER_EVENT_BYTES: u64 = 16 << 20;
/// The most memory events in a profiler's trace. They are all kept in memory to be sorted.
pub(super) const PROFILER_EVENTS: usize = 64_000_000;
/// The most bytes in a row, which may span several lines if it has quoted line breaks.
pub(super) const ROW_BYTES: usize = 1 << 20;
/// Lines with text in them that may stand above the header.
pub(super) const TITLE_LINES: usize = 100;
pub(super) const EVENTS: usize = 250_000_000;
/// The most streams that a manager can register.
pub(super) const STREAMS: usize = 4096;
pub(super) const KINDS: usize = 256;
/// A manager keeps pools for each stream and kind, so their product is what costs memory.
pub(super) const STREAMS_TIMES_KINDS: usize = 8192;
pub(super) const ALIGN: u64 = 1 << 32;
pub(super) const ID_BYTES: usize = 256;
/// A longer label is cut, as a manager would cut it.
pub(super) const LABEL_BYTES: usize = 1024;
/// The most bytes of all distinct labels together, including each label's overhead in the tables.
pub(super) const ALL_LABEL_BYTES: usize = 32 << 20;
pub(super) const PICKLE_NESTING: usize = 64;

pub(super) fn check_file_size(bytes: u64) -> Result<(), TraceError> {
    match bytes {
        ..=FILE_BYTES => Ok(()),
        _ => Err(TraceError::limit("a file may have at most 16 GiB, packed or unpacked")),
    }
}

/// Checks what `packed` bytes of a file have unpacked to. Real traces grow about fivefold.
pub(super) fn check_unpacked(unpacked: u64, packed: u64) -> Result<(), TraceError> {
    if unpacked > (32 << 20) + 100 * packed {
        return Err(TraceError::limit(
            "the gzip data unpacks to over 32 MiB plus 100 times its size; if it is a real trace, unpack it first",
        ));
    }
    check_file_size(unpacked)
}

/// Checks the `memory` that the objects in the first `packed` bytes of a pickle take.
pub(super) fn check_pickle_memory(memory: u64, packed: u64) -> Result<(), TraceError> {
    if memory > ((64 << 20) + 200 * packed).min(8 << 30) {
        return Err(TraceError::limit(
            "the pickle's objects would take over 64 MiB plus 200 times the file's size, or over 8 GiB",
        ));
    }
    Ok(())
}
