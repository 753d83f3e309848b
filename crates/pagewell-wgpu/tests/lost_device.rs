//! Case 48: a device that its driver loses. Mesa's drivers do that when a wait takes longer than an
//! environment variable allows, so this is a program of its own.

#![cfg(target_os = "linux")]

include!("support/crate_name.rs");

#[allow(dead_code)]
#[path = "support/gpu.rs"]
mod gpu;

use pagewell::storage::StorageError;
use pagewell::{Error, Preset};

use self::gpu::{Gpu, MIB};

const SLOW: &str = "@group(0) @binding(0) var<storage, read_write> a: array<u32>;
    @compute @workgroup_size(64) fn main(@builtin(local_invocation_index) at: u32) {
        for (var i = 0u; i < 60000u; i++) { a[at] = a[at ^ 1u] * 3u + i; }
    }";

#[test]
fn case_48_every_call_that_waits_reports_a_lost_device() {
    // SAFETY: this is the program's only test, and it has started no thread.
    unsafe {
        std::env::set_var("MESA_VK_MAX_TIMEOUT", "1");
        std::env::set_var("VK_LOADER_DRIVERS_SELECT", "*lvp*");
    }
    type Call = fn(&Gpu, &pagewell_wgpu::WgpuHandle) -> Result<(), Error>;
    let calls: [Call; 3] = [
        |gpu, handle| gpu.memory.read(handle, 0, &mut [0; 4]),
        |gpu, handle| gpu.staging.read(handle, 0, &mut [0; 4]),
        |gpu, _| gpu.memory.trim().and_then(|()| gpu.memory.reserve(MIB).map(drop)),
    ];
    for call in calls {
        let gpu = Gpu::new(Preset::Auto);
        let (handle, (mut encoder, scope)) = (gpu.memory.reserve(256).unwrap(), gpu.encoder());
        drop(gpu.memory.reserve(4 * MIB).unwrap());
        for _ in 0..50 {
            gpu.dispatch(&mut encoder, SLOW, &[scope.bind(&handle).unwrap().binding_resource()]);
        }
        gpu.queue.submit([encoder.finish()]);
        scope.submitted();
        for call in [call].into_iter().chain(calls) {
            let outcome = call(&gpu, &handle);
            assert!(
                matches!(outcome, Err(Error::Storage(StorageError::DeviceLost(_)))),
                "{outcome:?}"
            );
        }
        gpu.memory.cleanup();
        drop(handle);
        gpu.memory.trim().unwrap();
        assert_eq!(gpu.memory.totals().bytes_reserved, 0);
        // wgpu itself panics at the drop of a queue whose device is lost.
        std::mem::forget(gpu);
    }
}
