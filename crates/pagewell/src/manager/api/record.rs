//! Feeds the recorder.

use std::io;

use super::MemoryManagement;
use crate::manager::lane::LaneState;
use crate::manager::lane::slot::{RETURNED, SlotRef};
use crate::manager::shared::Shared;
use crate::recorder::{AllocRow, Recorder};
use crate::storage::ComputeStorage;

fn alloc_row<S: ComputeStorage>(state: &mut LaneState<S>, slot: SlotRef<S>) -> AllocRow {
    let data = *state.slots.data(slot);
    let route = state.routes.iter().rfind(|route| route.first <= usize::from(data.pool));
    let (kind, lifetime) = route.map(|route| (route.kind, route.lifetime)).unwrap_or_default();
    // Adopted memory has a block of no bytes, as in the counters.
    let bytes = slot.len().min(data.block.size);
    AllocRow {
        id: slot.id(),
        bytes,
        stream: slot.lane().index,
        label: state.labels.text(data.label),
        kind,
        align: 1 << data.align_bits,
        lifetime,
    }
}

impl<S: ComputeStorage> Shared<S> {
    pub(super) fn record(&self, write: impl FnOnce(&mut Recorder)) {
        self.recorder.lock().as_mut().map(write);
    }

    pub(super) fn record_alloc(&self, slot: SlotRef<S>) {
        let mut state = slot.lane().lock();
        if state.recording {
            let row = alloc_row(&mut state, slot);
            drop(state);
            self.record(|recorder| recorder.alloc(&row));
        }
    }

    pub(super) fn start_recording(&self, recorder: Recorder) {
        let central = self.lock();
        let mut current = self.recorder.lock();
        let recorder = current.insert(recorder);
        for lane in &central.lanes {
            let mut state = lane.lock();
            state.recording = true;
            state.refresh();
            let live =
                state.slots.taken().into_iter().filter(|(_, data)| data.flags & RETURNED == 0);
            let rows: std::vec::Vec<_> = live
                .map(|(slot, _)| (alloc_row(&mut state, slot), state.holds.other_streams(slot)))
                .collect();
            drop(state);
            for (row, streams) in rows {
                recorder.alloc(&row);
                streams.into_iter().for_each(|stream| recorder.used(row.id, stream));
            }
        }
        recorder.flush();
    }
}

impl<S: ComputeStorage> MemoryManagement<S> {
    /// Records a trace, which starts with what is live now, in place of any other recording. Call
    /// it while no other thread is reserving.
    pub fn start_recording(&self, recorder: Recorder) {
        self.shared().start_recording(recorder);
    }

    /// Writes a `step` row, which says that all device work so far is complete, and writes out the
    /// rows that were held back. It does nothing if nothing is being recorded.
    pub fn record_step(&self) {
        self.shared().record(|recorder| recorder.mark("step"));
    }

    /// Ends the recording, if there is one, and returns the error that cut it short.
    pub fn stop_recording(&self) -> io::Result<()> {
        for lane in &self.shared().lock().lanes {
            let mut state = lane.lock();
            state.recording = false;
            state.refresh();
        }
        let recorder = self.shared().recorder.lock().take();
        recorder.map_or(Ok(()), Recorder::finish)
    }
}
