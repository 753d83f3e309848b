//! Checks that `auto` on a device like CUDA, and any pool with no ceiling, makes neither a stream nor
//! the host wait while there is room.

use std::sync::atomic::Ordering;

use pagewell::MemoryConfiguration;
use pagewell::storage::Limits;

use super::state::Model;
use crate::failure::{Checked, ensure};
use crate::sequence::op::Op;

/// What a configuration promises of a miss.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Promise {
    /// A miss waits rather than grow past the ceiling.
    Ceiling,
    /// A miss adds no wait while there is room.
    NoWait,
    /// Some pools promise `Ceiling` and others `NoWait`, or the model cannot tell whether there is room.
    /// It then checks neither.
    Neither,
}

pub(super) fn is_auto(config: &MemoryConfiguration) -> bool {
    let toml = config.to_toml();
    let says = |line: &str| toml.lines().any(|it| it.starts_with(line));
    says("preset = \"auto\"") || !says("preset") && !says("[[pool]]")
}

pub(super) fn promise(config: &MemoryConfiguration, limits: &Limits) -> Promise {
    let toml = config.to_toml();
    let says = |line: &str| toml.lines().any(|it| it.starts_with(line));
    let is_like_cuda = limits.granularity.is_some() || limits.release_blocks;
    if says("ceiling = \"none\"") {
        // Where pages have a least size, the request does not tell how much room is enough.
        if says("page_size") || says("smallest") { Promise::Neither } else { Promise::NoWait }
    } else if says("ceiling") {
        Promise::Ceiling
    } else if is_auto(config) && is_like_cuda || says("preset = \"virtual\"") {
        Promise::NoWait
    } else if says("type = \"virtual\"") {
        Promise::Neither
    } else {
        Promise::Ceiling
    }
}

impl Model {
    pub(super) fn reserve_and_check_waits(&mut self, op: &Op) -> Checked {
        let waits = |model: &Self| {
            let of_streams =
                model.memory.as_ref().map(|memory| memory.usage().activity.device_waits);
            (model.device.stats().host_waits - model.own_waits.load(Ordering::Relaxed), of_streams)
        };
        let most = self.limit.into_iter().chain(self.limits.capacity).min().unwrap_or(u64::MAX);
        // A pool may round a request up to a page, and grow a second time for it.
        let wanted = op
            .size
            .saturating_add(op.align)
            .saturating_add(self.limits.granularity.unwrap_or(2 << 20));
        let taken = self.device.stats().bytes_reserved + self.margin();
        let has_room = taken.saturating_add(wanted.saturating_mul(4)) <= most;
        // On a device where releasing a page blocks, a request may have to wait despite the room: a
        // cap on the cache can force a release, and an evicted page may still be due for one.
        let is_leaving =
            || self.memory.as_ref().is_some_and(|memory| memory.totals().bytes_pending > 0);
        let must_free = self.limits.release_blocks && (self.max_cached.is_some() || is_leaving());
        if !self.never_waits || !has_room || must_free {
            return self.reserve(op);
        }
        let before = waits(self);
        self.reserve(op)?;
        ensure!(self.faulted() || waits(self) == before, "it added a wait while there was room");
        Ok(())
    }
}
