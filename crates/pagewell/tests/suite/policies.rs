//! The size-class policies in examples/, and the keys of each pool.

use pagewell::{Error, Lifetime, MemoryConfiguration, MemoryKind, Request};

use crate::support::*;

fn example(name: &str) -> (Device, Memory) {
    let path = format!("{}/examples/{name}.toml", env!("CARGO_MANIFEST_DIR"));
    sim(MemoryConfiguration::from_file(path).unwrap())
}

fn taken(memory: &Memory, size: u64) -> u64 {
    memory.reserve(size).unwrap().alloc_len()
}

fn parked(memory: &Memory) -> Vec<(u64, u64)> {
    memory.usage().total.cached_by_size.iter().map(|cached| (cached.size, cached.count)).collect()
}

#[test]
fn exact_lists_capped_at_512_mib() {
    let (device, memory) = example("exact-lists");
    let first = place(&memory.reserve(10 * MIB).unwrap());
    assert_eq!(taken(&memory, 10 * MIB - 256), 10 * MIB - 256);
    assert_eq!(place(&memory.reserve(10 * MIB).unwrap()), first);
    assert_eq!(parked(&memory), [(10 * MIB - 256, 1), (10 * MIB, 1)]);
    drop(reserve_many(&memory, 10, 64 * MIB));
    assert_eq!(parked(&memory), [(64 * MIB, 8)]);
    drop(memory.reserve(513 * MIB));
    assert_eq!(device.held(), 512 * MIB);
}

#[test]
fn powers_of_two_keyed_by_usage() {
    let (device, memory) = example("usage-classes");
    let reserve =
        |size, kind| memory.reserve_with(Request::new(size).kind(MemoryKind::new(kind))).unwrap();
    let (storage, uniform) = (place(&reserve(3000, 0x80)), place(&reserve(3000, 0x40)));
    assert_ne!(storage, uniform);
    assert_eq!((place(&reserve(4096, 0x80)), place(&reserve(2049, 0x40))), (storage, uniform));
    assert_eq!(reserve(2048, 0x80).alloc_len(), 2048);
    assert_eq!(reserve(5 * MIB, 0x80).alloc_len(), 8 * MIB);
    assert_eq!(device.held(), 8 * MIB + 10 * KIB);
}

#[test]
fn powers_of_two_from_4_kib_to_256_mib_with_1_gib_parked() {
    let (device, memory) = example("bounded-classes");
    assert_eq!([1, 4097, 129 * MIB].map(|size| taken(&memory, size)), [4096, 8192, 256 * MIB]);
    assert_eq!(taken(&memory, 256 * MIB + 1), 256 * MIB + 256);
    assert_eq!(device.held(), 256 * MIB + 12 * KIB);
    drop(reserve_many(&memory, 6, 200 * MIB));
    assert_eq!(parked(&memory), [(256 * MIB, 4)]);
    assert_eq!(device.held(), GIB);
}

#[test]
fn stepped_classes_round_up_and_borrow_within_their_factor() {
    let (_device, memory) = sim(toml("[[pool]]\ntype = 'size-class'\nclasses = 4\nheadroom = 99"));
    assert_eq!(taken(&memory, 16 * MIB + 1), 20 * MIB);
    assert_eq!(taken(&memory, 10 * MIB), 20 * MIB);
    assert_eq!(taken(&memory, 10 * MIB - 256), 10 * MIB);
}

#[test]
fn an_exclusive_page_is_reused_from_the_warm_end_within_its_factor() {
    let (_device, memory) = sim(toml("[[pool]]\ntype = 'exclusive'\nborrow = 1.5\nheadroom = 99"));
    let pages = reserve_many(&memory, 3, 12 * MIB);
    let warm = place(&pages[2]);
    drop(pages);
    assert_eq!(place(&memory.reserve(8 * MIB).unwrap()), warm);
    assert_eq!(taken(&memory, 8 * MIB - 256), 8 * MIB);
}

#[test]
fn a_sliced_page_merges_in_any_order_and_gives_the_tightest_hole() {
    let (device, memory) = sim(toml("[[pool]]\ntype = 'sliced'\npage_size = '16MiB'"));
    let mut random = Random(5);
    let mut live = reserve_many(&memory, 256, 64 * KIB);
    while !live.is_empty() {
        drop(random.take(&mut live));
    }
    let activity = memory.usage().activity;
    assert_eq!((activity.splits, activity.merges), (255, 255));
    drop(memory.reserve(16 * MIB).unwrap());

    // Holes that share a bin, with the only one that fits at the far end of its list.
    let sizes = [MIB + 4096].into_iter().chain([MIB; 8]);
    let pairs = sizes.map(|size| (memory.reserve(size).unwrap(), memory.reserve(1).unwrap()));
    let (holes, _walls): (Vec<_>, Vec<_>) = pairs.unzip();
    let _rest = memory.reserve(memory.usage().total.bytes_in_holes()).unwrap();
    let fits = place(&holes[0]);
    drop(holes);
    assert_eq!(place(&memory.reserve(MIB + 4096).unwrap()), fits);
    assert_eq!(device.stats().storage_calls, 1);
}

#[test]
fn requests_are_routed_by_size_kind_and_lifetime() {
    let (_device, memory) = sim(toml(
        "pool = [{ type = 'direct', kind = 5 }, { type = 'exclusive', lifetime = 'persistent' },
                 { type = 'size-class', up_to = 1024 }, { type = 'sliced', up_to = '1MiB' },
                 { type = 'virtual' }]",
    ));
    let routes = [
        (Request::new(1).kind(MemoryKind::new(5)), "direct"),
        (Request::new(1).lifetime(Lifetime::Persistent), "exclusive"),
        (Request::new(1024), "size-class"),
        (Request::new(1025), "sliced"),
        (Request::new(MIB), "sliced"),
        (Request::new(MIB + 1), "virtual"),
    ];
    // The second time round, the requests take the fast path.
    for (request, name) in routes.into_iter().chain(routes) {
        let _handle = memory.reserve_with(request).unwrap();
        let pool = memory.usage().pools.into_iter().find(|pool| pool.usage.number_allocs == 1);
        assert_eq!(pool.unwrap().name, name);
    }
}

#[test]
fn preallocated_pages_serve_any_size_and_stay_until_a_trim() {
    let pools = ["type = 'sliced'", "type = 'virtual'", "type = 'exclusive'\nup_to = '16MiB'"];
    for pool in pools {
        let rest = if pool.contains("up_to") { "[[pool]]\ntype = 'direct'" } else { "" };
        let text = format!("max_cached = 0\n[[pool]]\n{pool}\npreallocate = '64MiB'\n{rest}");
        let (device, memory) = sim(toml(&text));
        let calls = device.stats().storage_calls;
        drop((memory.reserve(1).unwrap(), memory.reserve(16 * MIB).unwrap()));
        (0..3).for_each(|_| memory.cleanup());
        let usage = memory.usage().total;
        assert_eq!((usage.bytes_preallocated, usage.bytes_cached), (64 * MIB, 0), "{pool}");
        assert_eq!(device.stats().storage_calls, calls, "{pool}");
        memory.trim().unwrap();
        assert_eq!(device.held(), 0, "{pool}");
    }
}

#[test]
fn the_largest_request_can_be_served_and_nothing_above_it() {
    for preset in PRESETS {
        for limit in [100 * KIB + 1, 3 * MIB / 2, 101 * MIB + 77] {
            let (_device, memory) = sim(config(preset).limit(limit));
            let largest = memory.largest_request(MemoryKind::DEFAULT).unwrap();
            assert!(limit - largest < 2 * MIB, "{preset}");
            assert!(memory.reserve(largest).is_ok(), "{preset}");
            memory.trim().unwrap();
            let over = memory.reserve(largest + 1);
            assert!(matches!(over, Err(Error::TooLarge { largest: most, .. }) if most == largest));
        }
    }
}

#[test]
fn a_page_that_the_limit_cut_short_of_its_class_still_serves() {
    let text = "limit = 2048\n[[pool]]\ntype = 'size-class'\nclasses = 'exact'\nborrow = 1\nsmallest = 4096";
    let (device, memory) = sim(toml(text));
    assert!(memory.reserve(256).is_ok());
    assert!(device.held() <= 2048);
}

#[test]
fn a_sliced_request_opens_no_empty_page_that_is_far_too_large() {
    let (_device, memory) = sim(toml("[[pool]]\ntype = 'sliced'\nheadroom = 99"));
    let large = place(&memory.reserve(64 * MIB).unwrap());
    assert_ne!(place(&memory.reserve(8 * MIB).unwrap()), large);
    assert_eq!(place(&memory.reserve(32 * MIB).unwrap()), large);
}

#[test]
fn any_size_may_use_a_large_page_only_while_a_preallocated_one_is_left() {
    let (_device, memory) = sim(toml(
        "pool = [{ type = 'exclusive', up_to = '16MiB', preallocate = '32MiB', headroom = 99 }, { type = 'direct' }]",
    ));
    let kept = memory.reserve(KIB).unwrap();
    memory.trim().unwrap();
    drop(kept);
    assert_eq!(taken(&memory, KIB), 16 * MIB);
    memory.trim().unwrap();
    assert_eq!([16 * MIB, KIB].map(|size| taken(&memory, size)), [16 * MIB, KIB]);
}

#[test]
fn the_whole_device_can_be_preallocated() {
    let (device, _memory) = sim(toml("[[pool]]\ntype = 'sliced'\npreallocate = '100%'"));
    assert_eq!(device.held(), 80 * GIB);
}

#[test]
fn a_request_of_exactly_up_to_stays_in_that_pool_however_many_come_before() {
    let (_device, memory) = sim(toml(
        "pool = [{ type = 'size-class', up_to = 1024 }, { type = 'sliced', up_to = '1MiB' },
                 { type = 'exclusive', up_to = '8MiB' }, { type = 'direct' }]",
    ));
    for (size, name) in [(8 * MIB, "exclusive"), (8 * MIB + 1, "direct")] {
        let _handle = memory.reserve(size).unwrap();
        let pool = memory.usage().pools.into_iter().find(|pool| pool.usage.number_allocs == 1);
        assert_eq!(pool.unwrap().name, name);
    }
}
