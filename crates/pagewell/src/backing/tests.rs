//! The backings on their own, over three lanes and the simulated device.

use alloc::vec::Vec;

use super::*;
use crate::config::Strategy;
use crate::error::Error;
use crate::fences::Point;
use crate::pool::Reach;
use crate::request::{Request, StreamId};
use crate::scope::ScopeState;
use crate::storage::ComputeStorage;
use crate::storage::{MemoryKind, SimResource, SimStorage};
use crate::stream::Ask;
use crate::stream::{Allocation, Contents, Lanes, ManagerHooks, ManagerRef};
use crate::sync::{Arc, Weak};

const MIB: u64 = 1 << 20;
const POOL: usize = 2;
const LANES: u32 = 3;
const REUSE: Means = Means::Reuse { snug: false };
const VIRTUAL: Strategy = Strategy::Virtual { page_size: Some(8 * MIB) };
const SLICED: Strategy = Strategy::Sliced { page_size: Some(8 * MIB) };

struct NoManager;

impl ManagerHooks for NoManager {
    fn service(&self) {}

    fn capture_of(&self, _: StreamId) -> Result<Option<Arc<ScopeState>>, Error> {
        Ok(None)
    }
}

struct Rig {
    device: Device<SimStorage>,
    pools: Pools<SimStorage>,
    lanes: Arc<Lanes<SimResource>>,
}

impl Rig {
    fn new(strategy: Strategy) -> Self {
        let (storage, lanes) = (Arc::new(SimStorage::new()), Arc::new(Lanes::new()));
        let limits = storage.limits(MemoryKind::DEFAULT).unwrap();
        let spec = Spec::new(POOL, strategy, limits);
        let (device, pools) = (Device::new(storage, None), Pools::new(lanes.clone(), limits));
        let mut rig = Self { device, pools, lanes };
        rig.pools.add(spec.clone());
        for lane in 0..LANES {
            let shared = rig.pools.backing_mut(POOL).shared_instance(lane);
            rig.lanes.add(lane, ManagerRef::new(Weak::<NoManager>::new()));
            rig.lanes[lane]
                .lock()
                .stock
                .add_instance(POOL, shared.unwrap_or_else(|| spec.new_instance().unwrap()));
        }
        (0..=POOL).for_each(|_| rig.device.budget.open_account());
        rig
    }

    fn backing(&mut self) -> (&mut dyn Backing<SimStorage>, &mut Device<SimStorage>) {
        let backing = self.pools.backing_mut(POOL);
        (0..LANES).for_each(|lane| backing.note_change(lane));
        (backing, &mut self.device)
    }

    /// Accepts an offer, if there is one, and says whether other lanes can be `ordered`.
    fn take(
        &mut self,
        lane: u32,
        size: u64,
        means: Means,
        ordered: bool,
    ) -> Option<Allocation<SimResource>> {
        let offer = self.offer(lane, size, means, None)?;
        if let Outcome::Served(it) = self.accept(lane, size, offer, &mut |_| ordered) {
            Some(it)
        } else {
            None
        }
    }

    /// An offer of any memory or, if some lanes are `busy`, of all but theirs.
    fn offer(&mut self, lane: u32, size: u64, means: Means, busy: Option<&[u32]>) -> Option<Offer> {
        let ask = Ask { request: &Request::new(size), lane, pool: POOL, size };
        let reach = Reach { takes_busy: busy.is_none(), is_thorough: true, takes_claimed: true };
        let is_ordered = &|point: Point| !busy.is_some_and(|busy| busy.contains(&point.lane));
        let (backing, device) = self.backing();
        backing.offer(device, &ask, means, &Search { reach, is_ordered })
    }

    fn accept(
        &mut self,
        lane: u32,
        size: u64,
        offer: Offer,
        order: &mut dyn FnMut(Point) -> bool,
    ) -> Outcome<SimResource> {
        let ask = Ask { request: &Request::new(size), lane, pool: POOL, size };
        let (backing, device) = self.backing();
        backing.accept(device, &ask, offer, order).unwrap()
    }

    fn fill(&mut self, lane: u32, size: u64) -> Allocation<SimResource> {
        self.take(lane, size, Means::GrowWhole, true).unwrap_or_else(|| self.hit(lane, size))
    }

    /// Serves a request from what a lane has, as another thread might at any time.
    fn hit(&self, lane: u32, size: u64) -> Allocation<SimResource> {
        let ask = Ask { request: &Request::new(size), lane, pool: POOL, size };
        self.lanes[lane].lock_for(&ask).place(&ask, false).unwrap()
    }

    /// The first other lane that an offer to lane 0 would take memory of. Nothing is taken.
    fn donor(&mut self, size: u64, means: Means, busy: &[u32]) -> Option<u32> {
        let offer = self.offer(0, size, means, Some(busy))?;
        let Outcome::Unordered(point) = self.accept(0, size, offer, &mut |_| false) else {
            panic!()
        };
        Some(point.lane)
    }

    fn evict_idle(&mut self) -> Vec<device::Departure> {
        let (backing, device) = self.backing();
        let idle = backing.oldest_idle(u64::MAX, &|_| true);
        backing.evict(device, &idle);
        core::iter::from_fn(|| device.next_departure()).collect()
    }
}

#[test]
fn memory_stays_with_its_lane_if_the_borrower_cannot_be_ordered_after_it() {
    for strategy in [VIRTUAL, SLICED] {
        let mut rig = Rig::new(strategy);
        drop(rig.fill(0, 8 * MIB));
        assert!(rig.take(1, 8 * MIB, REUSE, false).is_none());
        assert!(rig.take(1, 8 * MIB, REUSE, true).is_some());
        assert_eq!(rig.device.activity.pages_created, 1);
    }
}

#[test]
fn a_frame_that_two_lanes_share_departs_after_both() {
    let mut rig = Rig::new(VIRTUAL);
    let (first, second) = (rig.fill(0, 3 * MIB), rig.take(1, 3 * MIB, REUSE, true));
    drop(first);
    assert!(rig.evict_idle().is_empty());
    drop(second);
    let departure = rig.evict_idle().pop().unwrap();
    assert_eq!(departure.points.iter().map(|point| point.lane).collect::<Vec<_>>(), [0, 1]);
    let (backing, device) = rig.backing();
    backing.release(device, departure.ticket).unwrap();
    assert_eq!(device.storage.stats().bytes_reserved, 0);
}

#[test]
fn a_loan_keeps_its_page_until_it_has_gone_back() {
    let mut rig = Rig::new(SLICED);
    let first = rig.fill(0, 3 * MIB);
    assert!(rig.take(1, 3 * MIB, REUSE, true).is_none());
    drop((rig.take(1, 3 * MIB, Means::Rearrange, true).unwrap(), first));
    for reserved in [8 * MIB, 0] {
        let departures = rig.evict_idle();
        assert_eq!(departures.len(), 1);
        let (backing, device) = rig.backing();
        backing.release(device, departures[0].ticket).unwrap();
        assert_eq!(device.budget.total().reserved, reserved);
    }
}

#[test]
fn a_departure_can_be_undone() {
    for strategy in [VIRTUAL, SLICED] {
        let mut rig = Rig::new(strategy);
        drop(rig.fill(0, 8 * MIB));
        let ticket = rig.evict_idle()[0].ticket;
        assert!(rig.take(1, 8 * MIB, REUSE, true).is_none());
        let (backing, device) = rig.backing();
        assert!(backing.take_back(device, ticket) && device.budget.total().leaving == 0);
        assert!(rig.take(1, 8 * MIB, REUSE, true).is_some());
    }
}

#[test]
fn a_snug_offer_leaves_a_page_that_is_much_too_large() {
    let mut rig = Rig::new(Strategy::Sliced { page_size: None });
    drop(rig.fill(0, 16 * MIB));
    let snug = Means::Reuse { snug: true };
    assert!(rig.take(1, 8 * MIB, snug, true).is_none());
    assert!(rig.take(1, 14 * MIB, snug, true).is_some());
    assert!(rig.take(0, 8 * MIB, REUSE, true).is_some());
}

#[test]
fn memory_that_is_used_between_the_offer_and_its_acceptance_stays_where_it_is() {
    for strategy in [VIRTUAL, SLICED] {
        let mut rig = Rig::new(strategy);
        drop(rig.fill(1, 8 * MIB));
        let offer = rig.offer(0, 8 * MIB, REUSE, None).unwrap();
        let _first = rig.hit(1, MIB);
        assert!(matches!(rig.accept(0, 8 * MIB, offer, &mut |_| true), Outcome::Gone));
        let _rest = rig.hit(1, 7 * MIB);
    }
}

#[test]
fn a_page_that_is_used_between_the_listing_and_the_eviction_stays() {
    for strategy in [VIRTUAL, SLICED] {
        let mut rig = Rig::new(strategy);
        drop([(); 2].map(|()| rig.fill(0, 8 * MIB)));
        let idle = rig.backing().0.oldest_idle(u64::MAX, &|_| true);
        let _first = rig.hit(0, MIB);
        let (backing, device) = rig.backing();
        assert_eq!((idle.len(), backing.evict(device, &idle)), (2, 1));
        let _more = rig.hit(0, 4 * MIB);
    }
}

#[test]
fn the_smallest_idle_page_that_fits_is_offered_or_the_first_that_is_as_good_as_new() {
    for (sizes, busy, donor) in [
        ([12, 10], None, Some(2)),
        ([10, 10], None, Some(1)),
        ([10, 8], Some(2), Some(1)),
        ([7, 20], None, Some(2)),
        ([7, 21], None, None),
    ] {
        let mut rig = Rig::new(Strategy::Sliced { page_size: None });
        (1..).zip(sizes).for_each(|(lane, size)| drop(rig.fill(lane, size * MIB)));
        assert_eq!(rig.donor(8 * MIB, REUSE, busy.as_slice()), donor, "{sizes:?}");
    }
}

#[test]
fn a_snug_page_is_at_most_a_quarter_larger_than_a_new_one() {
    for (size, offered) in [(10 * MIB, true), (11 * MIB, false)] {
        let mut rig = Rig::new(Strategy::Sliced { page_size: None });
        drop(rig.fill(1, size));
        let snug = Means::Reuse { snug: true };
        assert_eq!(rig.donor(8 * MIB, snug, &[]).is_some(), offered);
    }
}

#[test]
fn the_lane_with_the_tightest_hole_lends_unless_it_is_busy() {
    let mut rig = Rig::new(SLICED);
    let _live = [(0, 6), (1, 3), (2, 5)].map(|(lane, size)| rig.fill(lane, size * MIB));
    let mut lender = |size, busy| rig.donor(size * MIB, Means::Rearrange, busy);
    let lenders = [lender(2, &[]), lender(2, &[2]), lender(4, &[]), lender(6, &[])];
    assert_eq!(lenders, [Some(2), Some(1), Some(1), None]);
}

#[test]
fn a_plain_range_is_taken_from_the_end_of_a_run_that_is_the_lanes_own() {
    for owners in [[0, 1], [1, 0]] {
        let mut rig = Rig::new(VIRTUAL);
        let grow = |lane| {
            let (backing, device) = rig.backing();
            backing.add_free(device, lane, 8 * MIB, false).unwrap();
        };
        owners.into_iter().for_each(grow);
        assert!(rig.take(0, 9 * MIB, REUSE, false).is_none());
        assert!(rig.take(0, 8 * MIB, REUSE, false).is_some());
    }
}

#[test]
fn the_oldest_idle_pages_of_all_lanes_are_listed_until_they_are_enough() {
    for strategy in [VIRTUAL, SLICED] {
        let mut rig = Rig::new(strategy);
        let live = [(0, 10), (1, 20), (0, 30), (2, 40)]
            .map(|(lane, tick)| (rig.fill(lane, 8 * MIB), tick));
        for (allocation, tick) in live {
            while allocation.lane().lock().stock.next_tick() < tick - 1 {}
            drop(allocation);
        }
        let mut ticks = |wanted| {
            let idle = rig.backing().0.oldest_idle(wanted, &|_| true);
            idle.iter().map(|idle| idle.freed_at).collect::<Vec<_>>()
        };
        assert_eq!(ticks(16 * MIB), [10, 20]);
        assert_eq!(ticks(16 * MIB + 1), [10, 20, 30]);
        let mut marks: Vec<_> =
            rig.backing().0.mark().iter().map(|it| (it.lane, it.tick)).collect();
        marks.sort_unstable();
        assert_eq!(marks, [(0, 30), (1, 20), (2, 40)]);
    }
}

#[test]
fn a_sleep_copies_frames_in_groups_and_cuts_only_at_the_edges_of_frames() {
    let mut rig = Rig::new(VIRTUAL);
    let _live = rig.fill(0, 640 * MIB);
    let Contents { page, offset, .. } = rig.lanes[0].lock_untracked().contents()[0];
    let stretches =
        [(0, 3), (3, 597), (609, 1)].map(|(start, size)| (page, offset + start * MIB, size * MIB));
    assert_eq!(rig.device.plan_sleep(stretches.into_iter()), 601 * MIB);
    for (key, size) in rig.device.hand_out_spares(false) {
        let memory = super::HostMemory::create(&*rig.device.storage, size, false).unwrap();
        rig.device.give_host_memory(key, memory);
    }
    let (groups, rest) = rig.device.movers();
    assert_eq!((groups.iter().map(Vec::len).collect(), rest.len()), (alloc::vec![32, 32, 12], 4));
    let copies = rig.device.copies(&groups[0][..4], Direction::ToHost);
    assert_eq!(copies.iter().map(|copy| copy.size / MIB).collect::<Vec<_>>(), [8; 4]);
}
