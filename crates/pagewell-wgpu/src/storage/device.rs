//! The `WgpuStorage` type: a device, its queue, and the state that clones of the storage share.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, OnceLock};

use wgpu::Buffer;

pub(super) const IN_BROWSER: bool = cfg!(target_family = "wasm");

/// The label of what we create for no one allocation.
pub(super) const LABEL: &str = "pagewell";

/// A wgpu device. A memory [`kind`](crate::kind) is a set of usage flags, and the default kind is
/// `STORAGE | COPY_SRC | COPY_DST`.
///
/// Mappable buffers are always pooled whole. A `MAP_READ` one is handed out unmapped. A `MAP_WRITE`
/// one is created mapped, and is reused as it was left: for uploads, use [`Staging`](crate::Staging).
///
/// In a browser nothing blocks, so use the `async` calls. The others still work where they need no
/// wait, but a failed allocation then reaches only the device's error handler.
#[derive(Clone, Debug)]
pub struct WgpuStorage {
    device: wgpu::Device,
    queue: wgpu::Queue,
    pub(super) lost: Arc<OnceLock<String>>,
    /// Reading them from a browser is slow.
    pub(crate) limits: Arc<wgpu::Limits>,
    /// The pages that are dropped at their release, and not destroyed.
    pub(super) spared: Arc<Mutex<HashSet<Buffer>>>,
}

impl WgpuStorage {
    /// Uses `device`, with its real limits. It installs no callback on it.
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

    /// The bytes that wgpu holds from the driver for the whole device: its blocks, with their unused
    /// parts and with what is not this manager's. Only Vulkan and DX12 tell. It takes time in
    /// proportion to the buffers.
    pub fn bytes_held(&self) -> Option<u64> {
        self.device.generate_allocator_report().map(|report| report.total_reserved_bytes)
    }

    /// Returns a function for your device-lost callback to call with its message. On native a loss
    /// is noticed without it, at the next miss or transfer; in a browser it is not.
    pub fn loss_reporter(&self) -> impl Fn(String) + Send + Sync + use<> {
        let lost = self.lost.clone();
        move |message| _ = lost.set(message)
    }
}
