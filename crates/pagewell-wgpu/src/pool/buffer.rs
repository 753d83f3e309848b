//! The buffers of a `WgpuPool`.

use std::ops::RangeBounds;

use pagewell::Error;

use super::zeros::{Debt, Unzeroed};
use crate::aliases::WgpuHandle;
use crate::binding::WgpuBinding;
use crate::storage::transfer::WORD;

/// Memory from a [`WgpuPool`](crate::WgpuPool), or a [slice](Self::slice) of such memory.
///
/// Clones and slices share the memory. As with a `wgpu::Buffer`, you may drop it at any time: it is
/// reused only once no [`BindGroup`](crate::BindGroup) and no unsubmitted
/// [`Encoder`](crate::Encoder) needs it.
#[derive(Clone, Debug)]
pub struct Buffer {
    pub(super) handle: WgpuHandle,
    pub(super) start: u64,
    len: u64,
    /// Set if the buffer was asked for zeroed.
    pub(super) zeros: Option<Debt>,
}

impl Buffer {
    pub(super) fn new(handle: WgpuHandle, zeros: Option<Debt>) -> Self {
        Self { start: 0, len: handle.len(), handle, zeros }
    }

    /// The length in bytes.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether no clone, slice or bind group shares the memory, so that a kernel may overwrite it.
    /// Commands that are already recorded do not count, so submit those first, or record the kernel
    /// in the same encoder.
    pub fn is_unique(&self) -> bool {
        self.handle.is_unique()
    }

    /// A part of the buffer. To be bound, the part must start at a multiple of the device's offset
    /// alignment, which is 256 bytes by default. To be written, by a kernel too, or copied, it must start at a
    /// multiple of four bytes, and end at one or at the end of the whole buffer.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] unless `range` lies within the length.
    pub fn slice(&self, range: impl RangeBounds<u64>) -> Result<Self, Error> {
        let range = Error::check_bounds(range, self.len)?;
        Ok(Self { start: self.start + range.start, len: range.end - range.start, ..self.clone() })
    }

    /// Where a binding starts in the allocation. An empty one still covers a word, so it is put at
    /// the start, where that word is sure to lie within the allocation.
    pub(super) fn bound_start(&self) -> u64 {
        if self.is_empty() { 0 } else { self.start }
    }

    /// wgpu writes and binds whole words, and at least one. This fails if that would let a command
    /// write bytes of the allocation that lie outside the slice.
    pub(super) fn check_whole_words(&self) -> Result<(), Error> {
        if self.is_empty() && !self.is_whole() {
            return Err(Error::InvalidState(
                "wgpu has no empty bindings, so a kernel could write outside an empty slice; bind it read-only, or skip the dispatch",
            ));
        }
        Error::check_aligned(self.start, WORD)?;
        let end = self.start + self.len;
        if end == self.handle.len() { Ok(()) } else { Error::check_aligned(end, WORD) }
    }

    pub(super) fn is_whole(&self) -> bool {
        self.len == self.handle.len()
    }

    /// Where the whole allocation lies now. Unless something holds it, a compaction may move it.
    pub(super) fn whole_place(&self) -> WgpuBinding {
        WgpuBinding::new(&self.handle.bind())
    }

    /// The work of zeroing the allocation, unless that is done or was not asked for.
    pub(super) fn unzeroed(&self) -> Option<Unzeroed> {
        let debt = self.zeros.as_ref().filter(|debt| !debt.is_paid())?;
        Some(Unzeroed { debt: debt.clone(), place: self.whole_place() })
    }

    /// Names the buffer in an error.
    pub(super) fn describe(&self) -> String {
        match self.handle.label() {
            Some(label) => format!("{label:?}"),
            None => format!("an unlabelled buffer of {} bytes", self.handle.len()),
        }
    }
}
