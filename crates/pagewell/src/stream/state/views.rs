//! Lists of a lane's allocations, for reports and for a sleep.

use alloc::vec::Vec;

use super::LaneState;
use crate::pool::Block;
use crate::storage::PageId;
use crate::stream::slot::{Record, Slot};
use crate::sync::Arc;

/// A live or pending allocation, for reports.
pub(crate) struct Entry {
    pub(crate) id: u64,
    pub(crate) len: u64,
    pub(crate) pool: usize,
    pub(crate) block: Block,
    #[cfg_attr(not(feature = "std"), expect(dead_code))]
    pub(crate) align: u64,
    pub(crate) label: Option<Arc<str>>,
    pub(crate) other_lanes: Vec<u32>,
    pub(crate) pending: bool,
}

/// A block whose contents a sleep or an offload may have to move.
pub(crate) struct Contents {
    pub(crate) pool: usize,
    pub(crate) page: PageId,
    /// The key by which the backing identifies the page.
    pub(crate) ticket: u32,
    pub(crate) offset: u64,
    pub(crate) size: u64,
    pub(crate) label: Option<Arc<str>>,
    /// The bytes that were asked for. It is `None` for a dropped block that may have been merged
    /// with others, whose length and label no longer describe it.
    pub(crate) len: Option<u64>,
}

impl Contents {
    /// Its page, its offset there, and its size.
    pub(crate) fn stretch(&self) -> (PageId, u64, u64) {
        (self.page, self.offset, self.size)
    }
}

impl<R> LaneState<R> {
    fn entry(&self, id: u64, len: u64, record: Record) -> Entry {
        Entry {
            id,
            len,
            pool: record.pool.into(),
            block: record.block,
            align: 1 << record.align_bits,
            label: self.ledger.labels.text(record.label),
            other_lanes: self.holds.other_lanes(id),
            pending: false,
        }
    }

    pub(crate) fn label(&mut self, slot: &Slot<R>) -> Option<Arc<str>> {
        self.ledger.labels.text(self.slots.record(slot).label)
    }

    #[cfg(feature = "std")]
    pub(crate) fn entry_of(&mut self, slot: &Slot<R>) -> Entry {
        let record = *self.slots.record(slot);
        self.entry(slot.id(), slot.len(), record)
    }

    /// The live allocations in the order of their ids, and then the pending ones.
    pub(crate) fn entries(&self) -> Vec<Entry> {
        let live = self.slots.list().into_iter().map(|it| self.entry(it.id, it.len, it.record));
        let pending = self.holds.pending().iter().map(|(_, it)| Entry {
            other_lanes: it.other_lanes(),
            pending: true,
            ..self.entry(it.id, it.len, it.record)
        });
        live.chain(pending).collect()
    }

    /// Calls `visit` with the length of each live allocation that has no label, and counts as in use.
    pub(crate) fn visit_unlabelled(&self, mut visit: impl FnMut(u64)) {
        self.slots.visit(|len, record| {
            if record.label == 0 && record.block.size > 0 {
                visit(len);
            }
        });
    }

    /// The live allocations, and the dropped ones that a graph or an encoder will read. That includes
    /// a graph's temporaries, since one graph of a pool may pass a result to the next in them.
    pub(crate) fn contents(&self) -> Vec<Contents> {
        let describe = |record: Record, len: Option<u64>| {
            let page = self.stock.page_of(&record);
            Contents {
                pool: record.pool.into(),
                page: page.id,
                ticket: page.ticket,
                offset: page.start + record.block.offset,
                size: record.block.size,
                label: self.ledger.labels.text(record.label),
                len,
            }
        };
        let pending = self.holds.pending().iter().filter(|(_, it)| it.waits_for_scope());
        let pending =
            pending.map(|(_, it)| describe(it.record, (!it.may_be_joined()).then_some(it.len)));
        let live = self.slots.list().into_iter().map(|it| describe(it.record, Some(it.len)));
        live.chain(pending).collect()
    }

    /// The backing's ticket for the page that a pending block lies in.
    pub(crate) fn ticket_of_pending(&self, key: u32) -> u32 {
        self.stock.page_of(&self.holds.pending()[key].record).ticket
    }
}
