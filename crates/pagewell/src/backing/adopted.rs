//! Memory of the caller's. Its pages have no bytes, as far as the accounts go.

use alloc::boxed::Box;
use core::mem::ManuallyDrop;

use super::{ADOPTED, Backing, Device};
use crate::fences::Point;
use crate::slab::Slab;
use crate::storage::{ComputeStorage, PageId, StorageError};
use crate::stream::PageEntry;

/// Dropping an owner frees its memory. Like a page that is never released, an owner is leaked if
/// work may still touch the memory at the manager's end.
#[derive(Default)]
pub(crate) struct Adopted(Slab<(PageId, ManuallyDrop<Box<dyn Send>>)>);

impl Adopted {
    pub(crate) fn add<S: ComputeStorage>(
        &mut self,
        device: &mut Device<S>,
        resource: S::Resource,
        owner: Box<dyn Send>,
    ) -> PageEntry<S::Resource> {
        let id = device.next_page_id();
        device.entry(id, 0, resource, self.0.insert((id, ManuallyDrop::new(owner))))
    }
}

impl<S: ComputeStorage> Backing<S> for Adopted {
    fn depart(&mut self, device: &mut Device<S>, lane: u32, page: PageEntry<S::Resource>) {
        device.depart(ADOPTED, page.ticket, 0, alloc::vec![Point { lane, tick: page.freed_at() }]);
    }

    fn release(&mut self, device: &mut Device<S>, ticket: u32) -> Result<(), StorageError> {
        let (id, owner) = self.0.remove(ticket);
        device.notices.released.push(id);
        device.notices.owners.push(ManuallyDrop::into_inner(owner));
        Ok(())
    }
}
