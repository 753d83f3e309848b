//! Memory moving between streams, and streams coming and going.

use pagewell::storage::SimStream;
use pagewell::{Error, Request, StreamId};

use crate::support::*;

/// A manager whose streams wait for each other in order to hold less.
fn under_ceiling(preset: pagewell::Preset) -> (Device, Memory) {
    sim(config(preset).ceiling(1.45))
}

#[test]
fn a_finished_streams_pages_serve_another() {
    for preset in POOLING {
        let (device, memory) = sim(preset);
        let [(_, a), (second, b)] = streams(&memory);
        device.launch(a, &memory.reserve(32 * MIB).unwrap().bind());
        device.step();
        device.launch(b, &memory.reserve_with(Request::new(32 * MIB).on(second)).unwrap().bind());
        let activity = memory.usage().activity;
        assert_eq!((activity.transfers, activity.device_waits, activity.host_waits), (1, 0, 0));
        assert_eq!((device.held(), activity.pages_released), (32 * MIB, 0), "{preset}");
    }
}

#[test]
fn a_busy_streams_pages_serve_another_behind_a_wait_on_the_device() {
    for preset in POOLING {
        let (device, memory) = under_ceiling(preset);
        let [(_, a), (second, b)] = streams(&memory);
        device.launch(a, &memory.reserve(32 * MIB).unwrap().bind());
        device.launch(b, &memory.reserve_with(Request::new(32 * MIB).on(second)).unwrap().bind());
        let activity = memory.usage().activity;
        assert_eq!((activity.transfers, activity.device_waits, activity.host_waits), (1, 1, 0));
        assert_eq!(device.held(), 32 * MIB, "{preset}");
    }
}

#[test]
fn a_stream_takes_back_what_another_still_uses_behind_a_wait_on_the_device() {
    for preset in POOLING {
        let (device, memory) = under_ceiling(preset);
        let [(_, a), (second, b)] = streams(&memory);
        let shared = memory.reserve(32 * MIB).unwrap();
        shared.use_on(second).unwrap();
        device.launch(b, &shared.bind());
        drop(shared);
        assert_eq!(memory.usage().total.bytes_pending, 32 * MIB);
        device.launch(a, &memory.reserve(32 * MIB).unwrap().bind());
        let activity = memory.usage().activity;
        assert_eq!((activity.device_waits, activity.host_waits), (1, 0), "{preset}");
        assert_eq!(device.held(), 32 * MIB, "{preset}");
    }
}

#[test]
fn a_retired_stream_is_refused_and_its_number_comes_back_once_it_is_done() {
    let (device, memory) = sim(pagewell::Preset::Sliced);
    let old = memory.register_stream(SimStream::new(1)).unwrap();
    let handle = memory.reserve_with(Request::new(MIB).on(old)).unwrap();
    device.launch(SimStream::new(1), &handle.bind());
    memory.retire_stream(old).unwrap();
    assert_eq!(memory.retire_stream(old), Err(Error::UnknownStream));
    assert_eq!(handle.use_on(old), Err(Error::UnknownStream));
    assert!(matches!(memory.retire_stream(StreamId::DEFAULT), Err(Error::InvalidState(_))));

    let register = |number| memory.register_stream(SimStream::new(number)).unwrap();
    assert_eq!(register(2).index(), 2, "a handle is live");
    drop(handle);
    assert_eq!(register(3).index(), 3, "work is in flight");
    device.step();
    let new = register(4);
    assert_eq!(new.index(), old.index());
    assert!(memory.reserve_with(Request::new(MIB).on(new)).is_ok());
    assert_eq!(memory.reserve_with(Request::new(MIB).on(old)).err(), Some(Error::UnknownStream));
}

#[test]
fn a_device_that_is_far_behind_is_not_given_a_fence_for_every_free() {
    let (device, memory) = sim(pagewell::Preset::Sliced);
    let [_, (second, b)] = streams(&memory);
    let handles = reserve_many(&memory, 1000, 4 * MIB);
    for handle in handles {
        handle.use_on(second).unwrap();
        device.launch(b, &handle.bind());
    }
    assert_eq!(memory.usage().total.bytes_pending, 4000 * MIB);
    memory.trim().unwrap();
    assert_eq!(device.held(), 0);
    assert!(device.stats().host_waits <= 2);
}

#[test]
fn a_stream_waits_for_no_more_lenders_than_it_needs() {
    for preset in POOLING {
        let (device, memory) = under_ceiling(preset);
        let streams = streams::<3>(&memory);
        let on = |(id, queue)| {
            let handle = memory.reserve_with(Request::new(32 * MIB).on(id)).unwrap();
            device.launch(queue, &handle.bind());
            handle
        };
        drop((on(streams[0]), on(streams[1])));
        drop(on(streams[2]));
        assert_eq!(memory.usage().activity.device_waits, 1, "{preset}");
    }
}

#[test]
fn streams_that_take_short_turns_get_memory_of_their_own() {
    for preset in POOLING {
        let (device, memory) = sim(preset);
        let streams = streams::<2>(&memory);
        let turns = || {
            for turn in 0..2000 {
                drop(memory.reserve_with(Request::new(8 * MIB).on(streams[turn % 2].0)).unwrap());
            }
            device.stats().fence_calls
        };
        assert_eq!(turns(), turns(), "{preset}");
    }
}

#[test]
fn a_handle_of_a_retired_stream_can_be_read_and_written() {
    for preset in PRESETS {
        let (device, memory) = sim(preset);
        let [_, (second, b), (third, c)] = streams(&memory);
        let handle = memory.reserve_with(Request::new(16 * MIB).on(second)).unwrap();
        memory.write(&handle, 0, b"before").unwrap();
        device.launch(b, &handle.bind());
        memory.retire_stream(second).unwrap();
        memory.write(&handle, 6, b" after").unwrap();
        assert_eq!(&read_all(&memory, &handle)[..12], b"before after", "{preset}");
        // The device objects if the next owner, or the release, does not come after this write.
        memory.write(&handle, 0, b"in flight").unwrap();
        drop(handle);
        device.launch(c, &memory.reserve_with(Request::new(16 * MIB).on(third)).unwrap().bind());
        memory.trim().unwrap();
    }
}

#[test]
fn every_stream_can_use_preallocated_memory() {
    for pool in
        ["'virtual'", "'sliced'", "'exclusive'\nup_to = '80MiB'", "'size-class'\nup_to = '80MiB'"]
    {
        let rest = if pool.contains("up_to") { "[[pool]]\ntype = 'direct'" } else { "" };
        let text =
            format!("limit = '1200MiB'\n[[pool]]\ntype = {pool}\npreallocate = '1200MiB'\n{rest}");
        let (device, memory) = sim(toml(&text));
        let (streams, calls) = (streams::<3>(&memory), device.stats().storage_calls);
        for _ in 0..3 {
            let reserve = |(id, queue)| {
                let handle = memory.reserve_with(Request::new(80 * MIB).on(id)).unwrap();
                device.launch(queue, &handle.bind());
                device.fill(&handle.bind(), handle.id());
                handle
            };
            let live: Vec<_> = streams.into_iter().cycle().take(12).map(reserve).collect();
            assert!(live.iter().all(|handle| device.holds(&handle.bind(), handle.id())), "{pool}");
            let blocks = memory.snapshot().pages.into_iter().flat_map(|page| page.blocks);
            assert_eq!(blocks.map(|block| block.size).sum::<u64>(), 960 * MIB, "{pool}");
            memory.validate().unwrap();
        }
        assert_eq!(device.stats().storage_calls, calls, "{pool}");
        memory.trim().unwrap();
        assert_eq!(device.held(), 0, "{pool}");
    }
}

#[test]
fn a_lock_covers_the_parts_of_its_page_that_other_streams_have() {
    let (_device, memory) = sim(toml("[[pool]]\ntype = 'sliced'\npreallocate = '64MiB'"));
    let requests = streams::<2>(&memory).map(|(id, _)| Request::new(16 * MIB).on(id));
    for locked in 0..2 {
        let handles = requests.map(|request| memory.reserve_with(request).unwrap());
        let (page, mut lock) = (place(&handles[0]).0, memory.lock());
        assert_eq!(place(&handles[1]).0, page);
        lock.add(&handles[locked]).unwrap();
        drop(handles);
        let outside = requests.map(|request| memory.reserve_with(request).unwrap());
        assert!(outside.iter().all(|handle| place(handle).0 != page));
        drop((lock, outside));
        (0..2).for_each(|_| memory.cleanup());
    }
}

#[test]
fn retired_streams_leave_only_what_is_still_live() {
    for preset in POOLING {
        let (device, memory) = sim(preset);
        let serve = |number| {
            let (queue, id) =
                (SimStream::new(number), memory.register_stream(SimStream::new(number)).unwrap());
            device
                .launch(queue, &memory.reserve_with(Request::new(3 * MIB).on(id)).unwrap().bind());
            let kept = memory.reserve_with(Request::new(700).on(id)).unwrap();
            memory.retire_stream(id).unwrap();
            device.step();
            (kept, device.stats().fence_calls)
        };
        let served: Vec<_> = (1..=2400).map(serve).collect();
        assert!(memory.totals().peak_bytes_reserved < 16 * MIB, "{preset}: {}", memory.usage());
        let calls = |quarter: usize| served[600 * quarter + 599].1 - served[600 * quarter].1;
        assert!(calls(3) <= 2 * calls(0), "{preset}: {} and {}", calls(0), calls(3));
        drop(served);
        memory.trim().unwrap();
        assert_eq!(device.held(), 0, "{preset}");
    }
}

#[test]
fn a_stream_takes_from_another_only_what_it_needs() {
    let (device, memory) = sim(pagewell::Preset::Virtual);
    let [_, (second, _)] = streams(&memory);
    drop(memory.reserve(GIB).unwrap());
    let _taken = memory.reserve_with(Request::new(3 * MIB).on(second)).unwrap();
    let misses = memory.totals().misses;
    let _rest = memory.reserve(GIB - 3 * MIB).unwrap();
    assert_eq!((device.held(), memory.totals().misses), (GIB, misses));
}

#[test]
fn a_stream_that_stalls_behind_a_wait_earns_memory_of_its_own() {
    for (has_other_work, settles) in [(false, true), (true, false)] {
        let (device, memory) = under_ceiling(pagewell::Preset::Virtual);
        let (streams, _weights) = (streams::<3>(&memory), memory.reserve(GIB).unwrap());
        let step = |_| {
            let before = memory.usage().activity.device_waits;
            streams
                .iter()
                .filter(|_| has_other_work)
                .for_each(|&(_, queue)| device.keep_busy(queue));
            for (id, queue) in streams {
                let request = Request::new(32 * MIB).on(id);
                let layer = [(); 3].map(|()| memory.reserve_with(request).unwrap());
                layer.iter().for_each(|handle| device.launch(queue, &handle.bind()));
            }
            device.step();
            memory.usage().activity.device_waits - before
        };
        let waits: Vec<u64> = (0..30).map(step).collect();
        assert_eq!(waits[29] == 0, settles, "{waits:?}");
        assert_eq!(device.held() > GIB + 128 * MIB, settles);
    }
}

#[test]
fn a_trim_releases_a_page_that_only_a_loan_kept() {
    for cap in ["", "max_cached = '8MiB'"] {
        let (device, memory) = sim(toml(&format!(
            "{cap}\nlimit = '64MiB'\n[[pool]]\ntype = 'sliced'\npage_size = '64MiB'"
        )));
        let reserve = |(id, queue)| {
            let handle = memory.reserve_with(Request::new(4 * MIB).on(id)).unwrap();
            device.launch(queue, &handle.bind());
            handle
        };
        drop(streams::<3>(&memory).map(reserve));
        memory.trim().unwrap();
        assert_eq!(device.held(), 0, "{cap}");
    }
}

#[test]
fn a_preallocated_page_that_moves_to_another_stream_is_kept() {
    let pools = "[[pool]]\ntype = 'exclusive'\nup_to = '16MiB'\npreallocate = '16MiB'\n[[pool]]\ntype = 'direct'";
    let (device, memory) = sim(toml(pools));
    let [_, (second, _)] = streams(&memory);
    let taken = memory.reserve(MIB).unwrap();
    drop(memory.reserve_with(Request::new(4 * MIB).on(second)).unwrap());
    drop(taken);
    drop(memory.reserve_with(Request::new(KIB).on(second)).unwrap());
    device.step();
    memory.cleanup();
    assert_eq!(memory.totals().bytes_preallocated, 16 * MIB);
}

#[test]
fn a_stream_takes_what_a_second_has_dropped_and_a_third_still_uses() {
    for (preset, [asker, owner, user]) in
        POOLING.into_iter().zip([[0, 1, 2], [1, 2, 0], [2, 0, 1], [0, 2, 1]])
    {
        let (device, memory) = under_ceiling(preset);
        let streams = streams::<3>(&memory);
        let reserve =
            |at: usize| memory.reserve_with(Request::new(32 * MIB).on(streams[at].0)).unwrap();
        let shared = reserve(owner);
        shared.use_on(streams[user].0).unwrap();
        device.launch(streams[user].1, &shared.bind());
        drop(shared);
        device.launch(streams[asker].1, &reserve(asker).bind());
        let activity = memory.usage().activity;
        assert_eq!(
            (activity.transfers, activity.host_waits, activity.pages_released),
            (1, 0, 0),
            "{preset}"
        );
        assert_eq!(device.held(), 32 * MIB, "{preset}");
    }
}

#[test]
fn a_stream_that_has_finished_lends_before_one_whose_memory_fits_better() {
    for preset in [pagewell::Preset::Sliced, pagewell::Preset::Exclusive] {
        let (device, memory) = sim(preset);
        let [(_, own), (first, busy), (second, finished)] = streams(&memory);
        let reserve =
            |size, stream| memory.reserve_with(Request::new(size * MIB).on(stream)).unwrap();
        let (snug, loose) = (reserve(32, first), reserve(40, second));
        let page = place(&loose).0;
        device.launch(finished, &loose.bind());
        device.step();
        device.launch(busy, &snug.bind());
        drop((snug, loose));
        let taken = reserve(32, StreamId::DEFAULT);
        device.launch(own, &taken.bind());
        assert_eq!((place(&taken).0, memory.usage().activity.device_waits), (page, 0), "{preset}");
    }
}

#[test]
fn a_page_that_the_manager_rounded_up_for_a_custom_pool_serves_another_stream() {
    use pagewell::pool::{Block, MemoryPool, Need, Page};

    /// Asks for one byte too many.
    struct Odd(Option<Page>);
    impl MemoryPool for Odd {
        fn reserve(&mut self, _: u64) -> Option<Block> {
            self.0.take().map(|page| Block::new(page.key, 0, page.size))
        }
        fn need(&self, size: u64) -> Need {
            Need::page(size + 1)
        }
        fn free(&mut self, _: Block) {}
        fn add_page(&mut self, page: Page) {
            self.0 = Some(page);
        }
        fn remove_page(&mut self, _: Page) {}
    }
    let (_device, memory) = sim(toml("[[pool]]\ntype = 'odd'").register("odd", |_| Ok(Odd(None))));
    for (stream, _) in streams::<2>(&memory) {
        drop(memory.reserve_with(Request::new(32 * MIB).on(stream)).unwrap());
    }
    assert_eq!(memory.usage().activity.pages_created, 1);
}

#[test]
fn the_number_of_a_retired_stream_stays_taken_while_a_handle_lives_though_its_work_is_done() {
    let (device, memory) = sim(pagewell::Preset::Sliced);
    let register = |number| memory.register_stream(SimStream::new(number)).unwrap();
    let old = register(1);
    let [kept, dropped] = [(); 2].map(|()| memory.reserve_with(Request::new(MIB).on(old)).unwrap());
    memory.retire_stream(old).unwrap();
    let mut number = 1;
    let mut comes_back = || {
        (0..2).any(|_| {
            device.step();
            memory.trim().unwrap();
            number += 1;
            register(number).index() == old.index()
        })
    };
    drop(dropped);
    assert!(!comes_back());
    drop(kept);
    assert!(comes_back());
}
