//! The storage's own reads, writes and copies, at any byte offset.

use pagewell::storage::{CopyRange, StorageError};
use wgpu::{Buffer, BufferUsages};

use super::device::{IN_BROWSER, LABEL, WgpuStorage};
use super::fences::WgpuFence;
use super::hints::BLOCK;
use crate::lock::lock;
use crate::version;

/// The most bytes that are staged in one piece. It is the size of a block of mappable memory.
pub(crate) const BATCH: u64 = BLOCK / 2;

/// wgpu copies whole words.
pub(crate) const WORD: u64 = wgpu::COPY_BUFFER_ALIGNMENT;

/// The start and length of the whole words that cover a range.
pub(crate) fn words(offset: u64, len: u64) -> (u64, u64) {
    (offset / WORD * WORD, (offset % WORD + len).next_multiple_of(WORD))
}

impl WgpuStorage {
    pub(crate) fn write_bytes(
        &self,
        to: &Buffer,
        offset: u64,
        data: &[u8],
    ) -> Result<(), StorageError> {
        let (start, len) = words(offset, data.len() as u64);
        if data.is_empty() {
            return Ok(());
        }
        if len == data.len() as u64 {
            let mut pieces = (offset..).step_by(BATCH as usize).zip(data.chunks(BATCH as usize));
            let written = pieces.try_for_each(|(offset, piece)| {
                self.make_room_to_stage(piece.len() as u64)?;
                self.write_buffer(to, offset, piece)
            });
            return self.check_alive().and(written);
        }
        if IN_BROWSER {
            return Err(StorageError::Unsupported("writing part of a four-byte word in a browser"));
        }
        // wgpu writes only whole words. So read the first and last word, and write back the bytes
        // in them that lie outside `data`.
        let mut whole = vec![0; len as usize];
        self.read_bytes(to, start, &mut whole[..WORD as usize])?;
        self.read_bytes(to, start + len - WORD, &mut whole[(len - WORD) as usize..])?;
        whole[(offset - start) as usize..][..data.len()].copy_from_slice(data);
        self.write_bytes(to, start, &whole)
    }

    /// wgpu keeps a copy of each write until the next submit is done. So writes are submitted in
    /// batches, and at most two batches are staged at a time.
    fn make_room_to_stage(&self, bytes: u64) -> Result<(), StorageError> {
        let mut writes = lock(&self.shared.writes);
        writes.bytes += bytes;
        if writes.bytes <= BATCH || IN_BROWSER {
            return Ok(());
        }
        writes.bytes = bytes;
        let earlier = writes.earlier.clone();
        drop(writes);
        if let Some(earlier) = earlier {
            self.await_briefly(&WgpuFence(earlier))?;
        }
        self.catch(|| self.queue().submit([]))?;
        let batch = self.new_fence().0;
        lock(&self.shared.writes).earlier = Some(batch);
        Ok(())
    }

    pub(crate) fn read_bytes(
        &self,
        from: &Buffer,
        offset: u64,
        data: &mut [u8],
    ) -> Result<(), StorageError> {
        if data.is_empty() {
            return Ok(());
        }
        if IN_BROWSER {
            return Err(StorageError::Unsupported(
                "a blocking read in a browser; use `Staging::read_async`",
            ));
        }
        let (start, len) = words(offset, data.len() as u64);
        let staging =
            self.create_buffer(BufferUsages::MAP_READ | BufferUsages::COPY_DST, len, LABEL)?;
        self.submit(|encoder| {
            encoder.copy_buffer_to_buffer(from, start, &staging, 0, len);
            encoder.map_buffer_on_submit(&staging, wgpu::MapMode::Read, .., drop);
        })?;
        self.wait()?;
        let mapped = version::mapped(&staging).map_err(|error| self.explain(error))?;
        data.copy_from_slice(&mapped[(offset - start) as usize..][..data.len()]);
        Ok(())
    }

    pub(crate) fn copy_ranges(&self, copies: &[CopyRange<Buffer>]) -> Result<(), StorageError> {
        // wgpu refuses a copy within one buffer, so such a copy goes through a temporary buffer.
        let within = copies.iter().filter(|copy| copy.from == copy.to).map(|copy| copy.size).max();
        let relay = within
            .map(|size| {
                self.create_buffer(BufferUsages::COPY_SRC | BufferUsages::COPY_DST, size, LABEL)
            })
            .transpose()?;
        self.submit(|encoder| {
            for CopyRange { from, from_offset, to, to_offset, size, .. } in copies {
                if let Some(relay) = relay.as_ref().filter(|_| from == to) {
                    encoder.copy_buffer_to_buffer(from, *from_offset, relay, 0, *size);
                    encoder.copy_buffer_to_buffer(relay, 0, to, *to_offset, *size);
                } else {
                    encoder.copy_buffer_to_buffer(from, *from_offset, to, *to_offset, *size);
                }
            }
        })
    }
}
