//! The footprint follows demand, and a workload that repeats stops costing anything.

use pagewell::storage::SimStream;
use pagewell::{Preset, Request};

use crate::support::*;

/// Repeats one random step two hundred times, and returns the storage calls and host waits of the last ten.
fn cost_once_settled<const STREAMS: usize>(preset: Preset, seed: u64) -> (u64, u64) {
    // On several streams, size classes can need more than the ceiling in order to settle.
    let lifted = STREAMS > 1 && preset == Preset::SizeClass;
    let (device, memory) = sim(if lifted { config(preset).no_ceiling() } else { config(preset) });
    let streams = streams::<STREAMS>(&memory);
    let mut settled = device.stats();
    for step in 0..200 {
        let (mut random, mut live) = (Random(seed), Vec::new());
        for _ in 0..120 {
            let (own, queue) = streams[random.below(STREAMS as u64) as usize];
            let (other, other_queue) = streams[random.below(STREAMS as u64) as usize];
            let handle = memory.reserve_with(Request::new(random.size(26)).on(own)).unwrap();
            device.launch(queue, &handle.bind());
            if random.below(4) == 0 {
                handle.use_on(other).unwrap();
                order(&device, queue, other_queue);
                device.launch(other_queue, &handle.bind());
            }
            live.push(handle);
            while live.len() as u64 > 8 + random.below(40) {
                drop(random.take(&mut live));
            }
        }
        drop(live);
        device.step();
        if step == 189 {
            settled = device.stats();
        }
    }
    let last = device.stats();
    (last.storage_calls - settled.storage_calls, last.host_waits - settled.host_waits)
}

fn unsettled<const STREAMS: usize>() -> Vec<(Preset, u64, (u64, u64))> {
    let runs = POOLING.into_iter().flat_map(|preset| (0..8).map(move |seed| (preset, seed)));
    runs.map(|(preset, seed)| (preset, seed, cost_once_settled::<STREAMS>(preset, seed)))
        .filter(|(_, _, cost)| *cost != (0, 0))
        .collect()
}

#[test]
fn a_repeating_workload_settles_on_one_stream() {
    assert_eq!(unsettled::<1>(), []);
}

#[test]
fn a_repeating_workload_settles_on_three_streams() {
    assert_eq!(unsettled::<3>(), []);
}

/// Runs a cycle `warm_ups` times, and returns the storage calls of `counted` more runs.
fn calls_once_settled(
    device: &Device,
    warm_ups: u32,
    counted: u32,
    mut cycle: impl FnMut(),
) -> u64 {
    (0..warm_ups).for_each(|_| cycle());
    let settled = device.stats().storage_calls;
    (0..counted).for_each(|_| cycle());
    device.stats().storage_calls - settled
}

#[test]
fn a_rare_large_step_settles() {
    for preset in POOLING {
        let (device, memory) = sim(preset);
        let cycle = || {
            drop(reserve_many(&memory, 100, 20 * MIB));
            (0..70_000).for_each(|_| drop(memory.reserve(2 * MIB).unwrap()));
        };
        assert_eq!(calls_once_settled(&device, 8, 8, cycle), 0, "{preset}");
    }
}

#[test]
fn a_growable_buffer_that_is_seldom_made_gets_the_frames_of_the_last() {
    let (device, memory) = sim(Preset::Auto);
    let cycle = || {
        memory.reserve_growable(Request::new(GIB)).unwrap().resize(GIB).unwrap();
        device.step();
        churn(&memory, 70_000);
    };
    (0..2).for_each(|_| cycle());
    let created = memory.usage().activity.pages_created;
    (0..4).for_each(|_| cycle());
    assert_eq!(memory.usage().activity.pages_created, created);
}

#[test]
fn phases_whose_memory_goes_over_several_passes_and_comes_back_at_once_settle() {
    for preset in POOLING {
        let (device, memory) = sim(preset);
        let cycle = || {
            drop(reserve_many(&memory, 100, 20 * MIB));
            for pieces in [10, 1] {
                (0..70_000 / pieces).for_each(|_| drop(reserve_many(&memory, pieces, 20 * MIB)));
            }
        };
        assert_eq!(calls_once_settled(&device, 3, 3, cycle), 0, "{preset}");
    }
}

#[test]
fn small_requests_on_eight_streams_settle() {
    let (device, memory) = sim(Preset::Auto);
    let streams = streams::<8>(&memory);
    let mut live: Vec<_> = (0..500).map(|_| None).collect();
    let cycle = || {
        let mut random = Random(1);
        for _ in 0..40_000 {
            let (at, size) = (random.below(500) as usize, random.size(18));
            live[at] = None;
            let reserve = |(id, _)| memory.reserve_with(Request::new(size).on(id)).unwrap();
            live[at] = Some(streams.map(reserve));
        }
    };
    assert_eq!(calls_once_settled(&device, 6, 6, cycle), 0);
}

/// One step that holds 240 MiB in equal pieces.
fn hold_in_pieces(device: &Device, memory: &Memory, pieces: u64) {
    let handles = reserve_many(memory, pieces as usize, 240 * MIB / pieces);
    handles.iter().for_each(|handle| device.launch(SimStream::DEFAULT, &handle.bind()));
    drop(handles);
    device.step();
}

#[test]
fn shapes_that_vary_at_random_stay_under_the_ceiling() {
    for preset in POOLING {
        let ((device, memory), mut random) = (sim(preset), Random(1));
        for _ in 0..2000 {
            let octave = 1 << random.below(7);
            hold_in_pieces(&device, &memory, octave + random.below(octave));
        }
        let peak = memory.usage().total.peak_bytes_reserved;
        assert!(peak <= (241 * 3 / 2 + 64) * MIB, "{preset}: {} MiB", peak / MIB);
    }
}

#[test]
fn an_exact_cycle_settles_even_if_that_takes_many_times_the_live_peak() {
    for preset in POOLING {
        let (device, memory) = sim(config(preset).no_ceiling());
        let cycle = || _ = [1, 3, 9, 27, 81].map(|pieces| hold_in_pieces(&device, &memory, pieces));
        assert_eq!(calls_once_settled(&device, 20, 10, cycle), 0, "{preset}");
    }
}

#[test]
fn the_ceiling_wins_over_settling_unless_a_key_raises_it() {
    let peak_in_mib = |keys: &str, pool_keys: &str| {
        let (device, memory) =
            sim(toml(&format!("{keys}\n[[pool]]\ntype = 'exclusive'\n{pool_keys}")));
        let cycle = |_| [1, 3, 9, 27, 81].map(|pieces| hold_in_pieces(&device, &memory, pieces));
        (0..20).map(cycle).for_each(drop);
        memory.totals().peak_bytes_reserved / MIB
    };
    for (keys, pool_keys, factor) in [
        ("", "", 1.45),
        ("ceiling = 1", "", 1.0),
        ("ceiling = 3", "", 3.0),
        ("", "headroom = 2.5", 2.5),
    ] {
        let (peak, ceiling) = (peak_in_mib(keys, pool_keys), (240.0 * factor) as u64 + 64);
        assert!((ceiling - 90..=ceiling).contains(&peak), "{keys}{pool_keys}: {peak} MiB");
    }
    assert!(peak_in_mib("ceiling = 'none'", "") >= 5 * 240);
}

#[test]
fn small_buffers_that_are_made_during_a_spike_do_not_keep_its_memory() {
    for kept in [3 * MIB / 2, 3 * MIB, 7 * MIB] {
        let ((device, memory), mut random) = (sim(Preset::Auto), Random(1));
        let reserve = |_| {
            (
                memory.reserve(20 * MIB + random.below(400 * MIB)).unwrap(),
                memory.reserve(kept).unwrap(),
            )
        };
        let (spike, _survivors): (Vec<_>, Vec<_>) = (0..150).map(reserve).unzip();
        drop(spike);
        memory.trim().unwrap();
        assert!(device.held() <= 150 * (kept + 4 * MIB), "{kept}: {} MiB", device.held() / MIB);
    }
}

#[test]
fn buffers_that_are_copied_into_longer_ones_seldom_need_a_stitch() {
    let (device, memory) = sim(Preset::Auto);
    let mut cache = reserve_many(&memory, 48, 30 * MIB);
    for size in (1..=100).map(|step| 30 * MIB + step * 40 * KIB) {
        cache.iter_mut().for_each(|layer| *layer = memory.reserve(size).unwrap());
        device.step();
    }
    let usage = memory.usage();
    assert!(usage.activity.stitches <= 48 * 100 / 10, "{} stitches", usage.activity.stitches);
    assert!(usage.total.peak_bytes_reserved <= 49 * 34 * MIB * 11 / 10, "{usage}");
}

#[test]
fn a_trim_forgets_the_slack_that_a_workload_has_earned() {
    let small_workload = |memory: &Memory| {
        memory.trim().unwrap();
        memory.reset_peaks();
        // Each size is too large for the holes that the last one left.
        let mut kept = Vec::new();
        for size in [20, 30, 45] {
            kept.extend(reserve_many(memory, 40, size * MIB).into_iter().step_by(8));
        }
        memory.usage().total.peak_bytes_reserved
    };
    let ((_device, memory), (mut random, mut live)) = (sim(Preset::Auto), (Random(1), Vec::new()));
    for _ in 0..3000 {
        live.push(memory.reserve(random.below(400 * MIB)).unwrap());
        if live.len() > 40 {
            random.take(&mut live);
        }
    }
    drop(live);
    assert_eq!(small_workload(&memory), small_workload(&sim(Preset::Auto).1));
}

#[test]
fn more_headroom_for_one_pool_does_not_make_the_others_release_its_pages() {
    let pools = "[[pool]]\ntype = 'exclusive'\nup_to = '8MiB'\nheadroom = 1\n[[pool]]\ntype = 'exclusive'\nheadroom = 3";
    let (_device, memory) = sim(toml(pools));
    [200, 90].into_iter().for_each(|size| drop(memory.reserve(size * MIB)));
    let _small = reserve_many(&memory, 10, 4 * MIB);
    assert_eq!(memory.usage().activity.pages_released, 0);
}

#[test]
fn empty_pages_go_back_before_the_footprint_grows_far_past_the_live_peak() {
    for preset in PRESETS {
        let (device, memory) = sim(preset);
        // A long past does not make a new size count as repeating.
        (0..1000).for_each(|_| drop(memory.reserve(1)));
        for size in (1..=60).map(|step| step * 7 * MIB) {
            let handle = memory.reserve(size).unwrap();
            device.launch(SimStream::DEFAULT, &handle.bind());
            assert!(device.held() <= size * 3 / 2, "{preset}: {} for {size}", device.held());
        }
    }
}

#[test]
fn small_programs_hold_little() {
    for preset in PRESETS {
        let (device, memory) = sim(preset);
        let _handles = reserve_many(&memory, 10, KIB);
        // Nothing smaller than a frame can be mapped.
        let most = if preset == Preset::Virtual { 2 * MIB } else { 64 * KIB };
        assert!(device.held() <= most, "{preset} holds {}", device.held());
    }
}

#[test]
fn a_sliced_pools_pages_grow_with_it() {
    let (device, memory) = sim(Preset::Sliced);
    let _handles = reserve_many(&memory, 2048, 4 * KIB);
    assert_eq!((device.held(), device.stats().pages), (8 * MIB, 9));
}

#[test]
fn a_small_gain_is_not_worth_a_wait() {
    let (device, memory) = sim(toml("[[pool]]\ntype = 'exclusive'\nheadroom = 1"));
    let _padded = memory.reserve(GIB + 1).unwrap();
    device.launch(SimStream::DEFAULT, &memory.reserve(MIB).unwrap().bind());
    let _next = memory.reserve(64 * MIB).unwrap();
    assert_eq!((device.stats().host_waits, memory.usage().total.bytes_cached), (0, MIB));
}
