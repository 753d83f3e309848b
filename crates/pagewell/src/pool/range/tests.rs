//! The range on its own. Granules have 16 bytes, zones 128, and the pool grows outwards from 64,000.

use alloc::vec;

use super::*;

const MIDDLE: u64 = 64_000;
const FINISHED_ONLY: Reach = Reach { takes_busy: false, is_thorough: false, takes_claimed: false };
const ANY: Reach = Reach { takes_busy: true, is_thorough: false, takes_claimed: true };

/// A range with three lanes, of which the first has `size` bytes from the middle on.
fn range_of(size: u64) -> Range {
    let mut range = Range::new(16, 128);
    range.admit(2);
    range.open(2 * MIDDLE);
    grow(&mut range, 0, u64::MAX, size);
    range
}

fn grow(range: &mut Range, lane: u32, request: u64, bytes: u64) -> (u64, u64) {
    let homes = range.site(lane, request, bytes, FINISHED_ONLY).unwrap().addresses(bytes, 16);
    range.fill(homes, lane, request);
    (homes.offset, homes.size)
}

fn reserve(range: &mut Range, lane: u32, size: u64) -> Option<Block> {
    if !range.index.has_spares() {
        range.index.add_spares();
    }
    range.reserve(lane, size)
}

/// As offsets from the middle, and sizes.
fn runs(range: &mut Range, lane: u32, size: u64, reach: Reach) -> Vec<(u64, u64)> {
    let mut runs = Vec::new();
    range.find_runs(lane, size, reach, &mut runs);
    runs.iter().map(|run| (run.offset - MIDDLE, run.size)).collect()
}

/// Lane 0 frees the first of three blocks of 100 at tick 5, and lane 1 the second at tick 9.
fn shared_by_two_lanes() -> (Range, Block) {
    let mut range = range_of(304);
    let first = reserve(&mut range, 0, 100).unwrap();
    range.settle(0, 0);
    let [second, third] = [100, 104].map(|size| reserve(&mut range, 1, size).unwrap());
    range.free(0, &first, 5);
    range.free(1, &second, 9);
    (range, third)
}

#[test]
fn a_hole_serves_its_own_lane_at_once_and_another_only_once_it_is_settled() {
    let (mut range, _) = shared_by_two_lanes();
    assert_eq!(reserve(&mut range, 2, 100), None);
    assert!(!range.settle(0, 4) && range.settle(0, 5));
    assert_eq!(reserve(&mut range, 2, 100).unwrap().offset, MIDDLE);
    assert_eq!(reserve(&mut range, 1, 100).unwrap().offset, MIDDLE + 100);
    assert_eq!((range.free_bytes(), range.validate()), (0, Ok(())));
}

#[test]
fn holes_that_merge_keep_the_later_tick() {
    let (mut range, third) = shared_by_two_lanes();
    range.free(1, &third, 12);
    assert!(!range.settle(1, 11) && range.settle(1, 12));
}

#[test]
fn a_hit_widens_a_hole_of_its_own_with_the_finished_memory_beside_it() {
    let (mut range, _) = shared_by_two_lanes();
    range.settle(0, 5);
    assert_eq!(reserve(&mut range, 1, 170).unwrap().offset, MIDDLE + 30);
    assert_eq!(runs(&mut range, 2, 1, FINISHED_ONLY), [(0, 30)]);
}

#[test]
fn a_lane_that_is_withheld_uses_only_finished_memory() {
    let (mut range, _) = shared_by_two_lanes();
    range.withhold(1, true);
    assert_eq!(
        (reserve(&mut range, 1, 100), runs(&mut range, 1, 1, FINISHED_ONLY)),
        (None, vec![])
    );
    assert_eq!([(); 2].map(|()| range.next_donor(1)), [Some((0, 5)), Some((1, 9))]);
    range.withhold(1, false);
    assert!(reserve(&mut range, 1, 100).is_some());
}

#[test]
fn a_run_is_taken_whole_with_the_tick_of_each_part_or_not_at_all() {
    let (mut range, _) = shared_by_two_lanes();
    assert_eq!(runs(&mut range, 0, 150, FINISHED_ONLY), [(0, 100)]);
    assert_eq!(runs(&mut range, 0, 150, ANY), [(0, 200)]);
    let piece = Hole { offset: MIDDLE + 50, size: 120, ..range.all_runs()[0] };
    let parts = range.take(&[piece]).unwrap();
    assert_eq!(parts.iter().filter_map(Part::freed).collect::<Vec<_>>(), [(0, 5), (1, 9)]);
    assert!(range.take(&[piece]).is_none());
    range.give_back(&parts);
    assert_eq!(
        (runs(&mut range, 1, 1, FINISHED_ONLY), range.validate()),
        (vec![(100, 100)], Ok(()))
    );
}

#[test]
fn a_search_looks_at_few_holes_unless_the_request_needs_more_or_it_is_thorough() {
    let mut range = range_of(60_000);
    let blocks: Vec<_> = (0..600).map(|_| reserve(&mut range, 0, 100).unwrap()).collect();
    blocks.iter().step_by(2).for_each(|block| range.free(0, block, 1));
    let thorough = Reach { is_thorough: true, ..ANY };
    let searches = [(100, FINISHED_ONLY), (1000, FINISHED_ONLY), (100, thorough)];
    assert_eq!(searches.map(|(size, reach)| runs(&mut range, 0, size, reach).len()), [8, 40, 300]);
}

#[test]
fn small_blocks_fill_whole_zones_from_the_top_and_give_them_back() {
    let mut range = range_of(1200);
    let mut place = |size| reserve(&mut range, 0, size).unwrap();
    let blocks = [200, 50, 200, 50, 50].map(&mut place);
    assert_eq!(blocks.map(|block| block.offset - MIDDLE), [0, 1102, 200, 1052, 1002]);
    assert_eq!(range.index.largest(shelf_of(0)), 896 - 400, "the rest of a claimed zone is kept");
    [1, 3, 4].into_iter().for_each(|at| range.free(0, &blocks[at], 1));
    assert_eq!((range.index.largest(shelf_of(0)), range.validate()), (800, Ok(())));
}

#[test]
fn the_range_grows_up_for_large_requests_and_down_for_small_ones_and_refills_what_was_vacated() {
    let mut range = range_of(256);
    assert_eq!(grow(&mut range, 0, 20, 20), (MIDDLE - 32, 32));
    assert_eq!(range.site(0, 300, 300, FINISHED_ONLY).unwrap().beside, 288);
    let parts = range.take(&[Hole { offset: MIDDLE, size: 128, ..range.all_runs()[0] }]).unwrap();
    range.vacate(&parts);
    assert_eq!([144, 128].map(|bytes| grow(&mut range, 0, 200, bytes).0), [MIDDLE + 256, MIDDLE]);
    let parts = range.take(&range.all_runs()).unwrap();
    range.vacate(&parts);
    range.close();
    assert_eq!((range.spans(), range.validate()), (vec![], Ok(())));
}

#[test]
fn frees_are_reported_once_by_the_granule_that_they_start_in() {
    let mut range = range_of(400);
    grow(&mut range, 0, 20, 20);
    let blocks = [20, 100, 200].map(|size| reserve(&mut range, 0, size).unwrap());
    (7..).zip(blocks).for_each(|(tick, block)| range.free(0, &block, tick));
    let mut ages = Vec::new();
    (0..2).for_each(|_| range.drain_ages(|start, end, tick| ages.push((start, end, tick))));
    let expected =
        [(MIDDLE + 96, MIDDLE + 300, 9), (MIDDLE, MIDDLE + 100, 8), (MIDDLE - 32, MIDDLE, 7)];
    assert_eq!((ages, range.last_free(0)), (expected.into(), 9));
}

#[test]
fn a_stitched_block_is_cut_at_any_byte_and_joined_only_with_its_own_stitch() {
    let mut range = range_of(4096);
    let [a, _, b, c] = [100, 150, 200, 110].map(|size| reserve(&mut range, 0, size).unwrap());
    let whole = range.stitch(&[b, a], 1 << 40, Default::default());
    let other = range.stitch(&[c], (1 << 40) + 300, Default::default());
    let homes = |range: &Range, block| -> Vec<_> {
        range.homes_of(&block).iter().map(|home| (home.offset - MIDDLE, home.size)).collect()
    };
    let (lower, upper) = range.split(whole, 230);
    assert_eq!(
        (homes(&range, lower), homes(&range, upper)),
        (vec![(250, 200), (0, 30)], vec![(30, 70)])
    );
    assert_eq!((upper.offset, upper.size), ((1 << 40) + 230, 70));
    assert_eq!((range.join(upper, other), range.join(lower, upper)), (None, Some(whole)));
    let (lower, _) = range.split(whole, 200);
    assert_eq!(homes(&range, lower), [(250, 200)]);
}
