//! What the check mode needs of a lane.

use alloc::vec::Vec;

use super::LaneState;
use crate::stream::slot::{AT_START, Allocation, CHECKED, Hold, MARGINS, Slot};

impl<R> LaneState<R> {
    /// From now on, a freed block returns to its pool only once its work is done, and a scope reuses
    /// none of the first `withheld` bytes that it holds.
    pub(crate) fn start_checking(&mut self, withheld: u64) {
        self.holds.start_checking(withheld);
        self.gates.start_checking();
    }

    pub(crate) fn is_checked(&mut self, slot: &Slot<R>) -> bool {
        self.slots.record(slot).flags & CHECKED != 0
    }

    pub(crate) fn has_front_margin(&mut self, slot: &Slot<R>) -> bool {
        self.slots.record(slot).flags & AT_START == 0
    }

    /// Lets a block go back to its pool without being examined.
    pub(crate) fn stop_checking(&mut self, slot: &Slot<R>) {
        self.slots.record(slot).flags &= !CHECKED;
    }

    /// Turns an allocation that covers a whole page into a checked one of `len` bytes, which ends as
    /// near to the end of the page as its alignment allows. Returns the bytes that are left behind it.
    pub(crate) fn move_to_end(&mut self, allocation: &mut Allocation<R>, len: u64) -> u64 {
        let mut record = *self.slots.record(allocation);
        self.count_out(allocation.len(), &record);
        let alignment = self.stock.instance_mut(record.pool.into()).alignment;
        let taken = len.next_multiple_of(alignment.max(1 << record.align_bits));
        let size = self.stock.margins_of(&record).front + taken;
        record.block.offset = record.block.size - size;
        record.block.size = size;
        record.flags |= MARGINS | CHECKED;
        *self.slots.record(allocation) = record;
        self.slots.set_len(allocation, len);
        self.count_in(len, &record);
        taken - len
    }

    /// The ids of the checked blocks, live or pending, and holds that keep the live ones.
    pub(crate) fn hold_checked(&self) -> (Vec<u64>, Vec<Hold<R>>) {
        let live = self.slots.list().into_iter().filter(|it| it.record.flags & CHECKED != 0);
        let holds: Vec<_> = live.filter_map(|listed| self.slots.hold_listed(&listed)).collect();
        let pending = self.holds.pending().iter().filter_map(|(key, _)| self.checked_pending(key));
        (holds.iter().map(|hold| hold.id()).chain(pending.map(|(id, _)| id)).collect(), holds)
    }

    /// The id and the length of each dropped allocation that an encoder or a graph still holds.
    pub(crate) fn held_by_scopes(&self) -> Vec<(u64, u64)> {
        let held = self.holds.pending().iter().filter(|(_, it)| it.waits_for_scope());
        held.map(|(_, it)| (it.id, it.len)).collect()
    }
}
