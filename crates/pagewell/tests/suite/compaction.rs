//! Moving allocations out of sparse pages.

use pagewell::storage::{HostStorage, SimStream};
use pagewell::{MemoryManagement, Preset, Scope};

use crate::support::*;

#[test]
fn nine_tenths_of_10_000_buffers_go_and_reserved_follows() {
    let storage = HostStorage::new();
    let memory = MemoryManagement::new(storage.clone(), Preset::Sliced).unwrap();
    let mut random = Random(9);
    let mut live: Vec<_> =
        (0..10_000).map(|_| memory.reserve(KIB + random.below(31 * KIB)).unwrap()).collect();
    (0..9000).for_each(|_| drop(random.take(&mut live)));
    for handle in &live {
        memory.write(handle, 0, &pattern(handle.id(), handle.len())).unwrap();
    }
    let (before, bytes) = (storage.bytes_reserved(), memory.usage().total.bytes_in_use);
    assert!(before > 5 * bytes);

    let done = memory.compact(u64::MAX).unwrap();
    assert!(storage.bytes_reserved() <= bytes + bytes / 4, "{}", memory.usage());
    assert_eq!(done.bytes_released, before - storage.bytes_reserved());
    assert!(done.allocations_moved > 0 && done.bytes_copied < 2 * bytes);
    assert!(
        live.iter().all(|handle| read_all(&memory, handle) == pattern(handle.id(), handle.len()))
    );
    memory.validate().unwrap();
}

/// Eight pages, each with one allocation of an eighth of it left.
fn sparse() -> (Device, Memory, Vec<pagewell::Handle<pagewell::storage::SimStorage>>) {
    let (device, memory) = sim(toml("[[pool]]\ntype = 'sliced'\npage_size = '8MiB'"));
    let live = reserve_many(&memory, 64, MIB).into_iter().step_by(8).collect();
    (device, memory, live)
}

#[test]
fn the_budget_bounds_the_copying() {
    let (device, memory, _live) = sparse();
    assert_eq!(memory.compact(MIB - 1).unwrap().allocations_moved, 0);
    let done = memory.compact(3 * MIB).unwrap();
    assert_eq!((done.allocations_moved, done.bytes_copied), (3, 3 * MIB));
    assert_eq!(device.held(), 40 * MIB);
    memory.compact(u64::MAX).unwrap();
    assert_eq!(device.held(), 8 * MIB);
}

#[test]
fn what_is_held_stays_in_place() {
    let (device, memory, live) = sparse();
    let (encoder, mut lock) = (Scope::new(), memory.lock());
    let _binding = live[0].bind();
    live[1].export();
    live[2].use_in(&encoder).unwrap();
    live[3].use_on(memory.register_stream(SimStream::new(1)).unwrap()).unwrap();
    lock.add(&live[4]).unwrap();
    let before: Vec<_> = live.iter().map(place).collect();
    memory.compact(u64::MAX).unwrap();
    let stayed: Vec<_> =
        live.iter().zip(before).map(|(handle, old)| place(handle) == old).collect();
    assert_eq!(stayed, [true, true, true, true, true, false, false, false]);
    assert_eq!(device.held(), 40 * MIB);
}

#[test]
fn a_lone_survivor_moves_to_a_smaller_page() {
    let (device, memory) = sim(Preset::Sliced);
    drop(memory.reserve(64 * MIB));
    let (large, small) = (memory.reserve(60 * MIB).unwrap(), memory.reserve(4 * MIB).unwrap());
    device.fill(&small.bind(), 7);
    drop(large);
    assert_eq!(memory.compact(u64::MAX).unwrap().bytes_released, 60 * MIB);
    assert!(device.holds(&small.bind(), 7));
}

#[test]
fn a_half_empty_page_is_replaced_unless_pages_have_a_fixed_size() {
    for (page_size, released) in [("", 32 * MIB), ("page_size = '64MiB'", 0)] {
        let (_device, memory) = sim(toml(&format!("[[pool]]\ntype = 'sliced'\n{page_size}")));
        drop(memory.reserve(64 * MIB));
        let _half = memory.reserve(32 * MIB).unwrap();
        assert_eq!(memory.compact(u64::MAX).unwrap().bytes_released, released);
    }
}
