//! The end of a handle or a binding.

use crate::manager::lane::slot::{SlotRef, UNOWNED};
use crate::manager::shared::Shared;
use crate::storage::ComputeStorage;
use crate::sync::Arc;

/// Work that is left once the lane's lock has been dropped.
struct Afterwards<S: ComputeStorage> {
    /// Taken under the lock, so the lane outlives this work even if the manager is dropped.
    shared: Arc<Shared<S>>,
    #[cfg_attr(not(feature = "std"), expect(dead_code))]
    record: Option<u64>,
    tend: bool,
}

impl<S: ComputeStorage> Afterwards<S> {
    #[cold]
    fn run(self) {
        #[cfg(feature = "std")]
        if let Some(id) = self.record {
            self.shared.record(|recorder| recorder.free(id));
        }
        if self.tend {
            self.shared.lock().tend();
        }
    }
}

/// The last handle of a slot has been dropped.
#[inline(always)]
pub(super) fn disown<S: ComputeStorage>(slot: SlotRef<S>) {
    let lane = slot.lane();
    let mut state = lane.lock();
    if !state.free_plain(slot) {
        drop(state);
        return release(slot, false);
    }
    if !state.holds.outbox.is_empty() {
        let shared = lane.shared.upgrade();
        drop(state);
        shared.into_iter().for_each(|shared| Afterwards { shared, record: None, tend: true }.run());
    }
}

/// Ends one hold on a slot or, if `hold` is false, its ownership.
#[inline(never)]
pub(super) fn release<S: ComputeStorage>(slot: SlotRef<S>, hold: bool) {
    let afterwards = {
        let (lane, id) = (slot.lane(), slot.id());
        let mut state = lane.lock();
        let data = state.slots.data(slot);
        if hold {
            data.holds -= 1;
        } else {
            data.flags |= UNOWNED;
        }
        if !state.return_if_unused(slot) {
            return;
        }
        let (record, tend) = (state.recording.then_some(id), state.needs_tending());
        let shared = (record.is_some() || tend).then(|| lane.shared.upgrade()).flatten();
        if state.gauge.now.count == 0 {
            state.keep_alive = None;
        }
        shared.map(|shared| Afterwards { shared, record, tend })
    };
    afterwards.into_iter().for_each(Afterwards::run);
}
