use super::*;

/// One page for each size, all free. The last is the newest hole of its bin.
fn with_holes(sizes: impl IntoIterator<Item = u64>) -> RangeIndex {
    let mut index = RangeIndex::new(Bins::new());
    for (page, size) in (0..).zip(sizes) {
        let node = index.add_used(page, size);
        index.free(node);
    }
    index.prepare();
    index
}

/// One page that is cut into blocks.
fn cut(sizes: &[u64]) -> (RangeIndex, Vec<Block>) {
    let mut index = RangeIndex::new(Bins::new());
    let mut node = index.add_used(0, sizes.iter().sum());
    index.free(node);
    let take = |&size: &u64| {
        index.prepare();
        let block = index.take(node, size);
        node = index.neighbours(node)[1];
        block
    };
    let blocks = sizes.iter().map(take).collect();
    (index, blocks)
}

fn found(index: &RangeIndex, size: u64) -> Option<u64> {
    index.find(0, size).map(|node| index.range(node).size)
}

fn holes(index: &RangeIndex, first: Block) -> Vec<(u64, u64)> {
    index.holes_of_page(first.token).map(|hole| (hole.offset, hole.size)).collect()
}

/// 4,096 and 4,200 share a bin.
fn behind_smaller(count: usize, larger: Option<u64>) -> RangeIndex {
    with_holes(core::iter::once(4200).chain(core::iter::repeat_n(4096, count)).chain(larger))
}

#[test]
fn a_few_holes_of_the_requests_bin_are_tried_before_a_larger_bin() {
    let sizes = [PROBES - 1, PROBES].map(|count| found(&behind_smaller(count, Some(8192)), 4200));
    assert_eq!(sizes, [Some(4200), Some(8192)]);
}

#[test]
fn a_hole_that_is_too_deep_in_its_bin_is_found_once_promoted() {
    assert_eq!(found(&behind_smaller(PROBES + LAST_PROBES - 1, None), 4200), Some(4200));
    let mut index = behind_smaller(PROBES + LAST_PROBES, None);
    assert_eq!(found(&index, 4200), None);
    index.promote(0, 4200);
    assert_eq!((found(&index, 4200), found(&index, 4201)), (Some(4200), None));
}

#[test]
fn the_table_grows_by_a_quarter_and_only_when_it_has_no_spare_node() {
    let mut index = with_holes([1 << 20]);
    let rooms = [(); 2].map(|()| {
        (0..2).for_each(|_| index.prepare());
        core::iter::from_fn(|| index.find(0, 1).map(|hole| index.take(hole, 1))).count()
    });
    assert_eq!(rooms, [63, 65 / 4 + 64]);
}

#[test]
fn the_largest_hole_need_not_be_the_newest_of_its_bin() {
    assert_eq!([with_holes([]), with_holes([4200, 4096, 100])].map(|it| it.largest(0)), [0, 4200]);
}

#[test]
fn a_block_widens_into_the_hole_before_it_and_only_as_far_as_it_must_after() {
    for (size, wider, left) in [(25, 30, [(35, 40)]), (45, 45, [(50, 25)])] {
        let (mut index, blocks) = cut(&[5, 10, 20, 40, 5]);
        [1, 3].into_iter().for_each(|at| _ = index.free(blocks[at].token));
        assert_eq!(index.with_holes(blocks[2]), Block { offset: 5, size: 70, ..blocks[2] });
        let block = index.widen(blocks[2], size);
        assert_eq!((block.offset, block.size, holes(&index, blocks[0])), (5, wider, left.into()));
    }
}

#[test]
fn bytes_can_be_taken_from_the_middle_of_a_hole() {
    let (mut index, blocks) = cut(&[10, 90]);
    index.free(blocks[1].token);
    let block = index.take_at(blocks[1].token, 30, 50);
    assert_eq!(holes(&index, blocks[0]), [(10, 20), (80, 20)]);
    assert_eq!(index.splits_and_merges(), (3, 0));
    index.free(block.token);
    assert_eq!(index.splits_and_merges(), (3, 2));
    index.free(blocks[0].token);
    index.remove_page(blocks[0].token);
    assert_eq!(index.splits_and_merges(), (3, 3));
}

#[test]
fn taking_from_the_middle_of_a_hole_works_however_few_nodes_are_spare() {
    for count in 1..200 {
        let (mut index, blocks) = cut(&[100; 200][..count]);
        let last = blocks[count - 1];
        index.free(last.token);
        index.take_at(last.token, last.offset + 30, 50);
        assert_eq!(holes(&index, blocks[0]), [(last.offset, 30), (last.offset + 80, 20)]);
        index.validate([(blocks[0].token, 100 * count as u64)].into_iter()).unwrap();
    }
}

#[test]
fn validation_names_each_broken_rule() {
    type Damage = fn(&mut RangeIndex);
    let damages: [(&str, Damage); 9] = [
        ("does not follow", |index| index.node(3).offset += 1),
        ("does not follow", |index| index.node(3).before = 1),
        ("does not follow", |index| index.node(3).size = 0),
        ("not merged", |index| index.edit().link(3, 30)),
        ("wrong bin", |index| index.node(2).bin += 1),
        ("cover 61 bytes", |index| index.node(3).size += 1),
        ("is lost", |index| _ = index.edit().take_spare()),
        ("do not list", |index| index.lists.shelves.pop(bin_of(20), NONE)),
        ("do not list", |index| index.lists.shelves.occupy(bin_of(99))),
    ];
    for (complaint, damage) in damages {
        let (mut index, _) = cut(&[10, 20, 30]);
        index.free(2);
        assert_eq!(index.validate([(1, 60)].into_iter()), Ok(()));
        damage(&mut index);
        let why = index.validate([(1, 60)].into_iter()).unwrap_err();
        assert!(why.contains(complaint), "{complaint}: {why}");
    }
}
