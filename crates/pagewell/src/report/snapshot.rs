//! Lists every page and block.

use alloc::collections::BTreeMap;
use alloc::string::ToString;
use alloc::vec::Vec;

use super::View;
use crate::backing::Span;
use crate::snapshot::{BlockSnapshot, PageSnapshot, Snapshot};
use crate::storage::{ComputeStorage, PageId};

impl<S: ComputeStorage> View<'_, S> {
    pub(crate) fn snapshot(&self) -> Snapshot {
        let listed: Vec<usize> = self.listed().map(|spec| spec.number).collect();
        let mut pages = Vec::new();
        // By page and start, since a block may lie in a page that another lane has lent.
        let mut blocks: BTreeMap<(PageId, u64), BlockSnapshot> = BTreeMap::new();
        let mut list = |pool: usize, span: Span| {
            let Span { id, lane, base, offset, size, cached } = span;
            pages.extend(listed.binary_search(&pool).ok().map(|pool| PageSnapshot {
                id,
                pool,
                stream: lane,
                offset,
                size,
                blocks: Vec::new(),
                address: base + offset,
                cached,
            }));
        };
        for lane in self.lanes.iter() {
            let state = lane.lock_untracked();
            for (pool, instance) in state.stock.instances() {
                let own = instance.pages().iter().map(|(_, page)| page);
                for page in own.filter(|page| self.pools.backing(pool).lists(page)) {
                    let (id, size, lane) = (page.id, page.size, lane.index());
                    let base = self.device.storage.address(&page.resource);
                    list(pool, Span { id, lane, base, offset: 0, size, cached: None });
                }
            }
            for entry in state.entries() {
                let Some(instance) = state.stock.instance(entry.pool) else { continue };
                for (offset, size) in self.pools.backing(entry.pool).homes(instance, &entry.block) {
                    let block = BlockSnapshot {
                        id: entry.id,
                        offset,
                        size,
                        requested: entry.len,
                        label: entry.label.as_deref().map(ToString::to_string),
                        other_streams: entry.other_lanes.clone(),
                        pending: entry.pending,
                    };
                    blocks.insert((instance.pages()[entry.block.page].id, offset), block);
                }
            }
        }
        // Hits on other threads go on during the snapshot, but they never shrink a span. Reading
        // the spans last therefore ensures that every listed block lies in one.
        for &pool in &listed {
            let spans = self.pools.backing(pool).shared_spans(self.device);
            spans.into_iter().for_each(|span| list(pool, span));
        }
        pages.sort_by_key(|page| (page.stream, page.pool));
        for page in &mut pages {
            let inside =
                blocks.range((page.id, page.offset)..(page.id, page.offset + page.size.max(1)));
            let relative = |(_, block): (_, &BlockSnapshot)| BlockSnapshot {
                offset: block.offset - page.offset,
                ..block.clone()
            };
            page.blocks = inside.map(relative).collect();
        }
        Snapshot { version: Snapshot::VERSION, usage: self.usage(), pages }
    }
}
