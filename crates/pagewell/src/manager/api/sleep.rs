//! Sleep and wake: giving the device's memory to another program for a while, and getting it back
//! at the same addresses.

use super::MemoryManagement;
use crate::backing::Place;
use crate::error::Error;
use crate::manager::moves::Change;
use crate::manager::shared::Locked;
use crate::request::Lifetime;
use crate::storage::{ComputeStorage, MemoryKind, StorageError};

/// An allocation of up to this many bytes is always kept. Libraries hold state of their own in small
/// allocations that the caller cannot name, and keeping them costs little.
const ALWAYS_KEPT: u64 = 1 << 20;

/// What [`sleep`](MemoryManagement::sleep) did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sleep {
    /// Bytes that the storage got back.
    pub bytes_released: u64,
    /// Bytes that were copied to the host.
    pub bytes_saved: u64,
    /// Bytes that stay on the device, with their contents: pages that are not mapped, and memory that is
    /// shared with another process.
    pub bytes_resident: u64,
}

impl<S: ComputeStorage> MemoryManagement<S> {
    /// Waits for the work of every stream, and releases the physical memory behind all mapped
    /// pages. Handles, addresses and graphs are valid again after [`wake`](Self::wake). Until then,
    /// handles can be dropped, and requests fail with [`Error::Asleep`].
    ///
    /// `keep` is called with the lifetime and label of each allocation. If it returns true, the
    /// contents are saved in host memory and restored by the wake. The contents of the other
    /// allocations are undefined after the wake. Allocations of up to 1 MiB, and the dropped
    /// temporaries of graphs, are always saved. The host memory is kept for the next sleep until a
    /// [`trim`](Self::trim), because pinning it takes far longer than the copies do.
    ///
    /// If the storage has [host frames](crate::storage::Limits::has_host_frames), the addresses stay
    /// valid during the sleep. Work can then read and write what is kept, slowly, and the wake keeps
    /// those writes. What is not kept can be touched without harm, and holds arbitrary bytes.
    ///
    /// ```
    /// # use pagewell::{Lifetime, MemoryManagement, Preset, Request, storage::SimStorage};
    /// # let memory = MemoryManagement::new(SimStorage::new(), Preset::Auto)?;
    /// let weights = memory.reserve_with(Request::new(4 << 30).lifetime(Lifetime::Persistent))?;
    /// let cache = memory.reserve(12 << 30)?;
    /// // SAFETY: no work is launched before the wake.
    /// let sleep = unsafe { memory.sleep(|lifetime, _label| lifetime == Lifetime::Persistent) }?;
    /// assert_eq!((sleep.bytes_released, sleep.bytes_saved), (16 << 30, 4 << 30));
    /// memory.wake()?;
    /// # Ok::<(), pagewell::Error>(())
    /// ```
    ///
    /// # Safety
    ///
    /// Nothing may touch the manager's memory while this call or the wake runs: no kernel, copy or
    /// graph is launched on it, and no pointer into it is used. On a storage without host frames, that
    /// holds for the time between them too. Memory that was not saved holds arbitrary bytes. It must
    /// be written after the wake before it is read as a type that has invalid bit patterns.
    ///
    /// # Errors
    ///
    /// [`StorageError::Unsupported`] if the storage cannot map, [`Error::InvalidState`] during a
    /// graph capture, and [`Error::Asleep`] if the manager is asleep already. After any other
    /// failure no contents are lost, and the manager tries to wake itself. It stays asleep only if
    /// that fails too.
    pub unsafe fn sleep(
        &self,
        mut keep: impl FnMut(Lifetime, Option<&str>) -> bool,
    ) -> Result<Sleep, Error> {
        let granule = self.storage().limits(MemoryKind::DEFAULT)?.granularity;
        let granule =
            granule.ok_or(StorageError::Unsupported("mapping pages, which a sleep needs"))?;
        self.examine_margins();
        let mut change = Change::begin(self.shared())?;
        let mut central = self.shared().lock();
        let before = central.device.budget.total().reserved;
        central.come_to_rest()?;
        let blocks = central.choose_blocks(|lifetime, block| {
            block.len.is_none_or(|len| len <= ALWAYS_KEPT || keep(lifetime, block.label.as_deref()))
        });
        let kept = blocks.iter().filter(|(is_kept, _)| *is_kept);
        let bytes_saved = central.device.plan_sleep(kept.map(|(_, block)| block.stretch()));
        central.provide_host_memory(bytes_saved, false)?;
        central.provide_scratch(granule)?;
        change.asleep = true;
        let sent = central.send_frames(Place::Asleep);
        drop(central);
        drop(change);
        sent.inspect_err(|_| _ = self.wake())?;
        let bytes_resident = self.totals().bytes_reserved;
        Ok(Sleep { bytes_released: before - bytes_resident, bytes_saved, bytes_resident })
    }

    /// Maps new memory at the addresses that the sleep released, and restores the contents that it
    /// saved. It first waits for any work that was launched during the sleep, and the copies are
    /// complete when it returns. It does nothing if the manager is awake.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`] if the device has no room. After any failure the manager is still
    /// asleep and has lost nothing, so the call can be tried again. Dropping handles reduces the
    /// memory that a wake needs.
    pub fn wake(&self) -> Result<(), Error> {
        let Some(mut change) = Change::resume(self.shared())? else { return Ok(()) };
        let mut central = self.shared().lock();
        let fetched = central.come_to_rest().and_then(|()| {
            central.device.settle_all(false)?;
            central.device.plan_wake();
            central.fetch_frames()
        });
        let outcome = fetched.map_err(|error| match error {
            StorageError::OutOfMemory => central.no_room_to_wake(),
            error => error.into(),
        });
        change.asleep = outcome.is_err();
        drop(central);
        drop(change);
        self.examine_margins();
        outcome
    }

    /// Whether a [`sleep`](Self::sleep) has begun, and no wake has succeeded since.
    pub fn is_asleep(&self) -> bool {
        self.shared().lock().sleep.is_asleep()
    }
}

impl<S: ComputeStorage> Locked<'_, S> {
    fn no_room_to_wake(&mut self) -> Error {
        let needed = self.device.budget.total().asleep;
        Error::OutOfMemory(
            self.view().out_of_memory(needed, MemoryKind::DEFAULT, true).for_wake().into(),
        )
    }
}
