//! Lists every page and block.

use alloc::collections::BTreeMap;
use alloc::string::ToString;
use alloc::vec::Vec;

use super::Central;
use crate::manager::lane::slot::RETURNED;
use crate::pool::Hole;
use crate::snapshot::{BlockSnapshot, PageSnapshot, Snapshot};
use crate::storage::ComputeStorage;

impl<S: ComputeStorage> Central<S> {
    pub(crate) fn snapshot(&mut self) -> Snapshot {
        let usage = self.usage();
        let listed = self.listed();
        let mut pages = Vec::new();
        for lane in &self.lanes {
            let mut state = lane.lock();
            // By pool, key and start.
            let mut found: BTreeMap<(usize, u32, u64), PageSnapshot> = BTreeMap::new();
            for (position, &pool) in listed.iter().enumerate() {
                let instance = &mut state.pools[pool];
                let spans = instance.pool.as_virtual().map(|range| range.spans());
                for (key, page) in instance.pages.iter() {
                    for &(offset, end) in spans.as_deref().unwrap_or(&[(0, page.size)]) {
                        let page = PageSnapshot {
                            id: page.id,
                            pool: position,
                            stream: lane.index,
                            offset,
                            size: end - offset,
                            blocks: Vec::new(),
                        };
                        found.insert((pool, key, offset), page);
                    }
                }
            }
            for (slot, data) in state.slots.taken() {
                let (pool, block) = (usize::from(data.pool), data.block);
                let whole =
                    || alloc::vec![Hole { node: 0, offset: block.offset, size: block.size }];
                for home in state.pools[pool]
                    .pool
                    .as_virtual()
                    .map_or_else(whole, |range| range.homes_of(&block))
                {
                    let Some((_, page)) = found
                        .range_mut((pool, block.page, 0)..=(pool, block.page, home.offset))
                        .next_back()
                    else {
                        continue;
                    };
                    page.blocks.push(BlockSnapshot {
                        id: slot.id(),
                        offset: home.offset - page.offset,
                        size: home.size,
                        requested: slot.len(),
                        label: state.labels.text(data.label).map(|text| text.to_string()),
                        other_streams: state.holds.other_streams(slot),
                        pending: data.flags & RETURNED != 0,
                    });
                }
            }
            pages.extend(found.into_values());
        }
        pages.iter_mut().for_each(|page| page.blocks.sort_by_key(|block| block.offset));
        Snapshot { version: Snapshot::VERSION, usage, pages }
    }
}
