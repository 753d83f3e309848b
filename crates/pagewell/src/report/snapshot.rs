//! Lists every page and block.

use alloc::collections::BTreeMap;
use alloc::string::ToString;
use alloc::vec::Vec;

use super::View;
use crate::snapshot::{BlockSnapshot, PageSnapshot, Snapshot};
use crate::storage::{ComputeStorage, PageId};

impl<S: ComputeStorage> View<'_, S> {
    pub(crate) fn snapshot(&self) -> Snapshot {
        let listed: Vec<usize> = self.listed().map(|spec| spec.number).collect();
        let mut pages = Vec::new();
        // By page and start, since a block may lie in a page that another lane has lent.
        let mut blocks: BTreeMap<(PageId, u64), BlockSnapshot> = BTreeMap::new();
        let mut cached = BTreeMap::new();
        for lane in self.lanes.iter() {
            let state = lane.peek();
            for (pool, instance) in state.instances() {
                let Ok(position) = listed.binary_search(&pool) else { continue };
                let backing = self.pools.backing(pool);
                let cached = cached.entry(pool).or_insert_with(|| backing.cached_spans());
                for (_, page) in instance.pages().iter() {
                    let spans = backing.spans(instance, page);
                    pages.extend(spans.into_iter().map(|(offset, end)| PageSnapshot {
                        id: page.id,
                        pool: position,
                        stream: lane.index(),
                        offset,
                        size: end - offset,
                        blocks: Vec::new(),
                        address: self.storage.address(&page.resource) + offset,
                        cached: cached.as_deref().map(|cached| within(cached, offset, end)),
                    }));
                }
            }
            for entry in state.entries() {
                let Some(instance) = state.instance(entry.pool) else { continue };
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

/// The parts of `spans` that lie between `start` and `end`, as an offset from `start` and a size.
fn within(spans: &[(u64, u64)], start: u64, end: u64) -> Vec<(u64, u64)> {
    let clipped = spans.iter().map(|&(from, to)| (from.max(start), to.min(end)));
    let mut parts: Vec<_> = clipped
        .filter(|(from, to)| from < to)
        .map(|(from, to)| (from - start, to - from))
        .collect();
    parts.sort_unstable();
    parts
}
