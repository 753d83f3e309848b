//! The arena's tables on their own, in bytes that are easy to count.

use alloc::vec;
use alloc::vec::Vec;

use super::frames::{Frame, Frames};
use super::stitches::Stitches;
use crate::backing::idle::Cached;
use crate::pool::Hole;

type Span = (u64, u64);

fn holes(spans: &[Span]) -> Vec<Hole> {
    spans.iter().map(|&(offset, size)| Hole { node: 0, offset, size }).collect()
}

fn spans(holes: &[Hole]) -> Vec<Span> {
    holes.iter().map(|hole| (hole.offset, hole.size)).collect()
}

/// Frames that lie side by side from zero on.
fn frames(sizes: &[u64]) -> Frames {
    let (mut frames, mut end) = (Frames::default(), 0);
    let frame = |&size: &u64| {
        end += size;
        let (home, key) = (end - size, Default::default());
        Frame { home, size, key, freed_at: 0, marked: false, preallocated: false }
    };
    frames.insert(sizes.iter().map(frame).collect());
    frames
}

fn plan(frames: &Frames, free: &[Span], size: u64) -> Result<Vec<Span>, u64> {
    frames.plan(size, &holes(free)).map(|pieces| spans(&pieces))
}

#[test]
fn only_the_ends_of_a_stitch_lie_in_frames_that_are_partly_used() {
    let frames = frames(&[10; 14]);
    let free = [(5, 25), (38, 13), (60, 27), (92, 3), (107, 25)];
    let all = vec![(5, 25), (40, 10), (110, 20), (60, 27)];
    assert_eq!(plan(&frames, &free, 82), Ok(all));
    assert_eq!(plan(&frames, &free, 30), Ok(vec![(5, 25), (40, 5)]));
    assert_eq!(plan(&frames, &free, 85), Err(3));
}

#[test]
fn one_hole_can_be_both_ends_of_a_stitch() {
    let free = [(5, 22), (40, 12)];
    assert_eq!(plan(&frames(&[10; 6]), &free, 32), Ok(vec![(5, 15), (40, 10), (20, 7)]));
    let free = [(5, 22), (40, 17)];
    assert_eq!(plan(&frames(&[10; 6]), &free, 32), Ok(vec![(5, 15), (40, 17)]));
}

#[test]
fn a_stitch_takes_the_small_holes_first() {
    let (frames, free) = (frames(&[10, 10, 10, 10, 24, 6, 10]), [(0, 30), (40, 24), (70, 10)]);
    assert_eq!(plan(&frames, &free, 40), Ok(vec![(70, 10), (40, 24), (0, 6)]));
}

#[test]
fn frames_are_found_by_home() {
    let mut frames = frames(&[10; 40]);
    assert_eq!([frames.within(5, 30), frames.within(10, 29)], [1..3, 1..2]);
    assert_eq!([frames.touching(5, 30), frames.touching(10, 31)], [0..3, 1..4]);
    frames.mark_only(&holes(&[(5, 25), (40, 10)]));
    frames.note_use(15, 20, 7);
    frames.note_use(10, 11, 5);
    let ages: Vec<_> = frames.slice(0..3).iter().map(|it| (it.freed_at, it.marked)).collect();
    assert_eq!(ages, [(0, false), (7, false), (0, true)]);
    assert_eq!((frames.remove(20).home, frames.touching(0, 400)), (20, 0..39));
}

fn stitches(all: &[&[Span]]) -> Stitches {
    let mut stitches = Stitches::default();
    stitches.move_to(1000, 100_000);
    for homes in all {
        let (at, _) = stitches.add(homes.iter().map(|(_, size)| size).sum()).unwrap();
        stitches.set_segments(at, homes.iter().copied());
    }
    stitches
}

fn find(stitches: &mut Stitches, size: u64, free: &[Span]) -> Option<(u64, Vec<Span>)> {
    let mut pieces = Vec::new();
    stitches.find(size, &holes(free), &mut pieces).map(|(_, address)| (address, spans(&pieces)))
}

/// Every pattern of twelve free and used bytes, against a search byte by byte.
#[test]
fn a_stitch_serves_exactly_where_its_bytes_are_free() {
    let homes = [(8, 4), (0, 2), (4, 3), (2, 1)];
    let bytes: Vec<u64> = homes.iter().flat_map(|&(home, size)| home..home + size).collect();
    let mut stitches = stitches(&[&homes]);
    for pattern in 0..1u32 << 12 {
        let is_free = |home: &u64| pattern >> home & 1 == 1;
        let free: Vec<u64> = (0..12).filter(is_free).collect();
        let free = free.chunk_by(|a, b| a + 1 == *b).map(|run| (run[0], run.len() as u64));
        let free: Vec<Span> = free.collect();
        for size in free.iter().map(|(_, size)| size + 1).max().unwrap_or(1)..=10 {
            let first = bytes.windows(size as usize).position(|window| window.iter().all(is_free));
            let found = find(&mut stitches, size, &free).map(|(address, pieces)| {
                (address, pieces.iter().flat_map(|&(home, size)| home..home + size).collect())
            });
            let expected =
                first.map(|at| (1000 + at as u64, bytes[at..][..size as usize].to_vec()));
            assert_eq!(found, expected, "{size} in {free:?}");
        }
    }
}

#[test]
fn the_smallest_and_then_the_newest_stitch_serves() {
    let small = [(0, 10), (20, 10)];
    let mut stitches = stitches(&[&small, &small, &[(0, 10), (20, 20)]]);
    let address =
        |size| find(&mut stitches, size, &[(0, 10), (20, 15)]).map(|(address, _)| address);
    assert_eq!([20, 25, 26].map(address), [Some(1020), Some(1040), None]);
}

#[test]
fn no_byte_of_a_frame_that_is_mapped_twice_serves_twice() {
    let mut stitches = stitches(&[&[(0, 10), (20, 10), (0, 10)]]);
    let pieces = vec![(6, 4), (20, 10), (0, 4)];
    assert_eq!(find(&mut stitches, 18, &[(0, 4), (6, 4), (20, 10)]), Some((1006, pieces)));
    assert_eq!(find(&mut stitches, 21, &[(0, 10), (20, 10)]), None);
}

#[test]
fn the_stitch_that_was_used_longest_ago_and_holds_nothing_is_evicted() {
    let mut stitches = stitches(&[&[(0, 1), (5, 1)], &[(10, 1), (15, 2)], &[(20, 1), (25, 3)]]);
    let _user = stitches.use_at(2, 4);
    drop([3, 1, 3].map(|lane| stitches.use_at(0, lane)));
    let evicted = [(); 3].map(|()| stitches.evict().map(|it| (it.address, it.lanes.clone())));
    assert_eq!(evicted, [Some((1002, vec![])), Some((1000, vec![1, 3])), None]);
    assert_eq!(stitches.counts(), (1, 2));
    let free = [(0, 1), (5, 1), (20, 1), (25, 1)];
    assert_eq!(find(&mut stitches, 2, &free).map(|(address, _)| address), Some(1005));
}

#[test]
fn a_frame_is_cut_from_every_stitch_and_the_rest_still_serves() {
    let mut stitches = stitches(&[&[(50, 10), (0, 30), (70, 10)], &[(10, 10)]]);
    let mut unmapped = Vec::new();
    let unmap = |address| {
        unmapped.push(address);
        Ok(())
    };
    assert_eq!(stitches.cut(10, 10, unmap), Ok(()));
    assert_eq!((unmapped, stitches.counts()), (vec![1050, 1020], (1, 0)));
    let free = [(0, 10), (20, 10), (50, 10), (70, 10)];
    assert_eq!(find(&mut stitches, 20, &free).map(|(address, _)| address), Some(1000));
    assert_eq!(find(&mut stitches, 20, &free[1..]).map(|(address, _)| address), Some(1030));
    assert_eq!(find(&mut stitches, 21, &free), None);
}

#[test]
fn preallocated_frames_are_counted_apart_from_cached_ones() {
    let mut frames = frames(&[10, 20]);
    let key = Default::default();
    frames.insert(vec![Frame {
        home: 30,
        size: 5,
        key,
        freed_at: 0,
        marked: false,
        preallocated: true,
    }]);
    assert_eq!(
        frames.count_within(&holes(&[(0, 35)])),
        Cached { bytes: 30, pages: 2, preallocated_bytes: 5 }
    );
    assert_eq!(
        frames.count_within(&holes(&[(1, 33)])),
        Cached { bytes: 20, pages: 1, preallocated_bytes: 0 }
    );
}
