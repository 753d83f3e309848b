//! The core's storages pass the conformance suite.

use pagewell::storage::{HostStorage, Limits, Sharing, SimStorage, SimStream};
use pagewell_testkit::{FaultyStorage, StorageSuite};

#[test]
fn host_memory_conforms() {
    let small = HostStorage::new().with_capacity(64 << 20).with_granularity(Some(1));
    for storage in [HostStorage::new(), HostStorage::new().with_granularity(None), small] {
        StorageSuite::new(storage.clone()).second_stream(()).run().unwrap();
        assert_eq!(storage.bytes_reserved(), 0);
    }
}

#[test]
fn the_simulated_device_conforms() {
    let bare = Limits::new(4, 1 << 20).with_sharing(Sharing::Never).with_capacity(16 << 20);
    for device in [SimStorage::new(), SimStorage::with_limits(bare)] {
        StorageSuite::new(device.clone()).second_stream(SimStream::new(1)).run().unwrap();
        assert_eq!(device.violations(), [""; 0]);
        assert_eq!((device.stats().pages, device.stats().bytes_of_addresses), (0, 0));
    }
}

#[test]
fn the_fault_injector_conforms_until_it_is_given_a_fault() {
    let storage = FaultyStorage::new(HostStorage::new());
    let suite = StorageSuite::new(storage.clone());
    suite.run().unwrap();
    storage.inject(pagewell_testkit::Fault::after(10));
    assert!(suite.run().unwrap_err().to_string().contains("an injected fault"));
}
