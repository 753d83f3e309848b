//! Access from other devices.

use pagewell::storage::{SimStorage, SimStream, StorageError};
use pagewell::{Binding, Error, Preset};

use crate::support::*;

/// A small allocation, a large one, a growable buffer and, in a virtual pool, a stitch.
fn every_sort(memory: &Memory) -> Vec<Binding<SimStorage>> {
    let mut buffer = memory.reserve_growable(GIB).unwrap();
    buffer.resize(10 * MIB).unwrap();
    let teeth: Vec<_> = reserve_many(memory, 8, 32 * MIB).into_iter().step_by(2).collect();
    let more = [KIB, 100 * MIB].map(|size| memory.reserve(size).unwrap());
    teeth.iter().chain(&more).map(|handle| handle.bind()).chain([buffer.bind()]).collect()
}

#[test]
fn a_peer_reaches_what_exists_and_what_comes_later_and_no_other_device_does() {
    for preset in PRESETS {
        let (device, memory) = sim_on(SimStorage::new().with_peers(3), preset);
        let reached = |peer, all: &[Binding<SimStorage>]| {
            all.iter().filter(|it| device.is_reachable_from(peer, it)).count()
        };
        let mut all = every_sort(&memory);
        assert_eq!(reached(1, &all), 0, "{preset}");
        [0, 1, 1].into_iter().for_each(|peer| memory.grant_peer_access(peer).unwrap());
        all.extend(every_sort(&memory));
        memory.grant_peer_access(3).unwrap();
        assert_eq!(
            [1, 2, 3].map(|peer| reached(peer, &all)),
            [all.len(), 0, all.len()],
            "{preset}"
        );
        assert_eq!(memory.usage().activity.stitches > 0, preset == Preset::Virtual);
    }
}

#[test]
fn access_that_is_granted_before_a_sleep_or_during_it_is_there_after_the_wake() {
    let (device, memory) = sim_on(SimStorage::new().with_peers(2), Preset::Auto);
    let all = every_sort(&memory);
    memory.grant_peer_access(1).unwrap();
    // SAFETY: the simulated device has no real memory.
    unsafe { memory.sleep(|_, _| false) }.unwrap();
    memory.grant_peer_access(2).unwrap();
    memory.wake().unwrap();
    assert!(
        all.iter().all(|it| device.is_reachable_from(1, it) && device.is_reachable_from(2, it))
    );
}

#[test]
fn memory_is_not_reused_under_a_peers_work() {
    let (device, memory) = sim_on(SimStorage::new().with_peers(1), Preset::Auto);
    let [_, (id, theirs)] = streams(&memory);
    memory.grant_peer_access(1).unwrap();
    let source = memory.reserve(64 * MIB).unwrap();
    source.use_on(id).unwrap();
    device.launch(theirs, &source.bind());
    drop(source);
    device.launch(SimStream::DEFAULT, &memory.reserve(64 * MIB).unwrap().bind());
    assert_eq!(device.violations(), [""; 0]);
}

#[test]
fn a_device_that_cannot_reach_this_one_is_refused() {
    let (_device, memory) = sim_on(SimStorage::new().with_peers(1), Preset::Auto);
    for peer in [2, u32::MAX] {
        assert!(matches!(
            memory.grant_peer_access(peer),
            Err(Error::Storage(StorageError::Unsupported(_)))
        ));
    }
}
