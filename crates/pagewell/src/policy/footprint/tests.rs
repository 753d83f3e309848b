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
