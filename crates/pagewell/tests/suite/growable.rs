//! Buffers that grow and shrink, by mapping and by copying.

use pagewell::storage::{HostStorage, Limits, SimStorage, SimStream, StorageError};
use pagewell::{Error, Lifetime, MemoryKind, MemoryManagement, Preset, Request, Scope};

use crate::support::*;

#[test]
fn real_bytes_survive_every_resize() {
    for granularity in [Some(64 * KIB), None] {
        let storage = HostStorage::new().with_granularity(granularity);
        let memory = MemoryManagement::new(storage.clone(), Preset::Auto).unwrap();
        let mut buffer = memory.reserve_growable(Request::new(64 * MIB)).unwrap();
        assert_eq!(buffer.grows_in_place(), granularity.is_some() && cfg!(target_os = "linux"));
        assert!(buffer.is_empty());
        let (bytes, start) = (pattern(1, 3 * MIB), buffer.bind().resource().as_ptr());
        for len in [1, 70_000, MIB, MIB + 1, 100, 3 * MIB, 0, 5000] {
            let kept = buffer.len().min(len) as usize;
            buffer.resize(len).unwrap();
            buffer.write(kept as u64, &bytes[kept..len as usize]).unwrap();
            let mut found = vec![0; len as usize];
            buffer.read(0, &mut found).unwrap();
            assert!(found == bytes[..len as usize], "at {len}");
            assert!(!buffer.grows_in_place() || buffer.bind().resource().as_ptr() == start);
            assert!(matches!(buffer.write(len, &[0]), Err(Error::OutOfBounds { .. })));
            assert!(matches!(buffer.read(len, &mut [0]), Err(Error::OutOfBounds { .. })));
        }
        drop((memory, buffer));
        assert_eq!(storage.bytes_reserved(), 0);
    }
}

#[test]
fn a_mapped_buffer_pays_only_for_its_length() {
    let (device, memory) = sim(config(Preset::Auto).limit(64 * MIB));
    let mut buffer = memory.reserve_growable(Request::new(40 * GIB).label("kv")).unwrap();
    assert_eq!((device.held(), buffer.max_len()), (0, 40 * GIB));
    let endless = memory.reserve_growable(Request::new(u64::MAX));
    assert!(matches!(endless, Err(Error::TooLarge { largest, .. }) if largest == 1 << 46));
    buffer.resize(9 * MIB).unwrap();
    assert_eq!((device.held(), memory.live_by_label()[0].bytes_in_use), (10 * MIB, 9 * MIB));
    assert!(matches!(buffer.resize(65 * MIB), Err(Error::OutOfMemory(_))));
    assert!(matches!(buffer.resize(40 * GIB + 1), Err(Error::OutOfBounds { .. })));
    assert_eq!((device.held(), buffer.len()), (10 * MIB, 9 * MIB));

    device.launch(SimStream::DEFAULT, &buffer.bind());
    buffer.resize(2 * MIB).unwrap();
    assert_eq!((device.held(), memory.usage().total.bytes_pending), (10 * MIB, 8 * MIB));
    device.step();
    memory.cleanup();
    assert_eq!(device.held(), 2 * MIB);
}

#[test]
fn growing_takes_room_from_the_cache() {
    let (device, memory) = sim(config(Preset::Sliced).limit(64 * MIB));
    drop(memory.reserve(60 * MIB));
    let mut buffer = memory.reserve_growable(Request::new(GIB)).unwrap();
    buffer.resize(64 * MIB).unwrap();
    assert_eq!(device.held(), 64 * MIB);
}

#[test]
fn frames_are_never_larger_than_the_largest_page() {
    let limits = Limits::new(256, 2 * MIB).with_mapping(2 * MIB);
    let (device, memory) = sim_on(SimStorage::with_limits(limits), Preset::Auto);
    let mut buffer = memory.reserve_growable(Request::new(GIB)).unwrap();
    buffer.resize(GIB).unwrap();
    assert_eq!(device.stats().pages, 512);
}

#[test]
fn a_held_buffer_neither_shrinks_nor_moves() {
    let copying = SimStorage::with_limits(Limits::new(256, GIB).with_copy());
    for device in [SimStorage::new(), copying] {
        let (_device, memory) = sim_on(device, Preset::Auto);
        let mut buffer = memory.reserve_growable(Request::new(GIB)).unwrap();
        buffer.resize(16 * MIB).unwrap();
        let (binding, encoder) = (buffer.bind(), Scope::new());
        assert!(matches!(buffer.resize(MIB), Err(Error::InvalidState(_))));
        assert_eq!(buffer.resize(64 * MIB).is_ok(), buffer.grows_in_place());
        buffer.use_in(&encoder).unwrap();
        drop(binding);
        assert!(matches!(buffer.resize(MIB), Err(Error::InvalidState(_))));
        encoder.end();
        buffer.resize(MIB).unwrap();
    }
}

#[test]
fn small_steps_copy_seldom() {
    let copying = SimStorage::with_limits(Limits::new(256, GIB).with_copy());
    let (_device, memory) = sim_on(copying, Preset::Auto);
    let mut buffer = memory.reserve_growable(Request::new(GIB)).unwrap();
    (1..=1000).for_each(|step| buffer.resize(step * 4096).unwrap());
    assert!(memory.usage().total.returns < 25);
    buffer.resize(4096).unwrap();
    assert_eq!(memory.usage().total.bytes_in_use, 4096);
}

#[test]
fn a_storage_that_neither_maps_nor_copies_says_so() {
    let (_device, memory) = sim_on(SimStorage::with_limits(Limits::new(256, GIB)), Preset::Auto);
    let outcomes = [memory.reserve_growable(Request::new(MIB)).err(), memory.compact(MIB).err()];
    assert!(
        outcomes.iter().all(|e| matches!(e, Some(Error::Storage(StorageError::Unsupported(_)))))
    );
}

#[test]
fn a_buffer_that_copies_grows_by_half_and_shrinks_below_a_quarter() {
    let device = SimStorage::with_limits(Limits::new(256, GIB).with_copy());
    let (_device, memory) = sim_on(device, Preset::Direct);
    let mut buffer = memory.reserve_growable(100 * KIB).unwrap();
    assert!(buffer.is_empty() && !buffer.grows_in_place());
    let resize = |len| {
        buffer.resize(len * KIB).unwrap();
        assert_eq!(
            (buffer.len(), buffer.is_empty(), buffer.max_len()),
            (len * KIB, false, 100 * KIB)
        );
        memory.totals().bytes_in_use / KIB
    };
    assert_eq!([16, 17, 24, 80, 81, 25, 24].map(resize), [16, 24, 24, 80, 100, 100, 24]);
}

#[test]
fn a_buffer_that_copies_takes_only_its_length_where_more_does_not_fit() {
    let device = SimStorage::with_limits(Limits::new(256, GIB).with_copy());
    let (_device, memory) = sim_on(device, config(Preset::Direct).limit(34 * KIB));
    let mut buffer = memory.reserve_growable(100 * KIB).unwrap();
    [16, 18].into_iter().for_each(|len| buffer.resize(len * KIB).unwrap());
    assert_eq!(memory.totals().bytes_in_use, 18 * KIB);
}

#[test]
fn a_mapped_buffer_grows_in_frames_that_suit_it_and_never_past_its_maximum() {
    let (device, memory) = sim(Preset::Auto);
    let mut buffer = memory.reserve_growable(8 * GIB + 3 * MIB).unwrap();
    let resize = |len| {
        buffer.resize(len).unwrap();
        device.held() / MIB
    };
    let held = [95 * MIB, 193 * MIB, 4 * GIB, 8 * GIB + 1].map(resize);
    assert_eq!(held, [96, 200, 4096, 8196]);
}

#[test]
fn a_buffer_is_no_temporary_of_the_scope_that_its_request_names() {
    let ((_device, memory), scope) = (sim(Preset::Auto), Scope::new());
    let mut buffer = memory.reserve_growable(Request::new(GIB).within(&scope)).unwrap();
    assert_eq!([16 * MIB, MIB].map(|len| buffer.resize(len)), [Ok(()), Ok(())]);
}

#[test]
fn a_bound_buffer_can_keep_its_length_and_is_reported_as_growable() {
    let (_device, memory) = sim(Preset::Auto);
    let mut buffer = memory.reserve_growable(Request::new(GIB)).unwrap();
    buffer.resize(8 * MIB).unwrap();
    let _binding = buffer.bind();
    assert_eq!(buffer.resize(8 * MIB), Ok(()));
    assert!(matches!(buffer.resize(8 * MIB - 1), Err(Error::InvalidState(_))));
    let pool = memory.usage().pools.into_iter().find(|pool| pool.usage.number_allocs == 1);
    assert_eq!(pool.unwrap().name, "growable");
}

#[test]
fn a_sleep_is_told_each_buffers_own_lifetime() {
    for lifetime in [Lifetime::Transient, Lifetime::Persistent] {
        let (_device, memory) = sim(Preset::Auto);
        let mut buffer = memory.reserve_growable(Request::new(GIB).lifetime(lifetime)).unwrap();
        buffer.resize(8 * MIB).unwrap();
        let mut told = Vec::new();
        let keep = |lifetime, _: Option<&str>| {
            told.push(lifetime);
            true
        };
        // SAFETY: nothing touches the memory.
        unsafe { memory.sleep(keep) }.unwrap();
        assert_eq!(told, [lifetime]);
    }
}

#[test]
fn cached_frames_go_only_to_a_buffer_of_their_kind() {
    let [same, other] = [MemoryKind::DEFAULT, MemoryKind::new(1)].map(|kind| {
        let (device, memory) = sim(Preset::Auto);
        let [mut first, mut second] = [MemoryKind::DEFAULT, kind]
            .map(|kind| memory.reserve_growable(Request::new(GIB).kind(kind)).unwrap());
        first.resize(8 * MIB).unwrap();
        drop(first);
        let before = device.stats().storage_calls;
        second.resize(8 * MIB).unwrap();
        device.stats().storage_calls - before
    });
    assert!(other > same, "the other kind got no new frames: {other} calls, and {same}");
}
