use alloc::vec;

use super::*;
use crate::storage::{SimStorage, SimStream};

fn at(lane: u32, tick: u64) -> Point {
    Point { lane, tick }
}

/// Two lanes whose streams are busy until the device steps.
fn busy_lanes() -> (SimStorage, Fences<SimStorage>) {
    let device = SimStorage::new();
    let mut fences = Fences::new(Arc::new(device.clone()));
    for lane in 0..2 {
        fences.open(at(lane, 0), SimStream::new(lane as u16));
        device.keep_busy(SimStream::new(lane as u16));
    }
    (device, fences)
}

#[test]
fn one_fence_answers_for_every_tick_before_it() {
    let (device, mut fences) = busy_lanes();
    fences.observe(at(0, 9));
    assert!(!fences.passed(at(0, 3)));
    device.step();
    assert!(fences.passed(at(0, 3)));
    assert!(fences.is_done(at(0, 9)) && !fences.is_done(at(0, 10)));
}

#[test]
fn a_stream_does_not_wait_twice_for_one_fence() {
    let (_, mut fences) = busy_lanes();
    fences.observe(at(0, 5));
    assert!([3, 5].iter().all(|&tick| fences.order(1, at(0, tick), false)));
    assert_eq!(fences.wait_counts(), (1, 0));
    assert!(!fences.is_ordered(1, at(0, 6)) && !fences.is_ordered(0, at(1, 1)));
}

#[test]
fn a_wait_for_a_retired_stream_says_nothing_of_the_next_stream_in_its_lane() {
    let (device, mut fences) = busy_lanes();
    fences.retire(1).unwrap();
    assert!(fences.order(0, at(1, 4), false) && !fences.is_finished(1));
    device.step();
    assert!(fences.is_finished(1));
    fences.open(at(1, 4), SimStream::new(2));
    assert!(!fences.is_ordered(0, at(1, 5)));
}

#[test]
fn a_capture_makes_no_call() {
    let (device, mut fences) = busy_lanes();
    fences.begin_capture();
    assert!(!fences.passed(at(0, 1)) && !fences.order(1, at(0, 1), false));
    assert_eq!(device.stats().fence_calls, 0);
}

#[test]
fn a_device_that_is_far_behind_keeps_few_fences_and_the_newest_exact() {
    let (_, mut fences) = busy_lanes();
    (1..=1000).for_each(|tick| assert!(!fences.passed(at(0, tick))));
    assert!(fences.timelines[0].stream.outstanding() <= 64);
    assert_eq!(fences.milestone(at(0, 990)).unwrap().point, at(0, 990));
}

#[test]
fn a_full_timeline_drops_every_other_fence_of_its_older_half() {
    let (_, mut fences) = busy_lanes();
    (1..=65).for_each(|tick| assert!(!fences.passed(at(0, tick))));
    let covered = [1, 2, 31, 33, 65].map(|tick| fences.milestone(at(0, tick)).unwrap().point.tick);
    assert_eq!((covered, fences.timelines[0].stream.outstanding()), ([2, 2, 32, 33, 65], 49));
}

#[test]
fn a_wait_that_the_host_has_made_ends_the_fences_before_it() {
    let (device, mut fences) = busy_lanes();
    let milestones = [1, 2, 3].map(|tick| fences.milestone(at(0, tick)).unwrap());
    fences.reached(&milestones[1]);
    let calls = device.stats().fence_calls;
    assert!(fences.passed(at(0, 2)) && device.stats().fence_calls == calls);
    assert_eq!((fences.timelines[0].stream.outstanding(), fences.wait_counts()), (1, (0, 1)));
}

#[test]
fn an_item_is_ready_once_all_its_points_have_passed() {
    let mut queue = WaitQueue::default();
    queue.add('a', vec![at(0, 1), at(1, 1)]);
    queue.add('b', vec![at(1, 2)]);
    queue.add('c', vec![at(1, 3)]);
    queue.remove('b');
    assert_eq!(queue.take_ready(usize::MAX, |point| point.lane == 1), ['c']);
    assert_eq!(queue.latest_ticks().into_iter().collect::<Vec<_>>(), [(0, 1)]);
    assert_eq!(queue.take_ready(usize::MAX, |_| true), ['a']);
    assert!(queue.is_empty());
}

#[test]
fn items_that_were_put_off_are_taken_in_turn_and_once_in_a_round() {
    let mut queue = WaitQueue::default();
    "cabd".chars().for_each(|item| queue.add(item, Vec::new()));
    queue.add('e', vec![at(0, 1)]);
    queue.remove('b');
    assert_eq!(queue.take_ready(usize::MAX, |_| true), ['e']);
    let round = queue.last_turn();
    assert_eq!(queue.take_put_off(round), Some('c'));
    queue.add('c', Vec::new());
    assert_eq!([(); 3].map(|()| queue.take_put_off(round)), [Some('a'), Some('d'), None]);
    assert_eq!(queue.take_put_off(queue.last_turn()), Some('c'));
    assert!(queue.is_empty());
}

#[test]
fn a_wait_is_a_stall_only_if_its_stream_runs_out_of_other_work_first() {
    for (has_other_work, stall) in [(false, true), (true, false)] {
        let (device, mut fences) = busy_lanes();
        device.step();
        (0..=u16::from(has_other_work)).for_each(|lane| device.keep_busy(SimStream::new(lane)));
        assert!(fences.order(1, at(0, 1), true));
        assert_eq!([fences.take_stall(), fences.take_stall()], [stall, false]);
        device.step();
        assert_eq!([fences.take_stall(), fences.take_stall()], [false, false]);
    }
}
