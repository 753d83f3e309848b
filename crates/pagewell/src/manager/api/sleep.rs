//! Sleep and wake: giving the device's memory to another program for a while, and getting it back
//! at the same addresses.

use alloc::vec::Vec;

use super::MemoryManagement;
use crate::backing::{Direction, FrameKey, GROWABLE};
use crate::error::Error;
use crate::fences::Point;
use crate::manager::shared::{Locked, Shared};
use crate::request::Lifetime;
use crate::storage::{ComputeStorage, MemoryKind, StorageError};
use crate::stream::Contents;

/// The largest page of host memory that a sleep creates. A driver may fail to pin a longer one.
const HOST_PAGE: u64 = 1 << 30;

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

/// Guards a sleep or a wake in progress. Its drop leaves the manager asleep or awake, as `asleep`
/// says, even after an error or a panic.
struct Change<'a, S: ComputeStorage> {
    shared: &'a Shared<S>,
    asleep: bool,
}

impl<S: ComputeStorage> Drop for Change<'_, S> {
    fn drop(&mut self) {
        let mut central = self.shared.lock();
        central.sleep.end_change(self.asleep);
        if !self.asleep {
            central.device.forget_saves();
            central.set_asleep(false);
        }
        central.service_within_caps();
    }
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
    /// From this call until a wake has succeeded, nothing may touch the manager's memory: no
    /// kernel, copy or graph is launched on it, and no pointer into it is used. After the wake,
    /// memory that was not saved holds arbitrary bytes. It must be written before it is read as a
    /// type that has invalid bit patterns.
    ///
    /// # Errors
    ///
    /// [`StorageError::Unsupported`] if the storage cannot map, [`Error::InvalidState`] during a
    /// graph capture, and [`Error::Asleep`] if the manager is asleep already. After any other
    /// failure no contents are lost, and the manager tries to wake itself. It stays asleep only if
    /// that fails too.
    pub unsafe fn sleep(
        &self,
        keep: impl FnMut(Lifetime, Option<&str>) -> bool,
    ) -> Result<Sleep, Error> {
        if self.storage().limits(MemoryKind::DEFAULT)?.granularity.is_none() {
            return Err(StorageError::Unsupported("mapping pages, which a sleep needs").into());
        }
        self.examine_margins();
        let mut central = self.shared().lock();
        central.sleep.check_awake()?;
        if central.fences.in_capture() {
            return Err(Error::InvalidState("the manager cannot sleep during a graph capture"));
        }
        central.sleep.begin_change()?;
        central.set_asleep(true);
        let before = central.device.budget.total().reserved;
        drop(central);

        let mut change = Change { shared: self.shared(), asleep: false };
        let bytes_saved = self.prepare_saves(keep)?;
        change.asleep = true;
        let emptied = self.shared().lock().empty_frames();
        drop(change);
        emptied.inspect_err(|_| _ = self.wake())?;
        let bytes_resident = self.totals().bytes_reserved;
        Ok(Sleep { bytes_released: before - bytes_resident, bytes_saved, bytes_resident })
    }

    /// Waits for all work, releases the cache, and creates enough host pages for the contents that
    /// will be saved. Returns the bytes to save.
    fn prepare_saves(
        &self,
        mut keep: impl FnMut(Lifetime, Option<&str>) -> bool,
    ) -> Result<u64, Error> {
        let mut central = self.shared().lock();
        central
            .lanes
            .present_points(None)
            .into_iter()
            .try_for_each(|point| central.wait_for(point))?;
        central.trim()?;
        central.sleep.note_listing();
        let with_lifetime = |block: Contents| match block.pool {
            GROWABLE => (central.pools.growable.lifetime(block.ticket), block),
            pool => (central.pools.specs()[pool].lifetime, block),
        };
        let blocks = central.lanes.iter().flat_map(|lane| lane.lock_untracked().contents());
        let mut blocks: Vec<_> = blocks.map(with_lifetime).collect();
        central.unlocked(|_| {
            blocks.retain(|(lifetime, block)| {
                block
                    .len
                    .is_none_or(|len| len <= ALWAYS_KEPT || keep(*lifetime, block.label.as_deref()))
            })
        });

        let bytes =
            central.device.plan_saves(blocks.iter().map(|(_, it)| (it.page, it.offset, it.size)));
        while let size @ 1.. = bytes.saturating_sub(central.device.bytes_on_host()).min(HOST_PAGE) {
            let page =
                central.unlocked(|storage| storage.create_on_host(size)).map_err(|error| {
                    match error {
                        StorageError::OutOfMemory => StorageError::Failed(alloc::format!(
                            "the host has no room for the {} that are to be kept",
                            crate::ByteSize(bytes)
                        )),
                        error => error,
                    }
                })?;
            central.device.add_host_page(size, page);
        }
        Ok(bytes)
    }

    /// Maps new memory at the addresses that the sleep released, and restores the contents that it
    /// saved. The copies are complete when this returns. It does nothing if the manager is awake.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfMemory`] if the device has no room. After any failure the manager is still
    /// asleep and has lost nothing, so the call can be tried again. Dropping handles reduces the
    /// memory that a wake needs.
    pub fn wake(&self) -> Result<(), Error> {
        let mut central = self.shared().lock();
        if !central.sleep.is_asleep() {
            return Ok(());
        }
        central.sleep.begin_change()?;
        let refilled = central.trim().and_then(|()| central.refill_frames());
        let outcome = refilled.map_err(|error| match error {
            StorageError::OutOfMemory => central.no_room_to_wake(),
            error => error.into(),
        });
        drop(central);
        drop(Change { shared: self.shared(), asleep: outcome.is_err() });
        self.examine_margins();
        outcome
    }

    /// Whether a [`sleep`](Self::sleep) has begun, and no wake has succeeded since.
    pub fn is_asleep(&self) -> bool {
        self.shared().lock().sleep.is_asleep()
    }
}

impl<S: ComputeStorage> Locked<'_, S> {
    fn set_asleep(&mut self, asleep: bool) {
        self.lanes.iter().for_each(|lane| lane.lock_untracked().gates.set_asleep(asleep));
    }

    /// Submits the copies of some frames to the default stream. Returns the point after them.
    fn copy_frames(
        &mut self,
        frames: &[FrameKey],
        direction: Direction,
    ) -> Result<Point, StorageError> {
        let (copies, stream) =
            (self.device.copies(frames, direction), self.fences.stream(0).cloned());
        let stream = stream.expect("the default stream is never retired");
        // SAFETY: no frame and no page on the host is released until `last_copy` has passed.
        let copied = self.unlocked(|storage| unsafe { storage.copy(&stream, &copies) });
        let point =
            self.fences.on_stream(Point { lane: 0, tick: self.lanes[0].lock().stock.next_tick() });
        self.sleep.note_copy(point);
        // Record the fence now, so that waiting for this group does not also wait for later groups.
        self.fences.passed(point);
        copied.map(|()| point)
    }

    fn finish_copies(&mut self) -> Result<(), StorageError> {
        self.sleep.last_copy().map_or(Ok(()), |point| self.wait_for(point))
    }

    fn empty_frames(&mut self) -> Result<(), StorageError> {
        let (groups, rest) = self.device.sleepers();
        let copies = groups.iter().map(|group| self.copy_frames(group, Direction::ToHost));
        let points = copies.collect::<Result<Vec<_>, _>>()?;
        rest.into_iter().try_for_each(|frame| self.device.empty_frame(frame))?;
        for (group, point) in groups.into_iter().zip(points) {
            self.wait_for(point)?;
            group.into_iter().try_for_each(|frame| self.device.empty_frame(frame))?;
        }
        Ok(())
    }

    fn refill_frames(&mut self) -> Result<(), StorageError> {
        self.finish_copies()?;
        self.sleep.note_listing();
        let (groups, rest) = self.device.sleepers();
        let refilled = groups.iter().try_for_each(|group| {
            group.iter().try_for_each(|&frame| self.device.refill_frame(frame))?;
            self.copy_frames(group, Direction::ToDevice).map(drop)
        });
        let refilled = refilled
            .and_then(|()| rest.into_iter().try_for_each(|frame| self.device.refill_frame(frame)));
        self.finish_copies()?;
        // A partly woken manager is of no use, so give the memory back to the other program.
        refilled.inspect_err(|_| self.device.undo_refills())
    }

    fn no_room_to_wake(&mut self) -> Error {
        let capacity =
            self.shared.storage.limits(MemoryKind::DEFAULT).ok().and_then(|it| it.capacity);
        let needed = self.device.budget.total().asleep;
        Error::OutOfMemory(self.view().out_of_memory(needed, capacity, true).for_wake().into())
    }
}
