//! The option `delay_streams`, which makes a use that nobody declared read poison.
//!
//! Say that stream A allocates, stream B reads, and the host frees without declaring B's use. That goes
//! wrong only if A reuses the memory before B has read it. To bring that about, A's allocation delays
//! every other stream, and the poison is queued on A as soon as A could reuse the memory.
//!
//! Delays on both streams would cancel out, so only one stream at a time *leads*, and they take turns.

use alloc::vec::Vec;
use core::time::Duration;
use std::time::Instant;

use super::Checking;
use crate::storage::ComputeStorage;
use crate::storage::StorageError::Unsupported;
use crate::sync::Arc;

/// A delay must outlast the host's way from an allocation to its free, and on to the next one.
const SHORTEST: Duration = Duration::from_millis(50);
const LONGEST: Duration = Duration::from_millis(150);

struct Lead {
    lane: u32,
    /// When the other streams' delays have ended.
    until: Instant,
    /// Another stream has allocated during this lead, and so should have the next.
    is_contested: bool,
}

pub(super) struct Delays {
    random: u64,
    lead: Option<Lead>,
    /// The lane and the id of each freed allocation that is poisoned at its lane's next reserve.
    due: Vec<(u32, u64)>,
}

impl Delays {
    pub(super) fn new(seed: u64) -> Self {
        Self { random: seed, lead: None, due: Vec::new() }
    }

    fn next_delay(&mut self) -> Duration {
        self.random = self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1 << 62 | 1);
        SHORTEST + (LONGEST - SHORTEST).mul_f64((self.random >> 32) as f64 / f64::from(u32::MAX))
    }

    /// Makes `lane` the leader if it may be, and then returns a delay for each of `others` streams.
    fn take_lead(&mut self, lane: u32, others: usize, now: Instant) -> Vec<Duration> {
        if let Some(lead) = &mut self.lead {
            let yields = lead.lane == lane && lead.is_contested;
            if now < lead.until + if yields { SHORTEST } else { Duration::ZERO } {
                lead.is_contested |= lead.lane != lane;
                return Vec::new();
            }
        }
        let delays: Vec<_> = (0..others).map(|_| self.next_delay()).collect();
        let lead = |&longest| Lead { lane, until: now + longest, is_contested: false };
        self.lead = delays.iter().max().map(lead);
        delays
    }
}

impl<S: ComputeStorage> Checking<'_, S> {
    /// Runs `work` on the stream of each lane that has one, unless a graph is being captured or the
    /// manager is asleep. No capture can begin meanwhile.
    fn with_streams(&self, work: impl FnOnce(&[(u32, Arc<S::Stream>)])) {
        let Some(_no_capture) = self.shared.copying.try_lock() else { return };
        let central = self.shared.lock();
        let stream = |lane| Some((lane, central.fences.stream(lane)?.clone()));
        let streams: Vec<_> = (0..central.lane_count()).filter_map(stream).collect();
        let may_work = !central.fences.in_capture() && !central.sleep.is_asleep();
        drop(central);
        if may_work {
            work(&streams);
        }
    }

    /// Called when `lane` has allocated.
    pub(super) fn disturb_streams(&self, lane: u32) {
        let due = |&mut (own, _): &mut (u32, u64)| own == lane;
        let due: Vec<_> = self.checker.watch.lock().delays.due.extract_if(.., due).collect();
        due.into_iter().for_each(|(_, id)| self.poison_early(id));
        self.with_streams(|streams| {
            let others = streams.iter().filter(|(other, _)| *other != lane);
            let (count, now) = (others.clone().count(), Instant::now());
            let delays = self.checker.watch.lock().delays.take_lead(lane, count, now);
            others
                .zip(delays)
                .for_each(|((_, stream), time)| _ = self.inspector.delay(stream, time));
        });
    }

    /// Called at the free of an allocation that has no declared use on another stream. If its stream
    /// allows undeclared uses, a correct program may still order them before its next allocation.
    pub(super) fn poison_as_if_reused(&self, id: u64) {
        let lane = self.checker.watch.lock().entries.get(&id).map(|entry| entry.lane);
        let Some(lane) = lane else { return };
        if self.shared.lock().fences.allows_undeclared_uses(lane) {
            self.checker.watch.lock().delays.due.push((lane, id));
        } else {
            self.poison_early(id);
        }
    }

    fn poison_early(&self, id: u64) {
        let poison = |streams: &[(u32, Arc<S::Stream>)]| {
            let watch = self.checker.watch.lock();
            let entry = watch.entries.get(&id).filter(|entry| !entry.is_held_back)?;
            let range = entry.layout.as_ref()?.inside()?;
            let (_, stream) = streams.iter().find(|(lane, _)| *lane == entry.lane)?;
            drop(watch);
            // SAFETY: the block is freed only under the turn, and only once this poison is done.
            unsafe { self.inspector.poison_on(stream, &range) }.ok()?;
            let fence = self.shared.storage.record_fence(stream).ok().map(Arc::new);
            self.checker.watch.lock().entries.get_mut(&id).map(|entry| entry.early_poison = fence)
        };
        self.in_turn(true, || self.with_streams(|streams| _ = poison(streams)));
    }

    /// Whether no early poison can still reach an allocation. Fences cannot be polled during a capture.
    pub(super) fn is_past_early_poison(&self, id: u64, in_capture: bool, waits: bool) -> bool {
        let fence =
            self.checker.watch.lock().entries.get(&id).and_then(|it| it.early_poison.clone());
        let storage = &self.shared.storage;
        match fence {
            None => true,
            Some(_) if in_capture => false,
            Some(fence) if waits => !matches!(storage.wait_fence(&fence), Err(Unsupported(_))),
            Some(fence) => storage.poll_fence(&fence) != Ok(false),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streams_lead_in_turns_and_by_the_seed() {
        let (mut delays, start) = (Delays::new(7), Instant::now());
        assert_eq!(delays.take_lead(0, 0, start), [], "a lone stream takes no lead");
        let first = delays.take_lead(1, 2, start);
        assert!(first[0] != first[1] && first.iter().all(|it| (SHORTEST..=LONGEST).contains(it)));
        assert_eq!(Delays::new(7).take_lead(1, 2, start), first);
        assert_ne!(Delays::new(8).take_lead(1, 2, start), first);

        let end = start + first[0].max(first[1]);
        let mut leads = |lane, now| !delays.take_lead(lane, 2, now).is_empty();
        assert_eq!([leads(0, start), leads(1, end), leads(0, end)], [false, false, true]);
    }
}
