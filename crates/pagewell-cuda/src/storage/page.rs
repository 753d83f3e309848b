//! What the storage owns, and the addresses that name it.

use std::sync::Arc;

use cudarc::driver::sys;
use pagewell::storage::StorageError;

use super::pinned::Pinned;

/// A page, frame or address range of [`CudaStorage`](super::CudaStorage).
#[derive(Debug)]
pub struct CudaPage(pub(super) Owned);

#[derive(Debug)]
pub(super) enum Owned {
    Memory(CudaResource),
    /// A page of another process.
    #[cfg(unix)]
    Imported(CudaResource),
    Range(CudaResource),
    Frame {
        handle: sys::CUmemGenericAllocationHandle,
        size: u64,
    },
}

/// The resource of [`CudaStorage`](super::CudaStorage): a base address.
#[derive(Clone, Debug)]
pub struct CudaResource {
    pub(super) address: u64,
    pub(super) size: u64,
    /// Pinned memory lasts as long as any resource that names it, because the host could touch it.
    pub(super) pinned: Option<Arc<Pinned>>,
}

impl CudaResource {
    /// Names memory that something else allocated, for
    /// [`adopt`](pagewell::MemoryManagement::adopt).
    ///
    /// # Safety
    ///
    /// The `size` bytes at `address` are valid in the storage's context for as long as the resource,
    /// or a handle made from it, is used.
    pub unsafe fn from_raw(address: u64, size: u64) -> Self {
        Self { address, size, pinned: None }
    }

    /// The base, as a `CUdeviceptr`. Add a binding's offset to reach its bytes. Pinned memory has the
    /// same address on the host.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// For pinned memory, the base address of a second mapping that the driver treats as pageable.
    pub(crate) fn pageable_address(&self) -> Option<u64> {
        self.pinned.as_ref()?.alias()
    }

    pub(super) fn at(&self, offset: u64, len: u64) -> Result<u64, StorageError> {
        let inside = offset.checked_add(len).is_some_and(|end| end <= self.size);
        inside.then(|| self.address + offset).ok_or_else(|| {
            StorageError::Failed(format!("{len} bytes at offset {offset} do not lie in the page"))
        })
    }
}

impl CudaPage {
    pub(super) fn range(&self) -> Result<&CudaResource, StorageError> {
        if let Owned::Range(range) = &self.0 {
            Ok(range)
        } else {
            Err(StorageError::Failed("not an address range".into()))
        }
    }
}
