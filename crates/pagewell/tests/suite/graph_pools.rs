//! Graphs that share their temporaries.

use pagewell::storage::SimStorage;
use pagewell::{GraphMemory, GraphPool, Handle, Preset, StreamId};

use crate::support::*;

fn capture<T>(
    memory: &Memory,
    pool: &GraphPool,
    body: impl FnOnce() -> T,
) -> (GraphMemory<SimStorage>, T) {
    let capture = memory.begin_capture_in(pool, &[StreamId::DEFAULT]).unwrap();
    let result = body();
    (capture.finish(), result)
}

/// Three layers, with at most 30 MiB of temporaries for each of `batch`. Returns the output.
fn forward(memory: &Memory, batch: u64) -> Handle<SimStorage> {
    let mut state = memory.reserve(batch * 5 * MIB).unwrap();
    for _ in 0..3 {
        let _hidden = memory.reserve(batch * 20 * MIB).unwrap();
        state = memory.reserve(batch * 5 * MIB).unwrap();
    }
    drop(state);
    memory.reserve(batch * 4 * KIB).unwrap()
}

#[test]
fn sixteen_graphs_hold_what_the_largest_does() {
    for preset in [Preset::Auto, Preset::Sliced] {
        let ((device, memory), pool) = (sim(preset), GraphPool::new());
        let mut graphs = vec![capture(&memory, &pool, || forward(&memory, 16))];
        let alone = device.held();
        graphs
            .extend((1..16).rev().map(|batch| capture(&memory, &pool, || forward(&memory, batch))));
        assert!((480 * MIB..490 * MIB).contains(&alone), "{preset}: {} MiB", alone / MIB);
        assert!(device.held() <= alone + alone / 10, "{preset}: {} MiB", device.held() / MIB);
        memory.validate().unwrap();
    }
}

#[test]
fn shared_memory_is_held_until_the_last_graph_goes_and_not_by_the_pool_itself() {
    for preset in POOLING {
        let ((device, memory), pool) = (sim(preset), GraphPool::new());
        let temporary = || place(&memory.reserve(64 * MIB).unwrap());
        let [(first, shared), (second, again)] =
            [(); 2].map(|()| capture(&memory, &pool, temporary));
        assert_eq!(shared, again, "{preset}");
        // The graph that used the bytes last is not the only one that needs them.
        drop(second);
        memory.trim().unwrap();
        assert_ne!(temporary(), shared, "{preset}");
        assert_ne!(capture(&memory, &GraphPool::new(), temporary).1, shared, "{preset}");
        drop(first);
        memory.trim().unwrap();
        assert_eq!(device.held(), 0, "{preset}");
    }
}

#[test]
fn what_a_graph_only_uses_goes_with_that_graph() {
    let ((device, memory), pool) = (sim(Preset::Auto), GraphPool::new());
    let _other = capture(&memory, &pool, || ());
    let weights = memory.reserve(64 * MIB).unwrap();
    let before = place(&weights);
    let (graph, ()) = capture(&memory, &pool, || drop(weights));
    assert_ne!(
        capture(&memory, &GraphPool::new(), || place(&memory.reserve(64 * MIB).unwrap())).1,
        before
    );
    drop(graph);
    memory.trim().unwrap();
    assert_eq!(device.held(), 0);
}

#[test]
fn a_graph_never_overwrites_the_input_that_an_earlier_one_made() {
    let ((_device, memory), pool) = (sim(Preset::Auto), GraphPool::new());
    let (_first, passed_on) = capture(&memory, &pool, || memory.reserve(64 * MIB).unwrap());
    let input = place(&passed_on);
    let temporary = || place(&memory.reserve(64 * MIB).unwrap());
    let (second, own) = capture(&memory, &pool, || {
        drop(passed_on);
        temporary()
    });
    assert_ne!(own, input);
    drop(second);
    let (_third, both) = capture(&memory, &pool, || reserve_many(&memory, 2, 64 * MIB));
    assert!(both.iter().any(|handle| place(handle) == input));
}

#[test]
fn a_temporary_of_two_streams_serves_the_next_graph_and_not_its_own() {
    let ((_device, memory), pool) = (sim(Preset::Auto), GraphPool::new());
    let ids = streams::<2>(&memory).map(|(id, _)| id);
    let graphs = [(); 3].map(|()| {
        let capture = memory.begin_capture_in(&pool, &ids).unwrap();
        let mut places = [(); 2].map(|()| {
            let forked = memory.reserve(64 * MIB).unwrap();
            forked.use_on(ids[1]).unwrap();
            ids.iter().for_each(|&id| capture.include(id).unwrap());
            place(&forked)
        });
        places.sort();
        (capture.finish(), places)
    });
    let places = graphs.each_ref().map(|(_, places)| *places);
    assert_ne!(places[0][0], places[0][1]);
    assert_eq!(places, [places[0]; 3]);
}
