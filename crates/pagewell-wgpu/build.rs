//! Tells the source, which several crates share, the version of wgpu that this one is for.

fn main() {
    let version = env!("CARGO_PKG_NAME").strip_prefix("pagewell-wgpu-").unwrap_or("31");
    println!("cargo::rustc-check-cfg=cfg(wgpu, values(any()))");
    println!("cargo::rustc-cfg=wgpu=\"{version}\"");
    println!("cargo::rerun-if-changed=build.rs");
}
