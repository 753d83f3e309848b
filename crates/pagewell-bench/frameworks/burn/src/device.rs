//! Opens the device of the backend that the program is built for.

use std::error::Error;

use burn::prelude::Device;

/// Returns the device, and a function that gives the bytes that wgpu holds from the driver.
#[cfg(not(feature = "cuda"))]
pub fn open() -> Result<(Device, impl Fn() -> u64 + Sync), Box<dyn Error>> {
    let (device, setup) = Device::wgpu_options().init_with_setup()?;
    let held = move || setup.device.generate_allocator_report().map(|it| it.total_reserved_bytes);
    held().ok_or("this backend of wgpu has no allocator report")?;
    Ok((device, move || held().unwrap_or_default()))
}

/// Returns the device, and a function that gives the bytes that the driver holds beyond its context.
/// If `ROOM_MIB` is set, all but that much of the device is taken first.
#[cfg(feature = "cuda")]
pub fn open() -> Result<(Device, impl Fn() -> u64 + Sync), Box<dyn Error>> {
    use cudarc::driver::{CudaContext, result};

    let context = CudaContext::new(0)?;
    let free = move || {
        let info = context.bind_to_thread().and_then(|()| result::mem_get_info());
        info.expect("the context is alive").0
    };
    if let Ok(room) = std::env::var("ROOM_MIB") {
        let taken = free().checked_sub(room.parse::<usize>()? << 20).ok_or("there is less room")?;
        // SAFETY: the memory is never touched.
        unsafe { result::malloc_sync(taken) }?;
    }
    let at_start = free();
    Ok((Device::cuda(0), move || at_start.saturating_sub(free()) as u64))
}
