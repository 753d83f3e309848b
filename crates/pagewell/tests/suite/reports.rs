//! Counters, the report on running out, snapshots and labels.

use pagewell::snapshot::Snapshot;
use pagewell::storage::{Limits, SimStorage, SimStream};
use pagewell::{Error, Lifetime, MemoryKind, OutOfMemory, Preset, Request, Scope};

use crate::support::*;

fn refusal(memory: &Memory, size: u64) -> OutOfMemory {
    match memory.reserve(size) {
        Err(Error::OutOfMemory(report)) => *report,
        other => panic!("{other:?}"),
    }
}

#[test]
fn the_counters_say_where_every_byte_is() {
    let (_device, memory) =
        sim(toml("limit = '1GiB'\n[[pool]]\ntype = 'sliced'\npage_size = '1MiB'"));
    let _live = memory.reserve(1000).unwrap();
    drop((memory.reserve(2000), memory.reserve(MIB)));
    let usage = memory.usage();
    let total = &usage.total;
    assert_eq!((total.number_allocs, total.bytes_in_use, total.bytes_padding), (1, 1000, 24));
    assert_eq!(
        (total.peak_number_allocs, total.peak_bytes_in_use, total.peak_bytes_padding),
        (3, MIB + 3000, 72)
    );
    assert_eq!(
        (total.bytes_cached, total.cached_pages, total.bytes_in_holes()),
        (MIB, 1, MIB - 1024)
    );
    assert_eq!((total.hits, total.misses, total.returns), (1, 2, 2));
    assert_eq!(usage.pools[0].usage, *total);
    let table = usage.to_string();
    let words: Vec<_> =
        table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    assert_eq!(
        words[2..],
        ["total 1 1000 B 24 B 1.00 MiB 0 B 2.00 MiB 2.00 MiB 1 2", "limit 1.00 GiB"]
    );

    memory.trim().unwrap();
    memory.reset_peaks();
    for usage in [memory.usage().total, memory.usage().pools.remove(0).usage] {
        assert_eq!((usage.peak_bytes_in_use, usage.peak_bytes_reserved), (1000, MIB));
    }
}

#[test]
fn each_kind_and_lifetime_has_its_own_row() {
    let (_device, memory) = sim(Preset::Sliced);
    let request = Request::new(1).kind(MemoryKind::new(3)).lifetime(Lifetime::Persistent);
    let _live = memory.reserve_with(request).unwrap();
    assert_eq!(memory.usage().pools.len(), 4);
    assert!(memory.usage().to_string().contains("\nsliced up to 1MiB, kind 3, persistent  "));
}

#[test]
fn running_out_names_the_limit_the_biggest_labels_and_the_cure() {
    let (_device, memory) = sim(config(Preset::Sliced).limit(100 * MIB));
    let labelled =
        |size, label| memory.reserve_with(Request::new(size * MIB).label(label)).unwrap();
    let _live = [labelled(20, "kv"), labelled(30, "weights"), labelled(20, "kv")];
    let report = refusal(&memory, 40 * MIB);
    assert_eq!(
        (report.requested, report.limit, report.capacity),
        (40 * MIB, Some(100 * MIB), Some(80 * GIB))
    );
    assert_eq!(
        (report.bytes_in_use, report.number_allocs, report.refused_by_storage),
        (70 * MIB, 3, false)
    );
    assert_eq!(
        report.to_string(),
        "out of memory: asked for 40.00 MiB under a limit of 100.00 MiB on a device of 80.00 GiB
  reserved 70.00 MiB: 70.00 MiB live in 3 allocations, 0 B cached, 0 B waiting on the GPU
  largest free range: 0 B
  \"kv\": 40.00 MiB in 2 allocations
  \"weights\": 30.00 MiB in 1 allocations
  help: the live allocations and this request exceed the limit: free some, or raise `limit`"
    );
}

#[test]
fn the_advice_fits_the_cause() {
    let small = || SimStorage::with_limits(Limits::new(256, GIB).with_capacity(64 * MIB));
    let (_device, memory) = sim_on(small(), Preset::Sliced);
    let live = memory.reserve(48 * MIB).unwrap();
    assert!(refusal(&memory, 32 * MIB).advice().contains("exceed the device"));

    let encoder = Scope::new();
    live.use_in(&encoder).unwrap();
    drop(live);
    let report = refusal(&memory, 32 * MIB);
    assert!(report.bytes_pending == 48 * MIB && report.advice().contains("open encoders"));

    let (_, neighbour) = sim_on(memory.storage().clone(), Preset::Sliced);
    assert!(refusal(&neighbour, 32 * MIB).advice().contains("outside this manager"));

    let (_device, memory) =
        sim(toml("limit = '64MiB'\n[[pool]]\ntype = 'sliced'\npage_size = '64MiB'"));
    let _comb: Vec<_> = reserve_many(&memory, 8, 8 * MIB).into_iter().step_by(2).collect();
    let report = refusal(&memory, 16 * MIB);
    assert!(report.largest_free_range == 8 * MIB && report.advice().contains("compact"));
}

#[test]
fn compaction_is_advised_only_where_it_serves_the_request() {
    let sliced = |page: &str| format!("[[pool]]\ntype = 'sliced'\npage_size = '{page}'");
    for (pools, advised) in
        [(sliced("8MiB"), true), (sliced("400MiB"), false), (String::new(), false)]
    {
        let (_device, memory) = sim(toml(&format!("limit = '400MiB'\n{pools}")));
        let _comb: Vec<_> = reserve_many(&memory, 288, 1200 * KIB).into_iter().step_by(2).collect();
        let advice = refusal(&memory, 150 * MIB).advice();
        assert_eq!(advice.contains("call `compact()`"), advised, "{pools}: {advice}");
        memory.compact(u64::MAX).unwrap();
        assert_eq!(memory.reserve(150 * MIB).is_ok(), advised, "{pools}");
        assert!(advised || advice.contains("raise `limit`"), "{pools}: {advice}");
    }
}

#[test]
fn the_totals_are_those_of_the_usage() {
    for preset in PRESETS {
        let ((_device, memory), mut random) = (sim(preset), Random(1));
        let (streams, mut live) = (streams::<3>(&memory), Vec::new());
        for turn in 0..300 {
            live.push(
                memory
                    .reserve_with(pagewell::Request::new(random.size(26)).on(streams[turn % 3].0))
                    .unwrap(),
            );
            while live.len() as u64 > random.below(60) {
                drop(random.take(&mut live));
            }
            let mut total = memory.usage().total;
            let sizes = std::mem::take(&mut total.cached_by_size);
            assert_eq!(
                sizes.iter().map(|cached| cached.size * cached.count).sum::<u64>(),
                total.bytes_cached
            );
            assert_eq!(memory.totals(), total, "{preset}");
        }
    }
}

#[test]
fn a_snapshot_shows_every_block_and_survives_serde() {
    let (device, memory) = sim(Preset::Virtual);
    let second = memory.register_stream(SimStream::new(1)).unwrap();
    let _comb: Vec<_> = reserve_many(&memory, 5, 4 * MIB).into_iter().step_by(2).collect();
    let stitched = memory.reserve_with(Request::new(8 * MIB - 1).label("wide")).unwrap();
    stitched.use_on(second).unwrap();
    device.launch(SimStream::new(1), &stitched.bind());
    let id = stitched.id();
    drop(stitched);
    let _small = memory.reserve_with(Request::new(100).on(second)).unwrap();

    let snapshot = memory.snapshot();
    let pages: Vec<_> =
        snapshot.pages.iter().map(|p| (p.pool, p.stream, p.size, p.blocks.len())).collect();
    assert_eq!(pages, [(1, 0, 20 * MIB, 5), (0, 1, 2 * MIB, 1)]);
    let pieces: Vec<_> = snapshot.pages[0].blocks.iter().filter(|block| block.id == id).collect();
    assert_eq!(pieces.iter().map(|piece| piece.offset / MIB).collect::<Vec<_>>(), [4, 12]);
    for piece in pieces {
        assert_eq!((piece.label.as_deref(), piece.requested), (Some("wide"), 8 * MIB - 1));
        assert!(piece.pending && piece.other_streams == [1]);
    }

    let json = serde_json::to_string(&snapshot).unwrap();
    assert_eq!(serde_json::from_str::<Snapshot>(&json).unwrap(), snapshot);
    assert_eq!(
        postcard::from_bytes::<Snapshot>(&postcard::to_allocvec(&snapshot).unwrap()).unwrap(),
        snapshot
    );
    let newer = json.replace("\"pagewell_snapshot\":1", "\"pagewell_snapshot\":2");
    assert!(
        serde_json::from_str::<Snapshot>(&newer).unwrap_err().to_string().contains("version 2")
    );
}

#[test]
fn leaks_are_listed_by_label_over_all_streams() {
    let (_device, memory) = sim(Preset::Auto);
    let [(first, _), (second, _)] = streams(&memory);
    let long = "é".repeat(2000);
    let labelled =
        |size, stream, label| memory.reserve_with(Request::new(size).on(stream).label(label));
    let leaked = (
        labelled(10, first, "a"),
        labelled(20, second, "a"),
        memory.reserve(25),
        labelled(5, first, &long),
    );
    drop(labelled(99, first, "gone"));
    let leaks: Vec<_> = memory
        .live_by_label()
        .into_iter()
        .map(|l| (l.label, l.number_allocs, l.bytes_in_use))
        .collect();
    assert_eq!(leaks, [(Some("a".into()), 2, 30), (None, 1, 25), (Some("é".repeat(512)), 1, 5)]);
    drop(leaked);
    assert_eq!(memory.live_by_label(), []);
}

#[test]
fn a_program_may_use_a_new_label_for_every_request() {
    let (_device, memory) = sim(Preset::Sliced);
    let labelled =
        |number: u32| memory.reserve_with(Request::new(1).label(&number.to_string())).unwrap();
    let mut live: Vec<_> = (0..66_000).map(labelled).collect();
    let most = memory.live_by_label().remove(0);
    assert_eq!((most.label.as_deref(), most.number_allocs), (Some("(too many labels)"), 466));
    live.truncate(1);
    live.extend((100_000..100_002).map(labelled));
    let labels: Vec<_> = memory.live_by_label().into_iter().filter_map(|live| live.label).collect();
    assert_eq!(labels, ["0", "100000", "100001"]);
}

#[test]
fn the_counters_are_right_on_a_device_with_no_end() {
    let limits = Limits::new(256, u64::MAX);
    let (_device, memory) = sim_on(SimStorage::with_limits(limits), Preset::Exclusive);
    let all: Vec<_> = std::iter::from_fn(|| memory.reserve(1 << 56).ok()).collect();
    drop(all);
    let _one = memory.reserve(1 << 56).unwrap();
    let usage = memory.totals();
    assert_eq!((usage.bytes_in_use, usage.peak_bytes_in_use), (1 << 56, 127 << 56));
}

#[test]
fn offsets_in_a_snapshot_count_from_the_start_of_each_streams_span() {
    let (_device, memory) = sim(toml("[[pool]]\ntype = 'virtual'\npage_size = '2MiB'"));
    let [_, (second, _)] = streams(&memory);
    let _first = memory.reserve(6 * MIB).unwrap();
    let reserve = |size| memory.reserve_with(Request::new(size * MIB).on(second)).unwrap();
    let mut live = Vec::from([2, 4, 2].map(reserve));
    live.remove(1);
    let [first, page] = &memory.snapshot().pages[..] else { panic!("each stream has one span") };
    let blocks: Vec<_> = page.blocks.iter().map(|it| (it.offset / MIB, it.size / MIB)).collect();
    assert_eq!(
        (page.offset - first.offset, page.size, page.address - first.address),
        (6 * MIB, 8 * MIB, 6 * MIB)
    );
    assert_eq!(blocks, [(0, 2), (6, 2)]);
    assert_eq!([&first.cached, &page.cached], [&Some(vec![]), &Some(vec![(2 * MIB, 4 * MIB)])]);
}

#[test]
fn validation_finds_a_pool_that_says_it_is_broken() {
    use pagewell::pool::{Block, MemoryPool, Need, Page};

    struct Broken;
    impl MemoryPool for Broken {
        fn reserve(&mut self, _: u64) -> Option<Block> {
            None
        }
        fn need(&self, size: u64) -> Need {
            Need::page(size)
        }
        fn free(&mut self, _: Block) {}
        fn add_page(&mut self, _: Page) {}
        fn remove_page(&mut self, _: Page) {}
        fn validate(&self) -> Result<(), String> {
            Err("a list is cut".into())
        }
    }
    let (_device, memory) = sim(toml("[[pool]]\ntype = 'mine'").register("mine", |_| Ok(Broken)));
    assert!(matches!(memory.reserve(1), Err(Error::PoolFailed { .. })));
    assert_eq!(memory.validate(), Err("mine pool on stream 0: a list is cut".into()));
}
