//! Real work on a real adapter. With none, these tests fail.

mod encoders;
mod gpu;
mod pages;
mod staging;
