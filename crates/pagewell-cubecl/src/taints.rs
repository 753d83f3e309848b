//! Taints, which mark the bytes that a failed launch should have written.

use std::collections::BTreeMap;
use std::ops::Range;

use cubecl_server::memory_management::{
    ErrorGraph, FailureId, ManagedMemoryBinding, ManagedMemoryId, Taint, WeakMemoryBinding,
};

/// The taints of one stream's allocations. It is empty unless a launch has failed.
#[derive(Default)]
pub(crate) struct Taints(BTreeMap<ManagedMemoryId, (WeakMemoryBinding, Taint)>);

impl Taints {
    pub(crate) fn failure(
        &self,
        binding: &ManagedMemoryBinding,
        range: Range<u64>,
    ) -> Option<FailureId> {
        self.0.get(&binding.id())?.1.failure(&range)
    }

    pub(crate) fn taint(
        &mut self,
        binding: &ManagedMemoryBinding,
        range: Range<u64>,
        failure: FailureId,
        failures: &mut ErrorGraph,
    ) {
        if binding.descriptor().owner().is_some() {
            let clean = || (binding.downgrade(), Taint::default());
            self.0.entry(binding.id()).or_insert_with(clean).1.taint(range, failure, failures);
        }
    }

    pub(crate) fn written(
        &mut self,
        binding: &ManagedMemoryBinding,
        range: Range<u64>,
        failures: &mut ErrorGraph,
    ) {
        if let Some((_, taint)) = self.0.get_mut(&binding.id()) {
            taint.written(range, failures);
            if taint.is_clean() {
                self.0.remove(&binding.id());
            }
        }
    }

    /// Clears the taints of the allocations that have been dropped.
    pub(crate) fn forget_dropped(&mut self, failures: &mut ErrorGraph) {
        let dropped = self.0.extract_if(.., |_, (allocation, _)| !allocation.is_alive());
        dropped.for_each(|(_, (_, mut taint))| taint.clear(failures));
    }
}
