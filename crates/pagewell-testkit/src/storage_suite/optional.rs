//! The abilities that a storage does not declare, and may refuse as unsupported.

use pagewell::storage::{Limits, StorageError};
use pagewell::{
    ComputeStorage, Error, Handle, MemoryConfiguration, MemoryManagement, Preset, Request,
};

use super::StorageSuite;
use crate::bytes::{check_stamp, stamp, synchronise};
use crate::failure::{Checked, ensure};
use crate::faulty::FaultyStorage;

type Memory<S> = MemoryManagement<FaultyStorage<S>>;

fn if_supported<T>(outcome: Result<T, Error>) -> Checked<Option<T>> {
    match outcome {
        Err(Error::Storage(StorageError::Unsupported(_))) => Ok(None),
        outcome => Ok(Some(outcome?)),
    }
}

impl<S: ComputeStorage> StorageSuite<S> {
    fn manager(&self) -> Checked<Memory<S>> {
        Ok(MemoryManagement::new(FaultyStorage::sharing(self.storage.clone()), Preset::Auto)?)
    }

    /// Reserves one small allocation and two that span frames. If the storage can write bytes, each
    /// is stamped with its id.
    fn stamped(
        &self,
        memory: &Memory<S>,
        limits: &Limits,
    ) -> Checked<Vec<Handle<FaultyStorage<S>>>> {
        self.stamped_as(memory, limits, |request| request)
    }

    fn stamped_as(
        &self,
        memory: &Memory<S>,
        limits: &Limits,
        refine: fn(Request<'static>) -> Request<'static>,
    ) -> Checked<Vec<Handle<FaultyStorage<S>>>> {
        let largest = (5 << 20).min(memory.largest_request(self.kind)? / 8);
        let make = |size: u64| {
            let handle = memory.reserve_with(refine(Request::new(size / 4 * 4).kind(self.kind)))?;
            limits
                .can_access
                .then(|| stamp(memory, &handle, handle.id()))
                .transpose()
                .map(|_| handle)
        };
        [largest.min(1000), largest, largest].into_iter().map(make).collect()
    }

    pub(super) fn sleep(&self, limits: &Limits) -> Checked {
        let memory = self.manager()?;
        let handles = self.stamped(&memory, limits)?;
        for _ in 0..2 {
            // SAFETY: before the wake, the memory is touched only if the storage has host frames.
            if if_supported(unsafe { memory.sleep(|_, _| true) })?.is_none() {
                return Ok(());
            }
            // Another program writes over what was released.
            self.stamped(&self.manager()?, limits)?;
            if limits.has_host_frames {
                handles.iter().try_for_each(|it| check_stamp(memory.storage(), it, it.id()))?;
            }
            memory.wake()?;
            handles.iter().try_for_each(|it| check_stamp(memory.storage(), it, it.id()))?;
        }
        Ok(())
    }

    /// Fills a small limit, so that requests lie partly on the host, and moves the bytes both ways.
    pub(super) fn host_frames(&self, limits: &Limits) -> Checked {
        let Some(granule) = limits.granularity.filter(|_| limits.has_host_frames) else {
            return Ok(());
        };
        let config = MemoryConfiguration::new().limit(3 * granule).spill(64 << 20);
        let memory = MemoryManagement::new(FaultyStorage::sharing(self.storage.clone()), config)?;
        let handles = self.stamped(&memory, limits)?;
        ensure!(memory.totals().bytes_spilled > 0, "nothing has spilled");
        let check = || handles.iter().try_for_each(|it| check_stamp(memory.storage(), it, it.id()));
        check()?;
        memory.set_limit(None)?;
        // SAFETY: nothing touches the memory during these calls.
        unsafe {
            ensure!(
                memory.restore()? > 0 && memory.totals().bytes_spilled == 0,
                "it stays spilled"
            );
            check()?;
            ensure!(memory.offload(|_, _| true)? > 0, "nothing was offloaded");
        }
        check()
    }

    /// Grants access only to device 0, which may be the storage's own. Naming any other real device
    /// could make the driver open it.
    pub(super) fn peers(&self, limits: &Limits) -> Checked {
        let memory = self.manager()?;
        let mut handles = self.stamped(&memory, limits)?;
        ensure!(
            memory.grant_peer_access(u32::MAX).is_err(),
            "a device that cannot exist was granted access"
        );
        if if_supported(memory.grant_peer_access(0))?.is_some() {
            memory.grant_peer_access(0)?;
        }
        handles.extend(self.stamped(&memory, limits)?);
        let mut readable = handles.iter().filter(|_| limits.can_access);
        readable.try_for_each(|it| check_stamp(memory.storage(), it, it.id()))
    }

    #[cfg(not(unix))]
    pub(super) fn sharing(&self, _: &Limits) -> Checked {
        Ok(())
    }

    /// Opens only shared frames, and no plain pages, because a driver may refuse to open a plain
    /// page in the process that exported it.
    #[cfg(unix)]
    pub(super) fn sharing(&self, limits: &Limits) -> Checked {
        let (memory, other) = (self.manager()?, self.manager()?);
        if if_supported(memory.reserve_with(Request::new(4).kind(self.kind).shareable()))?.is_none()
        {
            return Ok(());
        }
        for handle in self.stamped_as(&memory, limits, Request::shareable)? {
            let (near, far) =
                std::os::unix::net::UnixStream::pair().map_err(crate::Failure::new)?;
            let Some(share) = if_supported(memory.share(&handle))? else { continue };
            let is_mapped = limits.granularity.is_some();
            if if_supported(share.send(&near))?.is_none() || !is_mapped {
                continue;
            }
            synchronise(memory.storage())?;
            // SAFETY: `share` outlives the handle, and the trim waits for its work.
            let opened = unsafe { other.open_shared(&far, 0) }?;
            check_stamp(other.storage(), &opened, handle.id())?;
            stamp(&other, &opened, 0)?;
            drop(opened);
            other.trim()?;
            ensure!(other.storage().state().objects == 0, "what was opened is not closed");
            check_stamp(memory.storage(), &handle, 0)?;
        }
        Ok(())
    }
}
