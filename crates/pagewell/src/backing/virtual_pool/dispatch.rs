//! The arena as a [`Backing`]. Most methods pass the call on to `spill`, `serve`, `growth` or
//! `release`.

use alloc::string::String;
use alloc::vec::Vec;

use super::arena::Arena;
use crate::backing::device::{Device, Refusal};
use crate::backing::idle::{Cached, Idle};
use crate::backing::interface::{Backing, Span};
use crate::backing::offer::{Action, FrameAction, Means, Offer, Outcome, Search};
use crate::fences::Point;
use crate::pool::{AnyPool, Block, Hole, RangeHandle, Reach};
use crate::storage::{ComputeStorage, StorageError};
use crate::stream::{Ask, Instance, PageEntry, Tally};

impl<S: ComputeStorage> Backing<S> for Arena<S> {
    fn shared_instance(&mut self, lane: u32) -> Option<Instance<S::Resource>> {
        let handle = RangeHandle::new(self.range.clone(), lane);
        Some(Instance::new(AnyPool::Virtual(handle), self.spec.limits.alignment))
    }

    fn offer(
        &mut self,
        device: &Device<S>,
        ask: &Ask<'_>,
        means: Means,
        search: &Search<'_>,
    ) -> Option<Offer> {
        let action = match means {
            Means::Reuse { .. } => self.plan_reuse(ask, search.reach)?,
            Means::Rearrange => self.plan_stitch(ask, search.reach)?,
            _ => FrameAction::Grow(self.plan_growth(device, ask, means, search.reach)?),
        };
        let (growth, maps) = match &action {
            FrameAction::Grow(growth) => (growth.bytes, 0),
            FrameAction::NewStitch(pieces) => (0, self.frames.behind(pieces).count() as u64),
            FrameAction::Plain(_) | FrameAction::Mapped { .. } => (0, 0),
        };
        Some(Offer { growth, is_regrowth: true, maps, action: Action::Frames(action) })
    }

    fn accept(
        &mut self,
        device: &mut Device<S>,
        ask: &Ask<'_>,
        offer: Offer,
        order: &mut dyn FnMut(Point) -> bool,
    ) -> Result<Outcome<S::Resource>, Refusal> {
        let Action::Frames(action) = offer.action else { return Ok(Outcome::Gone) };
        self.carry_out(device, ask, action, order)
    }

    fn next_donor(&mut self, _: &Device<S>, ask: &Ask<'_>, polled: &[u32]) -> Option<Point> {
        let (lane, tick) = self.range.lock().next_donor(ask.lane)?;
        Some(Point { lane, tick }).filter(|_| !polled.contains(&lane))
    }

    fn settle(&mut self, device: &mut Device<S>, donor: Point, done: u64) -> bool {
        let moved = self.range.lock().settle(donor.lane, done);
        device.activity.transfers += u64::from(moved);
        moved
    }

    fn uses_all_idle(&self) -> bool {
        true
    }

    fn add_free(
        &mut self,
        device: &mut Device<S>,
        lane: u32,
        bytes: u64,
        preallocated: bool,
    ) -> Result<(), Refusal> {
        self.add_frames(device, lane, self.exact_growth(bytes), preallocated)
    }

    fn offer_host_memory(
        &mut self,
        device: &mut Device<S>,
        ask: &Ask<'_>,
        reach: Reach,
        in_one_piece: bool,
    ) -> Result<(), Refusal> {
        self.supply(device, ask, reach, in_one_piece)
    }

    fn withdraw_host_memory(&mut self) {
        self.range.lock().close_host_frames();
    }

    fn note_moves(&mut self, device: &Device<S>) {
        self.list_host_frames(device);
    }

    fn evict_host_frames(&mut self, device: &mut Device<S>) -> bool {
        let taken = self.range.lock().take_idle_host_frames();
        self.depart_frames(device, taken) > 0
    }

    fn unused_host_bytes(&self) -> u64 {
        self.uncounted_leaving_bytes() + self.range.lock().idle_host_bytes()
    }

    fn unlisted_bytes(&self) -> u64 {
        self.uncounted_leaving_bytes() + self.range.lock().withheld_host_bytes()
    }

    fn oldest_idle(&mut self, wanted: u64, admit: &dyn Fn(&Idle) -> bool) -> Vec<Idle> {
        self.oldest_frames(wanted, admit)
    }

    fn mark(&mut self) -> Vec<Point> {
        self.mark_frames()
    }

    fn evict(&mut self, device: &mut Device<S>, pages: &[Idle]) -> u64 {
        self.evict_frames(device, pages)
    }

    fn evict_mappings(&mut self, device: &mut Device<S>) {
        while self.evict_stitch(device) {}
    }

    fn take_back(&mut self, device: &mut Device<S>, ticket: u32) -> bool {
        self.take_back_frame(device, ticket)
    }

    fn release(&mut self, device: &mut Device<S>, ticket: u32) -> Result<(), StorageError> {
        self.unmap(device, ticket)
    }

    fn cached(&self, _: &Tally) -> Cached {
        let runs = self.range.lock().all_runs();
        self.frames.count_within(&runs)
    }

    fn cached_bound(&self, _: &Tally) -> u64 {
        self.range.lock().free_bytes()
    }

    fn visit_cached(&self, visit: &mut dyn FnMut(u64)) {
        let idle = self.idle_frames().map(|(_, frame)| frame);
        idle.filter(|frame| !frame.preallocated).for_each(|frame| visit(frame.size));
    }

    fn lists(&self, _: &PageEntry<S::Resource>) -> bool {
        false
    }

    fn shared_spans(&self, device: &Device<S>) -> Vec<Span> {
        let Some(id) = self.addresses else { return Vec::new() };
        let base = device.storage.address(&device.resolve_range(id));
        let range = self.range.lock();
        let idle_run = |run: &Hole| {
            let frames = self.frames.slice(self.frames.within(run.offset, run.end()));
            Some((frames.first()?.home, frames.last()?.end()))
        };
        let idle: Vec<(u64, u64)> = range.all_runs().iter().filter_map(idle_run).collect();
        let span = |(Hole { offset, size, .. }, lane)| {
            let near = idle[idle.partition_point(|&(_, end)| end <= offset)..].iter();
            let cached =
                near.take_while(|&&(start, _)| start < offset + size).map(|&(start, end)| {
                    (start.max(offset) - offset, end.min(offset + size) - start.max(offset))
                });
            Span { id, lane, base, offset, size, cached: Some(cached.collect()) }
        };
        range.spans().into_iter().map(span).collect()
    }

    fn splits_and_merges(&self) -> (u64, u64) {
        self.range.lock().splits_and_merges()
    }

    fn validate(&self) -> Result<(), String> {
        self.range.lock().validate()
    }

    fn homes(&self, _: &Instance<S::Resource>, block: &Block) -> Vec<(u64, u64)> {
        self.range.lock().homes_of(block).iter().map(|home| (home.offset, home.size)).collect()
    }
}
