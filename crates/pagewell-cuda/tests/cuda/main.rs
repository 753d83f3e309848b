//! Tests on an NVIDIA GPU. With none they say that they were skipped, or fail if
//! `PAGEWELL_REQUIRE_GPU` is set.

#[macro_use]
mod gpu;
mod buffers;
mod conformance;
mod graphs;
mod host_frames;
mod idle;
mod memory;
mod others;
mod random_programs;
mod sleep;
mod streams;

#[test]
fn a_missing_driver_or_device_is_an_error() {
    let error = pagewell_cuda::context(9999).unwrap_err().to_string();
    assert!(error.contains("no CUDA driver") || error.contains("device 9999"), "{error}");
}
