//! The `WgpuStorage` type: a device, its queue, and the state that clones of the storage share.

use std::collections::HashSet;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock, RwLock};

use wgpu::Buffer;

use super::blocks::Blocks;
use super::vulkan::Heap;
use crate::lock::lock;

pub(crate) const IN_BROWSER: bool = cfg!(target_family = "wasm");

/// The label of encoders, and of buffers that only carry data.
pub(super) const LABEL: &str = "pagewell";

/// A wgpu device. A memory [`kind`](crate::kind) is a set of usage flags, and the default kind is
/// `STORAGE | COPY_SRC | COPY_DST`.
///
/// Allocations never share a mappable buffer. A `MAP_READ` buffer is handed out unmapped. A
/// `MAP_WRITE` buffer is mapped when it is created, but a reused one is mapped only if its last
/// user left it so. For uploads, use [`Staging`](crate::Staging).
///
/// Nothing can block in a browser, so use the `async` calls there. The blocking calls still work
/// when they need no wait, but they cannot report a failed allocation: that error reaches only the
/// device's error handler.
#[derive(Clone, Debug)]
pub struct WgpuStorage {
    pub(super) shared: Arc<Shared>,
}

#[derive(Debug)]
pub(super) struct Shared {
    device: wgpu::Device,
    queue: wgpu::Queue,
    pub(super) lost: Arc<OnceLock<String>>,
    /// A copy of the device's limits, because reading them from a browser is slow.
    limits: wgpu::Limits,
    pub(super) heap: Option<Heap>,
    pub(super) blocks: Blocks,
    pub(super) outside: Mutex<Outside>,
    /// The buffers that are only dropped when their page is released. All others are destroyed.
    pub(super) spared: Mutex<HashSet<Buffer>>,
    pub(super) writes: Mutex<Writes>,
    /// How many calls of `submit_dispatches` are under way. A queue write holds the read lock.
    pub(super) submits: RwLock<usize>,
    /// A buffer full of poison, once the check mode has needed it.
    pub(super) poison: OnceLock<Buffer>,
}

/// The pages that lie outside wgpu's blocks, and so are missing from its allocator report.
#[derive(Debug, Default)]
pub(super) struct Outside {
    pub(super) buffers: HashSet<Buffer>,
    pub(super) bytes: u64,
}

/// The bytes that wgpu is staging for the storage's writes.
#[derive(Debug, Default)]
pub(super) struct Writes {
    /// The bytes of the batch that is being filled.
    pub(super) bytes: u64,
    /// Whether the batch before it is done, if there was one.
    pub(super) earlier: Option<Arc<AtomicBool>>,
}

impl WgpuStorage {
    /// Makes a storage on `device`, with the device's own limits. It installs no callback on the
    /// device.
    pub fn new(device: &wgpu::Device, queue: &wgpu::Queue) -> Self {
        let shared = Shared {
            device: device.clone(),
            queue: queue.clone(),
            lost: Arc::default(),
            limits: device.limits(),
            heap: Heap::of(device),
            blocks: Blocks::default(),
            outside: Mutex::default(),
            spared: Mutex::default(),
            writes: Mutex::default(),
            submits: RwLock::default(),
            poison: OnceLock::new(),
        };
        Self { shared: Arc::new(shared) }
    }

    /// The device.
    pub fn device(&self) -> &wgpu::Device {
        &self.shared.device
    }

    /// The queue.
    pub fn queue(&self) -> &wgpu::Queue {
        &self.shared.queue
    }

    pub(crate) fn device_limits(&self) -> &wgpu::Limits {
        &self.shared.limits
    }

    /// The bytes that wgpu holds from the driver for the whole device. This includes the unused
    /// parts of wgpu's blocks, and memory that does not belong to this manager. It is `None` except
    /// on Vulkan and DX12.
    ///
    /// It also includes the buffers that this storage has placed outside wgpu's blocks, which
    /// wgpu's own allocator report does not list. The call takes time in proportion to the number of buffers.
    pub fn bytes_held(&self) -> Option<u64> {
        let in_blocks = self.device().generate_allocator_report()?.total_reserved_bytes;
        Some(in_blocks + lock(&self.shared.outside).bytes)
    }

    /// Returns a function that tells the storage that the device is lost. Call it from your
    /// device-lost callback, with the callback's message. A browser needs this. On native, the
    /// storage notices a loss by itself, at the next miss or transfer.
    pub fn loss_reporter(&self) -> impl Fn(String) + Send + Sync + use<> {
        let lost = self.shared.lost.clone();
        move |message| _ = lost.set(message)
    }
}
