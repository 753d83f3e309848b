//! The presets on a storage that cuts pages from blocks of its own.

use pagewell::storage::{Limits, Sharing, SimStorage};
use pagewell::{MemoryConfiguration, Preset, Request};

use crate::support::*;

fn with_blocks() -> SimStorage {
    let limits = Limits::new(256, GIB).with_block_size(16 * MIB);
    SimStorage::with_limits(limits.with_sharing(Sharing::Restricted))
}

#[test]
fn auto_keeps_15_percent_beyond_the_live_peak_unless_a_ceiling_is_given() {
    let peak = |config: MemoryConfiguration| {
        let (_device, memory) = sim_on(with_blocks(), config);
        for (count, mib) in [(10, 100), (40, 10)].repeat(20) {
            drop(reserve_many(&memory, count, mib * MIB));
        }
        memory.totals().peak_bytes_reserved / MIB
    };
    assert!((1065..=1214).contains(&peak(config(Preset::Auto))));
    assert!(peak(toml("ceiling = 1")) <= 1064);
    assert_eq!(peak(config(Preset::Exclusive)), 1400);
    assert_eq!(peak(toml("ceiling = 1.45")), 1400);
}

/// Four streams answer requests of varying length, whose buffers grow with the length or with its
/// square. Returns the host's waits in the last of eight equal rounds.
fn waits_of_a_server(sharing: Sharing, config: &str) -> u64 {
    let limits = Limits::new(256, GIB).with_block_size(16 * MIB).with_sharing(sharing);
    let (device, memory) = sim_on(SimStorage::with_limits(limits), toml(config));
    let (_weights, streams) = (reserve_many(&memory, 28, 4 * MIB), streams::<4>(&memory));
    let layer = [(16, 0), (16, 0), (0, 1), (0, 1), (0, 1), (16, 0), (64, 0), (64, 0), (256, 0)];
    let round = |_| {
        let (mut random, before) = (Random(1), memory.usage().activity.host_waits);
        for _request in 0..8 {
            let mut requests = streams.map(|stream| (stream, 64 + random.below(449), Vec::new()));
            for (linear, square) in layer.repeat(6) {
                for ((id, stream), length, live) in &mut requests {
                    let size = linear * *length * KIB + square * length.pow(2) * 256;
                    live.push(memory.reserve_with(Request::new(size).on(*id)).unwrap());
                    live.drain(..live.len().saturating_sub(3));
                    device.keep_busy(*stream);
                }
            }
            drop(requests);
            device.step();
        }
        memory.usage().activity.host_waits - before
    };
    (0..8).map(round).collect::<Vec<_>>()[7]
}

#[test]
fn waits_earn_memory_as_far_as_the_ceiling_and_auto_has_one_for_each_stream() {
    for (sharing, ceiling) in [(Sharing::Free, "1.45"), (Sharing::Restricted, "1.15")] {
        let configs = [&format!("ceiling = {ceiling}"), "", "ceiling = 'none'"];
        let [together, auto, none] = configs.map(|config| waits_of_a_server(sharing, config));
        assert!(together > auto && none == 0, "{sharing:?}: {together}, {auto} and {none} waits");
    }
}

#[test]
fn sliced_requests_share_pages_of_two_blocks() {
    let (_device, memory) = sim_on(with_blocks(), Preset::Sliced);
    let _live = (reserve_many(&memory, 64, 8 * MIB), memory.reserve(KIB).unwrap());
    assert_eq!(memory.totals().bytes_reserved, 512 * MIB + 64 * KIB);
    // Two pages of 16 MiB come first.
    assert_eq!(memory.usage().activity.pages_created, 2 + 15 + 1);
}

#[test]
fn shared_pages_are_a_thirty_second_of_a_large_pool_and_shrink_with_it() {
    let (_device, memory) = sim_on(with_blocks(), Preset::Sliced);
    let growth_for_40_mib = || {
        let (before, _live) = (memory.totals().bytes_reserved, memory.reserve(40 * MIB).unwrap());
        (memory.totals().bytes_reserved - before) / MIB
    };
    let large = reserve_many(&memory, 4, GIB);
    assert_eq!(growth_for_40_mib(), 128);
    drop(large);
    memory.trim().unwrap();
    assert_eq!(growth_for_40_mib(), 40);
}
