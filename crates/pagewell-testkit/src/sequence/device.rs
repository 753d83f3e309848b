//! The simulated devices that sequences run on.

use pagewell::storage::{Limits, Sharing, SimStorage};

const MIB: u64 = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Device {
    pub(crate) name: &'static str,
    pub(crate) limits: Limits,
    /// The typical size of a request. Most sizes are drawn as multiples or fractions of it.
    pub(super) unit: u64,
    /// A limit on the total size of its address ranges. Only `auto` copes with such a limit.
    pub(crate) addresses: Option<u64>,
    /// A fence over the whole device can be polled.
    has_device_events: bool,
}

/// The number of peer devices that each simulated device can grant access to.
pub(crate) const PEERS: u32 = 2;

impl Device {
    pub(crate) fn open(&self) -> SimStorage {
        let storage = SimStorage::with_limits(self.limits).with_peers(PEERS);
        let storage =
            if self.has_device_events { storage } else { storage.without_device_events() };
        self.addresses.into_iter().fold(storage, SimStorage::with_addresses)
    }
}

const fn device(name: &'static str, unit: u64, limits: Limits) -> Device {
    Device {
        name,
        limits: limits.with_access().with_device_fence(),
        unit,
        addresses: None,
        has_device_events: true,
    }
}

const fn mapping(alignment: u64, largest_page: u64, capacity: u64, granularity: u64) -> Limits {
    Limits::new(alignment, largest_page)
        .with_capacity(capacity)
        .with_mapping(granularity)
        .with_copy()
        .with_host_frames()
}

pub(crate) const DEVICES: [Device; 10] = [
    device("roomy", 2 * MIB, mapping(256, 1024 * MIB, 1024 * MIB, 2 * MIB)),
    device("tight", 2 * MIB, mapping(512, 48 * MIB, 48 * MIB, 2 * MIB)),
    // Requests are many granules long, so a virtual pool's frames come in several sizes.
    device("fine", 32 << 10, mapping(16, MIB, 8 * MIB, 4096)),
    device("plain", MIB, Limits::new(256, 24 * MIB).with_copy()),
    device(
        "restricted",
        MIB,
        Limits::new(256, 16 * MIB)
            .with_sharing(Sharing::Restricted)
            .with_copy()
            .with_block_size(2 * MIB)
            .with_stable_placement(),
    ),
    device(
        "unshared",
        MIB,
        Limits::new(4, 12 * MIB).with_sharing(Sharing::Never).with_capacity(40 * MIB),
    ),
    // It has the addresses for one virtual pool and a few growable buffers, and no host frames.
    Device {
        addresses: Some(320 * MIB),
        ..device(
            "cramped",
            2 * MIB,
            Limits::new(256, 64 * MIB).with_capacity(64 * MIB).with_mapping(2 * MIB).with_copy(),
        )
    },
    // The same with host frames, which need addresses too.
    Device {
        addresses: Some(320 * MIB),
        ..device("narrow", 2 * MIB, mapping(256, 64 * MIB, 64 * MIB, 2 * MIB))
    },
    // Its requests dwarf the ceiling's margin of 64 MiB.
    device("vast", 128 * MIB, mapping(256, 128 << 30, 128 << 30, 16 * MIB)),
    // Like CUDA on an old driver: it cannot map, it cannot poll a fence over the whole device, and
    // releasing a page blocks.
    Device {
        has_device_events: false,
        ..device(
            "dated",
            2 * MIB,
            Limits::new(512, 256 * MIB)
                .with_capacity(256 * MIB)
                .with_copy()
                .with_blocking_release(),
        )
    },
];
