//! Real work on a real adapter. With none, these tests fail.

#![cfg(not(target_family = "wasm"))]

include!("../support/crate_name.rs");

mod conformance;
mod encoders;
#[path = "../support/gpu.rs"]
mod gpu;
mod pages;
mod porting;
mod random_programs;
mod staging;
