//! Submits and writes through the queue, so that no submit wipes another thread's write.
//!
//! wgpu zeroes memory lazily, and a binding with a dynamic offset makes it zero every byte of the
//! *whole buffer* that nobody has written yet. A submit first decides which bytes those are, and
//! only later takes the pending writes, which it runs ahead of the zeroing. A `write_buffer` from
//! another thread that falls between the two steps is therefore lost. In a page that is shared,
//! that write belongs to somebody else's allocation or constants.
//!
//! So a write that meets such a submit becomes a copy in a submit of its own, which wgpu orders
//! properly. It does not wait under a lock of ours, because a submit runs the caller's callbacks.

use std::sync::PoisonError;

use pagewell::storage::StorageError;
use wgpu::{Buffer, BufferUsages, CommandBuffer};

use super::device::{LABEL, WgpuStorage};
use crate::version;

/// Counts as one submit under way for as long as it lives.
struct Submitting<'a>(&'a WgpuStorage);

impl<'a> Submitting<'a> {
    fn begin(storage: &'a WgpuStorage) -> Self {
        *storage.shared.submits.write().unwrap_or_else(PoisonError::into_inner) += 1;
        Self(storage)
    }
}

impl Drop for Submitting<'_> {
    fn drop(&mut self) {
        *self.0.shared.submits.write().unwrap_or_else(PoisonError::into_inner) -= 1;
    }
}

impl WgpuStorage {
    /// Records commands in an encoder of our own, and submits it.
    pub(crate) fn submit<T>(
        &self,
        record: impl FnOnce(&mut wgpu::CommandEncoder) -> T,
    ) -> Result<T, StorageError> {
        let mut encoder = self
            .device()
            .create_command_encoder(&wgpu::CommandEncoderDescriptor { label: Some(LABEL) });
        let value = record(&mut encoder);
        let commands = self.catch(|| encoder.finish())?;
        self.catch(|| self.queue().submit([commands]))?;
        self.check_alive().map(|()| value)
    }

    /// Submits commands that may bind pages with dynamic offsets.
    pub(crate) fn submit_dispatches(&self, commands: Vec<CommandBuffer>) {
        let _submitting = Submitting::begin(self);
        self.queue().submit(commands);
    }

    /// Does what `Queue::write_buffer` does. `offset` and the length are multiples of a word.
    pub(crate) fn write_buffer(
        &self,
        to: &Buffer,
        offset: u64,
        data: &[u8],
    ) -> Result<(), StorageError> {
        let submits = self.shared.submits.read().unwrap_or_else(PoisonError::into_inner);
        if *submits == 0 {
            return self.catch(|| self.queue().write_buffer(to, offset, data));
        }
        drop(submits);
        let size = data.len() as u64;
        let from =
            self.create_buffer(BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC, size, LABEL)?;
        version::mapped_mut(&from, size).map_err(|why| self.explain(why))?.copy_from_slice(data);
        from.unmap();
        self.submit(|encoder| encoder.copy_buffer_to_buffer(&from, 0, to, offset, size))
    }
}
