//! Pages and frames that another process has shared.

use alloc::vec::Vec;

use super::device::Device;
use super::mappings::SharedFrame;
use crate::storage::{ComputeStorage, PageId, StorageError};

pub(super) enum Imported<S: ComputeStorage> {
    Page(PageId, Option<S::Page>),
    /// A range, with its frames by offset.
    Frames(PageId, Vec<(u64, SharedFrame)>),
}

impl<S: ComputeStorage> Imported<S> {
    /// Unmaps and closes the memory. After a failure it can be called again.
    pub(super) fn close(&mut self, device: &mut Device<S>) -> Result<(), StorageError> {
        match self {
            Self::Page(id, page) => {
                page.take().into_iter().for_each(|page| device.storage.release(page));
                device.notices.released.push(*id);
            }
            Self::Frames(range, frames) => {
                while let Some((offset, frame)) = frames.last() {
                    device.unmap(*range, *offset)?;
                    device.close_imported(frame);
                    frames.pop();
                }
                device.release_range(*range);
            }
        }
        Ok(())
    }
}
