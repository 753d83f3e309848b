//! The arena's frames in host memory: finding enough of them for a request, and letting them go.

use alloc::vec::Vec;

use super::arena::{Arena, Leaving};
use crate::backing::device::{Device, Refusal};
use crate::backing::mapping_table::Place;
use crate::backing::offer::Growth;
use crate::pool::Reach;
use crate::storage::ComputeStorage;
use crate::stream::Ask;

impl<S: ComputeStorage> Arena<S> {
    /// The bytes that the usable free memory lacks for a request.
    fn missing(&mut self, ask: &Ask<'_>, reach: Reach) -> u64 {
        self.find_runs(ask, reach);
        if self.runs.iter().any(|run| run.size >= ask.size) {
            return 0;
        }
        self.frames.plan(ask.size, &self.runs).err().unwrap_or(0)
    }

    fn add_bytes(
        &mut self,
        device: &mut Device<S>,
        ask: &Ask<'_>,
        bytes: u64,
        place: Place,
    ) -> Result<(), Refusal> {
        let growth = Growth { request: ask.size, place, ..self.exact_growth(bytes) };
        self.add_frames(device, ask.lane, growth, false)
    }

    /// See [`Backing::offer_host_memory`](crate::backing::Backing::offer_host_memory).
    pub(super) fn supply(
        &mut self,
        device: &mut Device<S>,
        ask: &Ask<'_>,
        reach: Reach,
        in_one_piece: bool,
    ) -> Result<(), Refusal> {
        if in_one_piece {
            return self.add_bytes(device, ask, ask.size, Place::Spilled);
        }
        self.take_rest_of_device(device, ask, reach)?;
        while let missing @ 1.. = self.missing(ask, reach) {
            if !self.range.lock().open_host_frames(ask.size, missing) {
                return self.add_bytes(device, ask, missing, Place::Spilled);
            }
        }
        Ok(())
    }

    /// Adds as many of the missing bytes as the device has room for. A device that does not say how
    /// much that is gets asked for half as much after each refusal.
    fn take_rest_of_device(
        &mut self,
        device: &mut Device<S>,
        ask: &Ask<'_>,
        reach: Reach,
    ) -> Result<(), Refusal> {
        let granule = self.spec.granule();
        device.survey(self.spec.kind);
        let margin = device.room_within_margin(self.spec.number, self.spec.kind);
        let room = device.room().min(margin.unwrap_or(u64::MAX));
        let mut left = self.missing(ask, reach).next_multiple_of(granule).min(room);
        let mut most = left;
        while let bytes @ 1.. = left.min(most) / granule * granule {
            match self.add_bytes(device, ask, bytes, Place::Device) {
                Ok(()) => left -= bytes,
                Err(Refusal::Limit | Refusal::Storage) => most = bytes / 2,
                Err(fatal) => return Err(fatal),
            }
        }
        Ok(())
    }

    /// The homes of the frames that have been evicted, each with its bytes that count as leaving.
    fn leaving_frames(&self) -> impl Iterator<Item = (u64, u64)> {
        self.leaving.iter().filter_map(|(_, leaving)| match *leaving {
            Leaving::Frame { home, counted, .. } => Some((home, counted)),
            Leaving::Stitch { .. } => None,
        })
    }

    /// The bytes of the evicted frames that were in host memory, and so do not count as leaving.
    pub(super) fn uncounted_leaving_bytes(&self) -> u64 {
        let uncounted = self.leaving_frames().filter(|(_, counted)| *counted == 0);
        uncounted.map(|(home, _)| self.frames.at(home).size).sum()
    }

    /// Tells the range which frames are in host memory now.
    pub(super) fn list_host_frames(&mut self, device: &Device<S>) {
        let leaving: Vec<u64> = self.leaving_frames().map(|(home, _)| home).collect();
        let mut range = self.range.lock();
        for frame in self.frames.iter().filter(|frame| !leaving.contains(&frame.home)) {
            match device.is_on_host(frame.key) {
                true => range.add_host_frame(frame.home, frame.size),
                false => range.remove_host_frame(frame.home),
            }
        }
        range.close_host_frames();
    }
}
