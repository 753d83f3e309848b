//! A storage that says that it can map, and then refuses the addresses.

use pagewell::storage::{SimStorage, StorageError};
use pagewell::{Error, Lifetime, MemoryConfiguration, Preset, Request};

use crate::support::*;

#[test]
fn auto_serves_what_sliced_does_however_few_addresses_there_are() {
    let (sliced, memory) = sim(Preset::Sliced);
    let _live = reserve_many(&memory, 150, 500 * MIB);
    for addresses in [0, 5 * GIB, 200 * GIB] {
        let (device, memory) = sim_on(SimStorage::new().with_addresses(addresses), Preset::Auto);
        let live = reserve_many(&memory, 150, 500 * MIB);
        let usage = memory.usage();
        assert_eq!((device.held(), device.stats().bytes_of_addresses), (sliced.held(), 0));
        assert!(
            usage
                .to_string()
                .contains("without mapping, because the storage does not support an address range")
        );
        memory.validate().unwrap();

        // From then on it is a hit like any other.
        drop(live);
        let calls = device.stats().storage_calls;
        drop(memory.reserve(500 * MIB).unwrap());
        assert_eq!(
            (memory.totals().hits, device.stats().storage_calls),
            (usage.total.hits + 1, calls)
        );
        memory.trim().unwrap();
        assert_eq!(device.held(), 0);
    }
}

#[test]
fn only_the_pool_that_is_refused_stops_mapping() {
    let (device, memory) = sim_on(SimStorage::new().with_addresses(400 * GIB), Preset::Auto);
    let _first = memory.reserve(64 * MIB).unwrap();
    assert_eq!(memory.usage().mapping_refusal, None);
    let _weights =
        memory.reserve_with(Request::new(64 * MIB).lifetime(Lifetime::Persistent)).unwrap();
    assert!(memory.usage().mapping_refusal.is_some());
    let mappings = device.stats().mappings;
    let _second = memory.reserve(64 * MIB).unwrap();
    assert!(device.stats().mappings > mappings);
}

#[test]
fn a_full_device_is_no_reason_to_stop_mapping() {
    let (_device, memory) = sim(Preset::Auto);
    let _most = memory.reserve(70 * GIB).unwrap();
    assert!(matches!(memory.reserve(20 * GIB), Err(Error::OutOfMemory(_))));
    let usage = memory.usage();
    assert_eq!((usage.mapping_refusal, usage.pools.len()), (None, 2));
}

#[test]
fn naming_virtual_there_is_an_error() {
    let (device, memory) = sim_on(SimStorage::new().with_addresses(0), Preset::Virtual);
    assert!(matches!(memory.reserve(64 * MIB), Err(Error::Storage(StorageError::Unsupported(_)))));
    assert!(memory.reserve_growable(GIB).is_err());
    assert_eq!(device.held(), 0);
}

#[test]
fn a_growable_buffer_copies_where_it_gets_no_addresses() {
    let (_device, memory) = sim_on(SimStorage::new().with_addresses(0), Preset::Auto);
    let mut buffer = memory.reserve_growable(GIB).unwrap();
    buffer.resize(4).unwrap();
    buffer.write(0, b"kept").unwrap();
    buffer.resize(64 * MIB).unwrap();
    let mut bytes = [0; 4];
    buffer.read(0, &mut bytes).unwrap();
    assert_eq!((&bytes, buffer.grows_in_place()), (b"kept", false));
}

#[test]
fn auto_spills_where_sliced_does_with_few_addresses() {
    // With one block, the request that spills is also the one that makes `auto` fall back.
    for (preset, blocks) in [(Preset::Sliced, 3), (Preset::Auto, 3), (Preset::Auto, 1)] {
        let config = config(preset).limit(2 * GIB).spill(2 * GIB);
        let (device, memory) = sim_on(SimStorage::new().with_addresses(50 * GIB), config);
        let live = reserve_many(&memory, blocks, 3 * GIB / blocks as u64);
        assert_eq!(memory.totals().bytes_spilled, GIB, "{preset}, {blocks}");
        assert!(
            matches!(memory.reserve(2 * GIB), Err(Error::OutOfMemory(_))),
            "{preset}, {blocks}"
        );
        memory.validate().unwrap();
        drop(live);
        memory.trim().unwrap();
        assert_eq!((device.held(), memory.totals().bytes_spilled), (0, 0));
    }
}

#[test]
fn auto_is_out_of_memory_where_it_has_no_addresses_to_spill_at() {
    let config = MemoryConfiguration::new().limit(2 * GIB).spill(2 * GIB);
    let (_device, memory) = sim_on(SimStorage::new().with_addresses(0), config);
    let _live = memory.reserve(GIB).unwrap();
    assert!(matches!(memory.reserve(2 * GIB), Err(Error::OutOfMemory(_))));
    assert!(memory.usage().mapping_refusal.is_some());
}
