//! Real work on a real adapter. With none, these tests fail.

mod conformance;
mod encoders;
mod gpu;
mod pages;
mod staging;
