//! Reading and writing an allocation's bytes.

use super::{Binding, Handle, MemoryManagement};
use crate::error::Error;
use crate::fences::Point;
use crate::storage::{ComputeStorage, StorageError};

impl<S: ComputeStorage> MemoryManagement<S> {
    /// Writes `data` at `offset` in an allocation, in order with the work on its stream. If that
    /// stream is retired, the default stream waits for it and does the write. If an encoder uses the
    /// allocation and is not known to be submitted, it first waits for the device, to find out.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] and [`Error::ForeignHandle`] for a wrong call. [`Error::InvalidState`] if
    /// it would overtake an encoder that is not yet submitted. [`Error::Storage`] if the storage cannot
    /// write.
    pub fn write(&self, handle: &Handle<S>, offset: u64, data: &[u8]) -> Result<(), Error> {
        let binding = self.access(handle, offset, data.len())?;
        // SAFETY: the bytes lie in the binding, and its stream is fenced before they are released.
        self.submit(&[handle], |storage, stream| unsafe {
            storage.write(stream, binding.resource(), binding.offset() + offset, data)
        })
    }

    /// Fills `data` from `offset` in an allocation, after the work on its stream so far.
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
            // An encoder that has been submitted may be seen to be so only once its work is done.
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

    /// Submits work on an allocation to its stream or, if that is retired, to the default stream.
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
            // A stream that has taken over the lane found the retired one's work finished.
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
