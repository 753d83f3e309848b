//! The check mode on the simulated device. Poisoning bytes that work still touches is a violation.

use alloc::vec::Vec;

use super::contents::{Piece, Source};
use super::{SimResource, SimStorage, SimStream};
use crate::storage::{ByteRange, Inspector, MemoryKind, POISON, StorageError, first_change};

/// A read gives the low byte of a tag.
const POISONED: u64 = u64::from_le_bytes([POISON; 8]);

fn poisoned(len: u64) -> Piece {
    Piece { source: Source::Tag(POISONED), skip: 0, len }
}

fn change_in(piece: &Piece) -> Option<u64> {
    match &piece.source {
        Source::Tag(tag) => (*tag != POISONED).then_some(0),
        Source::Bytes(bytes) => first_change(&bytes[piece.skip as usize..][..piece.len as usize]),
    }
}

impl Inspector<SimResource, SimStream> for SimStorage {
    fn word(&self, _: MemoryKind) -> Option<u64> {
        Some(1)
    }

    unsafe fn poison(&self, ranges: &[ByteRange<SimResource>]) -> Result<(), StorageError> {
        let mut device = self.device.lock();
        for &ByteRange { resource: SimResource(page), offset, size } in ranges {
            if device.has_work_on(page, offset, size) {
                device.violate(alloc::format!("page {page} was poisoned under work in flight"));
            }
            device.store(page, offset, &poisoned(size))?;
        }
        Ok(())
    }

    unsafe fn find_changes(
        &self,
        ranges: &[ByteRange<SimResource>],
    ) -> Result<Vec<Option<u64>>, StorageError> {
        let mut device = self.device.lock();
        let find = |range: &ByteRange<SimResource>| {
            let mut clean = 0;
            for (at, piece) in device.load(range.resource.0, range.offset, range.size)? {
                // Bytes between the pieces have never been written.
                match change_in(&piece) {
                    _ if at > clean => break,
                    Some(within) => return Ok(Some(at + within)),
                    None => clean += piece.len,
                }
            }
            Ok((clean < range.size).then_some(clean))
        };
        ranges.iter().map(find).collect()
    }

    unsafe fn poison_on(
        &self,
        stream: &SimStream,
        range: &ByteRange<SimResource>,
    ) -> Result<(), StorageError> {
        let mut device = self.device.lock();
        let work = device.streams.issue(stream.0);
        device.touch(work, None, range.resource.0, range.offset, range.size)?;
        device.store(range.resource.0, range.offset, &poisoned(range.size))
    }
}
