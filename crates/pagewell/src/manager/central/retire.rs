//! What waits for the device before it is freed, unmapped or released.

use alloc::vec::Vec;
use core::mem::ManuallyDrop;

use super::Central;
use super::timeline::Point;
use crate::manager::lane::slot::SlotRef;
use crate::manager::lane::{Backing, Outgoing, PageEntry};
use crate::storage::{ComputeStorage, StorageError};

pub(super) enum Item<S: ComputeStorage> {
    /// A returned allocation that other streams used.
    Block(SlotRef<S>),
    Page {
        pool: usize,
        page: PageEntry<S>,
    },
    Frame {
        pool: usize,
        home: u64,
    },
    Stitch {
        pool: usize,
        id: u64,
    },
    /// The frames past the end of a growable buffer, unless it has been resized since.
    Surplus {
        strip: u32,
        epoch: u64,
    },
}

pub(super) struct Waiting<S: ComputeStorage> {
    /// It is in the queue of the last one's lane.
    pub(super) points: Vec<Point>,
    item: Item<S>,
}

impl<S: ComputeStorage> Central<S> {
    /// Finishes `item` once every point has passed, which may be now.
    pub(super) fn defer(&mut self, mut points: Vec<Point>, item: Item<S>) {
        points.retain(|&point| !self.passed(point));
        if let Some(waiting) = self.advance(Waiting { points, item }) {
            self.timelines[0].queue.push_back(waiting);
        }
    }

    /// Queues or finishes an item. Returns it if it cannot be finished just now.
    fn advance(&mut self, mut waiting: Waiting<S>) -> Option<Waiting<S>> {
        if let Some(point) = waiting.points.last() {
            self.timelines[point.lane].queue.push_back(waiting);
            return None;
        }
        waiting.item = self.finish(waiting.item).err()?;
        Some(waiting)
    }

    /// Counts a page that has left its pool, and releases it when that is safe.
    pub(super) fn retire_page(&mut self, lane: usize, pool: usize, page: PageEntry<S>) {
        self.count_leaving(pool, page.size);
        self.defer(alloc::vec![Point { lane, tick: page.freed_at }], Item::Page { pool, page });
    }

    pub(super) fn count_leaving(&mut self, pool: usize, size: u64) {
        self.leaving += size;
        self.specs[pool].leaving += size;
    }

    pub(super) fn count_left(&mut self, pool: usize, size: u64) {
        self.leaving -= size;
        self.specs[pool].leaving -= size;
    }

    fn finish(&mut self, item: Item<S>) -> Result<(), Item<S>> {
        let outcome = match item {
            Item::Block(slot) => {
                slot.lane().lock().free_returned(slot);
                return Ok(());
            }
            _ if self.captures > 0 => return Err(item),
            Item::Page { page: PageEntry { backing: Backing::Growable(strip), .. }, .. } => {
                self.release_strip(strip)
            }
            Item::Page { pool, page } => {
                self.count_left(pool, page.size);
                self.released.push(page.id);
                match page.backing {
                    Backing::Page(owned) => self.relinquish(pool, page.size, owned),
                    Backing::Adopted(owner) => self.orphans.push(ManuallyDrop::into_inner(owner)),
                    Backing::Arena | Backing::Growable(_) => {}
                }
                return Ok(());
            }
            Item::Frame { pool, home } => self.release_frame(pool, home),
            Item::Stitch { pool, id } => self.unmap_stitch(pool, id),
            Item::Surplus { strip, epoch } => self.release_surplus(strip, epoch),
        };
        outcome.map_err(|error| {
            self.failure = Some(error);
            item
        })
    }

    /// Collects what the lanes have handed over, and finishes all that no longer waits.
    pub(crate) fn service(&mut self) {
        self.collect();
        let mut stuck = Vec::new();
        for lane in 0..self.timelines.len() {
            while let Some(next) =
                self.timelines[lane].queue.front().map(|waiting| waiting.points.last().copied())
            {
                if next.is_some_and(|point| !self.passed(point)) {
                    break;
                }
                let Some(mut waiting) = self.timelines[lane].queue.pop_front() else { break };
                waiting.points.retain(|&point| !self.passed(point));
                stuck.extend(self.advance(waiting));
            }
        }
        self.timelines[0].queue.extend(stuck);
        // Freed blocks may have emptied pages that cannot be cached.
        self.collect();
    }

    fn collect(&mut self) {
        for lane in 0..self.lanes.len() {
            loop {
                let mut state = self.lanes[lane].lock();
                state.reap_scopes();
                if state.holds.outbox.is_empty() {
                    break;
                }
                let outbox = core::mem::take(&mut state.holds.outbox);
                drop(state);
                for outgoing in outbox {
                    match outgoing {
                        Outgoing::Block { slot, streams } => {
                            self.defer(self.points(streams), Item::Block(slot))
                        }
                        Outgoing::Page { pool, page } => self.retire_page(lane, pool, page),
                    }
                }
            }
        }
    }

    /// Whether polling or waiting for the device could free anything.
    pub(crate) fn awaits_device(&self) -> bool {
        self.captures == 0
            && (self.timelines.iter().any(|timeline| !timeline.queue.is_empty())
                || self.lanes.iter().any(|lane| lane.lock().holds.awaits_encoders()))
    }

    /// Bytes that are freed, but wait for the device or a scope.
    pub(crate) fn pending(&self) -> u64 {
        self.leaving
            + self
                .lanes
                .iter()
                .map(|lane| lane.lock().pools.iter().map(|instance| instance.pending).sum::<u64>())
                .sum::<u64>()
    }

    /// Frees a lane's blocks that other streams still use, by making the lane wait for those
    /// streams on the device. Returns true if it freed any.
    pub(crate) fn overtake(&mut self, lane: usize) -> bool {
        let mut ordered = alloc::vec![0; self.lanes.len()];
        let mut freed = false;
        for other in 0..self.timelines.len() {
            for waiting in core::mem::take(&mut self.timelines[other].queue) {
                let mut follow = |point: &Point| {
                    if ordered[point.lane] < point.tick {
                        ordered[point.lane] = self.follow(lane, *point).unwrap_or(0);
                    }
                    point.tick <= ordered[point.lane]
                };
                match waiting.item {
                    Item::Block(slot)
                        if slot.lane().index as usize == lane
                            && waiting.points.iter().all(&mut follow) =>
                    {
                        slot.lane().lock().free_returned(slot);
                        freed = true;
                    }
                    _ => self.timelines[other].queue.push_back(waiting),
                }
            }
        }
        freed
    }

    /// The failure that last kept something from being unmapped, if there was one since the last
    /// call.
    pub(crate) fn take_failure(&mut self) -> Option<StorageError> {
        self.failure.take()
    }
}
