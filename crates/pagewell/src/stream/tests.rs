//! Lanes on their own, with pages that have no resource and a manager that only counts calls.

use core::cell::Cell;

use super::*;
use crate::error::Error;
use crate::pool::{AnyPool, SlicedPool};
use crate::request::{Request, StreamId};
use crate::scope::{Scope, ScopeState};
use crate::storage::PageId;
use crate::sync::Arc;

#[derive(Default)]
pub(super) struct Services(Cell<u32>);

impl ManagerHooks for Services {
    fn service(&self) {
        self.0.set(self.0.get() + 1);
    }

    fn capture_of(&self, _: StreamId) -> Result<Option<Arc<ScopeState>>, Error> {
        Ok(None)
    }
}

/// Two lanes, each with one page of 4,096 bytes in pool zero.
#[expect(clippy::arc_with_non_send_sync)]
pub(super) fn two_lanes() -> (Lanes<()>, Arc<Services>) {
    let (lanes, manager) = (Lanes::new(), Arc::new(Services::default()));
    for index in 0..2 {
        lanes.add(index, ManagerRef::new(Arc::<Services>::downgrade(&manager)));
        let mut instance = Instance::new(AnyPool::Sliced(SlicedPool::new(4096, true)), 16);
        instance.add_page(PageEntry::new(PageId(index.into()), 4096, (), 0, 0), 0);
        lanes[index].lock().stock.add_instance(0, instance);
    }
    (lanes, manager)
}

pub(super) fn reserve(
    lanes: &Lanes<()>,
    lane: u32,
    request: Request<'_>,
) -> Option<Allocation<()>> {
    let ask = Ask { request: &request, lane, pool: 0, size: request.size };
    lanes[lane].lock_for(&ask).place(&ask, true)
}

#[test]
fn memory_is_free_after_its_last_claim_of_either_kind() {
    let (lanes, manager) = two_lanes();
    let allocation = reserve(&lanes, 0, 4096.into()).unwrap();
    let (_, hold) = lanes[0].lock_untracked().bind(&allocation);
    drop((allocation.clone(), allocation));
    assert!(reserve(&lanes, 0, 16.into()).is_none());
    drop(hold);
    assert!(reserve(&lanes, 0, 4096.into()).is_some());
    assert_eq!(manager.0.get(), 0);
}

#[test]
#[should_panic = "the slot is of this lane"]
fn a_lane_refuses_the_slot_of_another() {
    let (lanes, _manager) = two_lanes();
    let allocation = reserve(&lanes, 0, 16.into()).unwrap();
    lanes[1].lock_untracked().touch(&allocation);
}

#[test]
fn a_block_waits_for_its_scope_and_then_for_other_streams() {
    let ((lanes, _manager), scope) = (two_lanes(), Scope::new());
    let allocation = reserve(&lanes, 0, Request::new(4096).within(&scope)).unwrap();
    lanes[0].lock_untracked().use_on(&allocation, 1);
    drop(allocation);
    assert!(reserve(&lanes, 0, Request::new(16).within(&scope)).is_none());
    assert!(!lanes[0].lock_untracked().stock.has_outgoing());
    scope.end();
    lanes[0].lock().reap_scopes();
    let Some(Outgoing::Block { key, lanes: users, .. }) =
        lanes[0].lock_untracked().stock.take_outbox().pop()
    else {
        panic!("the block was not handed over");
    };
    assert_eq!(users, Some(alloc::vec![1]));
    lanes[0].lock().free_pending(key);
    assert!(reserve(&lanes, 0, 4096.into()).is_some());
}

#[test]
fn a_census_visits_only_the_lanes_that_have_changed() {
    let ((lanes, _manager), mut census) = (two_lanes(), Census::default());
    census.add_pool();
    census.take(&lanes, |_, _| {});
    let _live = reserve(&lanes, 1, 64.into());
    let mut visited = alloc::vec![];
    (0..2).for_each(|_| _ = census.take(&lanes, |lane, _| visited.push(lane)));
    assert_eq!((visited, census.tally(None).live.bytes), (alloc::vec![1], 64));
}

#[test]
fn peaks_of_lanes_that_take_turns_add_up_only_in_the_upper_bound() {
    let ((lanes, _manager), mut census) = (two_lanes(), Census::default());
    census.add_pool();
    let first = reserve(&lanes, 0, 1024.into());
    assert_eq!(census.take(&lanes, |_, _| {}), 1024);
    drop(first);
    drop(reserve(&lanes, 1, 2048.into()));
    let _again = reserve(&lanes, 0, 1024.into());
    assert_eq!((census.take(&lanes, |_, _| {}), census.peak(None).bytes), (2048, 3072));
}

#[test]
fn a_lane_that_changes_catches_up_with_the_ticks_of_the_others() {
    let ((lanes, _manager), mut census) = (two_lanes(), Census::default());
    census.add_pool();
    (0..5).for_each(|_| drop(reserve(&lanes, 0, 16.into())));
    census.take(&lanes, |_, _| {});
    assert_eq!(lanes[1].lock().stock.tick(), 5);
}

#[test]
fn the_bound_from_below_adds_one_lanes_rise_to_what_the_others_never_fell_under() {
    let ((lanes, _manager), mut census) = (two_lanes(), Census::default());
    census.add_pool();
    let [_kept, dropped, _other] =
        [(0, 256), (0, 512), (1, 64)].map(|(lane, size)| reserve(&lanes, lane, size.into()));
    census.take(&lanes, |_, _| {});
    drop(dropped);
    drop(reserve(&lanes, 1, 2048.into()));
    assert_eq!(census.take(&lanes, |_, _| {}), 256 + 64 + 2048);
}

#[test]
fn each_counter_has_a_peak_of_its_own() {
    let (mut gauge, level) =
        (gauge::Gauge::default(), |count, bytes, padding| gauge::Level { count, bytes, padding });
    let steps = [level(1, 100, 5), level(3, 10, 5), level(1, 10, 50), level(1, 200, 5)];
    for (step, peak) in steps.into_iter().zip([
        level(1, 100, 5),
        level(3, 100, 5),
        level(3, 100, 50),
        level(3, 200, 50),
    ]) {
        gauge.add(step);
        assert_eq!((gauge.now(), gauge.clone().take_rise()), (step, peak));
        gauge.remove(step);
    }
}

#[test]
fn a_locked_page_is_used_up_in_few_steps_and_is_whole_again_after_its_last_lock() {
    let (lanes, _manager) = two_lanes();
    (0..2).for_each(|_| lanes[0].lock().lock_page(0, 0));
    for _ in 0..2 {
        assert!(reserve(&lanes, 0, 16.into()).is_none());
        lanes[0].lock().unlock_page(0, 0);
    }
    assert!(reserve(&lanes, 0, 4096.into()).is_some());
    let (splits, _) = lanes[0].lock_untracked().stock.instance_mut(0).pool.splits_and_merges();
    assert!(splits < 16, "{splits}");
}

#[test]
fn an_instance_checks_its_counters_against_its_blocks() {
    let (lanes, _manager) = two_lanes();
    let _live = reserve(&lanes, 0, 64.into());
    let checks = [64, 80]
        .map(|blocks| lanes[0].lock_untracked().stock.instance_mut(0).validate(blocks).is_ok());
    assert_eq!(checks, [true, false]);
}

#[test]
fn a_free_calls_the_manager_only_once_it_passes_an_allowance() {
    let none = crate::budget::UNCAPPED;
    for (own, of_pool, calls) in
        [(4096, none, 0), (4095, none, 1), (none, 4096, 0), (none, 4095, 1)]
    {
        let (lanes, manager) = two_lanes();
        lanes[0].lock_untracked().set_allowances(own, |_, _, _| (of_pool, none));
        drop([(); 2].map(|()| reserve(&lanes, 0, 16.into())));
        assert_eq!(manager.0.get(), calls);
    }
}
