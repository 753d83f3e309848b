//! Feeds the recorder.

use std::io;

use super::MemoryManagement;
use crate::manager::shared::Shared;
use crate::recorder::{AllocRow, Recorder};
use crate::storage::ComputeStorage;
use crate::stream::{Entry, Slot};
use crate::sync::Arc;

impl<S: ComputeStorage> Shared<S> {
    fn alloc_row(&self, stream: u32, entry: &Entry) -> AllocRow {
        let (kind, lifetime) = self.router.kind_and_lifetime(entry.pool).unwrap_or_default();
        // Adopted memory has a block of no bytes, as in the counters.
        let (bytes, label) = (entry.len.min(entry.block.size), entry.label.clone());
        AllocRow { id: entry.id, bytes, stream, label, kind, align: entry.align, lifetime }
    }

    pub(super) fn record_alloc(&self, slot: &Slot<S::Resource>) {
        let mut state = slot.lane().lock_untracked();
        if state.gates.is_recording() {
            let row = self.alloc_row(slot.lane().index(), &state.entry_of(slot));
            drop(state);
            self.record(|recorder| recorder.alloc(&row));
        }
    }

    pub(super) fn start_recording(&self, recorder: Recorder) {
        let (central, recorder) = (self.lock(), Arc::new(recorder));
        let mut current = self.recorder.lock();
        let replaced = current.replace(recorder.clone());
        for lane in self.lanes.iter() {
            let mut state = lane.lock_untracked();
            state.gates.set_recording(true);
            let entries = state.entries();
            drop(state);
            for entry in entries.iter().filter(|entry| !entry.pending) {
                recorder.alloc(&self.alloc_row(lane.index(), entry));
                entry.other_lanes.iter().for_each(|&stream| recorder.used(entry.id, stream));
            }
        }
        // Dropping the old recorder and flushing the new one both call a sink, which is the
        // caller's code, so the locks go first.
        drop((current, central, replaced));
        recorder.flush();
    }
}

impl<S: ComputeStorage> MemoryManagement<S> {
    /// Starts recording a trace, and ends any recording in progress. The trace begins with the
    /// allocations that are live now. Call this while no other thread is reserving.
    pub fn start_recording(&self, recorder: Recorder) {
        self.shared().start_recording(recorder);
    }

    /// Writes a `step` row, which says that all device work so far is complete, and writes out the
    /// rows that were held back. It does nothing if nothing is being recorded.
    pub fn record_step(&self) {
        self.shared().record(|recorder| recorder.mark("step"));
    }

    /// Ends the recording, if there is one. If an I/O error cut the recording short, this returns
    /// it.
    pub fn stop_recording(&self) -> io::Result<()> {
        self.shared()
            .lock()
            .lanes
            .iter()
            .for_each(|lane| lane.lock_untracked().gates.set_recording(false));
        let recorder = self.shared().recorder.lock().take();
        recorder.map_or(Ok(()), |recorder| recorder.finish())
    }
}
