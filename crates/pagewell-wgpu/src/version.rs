//! All that differs between versions of wgpu. Each item has one form for the newest, and names the
//! older versions that need another; so a new version that changes none of them needs no line here.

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

/// The first `size` bytes.
pub(crate) fn mapped_mut(buffer: &Buffer, size: u64) -> Result<BufferViewMut, String> {
    #[cfg(wgpu = "29")]
    return crate::outcome::contain(|| buffer.get_mapped_range_mut(..size));
    #[cfg(not(wgpu = "29"))]
    buffer.get_mapped_range_mut(..size).map_err(|error| error.to_string())
}

/// Whether the device is known to be lost. A browser tells that only to the device-lost callback.
pub(crate) fn is_lost(device: &Device) -> bool {
    #[cfg(any(wgpu = "29", wgpu = "30", target_family = "wasm"))]
    return cfg!(not(target_family = "wasm")) && {
        // A lost device reports no errors, not even that a buffer has no usage.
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

/// Polls the device, until all submitted work is done if `wait`. Where that finds the device lost,
/// `Device::poll` panics, and this returns the error.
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
        // It is a panic of the caller's own callback.
        Err(panic) => std::panic::resume_unwind(panic),
    }
}
