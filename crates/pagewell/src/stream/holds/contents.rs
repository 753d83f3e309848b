//! The bytes of a lane that anything may read again.

use alloc::vec::Vec;

use crate::storage::PageId;
use crate::stream::lane::LaneState;
use crate::stream::slot::Record;
use crate::sync::Arc;

/// A block whose bytes matter.
pub(crate) struct Contents {
    pub(crate) pool: usize,
    pub(crate) page: PageId,
    /// What the backing knows the page by.
    pub(crate) ticket: u32,
    pub(crate) offset: u64,
    pub(crate) size: u64,
    pub(crate) label: Option<Arc<str>>,
    /// The bytes that were asked for. It is `None` for a dropped block that may have been joined with
    /// others, so that its label says nothing.
    pub(crate) len: Option<u64>,
}

impl<R> LaneState<R> {
    /// The live allocations, and the dropped ones that a graph or an encoder will read. That includes
    /// a graph's temporaries, since one graph of a pool may pass a result to the next in them.
    pub(crate) fn contents(&self) -> Vec<Contents> {
        let describe = |record: Record, len: Option<u64>| {
            let pool = usize::from(record.pool);
            let page = &self.instance(pool)?.pages()[record.block.page];
            Some(Contents {
                pool,
                page: page.id,
                ticket: page.ticket,
                offset: page.start + record.block.offset,
                size: record.block.size,
                label: self.labels.text(record.label),
                len,
            })
        };
        let pending = self.holds.pending.iter().filter_map(|(_, pending)| {
            let scopes = &pending.users.scopes;
            let may_be_joined =
                pending.users.is_graph_temporary() || scopes.iter().any(|used| !used.scope.graph);
            describe(pending.record, (!may_be_joined).then_some(pending.len))
                .filter(|_| !scopes.is_empty())
        });
        self.slots
            .list()
            .into_iter()
            .filter_map(|live| describe(live.record, Some(live.len)))
            .chain(pending)
            .collect()
    }
}
