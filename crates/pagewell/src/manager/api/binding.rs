//! Bindings, which give the location of an allocation and keep it there.

use core::fmt;
use core::marker::PhantomData;

use super::LikeManager;
use crate::storage::{ComputeStorage, PageId};
use crate::stream::{Hold, Place, Slot};

/// The location of an allocation: the backend's resource, an offset and a size. While a binding
/// lives, the memory stays alive and in place, even after the last handle is dropped.
///
/// Keep the binding until the work that uses the memory has been submitted to its stream.
#[must_use = "dropping it ends the hold"]
pub struct Binding<S: ComputeStorage> {
    resource: S::Resource,
    hold: Hold<S::Resource>,
    page: PageId,
    offset: u64,
    size: u64,
    marker: LikeManager<S>,
}

impl<S: ComputeStorage> Binding<S> {
    pub(super) fn new(slot: &Slot<S::Resource>, start: u64, size: u64) -> Self {
        let (Place { resource, page, offset }, hold) = slot.lane().lock_untracked().bind(slot);
        Self { resource, hold, page, offset: offset + start, size, marker: PhantomData }
    }

    /// The page or address range that the bytes lie in.
    pub fn resource(&self) -> &S::Resource {
        &self.resource
    }

    /// Where the bytes start in the resource.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// The bytes that were asked for, with no padding.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Identifies the resource. The id, offset and size together make a key for a cache of bind
    /// groups; see [`on_release`](crate::MemoryManagement::on_release).
    pub fn page_id(&self) -> PageId {
        self.page
    }

    /// The [id](crate::Handle::id) of the allocation.
    pub fn id(&self) -> u64 {
        self.hold.id()
    }
}

impl<S: ComputeStorage> Clone for Binding<S> {
    fn clone(&self) -> Self {
        let mut clone = Self::new(&self.hold, 0, self.size);
        clone.offset = self.offset;
        clone
    }
}

impl<S: ComputeStorage> fmt::Debug for Binding<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Binding")
            .field("page", &self.page)
            .field("offset", &self.offset)
            .field("size", &self.size)
            .finish()
    }
}
