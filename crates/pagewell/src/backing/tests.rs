//! The backings on their own, over two lanes and the simulated device.

use super::*;
use crate::config::Strategy;
use crate::error::Error;
use crate::request::{Request, StreamId};
use crate::scope::ScopeState;
use crate::storage::{MemoryKind, SimResource, SimStorage};
use crate::stream::{Host, HostRef, Lanes};
use crate::sync::{Arc, Weak};

const MIB: u64 = 1 << 20;
const POOL: usize = 2;
const REUSE: Means = Means::Reuse { in_stitches: true, snug: false };
const VIRTUAL: Strategy = Strategy::Virtual { page_size: Some(8 * MIB) };
const SLICED: Strategy = Strategy::Sliced { page_size: Some(8 * MIB) };

struct NoHost;

impl Host for NoHost {
    fn service(&self) {}

    fn capture_of(&self, _: StreamId) -> Result<Option<Arc<ScopeState>>, Error> {
        Ok(None)
    }
}

struct Rig {
    device: Device<SimStorage>,
    pools: Pools<SimStorage>,
}

impl Rig {
    fn new(strategy: Strategy) -> Self {
        let (storage, lanes) = (Arc::new(SimStorage::new()), Arc::new(Lanes::new()));
        let limits = storage.limits(MemoryKind::DEFAULT).unwrap();
        let spec = Spec::new(POOL, strategy, limits);
        for lane in 0..2 {
            lanes.add(lane, HostRef::new(Weak::<NoHost>::new()));
            lanes[lane].lock().add_instance(POOL, spec.new_instance().unwrap());
        }
        let mut rig = Self { device: Device::new(storage, None), pools: Pools::new(lanes, limits) };
        rig.pools.add(spec);
        (0..=POOL).for_each(|_| rig.device.budget.open_account());
        rig
    }

    fn backing(&mut self) -> (&mut dyn Backing<SimStorage>, &mut Device<SimStorage>) {
        let backing = self.pools.backing_mut(POOL);
        (0..2).for_each(|lane| backing.note_change(lane));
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
        let ask = Ask { request: &Request::new(size), lane, pool: POOL, size };
        let (backing, device) = self.backing();
        backing.offer(device, &ask, means, &|_| true)?;
        backing.accept(device, &ask, &mut |_| ordered).unwrap()
    }

    fn fill(&mut self, lane: u32, size: u64) -> Allocation<SimResource> {
        self.take(lane, size, Means::Grow, true)
            .or_else(|| self.take(lane, size, REUSE, true))
            .unwrap()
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
    drop((rig.take(1, 3 * MIB, Means::Loan { any_page: true }, true).unwrap(), first));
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
    let snug = Means::Reuse { in_stitches: true, snug: true };
    assert!(rig.take(1, 8 * MIB, snug, true).is_none());
    assert!(rig.take(1, 14 * MIB, snug, true).is_some());
    assert!(rig.take(0, 8 * MIB, REUSE, true).is_some());
}
