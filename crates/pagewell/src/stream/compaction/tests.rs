use super::*;
use crate::pool::{AnyPool, SlicedPool};
use crate::storage::PageId;
use crate::stream::tests::{reserve, two_lanes};
use crate::stream::{Allocation, Instance, Lanes, PageEntry};

/// Lane 0 gets pages of these sizes, each with one allocation of the second size.
fn lane_with(pages: &[(u64, u64)]) -> (Lanes<()>, Vec<Allocation<()>>) {
    let (lanes, _) = two_lanes();
    let pool = AnyPool::Sliced(SlicedPool::new(1 << 20, false));
    lanes[0].lock().stock.add_instance(0, Instance::new(pool, 16));
    let fill = |&(size, live): &(u64, u64)| {
        lanes[0]
            .lock()
            .stock
            .instance_mut(0)
            .add_page(PageEntry::new(PageId(size), size, (), 0, 0), 0);
        [live, size - live].map(|size| reserve(&lanes, 0, size.into()).unwrap()).into()
    };
    let (live, _fillers): (Vec<_>, Vec<_>) = pages.iter().map(fill).unzip();
    (lanes, live)
}

fn sparse(pages: &[(u64, u64)]) -> Vec<u32> {
    let (lanes, live) = lane_with(pages);
    let keys = lanes[0].lock().compactor().sparse_pages(0).iter().map(|page| page.key).collect();
    drop(live);
    keys
}

/// The bytes that a round would copy into holes, or the size of the page that it needs.
fn planned(pages: &[(u64, u64)], max_copied: u64, largest_page: u64) -> Option<Result<u64, u64>> {
    let (lanes, _live) = lane_with(pages);
    let plan = lanes[0].lock().compactor().plan_round(0, max_copied, largest_page);
    match plan {
        CompactionPlan::Ready(round) => Some(Ok(round.bytes)),
        CompactionPlan::NeedsPage(_, size) => Some(Err(size)),
        CompactionPlan::Nothing => None,
    }
}

#[test]
fn pages_up_to_seven_eighths_full_are_emptied_and_the_sparsest_first() {
    assert_eq!(
        sparse(&[(1024, 912), (1024, 896), (4096, 1024), (512, 256), (256, 32)]),
        [4, 2, 3, 1]
    );
}

#[test]
fn a_round_empties_as_many_pages_as_the_other_holes_and_the_budget_allow() {
    let pages = [(1024, 64), (1024, 128), (1024, 832)];
    let copied = [63, 64, 191, 192].map(|budget| planned(&pages, budget, 0));
    assert_eq!(copied, [None, Some(Ok(64)), Some(Ok(64)), Some(Ok(192))]);
    assert_eq!(planned(&[(1024, 64), (1024, 128), (1024, 848)], u64::MAX, 0), Some(Ok(64)));
}

#[test]
fn holes_that_are_too_small_leave_the_fuller_pages_alone() {
    let pages = [(1024, 64), (1024, 256), (2048, 1856), (2048, 1856)];
    assert_eq!(planned(&pages, u64::MAX, 0), Some(Ok(64)));
}

#[test]
fn a_new_page_is_asked_for_where_it_would_be_a_quarter_smaller() {
    let needed = |page, budget, largest| planned(&[page], budget, largest);
    assert_eq!([768, 784].map(|live| needed((1024, live), 9999, 9999)), [Some(Err(768)), None]);
    assert_eq!([needed((1024, 768), 767, 9999), needed((1024, 768), 9999, 767)], [None, None]);
    assert_eq!(planned(&[(2048, 1088), (2048, 1088)], 9999, 9999), Some(Err(1088)));
}

#[test]
fn the_gain_of_a_round_is_known_without_changing_anything() {
    for (pages, gain) in [(&[(1024, 64), (2048, 1920)][..], 1024), (&[(1024, 64)], 960)] {
        let (lanes, _live) = lane_with(pages);
        assert_eq!(
            [(); 2].map(|()| lanes[0].lock().compactor().compactable_bytes(0, 9999)),
            [gain; 2]
        );
    }
}

#[test]
fn an_allocation_moves_only_if_it_was_copied_and_not_used_and_can_then_move_again() {
    for (copied, used) in [(true, false), (false, false), (true, true)] {
        let (lanes, live) = lane_with(&[(1024, 64), (2048, 1024)]);
        let plan = lanes[0].lock().compactor().plan_round(0, u64::MAX, 0);
        let CompactionPlan::Ready(round) = plan else { panic!("the small page can be emptied") };
        if used {
            lanes[0].lock_untracked().touch(&live[0]);
        }
        let moved = lanes[0].lock().compactor().commit_round(&round, copied);
        drop(round);
        assert_eq!(moved, u64::from(copied && !used));
        assert_eq!(lanes[0].lock().compactor().sparse_pages(0).len() as u64, 2 - moved);
    }
}
