//! The `WgpuStorage` type: a device, its queue, and the state that clones of the storage share.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, OnceLock};

use wgpu::Buffer;

pub(super) const IN_BROWSER: bool = cfg!(target_family = "wasm");

/// The label of buffers and encoders that do not belong to a single allocation.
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
    device: wgpu::Device,
    queue: wgpu::Queue,
    pub(super) lost: Arc<OnceLock<String>>,
    /// A copy of the device's limits, because reading them from a browser is slow.
    pub(crate) limits: Arc<wgpu::Limits>,
    /// The buffers that are only dropped when their page is released. All others are destroyed.
    pub(super) spared: Arc<Mutex<HashSet<Buffer>>>,
}

impl WgpuStorage {
    /// Makes a storage on `device`, with the device's own limits. It installs no callback on the
    /// device.
    pub fn new(device: &wgpu::Device, queue: &wgpu::Queue) -> Self {
        Self {
            device: device.clone(),
            queue: queue.clone(),
            lost: Arc::default(),
            limits: Arc::new(device.limits()),
            spared: Arc::default(),
        }
    }

    /// The device.
    pub fn device(&self) -> &wgpu::Device {
        &self.device
    }

    /// The queue.
    pub fn queue(&self) -> &wgpu::Queue {
        &self.queue
    }

    /// The bytes that wgpu holds from the driver for the whole device. This includes the unused
    /// parts of wgpu's blocks, and memory that does not belong to this manager. It is `None` except
    /// on Vulkan and DX12. The call takes time in proportion to the number of buffers.
    pub fn bytes_held(&self) -> Option<u64> {
        self.device.generate_allocator_report().map(|report| report.total_reserved_bytes)
    }

    /// Returns a function that tells the storage that the device is lost. Call it from your
    /// device-lost callback, with the callback's message. A browser needs this. On native, the
    /// storage notices a loss by itself, at the next miss or transfer.
    pub fn loss_reporter(&self) -> impl Fn(String) + Send + Sync + use<> {
        let lost = self.lost.clone();
        move |message| _ = lost.set(message)
    }
}
