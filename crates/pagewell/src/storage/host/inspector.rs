//! The check mode on host memory.

use alloc::vec::Vec;
use core::slice;

use super::{HostResource, HostStorage};
use crate::storage::{ByteRange, Inspector, MemoryKind, POISON, StorageError, first_change};

impl Inspector<HostResource, ()> for HostStorage {
    fn word(&self, _: MemoryKind) -> Option<u64> {
        Some(1)
    }

    unsafe fn poison(&self, ranges: &[ByteRange<HostResource>]) -> Result<(), StorageError> {
        let state = self.state.lock();
        for range in ranges {
            let start = range.resource.span(&state, range.offset, range.size)?;
            // SAFETY: `span` checked the bytes, and the lock keeps other safe calls away from them.
            unsafe { start.write_bytes(POISON, range.size as usize) };
        }
        Ok(())
    }

    unsafe fn find_changes(
        &self,
        ranges: &[ByteRange<HostResource>],
    ) -> Result<Vec<Option<u64>>, StorageError> {
        let state = self.state.lock();
        let find = |range: &ByteRange<HostResource>| {
            let start = range.resource.span(&state, range.offset, range.size)?;
            // SAFETY: as in `poison`. Only a program with a bug writes these bytes.
            Ok(first_change(unsafe { slice::from_raw_parts(start, range.size as usize) }))
        };
        ranges.iter().map(find).collect()
    }
}
