//! Says where the bytes are: usage, labels and the report on running out.

use alloc::collections::BTreeMap;
use alloc::string::{String, ToString};
use alloc::vec::Vec;

use super::{ADOPTED, Central, GROWABLE};
use crate::error::OutOfMemory;
use crate::manager::lane::Level;
use crate::storage::{ComputeStorage, MemoryKind};
use crate::usage::{Activity, CachedSize, LabelUsage, MemoryUsage, PoolUsage, Usage};

/// How many labels the report on running out lists.
const TOP_LABELS: usize = 5;

impl<S: ComputeStorage> Central<S> {
    /// The pools that are listed: all that requests are routed to, and the others once used.
    pub(super) fn listed(&self) -> Vec<usize> {
        (0..self.specs.len())
            .filter(|&pool| {
                self.specs[pool].plan.is_some()
                    || self.lanes.iter().any(|lane| lane.lock().pools[pool].reserves > 0)
            })
            .collect()
    }

    pub(crate) fn usage(&mut self) -> MemoryUsage {
        self.sample();
        let listed = self.listed();
        let pools = listed.iter().map(|&pool| {
            let spec = &self.specs[pool];
            let name = match pool {
                ADOPTED => "adopted",
                GROWABLE => "growable",
                _ => spec.strategy.name(),
            };
            let (name, up_to, kind, lifetime) = (
                name.to_string(),
                Some(spec.up_to).filter(|&up_to| up_to != u64::MAX),
                spec.kind,
                spec.lifetime,
            );
            let usage = self.usage_of(&[pool], spec.peak, spec.peak_reserved);
            PoolUsage { name, up_to, kind, lifetime, usage }
        });
        let pools = pools.collect();
        let (mut splits, mut merges) = (0, 0);
        for lane in &self.lanes {
            for (split, merged) in
                lane.lock().pools.iter().map(|instance| instance.pool.splits_and_merges())
            {
                (splits, merges) = (splits + split, merges + merged);
            }
        }
        let total = self.usage_of(&listed, self.gauge.peak, self.peak_reserved);
        MemoryUsage {
            total,
            pools,
            limit: self.limit,
            activity: Activity { splits, merges, ..self.activity },
        }
    }

    fn usage_of(&mut self, pools: &[usize], peak: Level, peak_bytes_reserved: u64) -> Usage {
        let mut usage = Usage {
            peak_number_allocs: peak.count,
            peak_bytes_in_use: peak.bytes,
            peak_bytes_padding: peak.padding,
            peak_bytes_reserved,
            ..Usage::default()
        };
        let mut sizes: BTreeMap<u64, u64> = BTreeMap::new();
        for &pool in pools {
            usage.bytes_reserved += self.specs[pool].reserved;
            usage.bytes_pending += self.specs[pool].leaving;
            for lane in 0..self.lanes.len() {
                let state = self.lanes[lane].lock();
                let instance = &state.pools[pool];
                let now = instance.gauge.now;
                usage.number_allocs += now.count;
                usage.bytes_in_use += now.bytes;
                usage.bytes_padding += now.padding;
                usage.bytes_pending += instance.pending;
                usage.hits += instance.reserves - instance.misses;
                usage.misses += instance.misses;
                usage.returns += instance.reserves - now.count;
                drop(state);
                self.visit_idle(lane, pool, |idle| {
                    if idle.preallocated {
                        usage.bytes_preallocated += idle.size;
                    } else {
                        *sizes.entry(idle.size).or_default() += 1;
                    }
                    true
                });
            }
        }
        usage.bytes_cached = sizes.iter().map(|(size, count)| size * count).sum();
        usage.cached_pages = sizes.values().sum();
        usage.cached_by_size =
            sizes.into_iter().map(|(size, count)| CachedSize { size, count }).collect();
        usage
    }

    pub(crate) fn reset_peaks(&mut self) {
        self.sample();
        (self.gauge.peak, self.peak_reserved) = (self.gauge.now, self.reserved);
        self.specs
            .iter_mut()
            .for_each(|spec| (spec.peak, spec.peak_reserved) = (spec.interval.now, spec.reserved));
    }

    /// What is live, by label, largest first.
    pub(crate) fn labels(&self) -> Vec<LabelUsage> {
        let mut sums: BTreeMap<Option<String>, (u64, u64)> = BTreeMap::new();
        for lane in &self.lanes {
            let state = lane.lock();
            let mut rest = (state.gauge.now.count, state.gauge.now.bytes);
            let mut add = |label: Option<&str>, (count, bytes): (u64, u64)| {
                let sum = sums.entry(label.map(String::from)).or_default();
                *sum = (sum.0 + count, sum.1 + bytes);
            };
            for label in state.labels.entries.iter().filter(|label| label.count > 0) {
                add(Some(&label.text), (label.count, label.bytes));
                rest = (rest.0 - label.count, rest.1 - label.bytes);
            }
            add(None, rest);
        }
        let usage = |(label, (number_allocs, bytes_in_use))| LabelUsage {
            label,
            number_allocs,
            bytes_in_use,
        };
        let mut labels: Vec<_> =
            sums.into_iter().map(usage).filter(|label| label.number_allocs > 0).collect();
        labels.sort_by_key(|label| core::cmp::Reverse(label.bytes_in_use));
        labels
    }

    pub(crate) fn out_of_memory(
        &mut self,
        requested: u64,
        kind: MemoryKind,
        refused_by_storage: bool,
    ) -> OutOfMemory {
        let usage = self.usage_of(&self.listed(), Level::default(), 0);
        let hole = |lane: usize| {
            self.lanes[lane]
                .lock()
                .pools
                .iter()
                .map(|instance| instance.pool.get().largest_free_range())
                .max()
        };
        let largest_page = usage.cached_by_size.last().map_or(0, |cached| cached.size);
        OutOfMemory {
            requested,
            limit: self.limit,
            capacity: self.storage.limits(kind).ok().and_then(|limits| limits.capacity),
            refused_by_storage,
            bytes_reserved: usage.bytes_reserved,
            bytes_in_use: usage.bytes_in_use,
            bytes_padding: usage.bytes_padding,
            number_allocs: usage.number_allocs,
            bytes_cached: usage.bytes_cached + usage.bytes_preallocated,
            bytes_pending: usage.bytes_pending,
            largest_free_range: (0..self.lanes.len()).filter_map(hole).fold(largest_page, u64::max),
            labels: self.labels().into_iter().take(TOP_LABELS).collect(),
        }
    }
}
