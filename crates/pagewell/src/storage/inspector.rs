//! What a storage must be able to do for the check mode.

use alloc::vec::Vec;
use core::time::Duration;

use super::{MemoryKind, StorageError};

/// The byte that the check mode fills memory with. It makes a NaN in `f64`, `f32`, `f16`, `bf16` and
/// the 8-bit floats E4M3 and E5M2, and -1 in a signed integer.
pub const POISON: u8 = 0xff;

/// The position of the first byte that is not [`POISON`], for an [`Inspector`] that reads on the host.
pub fn first_change(bytes: &[u8]) -> Option<u64> {
    // Comparing whole chunks is far faster than a loop over the bytes.
    static POISONED: [u8; 4096] = [POISON; 4096];
    let chunk = bytes.chunks(POISONED.len()).position(|it| it != &POISONED[..it.len()])?;
    let start = chunk * POISONED.len();
    bytes[start..].iter().position(|&byte| byte != POISON).map(|at| (start + at) as u64)
}

/// Some bytes of a page or an address range.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ByteRange<R> {
    /// The page or the address range.
    pub resource: R,
    /// Where the bytes start.
    pub offset: u64,
    /// How many there are.
    pub size: u64,
}

impl<R> ByteRange<R> {
    /// The `size` bytes at `offset` in `resource`.
    pub fn new(resource: R, offset: u64, size: u64) -> Self {
        Self { resource, offset, size }
    }
}

/// Fills and examines the memory of a storage whose resource is `R` and whose stream is `Stream`. A
/// storage offers it through [`ComputeStorage::inspector`](super::ComputeStorage::inspector).
///
/// The calls are made also during a graph capture, and must not become a part of the graph. They may
/// run callbacks that use the manager. On a device with several streams they must not wait for the
/// caller's streams, which may in turn be waiting for the host.
pub trait Inspector<R, Stream> {
    /// The unit in which correct programs write memory of `kind`, or `None` if that memory cannot be
    /// inspected. It is a power of two, and no more than the alignment. If it is more than one byte, an
    /// empty allocation may have one unit written too. Every range that the other
    /// methods get starts and ends at a multiple of it.
    fn word(&self, kind: MemoryKind) -> Option<u64>;

    /// How many freed allocations to examine together, where a call is slow.
    fn batch(&self) -> usize {
        1
    }

    /// Whether programs may count on an allocation starting where its page does, in a pool that hands
    /// out whole pages. Such an allocation then has no margin in front.
    fn keeps_page_starts(&self) -> bool {
        false
    }

    /// Fills `ranges` with [`POISON`], before any work that is submitted after this call, on any
    /// stream. No earlier work touches the ranges any more.
    ///
    /// # Safety
    ///
    /// As for [`ComputeStorage::write`](super::ComputeStorage::write).
    unsafe fn poison(&self, ranges: &[ByteRange<R>]) -> Result<(), StorageError>;

    /// For each range, finds the first byte that is not [`POISON`], and gives its distance from the
    /// start of the range.
    ///
    /// # Safety
    ///
    /// As for [`ComputeStorage::read`](super::ComputeStorage::read).
    unsafe fn find_changes(
        &self,
        ranges: &[ByteRange<R>],
    ) -> Result<Vec<Option<u64>>, StorageError>;

    /// Fills `range` with [`POISON`], in order with the work on `stream`. A device with one stream
    /// needs neither this method nor `delay`.
    ///
    /// # Safety
    ///
    /// As for [`poison`](Self::poison).
    unsafe fn poison_on(&self, stream: &Stream, range: &ByteRange<R>) -> Result<(), StorageError> {
        let _ = (stream, range);
        Ok(())
    }

    /// Makes the later work of `stream` start `time` later.
    fn delay(&self, stream: &Stream, time: Duration) -> Result<(), StorageError> {
        let _ = (stream, time);
        Ok(())
    }
}
