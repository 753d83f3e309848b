//! Pages and frames that another process has shared.

use alloc::vec::Vec;

use super::adopted::{Adopted, Owner};
use super::{ADOPTED, Device, SharedFrame};
use crate::storage::{ComputeStorage, MemoryKind, PageId, StorageError};
use crate::stream::PageEntry;

pub(super) enum Imported<S: ComputeStorage> {
    Page(PageId, Option<S::Page>),
    /// A range, with its frames by offset.
    Frames(PageId, Vec<(u64, SharedFrame)>),
}

impl<S: ComputeStorage> Imported<S> {
    /// After a failure it can be called again.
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

impl<S: ComputeStorage> Adopted<S> {
    pub(crate) fn add_page(
        &mut self,
        device: &mut Device<S>,
        page: S::Page,
    ) -> PageEntry<S::Resource> {
        let (id, resource) = (device.next_page_id(), device.storage.resolve(&page));
        device.entry(id, 0, resource, self.0.insert(Owner::Process(Imported::Page(id, Some(page)))))
    }

    /// Takes frames, each with its size, out of `pages`, and maps them side by side. After a failure,
    /// those that were mapped are a departure.
    pub(crate) fn add_frames(
        &mut self,
        device: &mut Device<S>,
        pages: &mut Vec<(u64, S::Page)>,
    ) -> Result<PageEntry<S::Resource>, StorageError> {
        let mut offset = pages.iter().map(|(size, _)| size).sum();
        let (range, mut frames) = (device.reserve_range(MemoryKind::DEFAULT, offset)?, Vec::new());
        let mapped = core::iter::from_fn(|| pages.pop()).try_for_each(|(size, page)| {
            offset -= size;
            device
                .map_imported((range, offset), size, page)
                .map(|frame| frames.push((offset, frame)))
        });
        let ticket = self.0.insert(Owner::Process(Imported::Frames(range, frames)));
        mapped.inspect_err(|_| device.depart(ADOPTED, ticket, 0, Vec::new()))?;
        Ok(device.entry(range, 0, device.resolve_range(range), ticket))
    }
}
