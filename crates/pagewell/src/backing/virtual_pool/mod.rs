//! The virtual pool's memory: frames in one address range, the *arena*, which all lanes share.
//!
//! ```text
//! |<-------- homes -------->|<------------- stitches ------------->|
//! [ f0 | f1 | f2 | f3 | f4 ]    [ f1 | f3 | f4 ]   [ f4 | f0 ]
//! ```
//!
//! Each frame is mapped at its home for life, and in any number of stitches. The [`Range`] records which bytes
//! of the homes are free, and who may use them. They pass between lanes with no storage call, and need not be
//! whole frames.

mod frames;
mod growth;
mod plan;
mod release;
mod serve;
mod stitches;
#[cfg(test)]
mod tests;

use alloc::string::String;
use alloc::vec::Vec;

use self::frames::Frames;
use self::release::Leaving;
pub(super) use self::serve::Plan;
use self::stitches::Stitches;
use super::{
    Backing, Cached, Device, Idle, LaneSet, Means, Offer, Outcome, Refusal, Search, Span, Spec,
    offer,
};
use crate::fences::Point;
use crate::pool::{AnyPool, Block, Hole, Range, RangeHandle, SharedRange};
use crate::slab::Slab;
use crate::storage::{ComputeStorage, Limits, PageId, StorageError};
use crate::stream::{Ask, Instance, Lanes, PageEntry, Tally};
use crate::sync::{Arc, ShortLock};

/// The most that a pool can hold.
pub(super) fn span(limits: &Limits) -> u64 {
    limits.capacity.unwrap_or(1 << 38).min(1 << 44)
}

pub(super) struct Arena<S: ComputeStorage> {
    /// The storage's address range. It exists while there is a frame.
    addresses: Option<PageId>,
    spec: Spec,
    lanes: Arc<Lanes<S::Resource>>,
    range: SharedRange,
    frames: Frames,
    stitches: Stitches,
    /// The lanes that have the address range as their page.
    members: LaneSet,
    /// By ticket.
    leaving: Slab<Leaving>,
    /// The result of the last search for runs. It is kept so that the next one does not allocate.
    runs: Vec<Hole>,
}

impl<S: ComputeStorage> Arena<S> {
    pub(super) fn new(spec: Spec, lanes: Arc<Lanes<S::Resource>>) -> Self {
        Self {
            addresses: None,
            range: Arc::new(ShortLock::new(Range::new(spec.granule(), spec.frame_size()))),
            spec,
            lanes,
            frames: Frames::default(),
            stitches: Stitches::default(),
            members: LaneSet::default(),
            leaving: Slab::default(),
            runs: Vec::new(),
        }
    }

    /// Gives a lane the address range as its page, unless it has it or there is none.
    fn admit(&mut self, device: &Device<S>, lane: u32) {
        if let Some(id) = self.addresses.filter(|_| !self.members.contains(lane)) {
            let page = device.entry(id, 0, device.resolve_range(id), 0);
            self.lanes[lane].lock().stock.instance_mut(self.spec.number).set_range(Some(page));
            self.members.insert(lane);
        }
    }
}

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
        let plan = match means {
            Means::Reuse { .. } => self.plan_reuse(ask, search.reach)?,
            Means::Rearrange => self.plan_stitch(ask, search.reach)?,
            _ => Plan::Grow(self.plan_growth(device, ask, means, search.reach)?),
        };
        let (growth, maps) = match &plan {
            Plan::Grow(growth) => (growth.bytes, 0),
            Plan::NewStitch(pieces) => (0, self.frames.behind(pieces).count() as u64),
            Plan::Plain(_) | Plan::Mapped { .. } => (0, 0),
        };
        Some(Offer { growth, is_regrowth: true, maps, plan: offer::Plan::Frames(plan) })
    }

    fn accept(
        &mut self,
        device: &mut Device<S>,
        ask: &Ask<'_>,
        offer: Offer,
        order: &mut dyn FnMut(Point) -> bool,
    ) -> Result<Outcome<S::Resource>, Refusal> {
        let offer::Plan::Frames(plan) = offer.plan else { return Ok(Outcome::Gone) };
        self.carry_out(device, ask, plan, order)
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
