//! The contracts, under random sequences, on every pool.

use pagewell::pool::Classes;
use pagewell::{MemoryConfiguration, PoolConfiguration, Preset};
use pagewell_testkit::{PoolSuite, Reach, Search, Sequence};

use crate::custom_pool::{self, BumpPool};

fn conforms(config: impl Into<MemoryConfiguration>) -> Reach {
    let reach = PoolSuite::from_config(config).run().unwrap();
    assert!(reach.reclaims > 0 && reach.faults > 0, "{reach}");
    reach
}

#[test]
fn the_virtual_preset_conforms() {
    let reach = conforms(Preset::Virtual);
    assert!(reach.stitches > 0 && reach.pages_swept > 0 && reach.transfers > 0, "{reach}");
}

#[test]
fn the_sliced_preset_conforms() {
    let reach = conforms(Preset::Sliced);
    assert!(reach.splits > 0 && reach.merges > 0 && reach.allocations_moved > 0, "{reach}");
}

#[test]
fn the_exclusive_preset_conforms() {
    assert!(conforms(Preset::Exclusive).pages_swept > 0);
}

#[test]
fn the_size_class_preset_conforms() {
    assert!(conforms(Preset::SizeClass).pages_swept > 0);
}

#[test]
fn exact_size_classes_conform() {
    let pool = PoolConfiguration::size_class().classes(Classes::Exact).borrow(1.0);
    assert!(conforms(MemoryConfiguration::new().pool(pool.smallest(1 << 18))).pages_swept > 0);
}

#[test]
fn the_direct_preset_conforms() {
    assert_eq!(conforms(Preset::Direct).transfers, 0);
}

#[test]
fn the_example_pool_conforms_and_runs() {
    assert!(PoolSuite::new(BumpPool::new).run().unwrap().transfers > 0);
    custom_pool::main().unwrap();
}

#[test]
fn random_configurations_keep_the_contracts() {
    let reach = Search::new().sequences(512).run().unwrap();
    let Reach {
        splits,
        merges,
        pages_swept: sweeps,
        reclaims,
        stitches,
        transfers,
        allocations_moved: moves,
        ..
    } = reach;
    assert!([splits, merges, sweeps, reclaims, stitches, transfers, moves].iter().all(|&n| n > 0));
    let for_servers = [reach.temporaries_shared, reach.sleeps, reach.shares, reach.fallbacks];
    assert!(for_servers.iter().all(|&n| n > 0) && reach.past_ceiling > 0, "{reach}");
    assert!(reach.undeclared_uses > 0, "{reach}");
}

#[test]
fn spilling_conforms_with_and_without_a_virtual_pool() {
    for preset in [Preset::Auto, Preset::Sliced] {
        let reach = conforms(MemoryConfiguration::from(preset).spill(40 << 20));
        assert!(reach.spills > 0 && reach.offloads > 0 && reach.restores > 0, "{reach}");
    }
}

/// One wait frees the graph's block, and a second releases its frame.
#[test]
fn a_miss_waits_again_before_it_grows_past_the_ceiling() {
    let sequence = r#"
        device vast
        config preset = "virtual"
        capture
        reserve size=805306368 kind=1
        end-capture
        reserve size=1
        drop
        drop-graph
        reserve size=1
        reserve size=805306368
    "#;
    assert_eq!(sequence.parse::<Sequence>().unwrap().run().unwrap().past_ceiling, 0);
}

#[test]
fn a_seed_fixes_the_search() {
    let search = |seed| Search::new().seed(seed).sequences(4).run().unwrap();
    assert_eq!(search(1), search(1));
    assert_ne!(search(1).placement, search(2).placement);
}

#[test]
fn a_sequence_survives_being_printed() {
    for seed in 1..40u32 {
        let bytes: Vec<u8> =
            (0..900).map(|at| ((seed * 977 + at).pow(2) / 7 % 257) as u8).collect();
        let sequence = Sequence::from_bytes(&bytes);
        let again: Sequence = sequence.to_string().parse().unwrap();
        assert_eq!(again.run().unwrap(), sequence.run().unwrap());
    }
    for wrong in ["jump", "reserve size", "reserve item=1", "device none", "config limt = 1"] {
        assert!(wrong.parse::<Sequence>().is_err(), "{wrong}");
    }
}
