//! The built-in pools on their own: what page each asks for, and which it uses.

use alloc::vec::Vec;

use super::bins::{bin_of, round_to_step};
use super::*;

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

fn with_pages<P: MemoryPool>(mut pool: P, sizes: &[u64]) -> P {
    (0..).zip(sizes).for_each(|(key, &size)| pool.add_page(Page::new(key, size)));
    pool.prepare();
    pool
}

fn preallocated(key: u32, size: u64) -> Page {
    Page { preallocated: true, ..Page::new(key, size) }
}

fn pages_of(pool: &mut AnyPool) -> &mut dyn MemoryPool {
    match pool {
        AnyPool::Sliced(pool) => pool,
        AnyPool::Exclusive(pool) => pool,
        AnyPool::SizeClass(pool) => pool,
        _ => unreachable!("no test has another"),
    }
}

/// The page that a request would get.
fn page_for(pool: &mut dyn MemoryPool, size: u64) -> Option<u32> {
    pool.prepare();
    let block = pool.reserve(size)?;
    pool.free(block);
    assert_eq!(pool.validate(), Ok(()));
    Some(block.page)
}

fn need(pool: &dyn MemoryPool, size: u64) -> (u64, u64) {
    let need = pool.need(size);
    (need.size, need.largest)
}

#[test]
fn there_are_thirty_two_bins_to_a_doubling() {
    assert_eq!(
        [1, 2, 4096, 4223, 4224, 8191, 1 << 62].map(bin_of),
        [0, 32, 384, 384, 385, 415, 1984]
    );
}

#[test]
fn sizes_round_up_to_a_step_of_their_doubling() {
    let sizes = [0, 3, 1024, 1025, 1280, 2047];
    assert_eq!(sizes.map(|size| round_to_step(size, 4)), [1, 3, 1024, 1280, 1280, 2048]);
    assert_eq!(sizes.map(|size| round_to_step(size, 3)), [1, 3, 1024, 1365, 1365, 2047]);
    assert_eq!(round_to_step(2047, 5), 2048);
}

#[test]
fn a_sliced_pool_shares_pages_up_to_half_their_size() {
    let pool = SlicedPool::new(2 * MIB, false);
    let needs = [KIB, 100 * KIB, MIB, MIB + 1, 8 * MIB].map(|size| need(&pool, size));
    let shared = [64 * KIB, 256 * KIB, 2 * MIB, MIB + 32 * KIB].map(|size| (size, 5 * MIB));
    assert_eq!((&needs[..4], needs[4]), (&shared[..], (8 * MIB, 20 * MIB)));
    let fixed = SlicedPool::new(2 * MIB, true);
    assert_eq!([1, 3 * MIB + 1].map(|size| fixed.need(size).size), [2 * MIB, 3 * MIB + 1]);
}

#[test]
fn shared_pages_follow_the_bytes_that_are_shared() {
    let mut pool = with_pages(SlicedPool::new(2 * MIB, false), &[128 * KIB, 384 * KIB, 4 * MIB]);
    assert_eq!(pool.need(KIB).size, 512 * KIB);
    pool.remove_page(Page::new(2, 4 * MIB));
    pool.remove_page(Page::new(1, 384 * KIB));
    assert_eq!(pool.need(KIB).size, 128 * KIB);
}

#[test]
fn a_small_request_opens_an_oversized_page_only_when_told_to() {
    let sliced = |size| with_pages(SlicedPool::new(2 * MIB, false), &[size]);
    assert_eq!(page_for(&mut sliced(5 * MIB), KIB), Some(0));
    let mut pool = AnyPool::Sliced(sliced(6 * MIB));
    assert_eq!([KIB, 3 * MIB].map(|size| page_for(pages_of(&mut pool), size)), [None, Some(0)]);
    assert!(pool.is_oversized(0, 6 * MIB, KIB) && !pool.is_oversized(0, 6 * MIB - 1, KIB));
    assert!(!pool.open_oversized(7 * MIB) && pool.open_oversized(KIB));
    assert_eq!(page_for(pages_of(&mut pool), KIB), Some(0));
}

#[test]
fn a_usable_hole_is_found_behind_oversized_pages() {
    let mut pool = with_pages(SlicedPool::new(2 * MIB, false), &[6 * MIB, 40 * MIB]);
    pool.reserve(20 * MIB).unwrap();
    assert_eq!(page_for(&mut pool, KIB), Some(1));
    let mut pool = with_pages(SlicedPool::new(2 * MIB, false), &[6 * MIB; 40]);
    pool.add_page(preallocated(40, KIB));
    pool.add_page(preallocated(41, 64 * MIB));
    assert_eq!(page_for(&mut pool, 2 * KIB), Some(41));
}

#[test]
fn a_hole_is_tighter_than_a_block_only_if_it_is_smaller_and_elsewhere() {
    for (elsewhere, tighter) in [(200, true), (300, false), (400, false)] {
        let mut pool = AnyPool::Sliced(with_pages(SlicedPool::new(MIB, false), &[300]));
        let block = pool.reserve(250).unwrap();
        assert!(!pool.has_tighter_hole(block, 50));
        pool.add_page(Page::new(1, elsewhere));
        assert_eq!(pool.has_tighter_hole(block, 100), tighter);
    }
}

#[test]
fn an_exclusive_page_serves_requests_down_to_its_borrow() {
    for (borrow, least) in [(2.0, 1024), (1.0, 1986)] {
        let mut pool = with_pages(ExclusivePool::new(borrow), &[2048]);
        let pages = [least - 1, least, 2048, 2049].map(|size| page_for(&mut pool, size));
        assert_eq!(pages, [None, Some(0), Some(0), None]);
    }
    assert_eq!(need(&ExclusivePool::new(1.5), 1025), (1056, 1537));
}

#[test]
fn a_few_pages_of_a_bucket_are_tried_before_the_next_and_keep_their_order() {
    for (smaller, page) in [(7, 0), (8, 1)] {
        let sizes: Vec<u64> = [4200, 6000].into_iter().chain((0..smaller).map(|_| 4096)).collect();
        let mut pool = with_pages(ExclusivePool::new(2.0), &sizes);
        assert_eq!(pool.reserve(4200).map(|block| block.page), Some(page));
        let newest = [(); 2].map(|()| pool.reserve(4096).unwrap().page);
        assert_eq!(newest, [smaller + 1, smaller]);
    }
}

#[test]
fn any_request_may_use_a_preallocated_page_while_there_is_one() {
    let exact = SizeClassPool::new(Classes::Exact, 16, 1 << 30, 1.0, 16);
    for mut pool in [AnyPool::Exclusive(ExclusivePool::new(2.0)), AnyPool::SizeClass(exact)] {
        let pool = pages_of(&mut pool);
        (0..2).for_each(|key| pool.add_page(preallocated(key, MIB)));
        pool.add_page(Page::new(2, MIB));
        for (key, serves) in [(0, true), (1, false)] {
            pool.remove_page(preallocated(key, MIB));
            assert_eq!(page_for(pool, KIB).is_some(), serves);
        }
    }
}

#[test]
fn a_size_class_pool_asks_for_the_class_and_borrows_above_it() {
    let pool = SizeClassPool::new(Classes::Steps(4), 1536, 5000, 1.5, 8);
    let needs = [8, 1536, 1544, 4104, 5000].map(|size| need(&pool, size));
    assert_eq!(needs, [(1536, 1536), (1536, 2304), (1792, 2316), (5000, 6156), (5000, 7500)]);
    assert_eq!([5000, 5008].map(|size| pool.need(size).single_use), [false, true]);
    let mut pool = with_pages(pool, &[2560, 5000]);
    let pages = [1704, 1712, 5000, 5008].map(|size| page_for(&mut pool, size));
    assert_eq!(pages, [None, Some(0), Some(1), None]);
    let mut powers = with_pages(SizeClassPool::new(Classes::PowerOfTwo, 8, MIB, 1.0, 8), &[2048]);
    assert_eq!([1024, 1032].map(|size| page_for(&mut powers, size)), [None, Some(0)]);
}

/// Gives one block, whatever is asked, and says that it is broken.
struct Stubborn(Block);

impl MemoryPool for Stubborn {
    fn reserve(&mut self, _: u64) -> Option<Block> {
        Some(self.0)
    }
    fn need(&self, size: u64) -> Need {
        Need::page(3 * size)
    }
    fn free(&mut self, _: Block) {}
    fn add_page(&mut self, _: Page) {}
    fn remove_page(&mut self, _: Page) {}
    fn largest_free_range(&self) -> u64 {
        77
    }
    fn validate(&self) -> Result<(), String> {
        Err("broken".into())
    }
}

#[test]
fn a_custom_pool_is_believed_until_it_gives_a_wrong_block() {
    let guarded = |block, whole_pages| {
        with_pages(Guarded::new(alloc::boxed::Box::new(Stubborn(block)), 16, whole_pages), &[64])
    };
    let wrong = [
        (0, 48, 32, false, "outside its page"),
        (0, 8, 32, false, "is misaligned"),
        (0, 0, 16, false, "is too short"),
        (0, 16, 32, true, "shares a page"),
        (1, 0, 32, false, "outside its page"),
    ];
    for (page, offset, size, whole_pages, cause) in wrong {
        let mut pool = guarded(Block::new(page, offset, size), whole_pages);
        assert_eq!((pool.reserve(32), pool.largest_free_range()), (None, 0));
        assert!(pool.validate().unwrap_err().contains(cause), "{cause}");
    }
    let mut pool = guarded(Block::new(0, 32, 32), false);
    assert_eq!((pool.need(16).size, pool.largest_free_range()), (48, 77));
    assert_eq!(pool.validate(), Err("broken".into()));
    assert_eq!([(); 3].map(|()| pool.reserve(32).is_some()), [true, true, false]);
    let mut pool = guarded(Block::new(0, 0, 64), true);
    pool.remove_page(Page::new(0, 64));
    assert_eq!(pool.reserve(32), None);
}

#[test]
fn a_full_search_finds_a_hole_behind_any_number_of_smaller_ones() {
    let sizes: Vec<u64> = [4200].into_iter().chain([4096; 200]).collect();
    let mut pool = AnyPool::Sliced(with_pages(SlicedPool::new(MIB, false), &sizes));
    assert_eq!(pool.reserve(4200), None);
    pool.search_fully(4200);
    assert!(pool.reserve(4200).is_some());
}

#[test]
fn only_sliced_pools_can_be_compacted_and_only_some_of_those_with_a_page_of_any_size() {
    let pools = [
        AnyPool::Sliced(SlicedPool::new(MIB, false)),
        AnyPool::Sliced(SlicedPool::new(MIB, true)),
        AnyPool::Virtual(RangeHandle::new(SharedRange::new(Range::new(1024, 8192).into()), 0)),
        AnyPool::Exclusive(ExclusivePool::new(2.0)),
    ];
    let abilities = pools.map(|it| [it.can_compact(), it.can_widen(), it.takes_any_page_size()]);
    assert_eq!(abilities, [[true; 3], [true, true, false], [false; 3], [false; 3]]);
}
