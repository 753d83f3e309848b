//! Work that never blocks. `cargo xtask browser` runs it on WebGPU, and `cargo test` on native.

include!("../support/crate_name.rs");

mod checks;
#[path = "../support/kernels.rs"]
mod kernels;
mod pool;
#[path = "../../examples/train_wgpu/runtime.rs"]
mod runtime;
#[path = "../../examples/train_wgpu/training.rs"]
mod training;

/// What the page calls.
#[cfg(target_family = "wasm")]
mod page {
    use wasm_bindgen::prelude::*;

    use crate::checks;

    #[wasm_bindgen]
    extern "C" {
        fn fail(why: &str);
    }

    #[wasm_bindgen]
    pub fn names() -> Vec<String> {
        checks::NAMES.iter().map(|name| name.to_string()).collect()
    }

    #[wasm_bindgen]
    pub async fn run(name: String, native_losses: Vec<f32>) {
        std::panic::set_hook(Box::new(|panic| fail(&panic.to_string())));
        checks::run(&name, &checks::open().await, &native_losses).await;
    }
}

#[cfg(not(target_family = "wasm"))]
#[test]
fn every_check_passes_on_native() {
    use std::task::{Context, Poll, Waker};

    let storage = pollster::block_on(checks::open());
    let mut all = std::pin::pin!(async {
        let losses = checks::losses(&storage, pagewell::Preset::Direct).await;
        let path =
            concat!(env!("CARGO_TARGET_TMPDIR"), "/", env!("CARGO_PKG_NAME"), "-losses.json");
        std::fs::write(path, format!("{losses:?}")).unwrap();
        for name in checks::NAMES {
            checks::run(name, &storage, &losses).await;
        }
    });
    while all.as_mut().poll(&mut Context::from_waker(Waker::noop())) == Poll::Pending {
        storage.device().poll(pagewell_wgpu::wgpu::PollType::wait_indefinitely()).unwrap();
    }
}
