//! Sends chosen memory to the host at its usual addresses, and brings host memory back to the device.

use alloc::vec::Vec;

use super::MemoryManagement;
use crate::backing::Place;
use crate::error::Error;
use crate::manager::moves::Change;
use crate::request::Lifetime;
use crate::storage::{ComputeStorage, HOST_FRAMES, MemoryKind};

impl<S: ComputeStorage> MemoryManagement<S> {
    /// Moves chosen allocations to host memory, and returns the bytes of the device that they gave up.
    /// They keep their addresses and contents, and work goes on using them there, slowly. That suits
    /// memory which each step passes over once, such as an optimizer's state.
    ///
    /// It waits for the work of every stream, and releases the cache. `choose` is then called with the
    /// lifetime and label of each allocation of a virtual pool. Whole frames move, so a frame stays if
    /// an allocation that was not chosen lies in it too, or if it is shared with another process. The
    /// host memory counts neither towards the limit nor towards `spill`.
    ///
    /// ```
    /// # use pagewell::{MemoryManagement, Preset, Request, storage::SimStorage};
    /// # let memory = MemoryManagement::new(SimStorage::new(), Preset::Auto)?;
    /// let state = memory.reserve_with(Request::new(50 << 30).label("optimizer"))?;
    /// // SAFETY: no work is launched during the call.
    /// assert_eq!(unsafe { memory.offload(|_, label| label == Some("optimizer")) }?, 50 << 30);
    /// drop(memory.reserve(60 << 30)?); // on a device of 80 GiB
    /// // SAFETY: as above.
    /// assert_eq!(unsafe { memory.restore() }?, 50 << 30);
    /// # Ok::<(), pagewell::Error>(())
    /// ```
    ///
    /// # Safety
    ///
    /// Nothing may touch the manager's memory while the call runs, nor afterwards if it has left the
    /// manager asleep.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::storage::StorageError::Unsupported) if the storage has no host frames,
    /// and otherwise as for [`sleep`](Self::sleep). Requests on other threads fail with
    /// [`Error::Asleep`] during the call.
    pub unsafe fn offload(
        &self,
        mut choose: impl FnMut(Lifetime, Option<&str>) -> bool,
    ) -> Result<u64, Error> {
        if !self.storage().limits(MemoryKind::DEFAULT)?.can_spill() {
            return Err(HOST_FRAMES.into());
        }
        self.examine_margins();
        let mut change = Change::begin(self.shared())?;
        let mut central = self.shared().lock();
        central.come_to_rest()?;
        let specs = central.pools.specs().iter();
        let can_move: Vec<bool> =
            specs.map(|it| it.is_virtual() && it.limits.can_spill()).collect();
        let blocks = central.choose_blocks(|lifetime, block| {
            can_move[block.pool] && block.len.is_some() && choose(lifetime, block.label.as_deref())
        });
        let those =
            |wanted| blocks.iter().filter(move |it| it.0 == wanted).map(|it| it.1.stretch());
        let bytes = central.device.plan_offload(those(true), those(false));
        central.provide_host_memory(bytes, true)?;
        change.asleep = true;
        let sent = central.send_frames(Place::Offloaded);
        drop(central);
        self.end_move(change, sent.map(|()| bytes).map_err(Error::from))
    }

    /// Moves as much of what is in host memory to the device as fits there, and returns those bytes.
    /// What has [spilled](crate::MemoryConfiguration::spill) comes back before what was
    /// [offloaded](Self::offload). It first waits for the work of every stream, and releases the cache.
    ///
    /// # Safety
    ///
    /// As for [`offload`](Self::offload).
    ///
    /// # Errors
    ///
    /// As for [`sleep`](Self::sleep). A lack of room is no error.
    pub unsafe fn restore(&self) -> Result<u64, Error> {
        self.examine_margins();
        let mut change = Change::begin(self.shared())?;
        let mut central = self.shared().lock();
        central.come_to_rest()?;
        central.release_host_spares_now();
        change.asleep = true;
        let planned = central.device.plan_restore();
        let fetched = planned.and_then(|bytes| Ok(central.fetch_frames().map(|()| bytes)?));
        drop(central);
        self.end_move(change, fetched)
    }

    /// Lets requests be served again. After a failure, that takes the repairs of a wake.
    fn end_move(&self, mut change: Change<'_, S>, moved: Result<u64, Error>) -> Result<u64, Error> {
        change.asleep = moved.is_err();
        drop(change);
        moved.inspect(|_| self.examine_margins()).inspect_err(|_| _ = self.wake())
    }
}
