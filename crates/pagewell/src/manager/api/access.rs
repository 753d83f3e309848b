//! Reading and writing an allocation's bytes.

use super::{Binding, Handle, MemoryManagement};
use crate::error::Error;
use crate::fences::Point;
use crate::storage::{ComputeStorage, StorageError};

impl<S: ComputeStorage> MemoryManagement<S> {
    /// Writes `data` at `offset` in an allocation, in order with the work on the allocation's
    /// stream. If that stream has been retired, the default stream waits for its work and then does
    /// the write.
    ///
    /// If an encoder uses the allocation and is not known to be submitted, this call first waits
    /// for the device to find out whether it was.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] if the bytes do not lie within the allocation, and
    /// [`Error::ForeignHandle`] if the handle is another manager's. [`Error::InvalidState`] if the
    /// write would overtake the commands of an encoder that is not yet submitted.
    /// [`Error::Storage`] if the storage cannot write.
    pub fn write(&self, handle: &Handle<S>, offset: u64, data: &[u8]) -> Result<(), Error> {
        let binding = self.access(handle, offset, data.len())?;
        // SAFETY: the bytes lie in the binding, and its stream is fenced before they are released.
        self.submit(&[handle], |storage, stream| unsafe {
            storage.write(stream, binding.resource(), binding.offset() + offset, data)
        })
    }

    /// Reads bytes from `offset` in an allocation into `data`, once the work that has been
    /// submitted to the allocation's stream is done.
    ///
    /// # Errors
    ///
    /// As for [`write`](Self::write).
    pub fn read(&self, handle: &Handle<S>, offset: u64, data: &mut [u8]) -> Result<(), Error> {
        let binding = self.access(handle, offset, data.len())?;
        // SAFETY: the bytes lie in the binding, and its stream is fenced before they are released.
        self.submit(&[handle], |storage, stream| unsafe {
            storage.read(stream, binding.resource(), binding.offset() + offset, data)
        })
    }

    fn access(&self, handle: &Handle<S>, start: u64, len: usize) -> Result<Binding<S>, Error> {
        if !self.owns(handle) {
            return Err(Error::ForeignHandle);
        }
        Error::check_bounds(start..start.saturating_add(len as u64), handle.len())?;
        let binding = handle.bind();
        let in_encoder = || {
            handle
                .allocation
                .lane()
                .lock_untracked()
                .holds
                .open_scopes(handle.id())
                .any(|scope| !scope.graph)
        };
        if in_encoder() {
            // The storage may learn that an encoder was submitted only when its work completes.
            let lane = handle.allocation.lane();
            let now = Point { lane: lane.index(), tick: lane.lock().stock.next_tick() };
            let _ = self.shared().lock().wait_for(now);
            self.storage().progress();
        }
        if in_encoder() {
            return Err(Error::InvalidState(
                "an encoder that uses this memory is not known to be submitted, and this would overtake its commands; go through that encoder, or say that it is submitted",
            ));
        }
        Ok(binding)
    }

    /// Submits `work` to the stream of the first handle. If the stream of any handle has been
    /// retired, it goes to the default stream instead.
    pub(super) fn submit(
        &self,
        handles: &[&Handle<S>],
        work: impl FnOnce(&S, &S::Stream) -> Result<(), StorageError>,
    ) -> Result<(), Error> {
        let mut central = self.shared().lock();
        central.sleep.check_awake()?;
        let is_orphan = |it: &&Handle<S>| {
            it.allocation.lane().lock_untracked().ledger.has_outlived_stream(it.id())
        };
        let lane =
            if handles.iter().any(is_orphan) { 0 } else { handles[0].allocation.lane().index() };
        for Handle { allocation, .. } in
            handles.iter().filter(|it| it.allocation.lane().index() != lane)
        {
            let own = allocation.lane();
            if central.lanes[lane].lock_untracked().holds.capture().is_some() {
                return Err(Error::InvalidState(
                    "this memory's stream is retired, and the default stream cannot take its place during a capture",
                ));
            }
            // If a new stream has taken over the lane, the retired stream's work has finished
            // already, and there is nothing to wait for.
            if central.fences.stream(own.index()).is_none() {
                let last = Point { lane: own.index(), tick: own.lock().stock.next_tick() };
                if !central.fences.order(lane, last, false) {
                    central.wait_for(last)?;
                }
            }
            own.lock_untracked().use_on(allocation, lane);
        }
        let stream = central.fences.stream(lane).cloned().ok_or(Error::UnknownStream)?;
        drop(central);
        Ok(self.shared().submit(lane, &stream, work)?)
    }
}
