//! The state that all streams of a device share, behind the one lock that may be held across a
//! storage call.

mod addresses;
mod arena;
mod borrow;
mod caps;
mod cleanup;
mod compact;
mod frame_sizes;
mod frames;
mod governor;
mod growable;
mod idle;
mod pages;
mod report;
mod retire;
mod routes;
mod snapshot;
mod stitch;
mod streams;
mod timeline;
mod validate;

use alloc::boxed::Box;
use alloc::vec::Vec;

pub(super) use self::borrow::Urgency;
pub(super) use self::compact::Round;
use self::governor::Governor;
use self::routes::Spec;
pub(super) use self::routes::{ADOPTED, GROWABLE};
pub(super) use self::streams::MAX_STREAMS;
use self::timeline::Timeline;
use super::lane::slot::SlotRef;
use super::lane::{Ask, Gauge, Lane, Route};
use crate::config::{Clock, Plan, PoolPlan};
use crate::error::Error;
use crate::slab::Slab;
use crate::storage::{ComputeStorage, PageId, StorageError};
use crate::sync::Arc;
use crate::usage::Activity;

pub(crate) struct Central<S: ComputeStorage> {
    storage: Arc<S>,
    plans: Vec<PoolPlan>,
    routes: Vec<Route>,
    /// One for each pool, kind and lifetime. Every lane has an instance of each, at the same index.
    specs: Vec<Spec<S>>,
    pub(super) lanes: Vec<Arc<Lane<S>>>,
    /// One for each lane.
    timelines: Vec<Timeline<S>>,
    growables: Slab<growable::Strip<S>>,
    pub(super) limit: Option<u64>,
    max_cached: Option<u64>,
    /// Bytes held from the storage.
    pub(super) reserved: u64,
    peak_reserved: u64,
    /// Bytes of `reserved` that have left their pools, and wait to be released.
    pub(super) leaving: u64,
    /// Live memory at the last sample, and its peak over all time.
    gauge: Gauge,
    /// Reserves on all lanes, at the last sample.
    reserves: u64,
    governor: Governor,
    clock: Option<Clock>,
    /// Graph captures in progress. During one, no fence is touched and nothing is released.
    pub(super) captures: u32,
    /// The manager is gone, so nothing is cached any more.
    pub(super) closed: bool,
    pub(super) activity: Activity,
    last_page_id: u64,
    failure: Option<StorageError>,
    /// For after the lock is dropped: pages to announce as released, and owners to drop.
    pub(super) released: Vec<PageId>,
    pub(super) orphans: Vec<Box<dyn Send>>,
}

/// Why memory could not be had.
#[derive(Debug)]
pub(crate) enum Refusal {
    Limit,
    Storage,
    /// Freeing memory would not help.
    Fatal(Error),
}

impl From<StorageError> for Refusal {
    fn from(error: StorageError) -> Self {
        if error == StorageError::OutOfMemory { Self::Storage } else { Self::Fatal(error.into()) }
    }
}

/// Calls `grow` as it prefers and, if that is refused when `pressed`, frugally. Rounding up is given up
/// last, since a page of an odd size is seldom reused.
pub(crate) fn frugally_if_refused<T>(
    pressed: bool,
    mut grow: impl FnMut(bool) -> Result<T, Refusal>,
) -> Result<T, Refusal> {
    match grow(false) {
        Err(Refusal::Limit | Refusal::Storage) if pressed => grow(true),
        outcome => outcome,
    }
}

/// What a lane's own memory can do for a request.
pub(crate) enum Outcome<S: ComputeStorage> {
    Served(SlotRef<S>),
    /// Serving it would grow the footprint by this many bytes.
    Lacks(u64),
}

impl<S: ComputeStorage> Central<S> {
    pub(super) fn new(storage: Arc<S>, plan: Plan, clock: Option<Clock>) -> Self {
        Self {
            storage,
            plans: plan.pools,
            routes: Vec::new(),
            specs: Vec::new(),
            lanes: Vec::new(),
            timelines: Vec::new(),
            growables: Slab::default(),
            limit: plan.limit,
            max_cached: plan.max_cached,
            reserved: 0,
            peak_reserved: 0,
            leaving: 0,
            gauge: Gauge::default(),
            reserves: 0,
            governor: Governor::default(),
            clock,
            captures: 0,
            closed: false,
            activity: Activity::default(),
            last_page_id: 0,
            failure: None,
            released: Vec::new(),
            orphans: Vec::new(),
        }
    }

    /// Serves a request from what its lane has now, growing only tables.
    pub(super) fn place(&mut self, ask: &Ask<'_>) -> Result<Option<SlotRef<S>>, Refusal> {
        let lane = &self.lanes[ask.lane];
        let mut state = lane.lock();
        let slot = state.place(ask, Some(lane));
        match state.pools[ask.pool].pool.failure() {
            Some(why) if slot.is_none() => {
                Err(Refusal::Fatal(Error::PoolFailed { cause: why.into() }))
            }
            _ => Ok(slot),
        }
    }

    /// Like `place`, and stitches if the pool can. The footprint does not grow.
    pub(super) fn serve(&mut self, ask: &Ask<'_>, frugal: bool) -> Result<Outcome<S>, Refusal> {
        match self.place(ask)? {
            Some(slot) => Ok(Outcome::Served(slot)),
            None if self.specs[ask.pool].is_virtual() => self.stitch(ask, frugal),
            None => Ok(Outcome::Lacks(self.need(ask).size)),
        }
    }

    /// Serves a request, growing if it must: by what the pool prefers or, if `frugal`, by the least.
    pub(super) fn serve_or_grow(
        &mut self,
        ask: &Ask<'_>,
        frugal: bool,
    ) -> Result<SlotRef<S>, Refusal> {
        loop {
            match self.serve(ask, frugal)? {
                Outcome::Served(slot) => return Ok(slot),
                Outcome::Lacks(bytes) if self.specs[ask.pool].is_virtual() => {
                    self.add_frames(ask.lane, ask.pool, bytes, frugal, false)?
                }
                Outcome::Lacks(_) => return self.add_page_for(ask, frugal),
            }
        }
    }

    fn next_page_id(&mut self) -> PageId {
        self.last_page_id += 1;
        PageId(self.last_page_id)
    }

    /// The bytes that the limit still allows.
    pub(super) fn room(&self) -> u64 {
        self.limit.unwrap_or(u64::MAX).saturating_sub(self.reserved)
    }

    /// Creates a page or frame for `pool` within the budget, and counts it.
    fn acquire(
        &mut self,
        pool: usize,
        size: u64,
        create: impl FnOnce(&S) -> Result<S::Page, StorageError>,
    ) -> Result<S::Page, Refusal> {
        if size > self.room() {
            return Err(Refusal::Limit);
        }
        let page = create(&self.storage)?;
        self.reserved += size;
        self.peak_reserved = self.peak_reserved.max(self.reserved);
        self.activity.pages_created += 1;
        let spec = &mut self.specs[pool];
        spec.reserved += size;
        spec.peak_reserved = spec.peak_reserved.max(spec.reserved);
        spec.schedule.note_growth();
        Ok(page)
    }

    /// Releases what `acquire` created.
    fn relinquish(&mut self, pool: usize, size: u64, page: S::Page) {
        self.storage.release(page);
        self.reserved -= size;
        self.specs[pool].reserved -= size;
        self.activity.pages_released += 1;
    }

    /// Brings the totals up to date with the lanes. It is called before memory moves or grows, so
    /// between two samples the lanes' peaks add up to no more than was reserved.
    pub(super) fn sample(&mut self) {
        let mut total = Gauge::default();
        let (mut reserves, mut tick) = (0, 0);
        self.specs.iter_mut().for_each(|spec| spec.interval = Gauge::default());
        for lane in &self.lanes {
            let mut state = lane.lock();
            state.gauge.sample_into(&mut total);
            state
                .pools
                .iter_mut()
                .zip(&mut self.specs)
                .for_each(|(instance, spec)| instance.gauge.sample_into(&mut spec.interval));
            (reserves, tick) = (reserves + state.reserves, tick.max(state.tick));
        }
        // Level ticks let the ages of pages be compared across lanes.
        for lane in self.lanes.iter().filter(|_| self.lanes.len() > 1) {
            let mut state = lane.lock();
            state.tick = state.tick.max(tick);
        }
        self.specs
            .iter_mut()
            .for_each(|spec| spec.peak = spec.peak.zip(spec.interval.peak, u64::max));
        self.gauge = Gauge { now: total.now, peak: self.gauge.peak.zip(total.peak, u64::max) };
        self.reserves = reserves;
        self.governor.observe(total.peak.bytes);
    }
}
