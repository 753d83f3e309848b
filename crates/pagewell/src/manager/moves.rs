//! Moves frames between the device and the host, for a sleep, a wake, an offload or a restore.
//!
//! The manager counts as asleep during each of them, so no request is served meanwhile. If a failure
//! leaves some memory out of reach, the manager stays asleep, and a wake repairs that.

use alloc::format;
use alloc::vec::Vec;

use super::shared::{Locked, Shared};
use crate::backing::{Direction, FrameKey, GROWABLE, HostMemory, Place};
use crate::error::Error;
use crate::fences::Point;
use crate::request::Lifetime;
use crate::size::ByteSize;
use crate::storage::{ComputeStorage, StorageError};
use crate::stream::Contents;

/// Guards a move in progress. Its drop leaves the manager asleep or awake, as `asleep` says, even
/// after an error or a panic.
pub(super) struct Change<'a, S: ComputeStorage> {
    shared: &'a Shared<S>,
    pub(super) asleep: bool,
}

impl<'a, S: ComputeStorage> Change<'a, S> {
    /// Stops all requests to a manager that is awake.
    pub(super) fn begin(shared: &'a Shared<S>) -> Result<Self, Error> {
        let mut central = shared.lock();
        central.sleep.check_awake()?;
        if central.fences.in_capture() {
            let why = "memory cannot sleep or move to or from the host during a graph capture";
            return Err(Error::InvalidState(why));
        }
        central.sleep.begin_change()?;
        central.set_asleep(true);
        Ok(Self { shared, asleep: false })
    }

    /// Begins a wake. Returns `None` if the manager is awake.
    pub(super) fn resume(shared: &'a Shared<S>) -> Result<Option<Self>, Error> {
        let mut central = shared.lock();
        if !central.sleep.is_asleep() {
            return Ok(None);
        }
        central.sleep.begin_change()?;
        Ok(Some(Self { shared, asleep: true }))
    }
}

impl<S: ComputeStorage> Drop for Change<'_, S> {
    fn drop(&mut self) {
        let mut central = self.shared.lock();
        central.sleep.end_change(self.asleep);
        for pool in central.all_pools() {
            let (backing, device, _) = central.backing(pool);
            backing.note_moves(device);
        }
        if !self.asleep {
            central.device.forget_plan();
            central.set_asleep(false);
        }
        central.service_within_caps();
    }
}

impl<S: ComputeStorage> Locked<'_, S> {
    fn set_asleep(&mut self, asleep: bool) {
        self.lanes.iter().for_each(|lane| lane.lock_untracked().gates.set_asleep(asleep));
    }

    /// Waits for all work, and releases the cache. No frame is released from then until the change ends.
    pub(super) fn come_to_rest(&mut self) -> Result<(), StorageError> {
        self.lanes.present_points(None).into_iter().try_for_each(|point| self.wait_for(point))?;
        self.finish_copies()?;
        self.trim_with_host_frames()?;
        self.sleep.note_listing();
        Ok(())
    }

    /// The blocks whose contents matter, each with the answer of `choose`, which runs with no lock held.
    pub(super) fn choose_blocks(
        &mut self,
        mut choose: impl FnMut(Lifetime, &Contents) -> bool,
    ) -> Vec<(bool, Contents)> {
        let with_lifetime = |block: Contents| match block.pool {
            GROWABLE => (self.pools.growable.lifetime(block.ticket), block),
            pool => (self.pools.specs()[pool].lifetime, block),
        };
        let blocks = self.lanes.iter().flat_map(|lane| lane.lock_untracked().contents());
        let blocks: Vec<_> = blocks.map(with_lifetime).collect();
        self.unlocked(|_| blocks.into_iter().map(|(life, it)| (choose(life, &it), it)).collect())
    }

    /// Gives host memory to each frame that will leave with bytes to keep, which are `bytes` in all.
    pub(super) fn provide_host_memory(
        &mut self,
        bytes: u64,
        must_map: bool,
    ) -> Result<(), StorageError> {
        let lacking = self.device.hand_out_spares(must_map);
        self.release_host_spares_now();
        for (key, size) in lacking {
            let memory = match self.unlocked(|storage| HostMemory::create(storage, size, must_map))
            {
                Err(StorageError::OutOfMemory) => {
                    let why = format!("the host has no room for {}", ByteSize(bytes));
                    return Err(StorageError::Failed(why));
                }
                memory => memory?,
            };
            self.device.give_host_memory(key, memory);
        }
        Ok(())
    }

    /// Creates the memory that discarded frames lead to, if the storage has host frames.
    pub(super) fn provide_scratch(&mut self, granule: u64) -> Result<(), StorageError> {
        for size in self.device.lacking_scratch(granule) {
            match self.unlocked(|storage| storage.create_host_frame(size)) {
                Err(StorageError::Unsupported(_)) => break,
                frame => self.device.add_scratch(size, frame?),
            }
        }
        Ok(())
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
        // SAFETY: no frame and no host memory is released until `last_copy` has passed.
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

    /// Moves the planned frames off the device.
    pub(super) fn send_frames(&mut self, place: Place) -> Result<(), StorageError> {
        let (groups, rest) = self.device.movers();
        let copies = groups.iter().map(|group| self.copy_frames(group, Direction::ToHost));
        let points = copies.collect::<Result<Vec<_>, _>>()?;
        rest.into_iter().try_for_each(|frame| self.device.leave_device(frame, place))?;
        for (group, point) in groups.into_iter().zip(points) {
            self.wait_for(point)?;
            group.into_iter().try_for_each(|frame| self.device.leave_device(frame, place))?;
        }
        Ok(())
    }

    /// Moves the planned frames to the device: all of them, or none.
    pub(super) fn fetch_frames(&mut self) -> Result<(), StorageError> {
        let (groups, rest) = self.device.movers();
        let fetched = groups.iter().try_for_each(|group| {
            group.iter().try_for_each(|&frame| self.device.approach_device(frame))?;
            self.copy_frames(group, Direction::ToDevice).map(drop)
        });
        let fetched = fetched
            .and_then(|()| rest.into_iter().try_for_each(|it| self.device.approach_device(it)));
        self.finish_copies()?;
        // A partly woken manager is of no use, so give the memory back to the other program.
        fetched.inspect_err(|_| _ = self.device.settle_all(true))?;
        self.device.reach_device();
        Ok(())
    }
}
