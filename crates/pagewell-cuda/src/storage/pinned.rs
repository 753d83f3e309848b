//! A page of pinned host memory.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, OnceLock};

use cudarc::driver::{CudaContext, sys};

use crate::driver::enter;

#[derive(Debug)]
pub(super) struct Pinned {
    address: u64,
    size: u64,
    context: Arc<CudaContext>,
    alias: OnceLock<Option<Alias>>,
}

fn pointer(address: u64) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address as usize)
}

impl Pinned {
    /// Takes over what `cuMemHostAlloc` gave.
    pub(super) fn new(address: u64, size: u64, context: Arc<CudaContext>) -> Self {
        Self { address, size, context, alias: OnceLock::new() }
    }

    /// The same bytes at an address that the driver does not know, if the system can map them twice.
    pub(super) fn alias(&self) -> Option<u64> {
        self.alias
            .get_or_init(|| Alias::of(self.address, self.size))
            .as_ref()
            .map(|it| it.start + it.lead)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        drop(self.alias.take());
        if let Ok(_entered) = enter(&self.context) {
            // SAFETY: it came from `cuMemHostAlloc`, and nothing names it any more.
            let _ = unsafe { sys::cuMemFreeHost(pointer(self.address)) };
        }
    }
}

/// A second mapping of pinned memory. It covers whole system pages, so the memory starts `lead`
/// bytes into it.
#[derive(Debug)]
#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
struct Alias {
    start: u64,
    lead: u64,
    len: usize,
}

#[cfg(target_os = "linux")]
impl Alias {
    /// With an old size of zero, `mremap` duplicates a shared mapping. It fails for a private one.
    fn of(address: u64, size: u64) -> Option<Self> {
        use rustix::mm::{MremapFlags, mremap};
        let lead = address % rustix::param::page_size() as u64;
        let len = (lead + size) as usize;
        // SAFETY: the memory is mapped and stays so, and the system chooses the new addresses.
        let start =
            unsafe { mremap(pointer(address - lead), 0, len, MremapFlags::MAYMOVE) }.ok()?;
        Some(Self { start: start.expose_provenance() as u64, lead, len })
    }
}

#[cfg(target_os = "linux")]
impl Drop for Alias {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing names it any more.
        let _ = unsafe { rustix::mm::munmap(pointer(self.start), self.len) };
    }
}

#[cfg(not(target_os = "linux"))]
impl Alias {
    fn of(_: u64, _: u64) -> Option<Self> {
        None
    }
}
