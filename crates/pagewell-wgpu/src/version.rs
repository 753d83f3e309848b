//! All the code that differs between versions of wgpu. Each function's default branch is for the
//! newest version, and `cfg` attributes name the older versions that need another. So a new version
//! of wgpu needs no edit here, unless it changes one of these calls.

use wgpu::{Buffer, BufferUsages, BufferView, BufferViewMut, Device};

/// WebGPU's flags in the low 16 bits, and wgpu's own above them.
pub(crate) const fn usage_bits(usage: BufferUsages) -> u32 {
    #[cfg(any(wgpu = "29", wgpu = "30"))]
    let (standard, own) = (usage.bits() & 0x3ff, usage.bits() >> 10);
    #[cfg(not(any(wgpu = "29", wgpu = "30")))]
    let (standard, own) = (usage.buffer_usages_webgpu.bits(), usage.buffer_usages_wgpu.bits());
    standard | own << 16
}

pub(crate) fn mapped(buffer: &Buffer) -> Result<BufferView, String> {
    #[cfg(wgpu = "29")]
    return crate::outcome::contain(|| buffer.get_mapped_range(..));
    #[cfg(not(wgpu = "29"))]
    buffer.get_mapped_range(..).map_err(|error| error.to_string())
}

/// A writable view of the first `size` bytes of a mapped buffer.
pub(crate) fn mapped_mut(buffer: &Buffer, size: u64) -> Result<BufferViewMut, String> {
    #[cfg(wgpu = "29")]
    return crate::outcome::contain(|| buffer.get_mapped_range_mut(..size));
    #[cfg(not(wgpu = "29"))]
    buffer.get_mapped_range_mut(..size).map_err(|error| error.to_string())
}

/// Whether the device is known to be lost. In a browser this is always false, because a browser
/// reports a loss only to the device-lost callback.
pub(crate) fn is_lost(device: &Device) -> bool {
    #[cfg(any(wgpu = "29", wgpu = "30", target_family = "wasm"))]
    return cfg!(not(target_family = "wasm")) && {
        // Creating a buffer with no usage is an error on a working device. A lost device reports no
        // errors, so silence means that the device is lost.
        let (scope, usage) =
            (device.push_error_scope(wgpu::ErrorFilter::Validation), BufferUsages::empty());
        let _ = device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size: 0,
            usage,
            mapped_at_creation: false,
        });
        matches!(crate::outcome::poll_once(scope.pop()), std::task::Poll::Ready(None))
    };
    #[cfg(not(any(wgpu = "29", wgpu = "30", target_family = "wasm")))]
    device.as_core().is_some_and(|device| !device.is_valid())
}

/// Polls the device. If `wait` is true, it blocks until all submitted work is done. `Device::poll`
/// panics when it finds the device lost; this function returns an error instead.
pub(crate) fn poll(device: &Device, wait: bool) -> Result<(), String> {
    fn how<T>(wait: bool) -> wgpu::wgt::PollType<T> {
        if wait { wgpu::wgt::PollType::wait_indefinitely() } else { wgpu::wgt::PollType::Poll }
    }
    #[cfg(not(any(wgpu = "29", wgpu = "30", target_family = "wasm")))]
    if let Some(device) = device.as_core() {
        return device.poll(how(wait)).map(drop).map_err(|error| error.to_string());
    }
    match std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| device.poll(how(wait)))) {
        Ok(outcome) => outcome.map(drop).map_err(|error| error.to_string()),
        Err(_) if is_lost(device) => Err("the device is lost".into()),
        // The device works, so the panic came from one of the caller's own callbacks.
        Err(panic) => std::panic::resume_unwind(panic),
    }
}
