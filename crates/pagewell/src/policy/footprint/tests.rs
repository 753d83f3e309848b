//! The rule on numbers alone. The peak is 1,000 MiB, and adding a mebibyte costs ten microseconds.

use super::*;

const MIB: u64 = 1 << 20;
const AT: Situation = Situation {
    size: 100 * MIB,
    growth: 100 * MIB,
    live: 500 * MIB,
    pending: 0,
    reserved: 1000 * MIB,
    most: u64::MAX,
    headroom: 1.0,
    ceiling: 1.5,
    ceiling_is_per_stream: false,
    waits_to_save_memory: true,
};
/// What earns room for one request of `AT`.
const RENT: u64 = PATIENCE * 1_000_000;

fn price(bytes: u64) -> u64 {
    bytes / MIB * 10_000
}

fn after(costs: &[Cost]) -> Footprint {
    let mut footprint = Footprint::default();
    footprint.observe(1000 * MIB);
    costs.iter().for_each(|&cost| footprint.pay(cost, price, &AT));
    footprint
}

fn target(footprint: &Footprint, at: Situation) -> u64 {
    footprint.target(&at) / MIB
}

#[test]
fn the_target_starts_at_the_peak_times_the_headroom() {
    let situations = [AT, Situation { headroom: 1.25, ..AT }, Situation { live: 1200 * MIB, ..AT }];
    assert_eq!(situations.map(|at| target(&after(&[]), at)), [1000, 1250, 1300]);
    assert_eq!(Footprint::default().target(&Situation { size: 1, live: 0, ..AT }), FLOOR);
}

#[test]
fn costs_past_their_grace_earn_the_memory_that_would_have_saved_them() {
    let targets =
        [1, 2, 3, 4].map(|count| target(&after(&[Cost::Calls(RENT / 2); 4][..count]), AT));
    assert_eq!(targets, [1000, 1000, 1050, 1100]);
    let targets = [10, 11].map(|count| target(&after(&[Cost::Stitch(RENT); 11][..count]), AT));
    assert_eq!(targets, [1000, 1100], "stitches have a grace for the whole pool");
    assert_eq!(target(&after(&[Cost::Stall; 16]), AT), 1100);
}

#[test]
fn one_cost_earns_room_for_one_request_at_most_and_none_at_a_new_peak() {
    let mut footprint = after(&[Cost::Calls(u64::MAX)]);
    footprint.pay(Cost::Calls(u64::MAX), price, &Situation { live: 901 * MIB, ..AT });
    assert_eq!(target(&footprint, AT), 1100);
}

#[test]
fn a_cost_that_any_allocator_has_earns_nothing_however_long_it_goes_on() {
    for (cost, earns) in [(TOLERATED_CALLS * 1000, false), (TOLERATED_CALLS * 2000, true)] {
        let mut footprint = after(&[]);
        for step in 1..100 {
            footprint.pay(Cost::Calls(cost), price, &AT);
            footprint.count_allocations(step * 1000);
        }
        assert_eq!(target(&footprint, AT) > 1000, earns);
    }
}

#[test]
fn the_slack_stays_under_the_ceiling_and_gives_way_as_the_device_fills() {
    let footprint = after(&[Cost::Calls(RENT); 100]);
    let targets =
        [u64::MAX, 1400 * MIB, 900 * MIB].map(|most| target(&footprint, Situation { most, ..AT }));
    assert_eq!(targets, [1564, 1200, 900]);
}

#[test]
fn a_pass_takes_back_the_slack_that_is_not_used_and_two_sweeps_forget_the_peak() {
    let mut footprint = after(&[Cost::Calls(RENT); 4]);
    let passes = [(1200, false), (1200, true), (100, true)].map(|(reserved, has_swept)| {
        footprint.relax(reserved * MIB, has_swept);
        target(&footprint, AT)
    });
    assert_eq!(passes, [1200, 1200, 700]);
    footprint.forget();
    assert_eq!(target(&footprint, AT), 600);
}

#[test]
fn a_small_gain_or_a_second_wait_is_worth_it_only_past_the_ceiling() {
    let (footprint, past) = (after(&[]), Situation { growth: 565 * MIB, ..AT });
    let evicts = [(AT, 7), (AT, 8), (past, 1), (past, 0)]
        .map(|(at, gain)| footprint.is_worth_evicting(&at, gain * MIB));
    assert_eq!(evicts, [false, true, true, false]);
    let waits = [(AT, 0), (AT, 1), (past, 2), (past, 3)]
        .map(|(at, waits)| footprint.is_worth_waiting(&at, waits));
    assert_eq!(waits, [true, false, true, false]);
}

#[test]
fn misses_earn_memory_at_its_price_unless_they_are_rare() {
    let for_one_request = (price(AT.size) / MISS) as usize;
    assert_eq!(target(&after(&alloc::vec![Cost::Miss; 3 * for_one_request]), AT), 1199);
    let mut footprint = after(&[]);
    for miss in 1..10_000 {
        footprint.pay(Cost::Miss, price, &AT);
        footprint.count_allocations(miss * MISS / TOLERATED_MISSES);
    }
    assert_eq!(target(&footprint, AT), 1000);
}

#[test]
fn streams_that_overlap_may_have_the_sum_of_their_peaks_until_those_are_forgotten() {
    let (mut footprint, at) = (after(&[]), Situation { ceiling_is_per_stream: true, ..AT });
    (0..4).for_each(|lane| footprint.observe_lane(lane, 1000 * MIB, 300 * MIB));
    assert_eq!([at, AT].map(|at| footprint.ceiling(&at) / MIB), [6064, 1564]);
    footprint.forget();
    assert_eq!(footprint.ceiling(&at) / MIB, 1864);
}

#[test]
fn a_pool_that_does_not_wait_has_room_for_what_is_pending() {
    let at = Situation { pending: 200 * MIB, ..AT };
    let situations = [at, Situation { waits_to_save_memory: false, ..at }];
    assert_eq!(situations.map(|at| target(&after(&[]), at)), [1000, 1200]);
}
