//! Tells the source, which several crates share, the version of wgpu that this one is for, and
//! whether wgpu has its Vulkan backend.

fn main() {
    let version = env!("CARGO_PKG_NAME").strip_prefix("pagewell-wgpu-").unwrap_or("31");
    println!("cargo::rustc-check-cfg=cfg(wgpu, values(any()))");
    println!("cargo::rustc-cfg=wgpu=\"{version}\"");
    println!("cargo::rustc-check-cfg=cfg(vulkan)");
    let system = std::env::var("CARGO_CFG_TARGET_OS").unwrap_or_default();
    if cfg!(feature = "vulkan") && ["windows", "linux", "android", "freebsd"].contains(&&*system) {
        println!("cargo::rustc-cfg=vulkan");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
