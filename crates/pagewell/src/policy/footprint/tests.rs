use super::*;

const MIB: u64 = 1 << 20;

/// A request for 100 MiB that would bring the live bytes, and the footprint, to 1,000 MiB.
const AT: Situation = Situation {
    size: 100 * MIB,
    growth: 100 * MIB,
    live: 900 * MIB,
    reserved: 900 * MIB,
    limit: u64::MAX,
    allocations: 0,
    headroom: 1.0,
    ceiling: 1.5,
};

fn reserving(mib: u64) -> Situation {
    Situation { reserved: mib * MIB, ..AT }
}

fn target_in_mib(footprint: &Footprint) -> u64 {
    footprint.target(&AT) / MIB
}

#[test]
fn the_target_starts_at_the_live_peak_times_the_headroom() {
    let mut footprint = Footprint::default();
    assert_eq!([AT, reserving(950)].map(|at| footprint.excess(&at)), [0, 50 * MIB]);
    assert_eq!(footprint.target(&Situation { headroom: 1.25, ..AT }), 1250 * MIB);
    footprint.observe(2000 * MIB);
    assert_eq!(target_in_mib(&footprint), 2000);
    assert_eq!(footprint.target(&Situation { limit: MIB, ..AT }), MIB);
}

#[test]
fn no_cost_lifts_the_target_above_the_ceiling() {
    for cost in [Cost::Fence, Cost::Refault, Cost::Stitch, Cost::Wait, Cost::Stall] {
        let mut footprint = Footprint::default();
        (0..100).for_each(|turn| footprint.earn(cost, &reserving(1000 + 100 * turn)));
        assert_eq!(target_in_mib(&footprint), if cost == Cost::Fence { 1008 } else { 1564 });
    }
}

#[test]
fn with_no_ceiling_a_cost_earns_all_that_would_have_saved_it() {
    let (mut footprint, at) =
        (Footprint::default(), Situation { ceiling: f64::INFINITY, ..reserving(9000) });
    footprint.earn(Cost::Refault, &at);
    assert!(footprint.has_earned(&at) && footprint.excess(&at) == 0);
}

#[test]
fn sweeps_take_back_what_was_earned_and_then_the_peak() {
    let mut footprint = Footprint::default();
    footprint.observe(1200 * MIB);
    footprint.earn(Cost::Wait, &reserving(1400));
    assert_eq!(target_in_mib(&footprint), 1500);
    for target in [1200, 1000] {
        footprint.relax(900 * MIB);
        assert_eq!(target_in_mib(&footprint), target);
    }
}

#[test]
fn a_miss_is_a_refault_once_it_comes_back_after_a_while() {
    let mut footprint = Footprint::default();
    let mut is_refault =
        |allocations, live| footprint.is_refault(&Situation { allocations, live, ..AT });
    assert!(!is_refault(0, AT.live) && !is_refault(10, AT.live) && !is_refault(999, AT.live / 2));
    assert!(is_refault(1000, AT.live + 1));
}

#[test]
fn a_small_gain_is_worth_evicting_only_if_it_is_enough_or_past_the_ceiling() {
    let footprint = Footprint::default();
    let worth = |reserved, gain| footprint.is_worth_evicting(&reserving(reserved), gain * MIB);
    assert!(
        !worth(1000, 2) && worth(1000, 8) && worth(902, 2) && worth(1500, 2) && !worth(1500, 0)
    );
}

#[test]
fn stitches_earn_only_once_their_budget_is_spent() {
    let after = |allocations_apart: u64| {
        let mut footprint = Footprint::default();
        for turn in 0..100 {
            let allocations = turn * allocations_apart;
            let at = Situation { allocations, live: AT.live - turn, ..reserving(1000) };
            footprint.note_stitch(&at, 10, 50);
        }
        target_in_mib(&footprint)
    };
    assert_eq!([after(10 * ALLOCATIONS_PER_MAP), after(0)], [1000, 1500]);
}

#[test]
fn a_stitch_that_is_made_again_and_again_earns_within_the_budget() {
    let mut footprint = Footprint::default();
    let targets = [0, 1, 2, 3, 4].map(|step| {
        footprint.note_stitch(&Situation { allocations: step * 10_000, ..reserving(1000) }, 1, 50);
        target_in_mib(&footprint)
    });
    assert_eq!(targets, [1000, 1000, 1000, 1025, 1050]);
}

#[test]
fn stalls_that_go_on_earn_more_and_more() {
    let mut footprint = Footprint::default();
    let targets = [(); 5].map(|()| {
        footprint.earn(Cost::Stall, &reserving(1000));
        target_in_mib(&footprint)
    });
    assert_eq!(targets, [1100, 1200, 1300, 1450, 1564]);
}

#[test]
fn the_ceiling_is_passed_at_the_first_byte_above_it() {
    let (footprint, ceiling) = (Footprint::default(), 1564 * MIB);
    let at = |reserved| Situation { reserved, ..AT };
    assert_eq!(
        [ceiling, ceiling + 1].map(|bytes| footprint.is_past_ceiling(&at(bytes))),
        [false, true]
    );
    let waits =
        |bytes| [0, 1, 2, 3].map(|waits| footprint.is_worth_waiting(&at(bytes - AT.growth), waits));
    assert_eq!(
        [waits(ceiling), waits(ceiling + 1)],
        [[true, false, false, false], [true, true, true, false]]
    );
}

#[test]
fn what_is_earned_is_earned_to_the_byte() {
    let mut footprint = Footprint::default();
    footprint.earn(Cost::Wait, &reserving(1100));
    assert_eq!(
        [1100 * MIB, 1100 * MIB + 1]
            .map(|reserved| footprint.has_earned(&Situation { reserved, ..AT })),
        [true, false]
    );
    let mut footprint = Footprint::default();
    footprint.earn(Cost::Fence, &reserving(904));
    assert_eq!(target_in_mib(&footprint), 1004);
}

#[test]
fn a_pool_is_short_of_maps_from_half_of_its_budget_until_allocations_have_paid_for_them() {
    let mut footprint = Footprint::default();
    footprint.note_stitch(&AT, 80, 10);
    assert!(!footprint.is_short_of_maps(&AT, 10));
    footprint.note_stitch(&AT, 80, 10);
    let short = |allocations| footprint.is_short_of_maps(&Situation { allocations, ..AT }, 10);
    assert_eq!([3999, 4000].map(short), [true, false]);
    assert_eq!(footprint.earned, 0);
    footprint.note_stitch(&AT, 1, 10);
    assert_eq!(footprint.earned, 925 * MIB);
}

#[test]
fn a_repeat_is_a_while_later_and_within_half_a_percent_of_the_live_bytes() {
    for (later, more, repeats) in [(255, 0, false), (256, 4 * MIB - 1, true), (256, 4 * MIB, false)]
    {
        let (mut footprint, at) =
            (Footprint::default(), Situation { live: 1024 * MIB, allocations: 1000, ..AT });
        footprint.is_refault(&at);
        let again = Situation { live: at.live + more, allocations: 1000 + later, ..at };
        assert_eq!(footprint.is_refault(&again), repeats);
    }
}

#[test]
fn a_size_that_creeps_gets_room_for_two_more_if_it_is_a_small_part_of_what_is_live() {
    let at = |size| Situation { size, live: 1600 * MIB, ..AT };
    let mut footprint = Footprint::default();
    let creeps = [99 * MIB, 100 * MIB, 100 * MIB + 1].map(|size| footprint.creeps(&at(size)));
    assert_eq!(creeps, [false, true, false]);
    let fits =
        |reserved, ceiling| footprint.has_room_to_creep(&Situation { reserved, ceiling, ..AT });
    assert_eq!([1108 * MIB, 1108 * MIB + 1].map(|reserved| fits(reserved, 1.5)), [true, false]);
    assert_eq!([964 * MIB, 964 * MIB + 1].map(|reserved| fits(reserved, 1.0)), [true, false]);
}

#[test]
fn a_trim_forgets_what_was_earned_but_not_the_peak_of_a_costly_cycle() {
    let mut footprint = Footprint::default();
    let targets = [(0, 0), (10, 10), (10_000, 20)].map(|(allocations, pages_created)| {
        footprint.observe(1200 * MIB);
        footprint.earn(Cost::Wait, &reserving(1400));
        footprint.note_trim(Counts { allocations, pages_created });
        target_in_mib(&footprint)
    });
    assert_eq!(targets, [1000, 1200, 1000]);
}

#[test]
fn only_so_many_misses_are_remembered() {
    let mut footprint = Footprint::default();
    let counts: alloc::vec::Vec<_> = (0..=REMEMBERED_MISSES as u64)
        .map(|size| {
            footprint.is_refault(&Situation { size, ..AT });
            footprint.misses.len()
        })
        .collect();
    assert_eq!(counts[REMEMBERED_MISSES - 1..], [REMEMBERED_MISSES, 1]);
}
