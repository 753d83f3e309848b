//! Memory of the caller's, or of another process. Its pages have no bytes, as far as the accounts go.

use alloc::boxed::Box;
use core::mem::ManuallyDrop;

use super::{ADOPTED, Backing, Device};
use crate::fences::Point;
use crate::slab::Slab;
use crate::storage::{ComputeStorage, PageId, StorageError};
use crate::stream::PageEntry;

pub(super) enum Owner<S: ComputeStorage> {
    /// Dropping it frees its memory. Like a page that is never released, it is leaked if work may
    /// still touch the memory at the manager's end.
    Caller(PageId, ManuallyDrop<Box<dyn Send>>),
    #[cfg(all(feature = "share", unix))]
    Process(super::imported::Imported<S>),
    #[cfg(not(all(feature = "share", unix)))]
    #[expect(dead_code, reason = "it only uses `S`")]
    Process(core::convert::Infallible, core::marker::PhantomData<S::Page>),
}

pub(crate) struct Adopted<S: ComputeStorage>(pub(super) Slab<Owner<S>>);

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
