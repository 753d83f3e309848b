//! The backing for memory that the caller or another process owns. Its pages count as zero bytes in
//! the accounts.

use alloc::boxed::Box;
#[cfg(all(feature = "share", unix))]
use alloc::vec::Vec;
use core::mem::ManuallyDrop;

use super::device::Device;
#[cfg(all(feature = "share", unix))]
use super::imported::Imported;
use super::interface::Backing;
use super::spec::ADOPTED;
use crate::fences::Point;
use crate::slab::Slab;
#[cfg(all(feature = "share", unix))]
use crate::storage::MemoryKind;
use crate::storage::{ComputeStorage, PageId, StorageError};
use crate::stream::PageEntry;

enum Owner<S: ComputeStorage> {
    /// The caller's owner, whose drop frees the memory. If work may still touch the memory when the
    /// manager goes away, the owner is leaked instead.
    Caller(PageId, ManuallyDrop<Box<dyn Send>>),
    #[cfg(all(feature = "share", unix))]
    Process(Imported<S>),
    #[cfg(not(all(feature = "share", unix)))]
    #[expect(dead_code, reason = "it only uses `S`")]
    Process(core::convert::Infallible, core::marker::PhantomData<S::Page>),
}

pub(crate) struct Adopted<S: ComputeStorage>(Slab<Owner<S>>);

impl<S: ComputeStorage> Default for Adopted<S> {
    fn default() -> Self {
        Self(Slab::default())
    }
}

impl<S: ComputeStorage> Adopted<S> {
    pub(crate) fn add(
        &mut self,
        device: &mut Device<S>,
        resource: S::Resource,
        owner: Box<dyn Send>,
    ) -> PageEntry<S::Resource> {
        let id = device.next_page_id();
        device.entry(id, 0, resource, self.0.insert(Owner::Caller(id, ManuallyDrop::new(owner))))
    }

    /// Whether the page with this ticket is another process's.
    pub(crate) fn is_import(&self, ticket: u32) -> bool {
        !matches!(self.0[ticket], Owner::Caller(..))
    }
}

impl<S: ComputeStorage> Backing<S> for Adopted<S> {
    fn depart(&mut self, device: &mut Device<S>, lane: u32, page: PageEntry<S::Resource>) {
        device.depart(ADOPTED, page.ticket, 0, alloc::vec![Point { lane, tick: page.freed_at() }]);
    }

    /// The owner's `Drop` may do anything.
    fn release_may_block(&self, _: u32) -> bool {
        true
    }

    fn release(&mut self, device: &mut Device<S>, ticket: u32) -> Result<(), StorageError> {
        #[cfg(all(feature = "share", unix))]
        if let Owner::Process(imported) = &mut self.0[ticket] {
            imported.close(device)?;
        }
        match self.0.remove(ticket) {
            Owner::Caller(id, owner) => {
                device.notices.released.push(id);
                device.notices.owners.push(ManuallyDrop::into_inner(owner));
            }
            #[cfg(all(feature = "share", unix))]
            Owner::Process(_) => {}
        }
        Ok(())
    }
}

#[cfg(all(feature = "share", unix))]
impl<S: ComputeStorage> Adopted<S> {
    pub(crate) fn add_page(
        &mut self,
        device: &mut Device<S>,
        page: S::Page,
    ) -> PageEntry<S::Resource> {
        let (id, resource) = (device.next_page_id(), device.storage.resolve(&page));
        device.entry(id, 0, resource, self.0.insert(Owner::Process(Imported::Page(id, Some(page)))))
    }

    /// Drains `pages`, which are imported frames with their sizes, and maps them side by side. On
    /// failure, the frames that were already mapped are queued for release.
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
