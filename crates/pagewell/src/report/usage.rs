//! Usage, labels and the report on running out.

use alloc::collections::BTreeMap;
use alloc::string::{String, ToString};
use alloc::vec::Vec;

use super::View;
use crate::backing::Spec;
use crate::counters::{CachedSize, LabelUsage, MemoryUsage, PoolUsage, Usage};
use crate::error::{CompactionOutlook, Occasion, OutOfMemory};
use crate::storage::{ComputeStorage, MemoryKind};

/// How many labels, and how many sizes, the report on running out lists.
const TOP_LABELS: usize = 5;

impl<S: ComputeStorage> View<'_, S> {
    /// The pools that are listed: all that requests are routed to, and the others once used.
    pub(super) fn listed(&self) -> impl Iterator<Item = &Spec> {
        let used = |spec: &Spec| self.census.tally(Some(spec.number)).reserves > 0;
        self.pools
            .specs()
            .iter()
            .filter(move |spec| spec.plan.is_some() && spec.stands_in_for.is_none() || used(spec))
    }

    fn numbers(&self, pool: Option<usize>) -> core::ops::Range<usize> {
        pool.map_or(0..self.pools.specs().len(), |pool| pool..pool + 1)
    }

    /// The counters of a pool or, with `None`, of all, but for `cached_by_size`. No page is read.
    pub(crate) fn counters(&self, pool: Option<usize>) -> Usage {
        let (tally, peak) = (self.census.tally(pool), self.census.peak(pool));
        let account =
            pool.map_or(self.device.budget.total(), |pool| self.device.budget.account(pool));
        let mut usage = Usage {
            number_allocs: tally.live.count,
            bytes_in_use: tally.live.bytes,
            bytes_padding: tally.live.padding,
            bytes_reserved: account.reserved - account.asleep,
            bytes_asleep: account.asleep,
            bytes_spilled: account.spilled,
            peak_bytes_spilled: account.peak_spilled,
            pages: account.pages,
            peak_number_allocs: peak.count,
            peak_bytes_in_use: peak.bytes.min(account.peak + account.peak_spilled),
            peak_bytes_padding: peak.padding,
            peak_bytes_reserved: account.peak,
            bytes_pending: tally.pending + account.leaving,
            hits: tally.reserves - tally.misses,
            misses: tally.misses,
            returns: tally.frees(),
            ..Usage::default()
        };
        for pool in self.numbers(pool) {
            let cached = self.pools.backing(pool).cached(self.census.tally(Some(pool)));
            usage.bytes_spilled -= self.pools.backing(pool).unused_host_bytes();
            usage.bytes_cached += cached.bytes;
            usage.cached_pages += cached.pages;
            usage.bytes_preallocated += cached.preallocated_bytes;
        }
        usage
    }

    fn usage_of(&self, pool: Option<usize>) -> Usage {
        let mut sizes: BTreeMap<u64, u64> = BTreeMap::new();
        for pool in self.numbers(pool) {
            self.pools.backing(pool).visit_cached(&mut |size| *sizes.entry(size).or_default() += 1);
        }
        let cached_by_size =
            sizes.into_iter().map(|(size, count)| CachedSize { size, count }).collect();
        Usage { cached_by_size, ..self.counters(pool) }
    }

    pub(crate) fn usage(&self) -> MemoryUsage {
        let pools = self.listed().map(|spec| PoolUsage {
            name: spec.name().to_string(),
            up_to: Some(spec.up_to).filter(|&up_to| up_to != u64::MAX),
            kind: spec.kind,
            kind_name: spec.limits.kind_names.name(spec.kind),
            lifetime: spec.lifetime,
            usage: self.usage_of(Some(spec.number)),
        });
        let mut activity = self.activity;
        let mut add = |(splits, merges): (u64, u64)| {
            activity.splits += splits;
            activity.merges += merges;
        };
        self.numbers(None).for_each(|pool| add(self.pools.backing(pool).splits_and_merges()));
        for lane in self.lanes.iter() {
            lane.lock_untracked()
                .stock
                .instances()
                .for_each(|(_, it)| add(it.pool.splits_and_merges()));
        }
        MemoryUsage {
            total: self.usage_of(None),
            pools: pools.collect(),
            limit: self.device.budget.limit(),
            activity,
            bytes_on_host: self.device.bytes_on_host(),
            mapping_refusal: self.mapping_refusal.map(ToString::to_string),
        }
    }

    /// What is live, by label, largest first.
    pub(crate) fn labels(&self) -> Vec<LabelUsage> {
        let mut sums: BTreeMap<Option<String>, (u64, u64)> = BTreeMap::new();
        let mut add = |label: Option<&str>, count: u64, bytes: u64| {
            let sum = sums.entry(label.map(String::from)).or_default();
            *sum = (sum.0 + count, sum.1 + bytes);
        };
        for lane in self.lanes.iter() {
            let state = lane.lock_untracked();
            let mut rest = state.ledger.live();
            for (text, count, bytes) in state.ledger.labels() {
                add(Some(text), count, bytes);
                rest.count -= count;
                rest.bytes -= bytes;
            }
            add(None, rest.count, rest.bytes);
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

    /// The sizes whose unlabelled allocations take the most bytes, each with its count.
    fn unlabelled_sizes(&self) -> Vec<(u64, u64)> {
        let mut counts: BTreeMap<u64, u64> = BTreeMap::new();
        for lane in self.lanes.iter() {
            lane.lock_untracked().visit_unlabelled(|len| *counts.entry(len).or_default() += 1);
        }
        let mut sizes: Vec<_> = counts.into_iter().collect();
        sizes.sort_by_key(|&(size, count)| core::cmp::Reverse(size * count));
        sizes.truncate(TOP_LABELS);
        sizes
    }

    pub(crate) fn out_of_memory(
        &self,
        requested: u64,
        kind: MemoryKind,
        refused_by_storage: bool,
    ) -> OutOfMemory {
        let usage = self.usage_of(None);
        let mut largest_free_range = usage.cached_by_size.last().map_or(0, |cached| cached.size);
        for lane in self.lanes.iter() {
            let state = lane.lock_untracked();
            let holes =
                state.stock.instances().map(|(_, instance)| instance.pool.largest_free_range());
            largest_free_range = holes.fold(largest_free_range, u64::max);
        }
        OutOfMemory {
            requested,
            limit: self.device.budget.limit(),
            capacity: self.device.storage.limits(kind).ok().and_then(|limits| limits.capacity),
            bytes_free: self.device.storage.free_memory(kind),
            refused_by_storage,
            bytes_reserved: usage.bytes_reserved,
            bytes_in_use: usage.bytes_in_use,
            bytes_padding: usage.bytes_padding,
            number_allocs: usage.number_allocs,
            bytes_cached: usage.bytes_cached + usage.bytes_preallocated,
            bytes_pending: usage.bytes_pending,
            bytes_spilled: usage.bytes_spilled,
            bytes_overhead: self.device.refused_overhead,
            largest_free_range,
            labels: self.labels().into_iter().take(TOP_LABELS).collect(),
            unlabelled_sizes: self.unlabelled_sizes(),
            places: Vec::new(),
            compaction: CompactionOutlook::DoesNotApply,
            occasion: Occasion::Request,
        }
    }
}
