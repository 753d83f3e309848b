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
    /// It was dropped, and waits for an encoder. It may have been joined with others, so its label
    /// says nothing.
    pub(crate) in_encoder: bool,
}

impl<R> LaneState<R> {
    /// The live allocations, and the dropped ones that a graph or an encoder will read. A graph's
    /// temporaries are left out, since it writes them at every run.
    pub(crate) fn contents(&self) -> Vec<Contents> {
        let describe = |record: Record, in_encoder: bool| {
            let pool = usize::from(record.pool);
            let page = &self.instance(pool)?.pages()[record.block.page];
            Some(Contents {
                pool,
                page: page.id,
                ticket: page.ticket,
                offset: page.start + record.block.offset,
                size: record.block.size,
                label: self.labels.text(record.label),
                in_encoder,
            })
        };
        let pending = self.holds.pending.iter().filter_map(|(_, pending)| {
            let scopes = &pending.users.scopes;
            let matters = !scopes.is_empty() && !pending.users.is_graph_temporary();
            describe(pending.record, scopes.iter().any(|used| !used.scope.graph))
                .filter(|_| matters)
        });
        self.slots
            .list()
            .into_iter()
            .filter_map(|live| describe(live.record, false))
            .chain(pending)
            .collect()
    }
}
