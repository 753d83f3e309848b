//! The C interface of pagewell. `include/pagewell.h` is generated from `api`.

mod api;
mod cuda;
mod failure;
mod manager;
mod pointers;
