//! The storage, with the accounts of what the backings take from it.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::vec::Vec;

use super::mapping_table::Mappings;
use super::room::Room;
use super::spill::Spill;
use crate::budget::Budget;
use crate::counters::Activity;
use crate::error::Error;
use crate::fences::Point;
use crate::storage::{ComputeStorage, Limits, MemoryKind, PageId, StorageError};
use crate::stream::PageEntry;
use crate::sync::Arc;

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

/// An evicted page, frame or stitch. Its backing releases it once `points` have passed.
#[derive(Debug)]
pub(crate) struct Departure {
    pub(crate) pool: usize,
    pub(crate) ticket: u32,
    pub(crate) points: Vec<Point>,
}

/// Work that runs the caller's code, and so is put off until the central lock is dropped.
#[derive(Default)]
pub(crate) struct Notices {
    pub(crate) released: Vec<PageId>,
    /// The owners of adopted memory, to be dropped.
    pub(crate) owners: Vec<Box<dyn Send>>,
    /// For the logger.
    pub(crate) records: Vec<alloc::string::String>,
    /// The size of the manager's first request that has spilled, for a warning.
    pub(crate) first_spill: Option<u64>,
}

pub(crate) struct Device<S: ComputeStorage> {
    pub(crate) storage: Arc<S>,
    pub(crate) budget: Budget,
    pub(crate) spill: Spill,
    pub(crate) activity: Activity,
    pub(super) mappings: Mappings<S::Page>,
    pub(super) room: Room,
    /// The number of pages released and frames unmapped so far.
    pub(crate) removals: u64,
    /// The storage's overhead, if that is why the last page was refused, and otherwise zero.
    pub(crate) refused_overhead: u64,
    last_page_id: u64,
    departures: VecDeque<Departure>,
    pub(crate) notices: Notices,
}

impl<S: ComputeStorage> Device<S> {
    pub(crate) fn new(storage: Arc<S>, limit: Option<u64>) -> Self {
        Self {
            storage,
            budget: Budget::new(limit),
            spill: Spill::default(),
            activity: Activity::default(),
            mappings: Mappings::default(),
            room: Room::default(),
            removals: 0,
            refused_overhead: 0,
            last_page_id: 0,
            departures: VecDeque::new(),
            notices: Notices::default(),
        }
    }

    pub(super) fn next_page_id(&mut self) -> PageId {
        self.last_page_id += 1;
        PageId(self.last_page_id)
    }

    /// Describes a resource as a page for a lane.
    pub(super) fn entry(
        &self,
        id: PageId,
        size: u64,
        resource: S::Resource,
        ticket: u32,
    ) -> PageEntry<S::Resource> {
        let address = self.storage.address(&resource);
        PageEntry::new(id, size, resource, address, ticket)
    }

    /// Creates a page or frame for `pool` within the budget, and counts it.
    pub(super) fn acquire(
        &mut self,
        pool: usize,
        kind: MemoryKind,
        size: u64,
        create: impl FnOnce(&S) -> Result<S::Page, StorageError>,
    ) -> Result<S::Page, Refusal> {
        self.refused_overhead = 0;
        if size > self.budget.room() {
            return Err(Refusal::Limit);
        } else if self.room_within_margin(pool, kind).is_some_and(|room| size > room) {
            return Err(Refusal::Storage);
        }
        let created = create(&self.storage);
        let was_refused = matches!(created, Err(StorageError::OutOfMemory));
        self.room.note_creation(kind, self.budget.total().reserved + size, was_refused);
        let page = created?;
        self.activity.pages_created += 1;
        if self.budget.limit().is_some() {
            let (reserved, allowed) =
                (self.budget.total().reserved + size, self.budget.room() - size);
            let overhead = self.storage.overhead(kind, reserved, allowed);
            if overhead > allowed {
                self.refused_overhead = overhead;
                self.storage.release(page);
                self.activity.pages_released += 1;
                return Err(Refusal::Limit);
            }
        }
        self.budget.add(pool, size);
        Ok(page)
    }

    /// Releases what `acquire` created.
    pub(super) fn release(&mut self, pool: usize, size: u64, page: S::Page) {
        self.storage.release(page);
        self.budget.remove(pool, size);
        self.activity.pages_released += 1;
        self.removals += 1;
    }

    /// The storage calls so far that have released or unmapped something.
    pub(crate) fn removals(&self) -> u64 {
        self.removals
    }

    /// Announces a departure, and counts its `bytes` as leaving.
    pub(super) fn depart(&mut self, pool: usize, ticket: u32, bytes: u64, points: Vec<Point>) {
        self.budget.start_leaving(pool, bytes);
        self.departures.push_back(Departure { pool, ticket, points });
    }

    pub(crate) fn next_departure(&mut self) -> Option<Departure> {
        self.departures.pop_front()
    }

    pub(crate) fn take_notices(&mut self) -> Option<Notices> {
        let Notices { released, records, first_spill, .. } = &self.notices;
        let any = !released.is_empty() || !records.is_empty() || first_spill.is_some();
        any.then(|| core::mem::take(&mut self.notices))
    }
}

/// How much more memory the device can give.
impl<S: ComputeStorage> Device<S> {
    /// Asks the storage how much memory of `kind` is free, and updates the estimate that
    /// [`most`](Self::most) returns.
    pub(crate) fn survey(&mut self, kind: MemoryKind) {
        let reserved = self.budget.total().reserved;
        let told = self.storage.free_memory(kind).map(|free| free.saturating_add(reserved));
        let refused = self.room.refused.filter(|(refused, _)| *refused == kind);
        let capacity = || self.storage.limits(kind).ok()?.capacity;
        self.room.is_told = told.is_some();
        self.room.most = told.or(refused.map(|(_, at)| at)).or_else(capacity);
    }

    /// Whether the storage said what it has free, at the last survey.
    pub(super) fn tells_room(&self) -> bool {
        self.room.is_told
    }

    /// The most bytes that can be reserved, going by the limit and the last survey of the device.
    pub(crate) fn most(&self) -> u64 {
        self.room.most.into_iter().chain(self.budget.limit()).fold(u64::MAX, u64::min)
    }

    /// The part of [`most`](Self::most) that is not reserved yet.
    pub(crate) fn room(&self) -> u64 {
        self.most().saturating_sub(self.budget.total().reserved)
    }

    /// The bytes that `pool` may still take of the device, if it has to leave a margin there.
    pub(super) fn room_within_margin(&self, pool: usize, kind: MemoryKind) -> Option<u64> {
        let margin = Some(self.spill.margin(pool)).filter(|&margin| margin > 0)?;
        Some(self.storage.free_memory(kind)?.saturating_sub(margin))
    }

    /// Whether the device certainly has no room for `bytes` more. A storage may report less free
    /// memory than it has, so this confirms by trying to create one frame of that size. That is
    /// cheaper than creating many small frames until one fails.
    pub(crate) fn lacks(&self, kind: MemoryKind, limits: &Limits, bytes: u64) -> bool {
        if self.storage.free_memory(kind).is_none_or(|free| bytes <= free) {
            return false;
        }
        // The trial uses only a frame, because releasing a plain page may block on the device.
        let size = limits.granularity.and_then(|granule| bytes.checked_next_multiple_of(granule));
        size.filter(|&size| size <= limits.max_page_size).is_some_and(|size| {
            let trial = self.storage.create_frame(kind, size);
            trial.map(|frame| self.storage.release(frame)) == Err(StorageError::OutOfMemory)
        })
    }
}
