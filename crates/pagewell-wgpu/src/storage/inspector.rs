//! The check mode on wgpu. The queue runs its work in order, so poison is a copy in a submit of its own.

use pagewell::MemoryKind;
use pagewell::storage::{ByteRange, Inspector, POISON, StorageError, first_change};
use wgpu::{Buffer, BufferUsages};

use super::device::{LABEL, WgpuStorage};
use super::kinds::{COPYABLE, MAPPABLE};
use super::transfer::{BATCH, WORD};
use crate::version;

/// The size of the buffer that poison is copied from.
const SOURCE: u64 = 1 << 20;

/// A part of a range: the range's index, and the part's distance from its start and its size.
type Piece = (usize, u64, u64);

fn pieces(ranges: &[ByteRange<Buffer>], most: u64) -> impl Iterator<Item = Piece> {
    ranges.iter().enumerate().flat_map(move |(index, range)| {
        (0..range.size).step_by(most as usize).map(move |at| (index, at, most.min(range.size - at)))
    })
}

impl WgpuStorage {
    fn poison_source(&self) -> Result<&Buffer, StorageError> {
        if let Some(source) = self.shared.poison.get() {
            return Ok(source);
        }
        let source = self.create_buffer(COPYABLE, SOURCE, LABEL)?;
        self.write_buffer(&source, 0, &vec![POISON; SOURCE as usize])?;
        Ok(self.shared.poison.get_or_init(|| source))
    }

    /// Reads `batch` back, and notes the first change of each range in `changes`.
    fn examine(
        &self,
        ranges: &[ByteRange<Buffer>],
        batch: &[Piece],
        changes: &mut [Option<u64>],
    ) -> Result<(), StorageError> {
        let bytes = batch.iter().map(|&(_, _, size)| size).sum();
        let staging =
            self.create_buffer(BufferUsages::MAP_READ | BufferUsages::COPY_DST, bytes, LABEL)?;
        self.submit(|encoder| {
            batch.iter().fold(0, |to, &(index, at, size)| {
                let ByteRange { resource, offset, .. } = &ranges[index];
                encoder.copy_buffer_to_buffer(resource, offset + at, &staging, to, size);
                to + size
            });
            encoder.map_buffer_on_submit(&staging, wgpu::MapMode::Read, .., drop);
        })?;
        self.wait()?;
        let mapped = version::mapped(&staging).map_err(|error| self.explain(error))?;
        batch.iter().fold(&mapped[..], |rest, &(index, at, size)| {
            let (bytes, rest) = rest.split_at(size as usize);
            changes[index] = changes[index].or_else(|| first_change(bytes).map(|it| at + it));
            rest
        });
        Ok(())
    }
}

impl Inspector<Buffer, ()> for WgpuStorage {
    fn word(&self, kind: MemoryKind) -> Option<u64> {
        let usage = self.usage(kind).ok()?;
        (usage.contains(COPYABLE) && !usage.intersects(MAPPABLE)).then_some(WORD)
    }

    /// Each examination waits for the whole queue.
    fn batch(&self) -> usize {
        64
    }

    unsafe fn poison(&self, ranges: &[ByteRange<Buffer>]) -> Result<(), StorageError> {
        let source = self.poison_source()?;
        self.submit(|encoder| {
            for (index, at, size) in pieces(ranges, SOURCE) {
                let ByteRange { resource, offset, .. } = &ranges[index];
                encoder.copy_buffer_to_buffer(source, 0, resource, offset + at, size);
            }
        })
    }

    unsafe fn find_changes(
        &self,
        ranges: &[ByteRange<Buffer>],
    ) -> Result<Vec<Option<u64>>, StorageError> {
        let (mut changes, mut batch, mut bytes) = (vec![None; ranges.len()], Vec::new(), 0);
        let mut pieces = pieces(ranges, BATCH).peekable();
        while let Some(piece @ (_, _, size)) = pieces.next() {
            batch.push(piece);
            bytes += size;
            if pieces.peek().is_none_or(|&(_, _, next)| bytes + next > BATCH) {
                self.examine(ranges, &std::mem::take(&mut batch), &mut changes)?;
                bytes = 0;
            }
        }
        Ok(changes)
    }
}
