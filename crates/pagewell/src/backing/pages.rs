//! Whole pages from the storage, for every pool but the virtual one.
//!
//! A page belongs to one lane at a time, and an idle page can move to another lane. A lane can also
//! borrow a hole in another lane's page, and use it as a page of its own. Such a *loan* goes back
//! to the lender when it is evicted.

use alloc::boxed::Box;
use alloc::collections::btree_map::Entry;
use alloc::collections::{BTreeMap, BTreeSet};
use alloc::format;
use alloc::vec::Vec;

use super::device::{Device, Refusal};
use super::idle::{Idle, keep_oldest};
use super::interface::Backing;
use super::lane_set::LaneSet;
use super::mapped_page::MappedPage;
use super::offer::{Action, Means, Offer, Outcome, PageAction, Search};
use super::spec::Spec;
use crate::error::Error;
use crate::fences::Point;
use crate::pool::{Block, Need};
use crate::request::Placement;
use crate::size::align_up;
use crate::slab::Slab;
use crate::storage::{ComputeStorage, Sharing, StorageError};
use crate::stream::{Allocation, Ask, Instance, Lanes, PageEntry};
use crate::sync::Arc;

/// More pages than this in one preallocation is a mistake in the configuration.
const MAX_PREALLOCATED: u64 = 1 << 20;
/// A search looks at no more than `SEARCH_LANES` lanes, and `SEARCH_PAGES` idle pages of each, so
/// that its cost is bounded.
const SEARCH_LANES: usize = 64;
const SEARCH_PAGES: usize = 512;
/// The set `Pages::released` is cleared when it reaches this many sizes.
const REMEMBERED_RELEASES: usize = 1 << 12;

/// Where a page came from. A loan is boxed to keep the enum small, since few pages are loans.
enum Origin<P> {
    Storage(P),
    Mapped(MappedPage),
    /// The lender, and the block there.
    Loan(Box<(u32, Block)>),
}

/// What a lane had to spare when it was last looked at.
#[derive(Clone, Copy, Default, PartialEq)]
struct Spare {
    /// When its oldest idle page was freed.
    oldest: Option<u64>,
    largest_hole: u64,
}

pub(super) struct Pages<S: ComputeStorage> {
    /// By ticket.
    origins: Slab<Origin<S::Page>>,
    /// The pages that have departed, by ticket: the lane that each left, and its entry there.
    departed: BTreeMap<u32, (u32, PageEntry<S::Resource>)>,
    spec: Spec,
    lanes: Arc<Lanes<S::Resource>>,
    stale: LaneSet,
    /// By lane.
    spare: Vec<Spare>,
    /// Indexes of `spare`: the lanes that have an idle page, by the age of the oldest, and the
    /// lanes that have a hole, by the size of the largest.
    by_age: BTreeSet<(u64, u32)>,
    by_hole: BTreeSet<(u64, u32)>,
    /// By ticket: the size of the request that the page was created for, or zero.
    made_for: Vec<u64>,
    /// The `made_for` sizes of pages that have been released. Growing for such a size is regrowth.
    released: BTreeSet<u64>,
    /// The bitwise OR of the addresses of the pages created for requests, which gives the alignment
    /// that they have all had.
    address_bits: u64,
}

impl<S: ComputeStorage> Pages<S> {
    pub(super) fn new(spec: Spec, lanes: Arc<Lanes<S::Resource>>) -> Self {
        Self {
            origins: Slab::default(),
            departed: BTreeMap::new(),
            spec,
            lanes,
            stale: LaneSet::default(),
            spare: Vec::new(),
            by_age: BTreeSet::new(),
            by_hole: BTreeSet::new(),
            released: BTreeSet::new(),
            made_for: Vec::new(),
            address_bits: 0,
        }
    }

    fn read_instance<T>(&self, lane: u32, read: impl FnOnce(&Instance<S::Resource>) -> T) -> T {
        read(self.lanes[lane].lock_untracked().stock.instance_mut(self.spec.number))
    }

    /// The bytes that a request needs in a new page. If every page so far has started at a multiple
    /// of the request's alignment, the next one probably will too, so no padding is added.
    fn size_in_new_page(&self, ask: &Ask<'_>) -> u64 {
        let is_aligned = self.address_bits.is_multiple_of(ask.request.align);
        if is_aligned {
            align_up(ask.request.size.max(1), self.spec.limits.alignment)
        } else {
            ask.size
        }
    }

    /// The page that the pool wants for a request, cut down to the largest that the storage and the
    /// limit allow.
    fn need(&self, device: &Device<S>, ask: &Ask<'_>) -> Need {
        let need = self.read_instance(ask.lane, |instance| instance.pool.need(ask.size));
        let size = need.size.min(self.spec.largest_page(device.budget.limit())).max(ask.size);
        let size = align_up(size, self.spec.limits.alignment);
        Need { size, largest: need.largest.max(size), ..need }
    }

    /// Finds the smallest idle page of another lane that suits a request. Lanes are searched oldest
    /// first, and the search stops at a page that is no larger than a new one would be.
    fn find_idle(
        &self,
        ask: &Ask<'_>,
        need: Need,
        usable: &dyn Fn(Point) -> bool,
    ) -> Option<(PageAction, Point)> {
        let mut best: Option<(u64, u32, Point)> = None;
        let lanes = self.by_age.iter().take(SEARCH_LANES).map(|&(tick, lane)| Point { lane, tick });
        for Point { lane, .. } in lanes.filter(|&oldest| oldest.lane != ask.lane && usable(oldest))
        {
            self.read_instance(lane, |instance| {
                for (key, page) in instance.idle().take(SEARCH_PAGES) {
                    let point = Point { lane, tick: page.freed_at() };
                    let fits =
                        page.size >= ask.size && (page.size <= need.largest || page.preallocated);
                    if fits && best.is_none_or(|(size, ..)| page.size < size) && usable(point) {
                        best = Some((page.size, key, point));
                    }
                }
            });
            if best.is_some_and(|(size, ..)| size <= need.size) {
                break;
            }
        }
        best.map(|(size, key, point)| (PageAction::Move { donor: point.lane, key, size }, point))
    }

    /// Finds the lane whose largest hole fits a request best, to borrow that hole. A loan keeps the
    /// lender's page from being released. So unless `any_page` is set, only a lane that is retired
    /// or has preallocated pages lends.
    fn find_hole(
        &self,
        ask: &Ask<'_>,
        need: Need,
        any_page: bool,
        usable: &dyn Fn(Point) -> bool,
    ) -> Option<(PageAction, Point)> {
        if self.spec.limits.sharing == Sharing::Never {
            return None;
        }
        let holes = self.by_hole.range((ask.size, 0)..).filter(|(_, lane)| *lane != ask.lane);
        holes.take(SEARCH_LANES).find_map(|&(hole, lender)| {
            let mut state = self.lanes[lender].lock_untracked();
            let (point, retired) =
                (Point { lane: lender, tick: state.stock.tick() }, state.ledger.serial().is_none());
            let willing =
                any_page || retired || state.stock.instance_mut(ask.pool).has_preallocated();
            (willing && usable(point))
                .then(|| (PageAction::Loan { lender, size: need.size.min(hole) }, point))
        })
    }

    fn create(
        &mut self,
        device: &mut Device<S>,
        size: u64,
        label: Option<&str>,
    ) -> Result<PageEntry<S::Resource>, Refusal> {
        if self.spec.maps_pages
            && let Some(page) = MappedPage::create(device, &self.spec, size)?
        {
            let ticket = self.origins.insert(Origin::Mapped(page));
            return Ok(device.entry(page.range, size, device.resolve_range(page.range), ticket));
        }
        let kind = self.spec.kind;
        let page = device.acquire(self.spec.number, kind, size, |storage| match label {
            #[cfg(all(feature = "share", unix))]
            _ if self.spec.placement == Placement::Shareable => {
                storage.create_shareable_page(kind, size)
            }
            Some(label) => storage.create_labelled(kind, size, label),
            None => storage.create(kind, size),
        })?;
        let (id, resource) = (device.next_page_id(), device.storage.resolve(&page));
        let ticket = self.origins.insert(Origin::Storage(page));
        Ok(device.entry(id, size, resource, ticket))
    }

    /// Whether releasing a page would block on the device, in a pool that is configured not to wait
    /// while there is room.
    fn would_block(&self, page: &PageEntry<S::Resource>) -> bool {
        self.spec.limits.release_blocks
            && !self.spec.waits_to_save_memory
            && matches!(self.origins[page.ticket], Origin::Storage(_))
    }

    /// Takes a page from its lane, if it is still idle.
    fn take_idle(&self, lane: u32, key: u32, size: u64) -> Option<PageEntry<S::Resource>> {
        let mut state = self.lanes[lane].lock();
        let instance = state.stock.instance_mut(self.spec.number);
        let idle =
            instance.pages().get(key).is_some_and(|page| page.is_idle() && page.size == size);
        idle.then(|| instance.remove_page(key))
    }

    /// Borrows a hole of `lender` as a page. Returns the page, and the lender's tick that must pass
    /// before the page is safe to use.
    fn borrow(&mut self, lender: u32, size: u64) -> Option<(PageEntry<S::Resource>, u64)> {
        let mut state = self.lanes[lender].lock();
        let tick = state.stock.tick();
        let instance = state.stock.instance_mut(self.spec.number);
        let block = instance.lend(size)?;
        let whole = &instance.pages()[block.page];
        let ticket = self.origins.insert(Origin::Loan(Box::new((lender, block))));
        let resource = whole.resource.clone();
        let mut page = PageEntry::new(whole.id, block.size, resource, whole.address.into(), ticket);
        page.start = whole.start + block.offset;
        page.shared = true;
        Some((page, tick))
    }

    /// Adds a page to a lane and serves a request from it, under one lock so that no other thread
    /// takes the page first.
    ///
    /// `waited` says that the page came from another lane, whose work this lane may still be
    /// waiting for. The page then gets a new tick, so that any later owner is ordered after that
    /// wait too.
    fn serve_from(
        &mut self,
        device: &mut Device<S>,
        ask: &Ask<'_>,
        page: PageEntry<S::Resource>,
        waited: bool,
    ) -> Option<Allocation<S::Resource>> {
        let mut state = self.lanes[ask.lane].lock_for(ask);
        let tick = if waited { state.stock.next_tick() } else { 0 };
        let key = state.stock.instance_mut(ask.pool).add_page(page, tick);
        state.stock.instance_mut(ask.pool).pool.prepare();
        let allocation = state.place(ask, true);
        let instance = state.stock.instance_mut(ask.pool);
        let page = &instance.pages()[key];
        let stays = page.preallocated || !page.single_use && self.would_block(page);
        let unused = (page.is_idle() && !stays).then(|| instance.remove_page(key));
        drop(state);
        unused.into_iter().for_each(|page| self.depart(device, ask.lane, page));
        allocation
    }

    fn serve_from_new(
        &mut self,
        device: &mut Device<S>,
        ask: &Ask<'_>,
        size: u64,
        single_use: bool,
    ) -> Result<Outcome<S::Resource>, Refusal> {
        event!(device, "miss: a page of {size} bytes for a request of {}", ask.request.size);
        let mut page = self.create(device, size, ask.request.label.filter(|_| single_use))?;
        page.single_use = single_use;
        self.made_for.resize(self.made_for.len().max(page.ticket as usize + 1), 0);
        self.made_for[page.ticket as usize] = ask.size;
        self.released.remove(&ask.size);
        let was_unpadded = self.size_in_new_page(ask) < ask.size;
        self.address_bits |= u64::from(page.address);
        let served = self.serve_from(device, ask, page, false);
        if served.is_none() && was_unpadded {
            // The page, or the pool's block in it, was not aligned. Pad all new pages from now on.
            self.address_bits = 1;
            return Ok(Outcome::Grew);
        }
        served.map(Outcome::Served).ok_or_else(|| {
            let failure = self.read_instance(ask.lane, |instance| instance.pool.failure().map(Into::into));
            let cause = failure.unwrap_or_else(|| {
                let asked = ask.size;
                format!("it did not use the page of {size} bytes that it was given for a request of {asked}")
            });
            Refusal::Fatal(Error::PoolFailed { cause })
        })
    }
}

impl<S: ComputeStorage> Backing<S> for Pages<S> {
    fn note_change(&mut self, lane: u32) {
        self.stale.insert(lane);
    }

    fn offer(
        &mut self,
        device: &Device<S>,
        ask: &Ask<'_>,
        means: Means,
        search: &Search<'_>,
    ) -> Option<Offer> {
        let usable = |point| search.admits(point);
        let (action, growth) = match means {
            Means::Reuse { .. } | Means::Rearrange if self.lanes.get(1).is_none() => return None,
            Means::Reuse { snug } => {
                self.refresh();
                let need = self.need(device, ask);
                let most = if snug { need.size + need.size / 4 } else { u64::MAX };
                let need = Need { largest: need.largest.min(most), ..need };
                (self.find_idle(ask, need, &usable)?.0, 0)
            }
            Means::Rearrange => {
                self.refresh();
                let need = self.need(device, ask);
                (self.find_hole(ask, need, search.reach.is_thorough, &usable)?.0, 0)
            }
            Means::GrowWhole | Means::GrowLeast | Means::GrowExact => {
                let ask = &Ask { size: self.size_in_new_page(ask), ..*ask };
                let Need { size, single_use, .. } = self.need(device, ask);
                let size = match self.spec.limits.granularity {
                    Some(granule) if self.spec.placement == Placement::Shareable => {
                        align_up(ask.size, granule)
                    }
                    _ if means == Means::GrowExact => ask.size,
                    _ => size,
                };
                (PageAction::Create { size, single_use }, size)
            }
        };
        let is_regrowth = self.released.contains(&ask.size);
        Some(Offer { growth, is_regrowth, maps: 0, action: Action::Pages(action) })
    }

    fn accept(
        &mut self,
        device: &mut Device<S>,
        ask: &Ask<'_>,
        offer: Offer,
        order: &mut dyn FnMut(Point) -> bool,
    ) -> Result<Outcome<S::Resource>, Refusal> {
        let Action::Pages(action) = offer.action else { return Ok(Outcome::Gone) };
        let (lane, taken) = match action {
            PageAction::Create { size, single_use } => {
                return self.serve_from_new(device, ask, size, single_use);
            }
            PageAction::Move { donor, key, size } => {
                (donor, self.take_idle(donor, key, size).map(|page| (page.freed_at(), page)))
            }
            PageAction::Loan { lender, size } => {
                (lender, self.borrow(lender, size).map(|(page, tick)| (tick, page)))
            }
        };
        let Some((tick, page)) = taken else { return Ok(Outcome::Gone) };
        if !order(Point { lane, tick }) {
            self.lanes[lane].lock().stock.instance_mut(ask.pool).add_page(page, tick);
            return Ok(Outcome::Unordered(Point { lane, tick }));
        }
        device.activity.transfers += 1;
        Ok(self.serve_from(device, ask, page, true).map_or(Outcome::Gone, Outcome::Served))
    }

    fn next_donor(&mut self, device: &Device<S>, ask: &Ask<'_>, polled: &[u32]) -> Option<Point> {
        self.lanes.get(1)?;
        self.refresh();
        let (need, is_new) = (self.need(device, ask), |point: Point| !polled.contains(&point.lane));
        let found = self.find_idle(ask, need, &is_new);
        found.or_else(|| self.find_hole(ask, need, false, &is_new)).map(|(_, point)| point)
    }

    fn add_free(
        &mut self,
        device: &mut Device<S>,
        lane: u32,
        bytes: u64,
        preallocated: bool,
    ) -> Result<(), Refusal> {
        let spec = &self.spec;
        let size = spec.strategy.preallocated_page(bytes, spec.up_to).min(spec.largest_page(None));
        let size =
            if preallocated { size.max(1).next_multiple_of(spec.limits.alignment) } else { bytes };
        if bytes / size > MAX_PREALLOCATED {
            return Err(Refusal::Fatal(Error::InvalidState("it would take over a million pages")));
        }
        for _ in 0..bytes.div_ceil(size) {
            let mut page = self.create(device, size, None)?;
            page.preallocated = preallocated;
            self.lanes[lane].lock().stock.instance_mut(self.spec.number).add_page(page, 0);
        }
        Ok(())
    }

    fn oldest_idle(&mut self, wanted: u64, admit: &dyn Fn(&Idle) -> bool) -> Vec<Idle> {
        self.refresh();
        let (mut found, mut enough) = (Vec::<Idle>::new(), false);
        for &(oldest, lane) in &self.by_age {
            if enough && found.last().is_none_or(|newest| newest.freed_at <= oldest) {
                break;
            }
            self.read_instance(lane, |instance| {
                let idle = instance.idle().map(|(key, page)| Idle {
                    pool: self.spec.number,
                    key: u64::from(lane) << 32 | u64::from(key),
                    size: page.size,
                    freed_at: page.freed_at(),
                    marked: page.freed_at() <= instance.mark,
                    preallocated: page.preallocated,
                    would_block: self.would_block(page),
                });
                let mut bytes = 0;
                let short = |idle: &Idle| {
                    bytes += idle.size;
                    bytes - idle.size < wanted
                };
                found.extend(idle.filter(admit).take_while(short));
            });
            enough = wanted < u64::MAX && keep_oldest(&mut found, wanted) >= wanted;
        }
        found
    }

    fn mark(&mut self) -> Vec<Point> {
        self.refresh();
        let mark = |&(_, lane): &(u64, u32)| {
            let mut state = self.lanes[lane].lock_untracked();
            let tick = state.stock.tick();
            let instance = state.stock.instance_mut(self.spec.number);
            instance.mark = tick;
            let cached = instance.idle().filter(|(_, page)| !page.preallocated);
            Some(Point { lane, tick: cached.map(|(_, page)| page.freed_at()).max()? })
        };
        self.by_age.iter().filter_map(mark).collect()
    }

    fn evict(&mut self, device: &mut Device<S>, pages: &[Idle]) -> u64 {
        let mut count = 0;
        for idle in pages {
            let lane = (idle.key >> 32) as u32;
            if let Some(page) = self.take_idle(lane, idle.key as u32, idle.size) {
                self.depart(device, lane, page);
                count += 1;
            }
        }
        count
    }

    fn depart(&mut self, device: &mut Device<S>, lane: u32, page: PageEntry<S::Resource>) {
        let (ticket, points) = (page.ticket, alloc::vec![Point { lane, tick: page.freed_at() }]);
        device.depart(self.spec.number, ticket, page.size, points);
        self.departed.insert(ticket, (lane, page));
    }

    fn take_back(&mut self, device: &mut Device<S>, ticket: u32) -> bool {
        // A departed loan cannot come back, because a `MemoryLock` that was taken on the lender's
        // page meanwhile has not locked it.
        let (lane, page) = match self.departed.entry(ticket) {
            Entry::Occupied(it) if !it.get().1.single_use && !it.get().1.shared => it.remove(),
            _ => return false,
        };
        device.budget.stop_leaving(self.spec.number, page.size);
        let tick = page.freed_at();
        self.lanes[lane].lock().stock.instance_mut(self.spec.number).add_page(page, tick);
        true
    }

    fn release_may_block(&self, ticket: u32) -> bool {
        self.spec.limits.release_blocks && matches!(self.origins[ticket], Origin::Storage(_))
    }

    fn can_release_early(&self, ticket: u32) -> bool {
        self.spec.limits.defers_release && matches!(self.origins[ticket], Origin::Storage(_))
    }

    fn release(&mut self, device: &mut Device<S>, ticket: u32) -> Result<(), StorageError> {
        if let Origin::Mapped(page) = self.origins[ticket] {
            page.release(device)?;
        }
        let (_, page) = self.departed.remove(&ticket).expect("only a departure is released");
        device.budget.stop_leaving(self.spec.number, page.size);
        if self.released.len() >= REMEMBERED_RELEASES {
            self.released.clear();
        }
        self.released.extend(self.made_for.get_mut(ticket as usize).map(core::mem::take));
        match self.origins.remove(ticket) {
            Origin::Storage(owned) => {
                device.notices.released.push(page.id);
                device.release(self.spec.number, page.size, owned);
            }
            Origin::Mapped(_) => {}
            Origin::Loan(loan) => {
                let (lender, block) = *loan;
                self.lanes[lender].lock().stock.end_loan(self.spec.number, block);
            }
        }
        Ok(())
    }

    fn refresh(&mut self) {
        let shares = self.lanes.get(1).is_some();
        while let Some(lane) = self.stale.pop() {
            let new = self.read_instance(lane, |instance| Spare {
                oldest: instance.idle().next().map(|(_, page)| page.freed_at()),
                largest_hole: if shares { instance.pool.largest_free_range() } else { 0 },
            });
            self.spare.resize(self.spare.len().max(lane as usize + 1), Spare::default());
            let old = core::mem::replace(&mut self.spare[lane as usize], new);
            let hole = |spare: Spare| Some(spare.largest_hole).filter(|&size| size > 0);
            for (index, old, new) in [
                (&mut self.by_age, old.oldest, new.oldest),
                (&mut self.by_hole, hole(old), hole(new)),
            ] {
                if old != new {
                    old.map(|key| index.remove(&(key, lane)));
                    index.extend(new.map(|key| (key, lane)));
                }
            }
        }
    }

    fn visit_cached(&self, visit: &mut dyn FnMut(u64)) {
        for &(_, lane) in &self.by_age {
            self.read_instance(lane, |instance| {
                let cached = instance.idle().filter(|(_, page)| !page.preallocated);
                cached.for_each(|(_, page)| visit(page.size));
            });
        }
    }

    fn lists(&self, page: &PageEntry<S::Resource>) -> bool {
        !matches!(self.origins[page.ticket], Origin::Loan(_))
    }
}
