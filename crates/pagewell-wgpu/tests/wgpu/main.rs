//! Real work on a real adapter. With none, these tests fail.

#![cfg(not(target_family = "wasm"))]

include!("../support/crate_name.rs");

mod budget;
mod check;
mod conformance;
mod encoders;
#[path = "../support/gpu.rs"]
mod gpu;
#[path = "../support/kernels.rs"]
mod kernels;
mod pages;
mod pool;
mod pool_programs;
mod porting;
mod random_programs;
mod staging;
